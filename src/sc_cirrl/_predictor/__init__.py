"""Stage 2: a score for each response, from a ridge regression and small networks on the genes."""

from sc_cirrl._predictor._ensemble import Blend, Novelty, Predictor, Standardiser
from sc_cirrl._predictor._fit import LinearStart, fit_predictor
