import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import sc_cirrl

PUBLIC = {
    f"{name}.{function}": getattr(getattr(sc_cirrl, name), function)
    for name in sc_cirrl.__all__
    for function in getattr(sc_cirrl, name).__all__
}


@pytest.mark.parametrize("name", PUBLIC)
def test_data_come_first_and_the_rest_by_keyword(name):
    parameters = inspect.signature(PUBLIC[name]).parameters
    positional = [key for key, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    assert positional in ([], ["adata"], ["mdata"], ["table"], ["result"], ["adata", "reference"], ["adata", "gamma"])
    described = PUBLIC[name].__doc__.partition("Parameters")[2].partition("Returns")[0]
    assert all(key in described for key in parameters)


def test_importing_and_predicting_need_no_torch(fitted, tmp_path):
    fitted.write_h5ad(path := tmp_path / "a.h5ad")
    script = (
        f"import sys, anndata, sc_cirrl; a = anndata.read_h5ad({str(path)!r}); sc_cirrl.tl.predict(a, a);"
        "print(sorted({'torch', 'sklearn', 'matplotlib.pyplot'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout == "[]\n"


ROOT = Path(sc_cirrl.__file__).parent
STAGES = ["_latents", "_predictor", "_head", "_effects", "_fold_changes", "_baselines"]
PUBLIC_PLACES = ["pp", "tl", "get", "pl", "sim", "datasets"]
LAYERS = [["cli"], PUBLIC_PLACES, ["_pipeline"], ["_store"], ["_data"], STAGES, ["_comparison"], ["_utils"]]


def imported_by(place):
    """The package's places, and other packages, that any file of a place imports."""
    for path in (ROOT / place).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    first, *rest = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    yield rest[0] if first == "sc_cirrl" and rest else first


def test_imports_run_down_the_layers():
    places = [place for layer in LAYERS for place in layer]
    assert {path.stem for path in ROOT.iterdir() if not path.name.startswith(("__", "py."))} == set(places)
    for depth, layer in enumerate(LAYERS):
        above = {place for earlier in LAYERS[:depth] for place in earlier}
        assert {(place, name) for place in layer for name in imported_by(place) if name in above} == set()


@pytest.mark.parametrize(
    ("place", "unknown"),
    [
        ("cli", ["_pipeline", "_store", *STAGES]),
        ("_data", ["torch", *STAGES]),
        *((stage, ["anndata", "_latents", "_predictor"]) for stage in STAGES),
    ],
)
def test_a_place_does_not_know_what_is_not_its_job(place, unknown):
    assert set(imported_by(place)).intersection(unknown) <= {place}
