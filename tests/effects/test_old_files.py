"""Their effects come from a newer method than the one that wrote them, so they are not the same numbers."""

from pathlib import Path

import anndata as ad
import numpy as np
import pytest

from sc_cirrl import tl

STORE = Path(__file__).parents[1] / "store"


@pytest.mark.parametrize("path", sorted(STORE.glob("format_1/*.h5ad")), ids=lambda path: path.stem)
def test_a_model_of_format_1_has_effects(path):
    stored = ad.read_h5ad(path)
    for key in stored.uns["expected"]:
        for cells in (stored, tl.predict(stored, stored, copy=True)):
            assert tl.effects(cells, key=key).notna().all(axis=None)
            assert tl.rank_perturbations(cells, key=key)["padj"].between(0, 1).all()
        adapted = tl.adapt(stored, stored, env_key=stored.uns[key]["params"]["env_key"], key=key, copy=True)
        assert np.isfinite(adapted.obs[f"{key}_pred"]).all()


@pytest.mark.parametrize("path", sorted(STORE.glob("format_2/*.h5ad")), ids=lambda path: path.stem)
def test_effects_of_format_2_agree_within_their_intervals(path):
    stored = ad.read_h5ad(path)
    if "effect" not in (expected := stored.uns["expected"]):
        pytest.skip("these cells have no effects")
    table = tl.effects(stored).sort_values(["response", "perturbation"])
    for name in ("effect", "observed"):
        assert (np.abs(table[name] - expected[name]) < expected["effect_high"] - expected["effect"]).all()
    ours, theirs = (((found["predicted"] - expected["observed"]) ** 2).mean() for found in (table, expected))
    assert ours < 2 * theirs
