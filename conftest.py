"""Settings for the tests and for the examples in the docstrings."""

import matplotlib
from hypothesis import settings

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")
