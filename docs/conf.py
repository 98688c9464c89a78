"""Sphinx settings."""

import shutil
from importlib.metadata import version as installed_version
from pathlib import Path

project, author, release = "sc_cirrl", "The sc_cirrl developers", installed_version("sc-cirrl")
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_static_path, html_css_files = ["_static"], ["tutorials.css"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
napoleon_custom_sections = [("Returns", "notes_style")]
nb_execution_mode = "off"

# Sphinx reads only below this folder. The tutorials are shown with the outputs that they were committed with.
docs = Path(__file__).parent
shutil.rmtree(docs / "generated", ignore_errors=True)
shutil.copytree(docs.parent / "tutorials", docs / "generated", ignore=shutil.ignore_patterns("*.py", ".*", "__*"))
