import inspect
import subprocess
import sys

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
    assert positional in ([], ["adata"], ["table"], ["adata", "reference"], ["adata", "gamma"])
    described = PUBLIC[name].__doc__.partition("Parameters")[2].partition("Returns")[0]
    assert all(key in described for key in parameters)


def test_importing_and_predicting_need_no_torch(fitted, tmp_path):
    fitted.write_h5ad(path := tmp_path / "a.h5ad")
    script = (
        f"import sys, anndata, sc_cirrl; a = anndata.read_h5ad({str(path)!r}); sc_cirrl.tl.predict(a, a);"
        "print(sorted({'torch', 'sklearn', 'matplotlib.pyplot'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout == "[]\n"
