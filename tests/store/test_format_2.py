from pathlib import Path

import anndata as ad
import numpy as np
import pytest

from sc_cirrl import get, tl

FILES = sorted(Path(__file__).with_name("format_2").glob("*.h5ad"))


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def stored(request):
    return ad.read_h5ad(request.param)


def assert_kept(found, expected):
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_every_recipe_has_a_file():
    assert {ad.read_h5ad(path).uns["cirrl"]["recipe"] for path in FILES} == {"autoencoder", "paper", "recovered"}


def test_the_model_predicts_the_same_also_once_saved_again(stored, tmp_path):
    if "new" in stored.uns:
        pytest.skip("these cells lack a gene, and have a batch that the model has not seen")
    get.model(stored).write_h5ad(tmp_path / "model.h5ad")
    for model in (stored, ad.read_h5ad(tmp_path / "model.h5ad")):
        new = ad.AnnData(stored.X, obs=stored.obs, var=stored.var, obsm=stored.obsm.copy())
        tl.predict(new, model)
        np.testing.assert_allclose(new.obsm["X_cirrl"], stored.obsm["X_cirrl"], atol=1e-4)
        for observed in (False, True) if len(stored.uns["cirrl"]["responses"]) else ():
            found, expected = (get.predictions(cells, observed=observed) for cells in (new, stored))
            np.testing.assert_allclose(found, expected, atol=1e-4)


def test_tables_are_kept(stored):
    expected, model = stored.uns["expected"], get.model(stored).uns["cirrl"]
    assert_kept({"map": get.perturbations(stored).X, "gene_effects": get.gene_effects(stored).iloc[:, 0]}, expected)
    if "mse" not in expected:
        return
    found = {name: model[name] for name in ("coef", "score_coef", "intercept", "worst_case_risk")}
    found |= {name: get.errors(stored)[name] for name in ("mse", "left_out_mse")}
    found |= {name: get.responses(stored, level=0.5)[name] for name in ("gain", "risk_bound")}
    found |= {"upper": get.intervals(stored)["upper"], "covering_gamma": get.shifts(stored)["covering_gamma"]}
    if "gamma_path" in expected:
        found["gamma_path"] = get.gamma_path(stored, gammas=[0, 0.5, 1])["mse"]
        tl.set_gamma(stored, 0)
        found["pred_at_gamma_0"] = get.predictions(stored)
    assert_kept(found, expected)
