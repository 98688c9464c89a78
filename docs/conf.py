"""Sphinx settings."""

import shutil
from importlib.metadata import version as installed_version
from pathlib import Path

project, author, release = "sc_cirrl", "The sc_cirrl developers", installed_version("sc-cirrl")
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
napoleon_custom_sections = [("Returns", "notes_style")]
nb_execution_mode = "off"

# The tutorials appear with their outputs once `make tutorials` has run, and without them before.
docs = Path(__file__).parent
(docs / "generated").mkdir(exist_ok=True)
for notebook in (docs.parent / "tutorials").glob("*.ipynb"):
    executed = docs.parent / "build" / "tutorials" / notebook.name
    shutil.copy(executed if executed.exists() else notebook, docs / "generated")
