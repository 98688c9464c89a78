from functools import reduce
from operator import getitem
from pathlib import Path

import anndata as ad
import numpy as np
import pytest

from sc_cirrl import get, tl

FILES = sorted(Path(__file__).with_name("format_1").glob("*.h5ad"))


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def stored(request):
    return ad.read_h5ad(request.param)


def test_every_recipe_has_a_file():
    recipes = {model["recipe"] for path in FILES for model in get.model(ad.read_h5ad(path)).uns.values()}
    assert recipes == {"ensemble", "paper", "recovered"}


def test_predictions_are_kept(stored):
    new = tl.predict(ad.AnnData(stored.X, obs=stored.obs, var=stored.var, obsm=stored.obsm.copy()), stored, copy=True)
    for key in stored.uns["expected"]:
        np.testing.assert_allclose(new.obsm[f"X_{key}"], stored.obsm[f"X_{key}"], atol=1e-5)
        for column in (f"{key}_pred", f"{key}_observed"):
            np.testing.assert_allclose(new.obs[column], stored.obs[column], atol=1e-5)


def test_tables_are_kept(stored):
    for key, expected in stored.uns["expected"].items():
        found = {
            "left_out_mse": get.errors(stored, key=key)["left_out_mse"],
            "risk_bound": get.risk_bound(stored, key=key, level=0.5),
            "upper": get.intervals(stored, key=key)["upper"],
            "gene_effects": get.gene_effects(stored, key=key)["effect"],
            "covering_gamma": get.shifts(stored, key=key)["covering_gamma"],
        }
        tl.set_gamma(stored, 0, key=key)
        for name, values in (found | {"pred_at_gamma_0": stored.obs[f"{key}_pred"]}).items():
            np.testing.assert_allclose(values, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_a_migrated_model_is_saved_in_the_present_format_and_predicts_the_same(stored, tmp_path):
    get.model(stored).write_h5ad(tmp_path / "model.h5ad")
    new = tl.predict(stored, model := ad.read_h5ad(tmp_path / "model.h5ad"), copy=True)
    for key in stored.uns["expected"]:
        assert model.uns[key]["format_version"] == 3
        np.testing.assert_allclose(new.obs[f"{key}_pred"], stored.obs[f"{key}_pred"], atol=1e-5)


@pytest.mark.parametrize(
    "path", ["weights/shares", "weights/layers/skip", "weights/layers/bias2", "head/group", "gamma"]
)
def test_a_missing_part_is_named(path):
    adata = ad.read_h5ad(FILES[0].with_name("ensemble.h5ad"))
    *parents, name = path.split("/")
    del reduce(getitem, parents, adata.uns["cirrl"])[name]
    with pytest.raises(ValueError, match=f"lacks `{path}`"):
        tl.predict(adata, adata)
