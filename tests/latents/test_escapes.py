import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import SHARED, needs_shared
from sklearn.metrics import roc_auc_score

from sc_cirrl import get, tl

N_CELLS, N_GENES = 6000, 40
SHARES = {"A": 0.0, "B": 0.3, "C": 0.6, "null": 1.0}


@pytest.fixture
def screen():
    """Gaussian genes in two batches. Each perturbation moves four of them, in the cells that did not escape."""
    rng, labels = np.random.default_rng(0), np.resize(["control", "control", *SHARES], N_CELLS)
    obs = pd.DataFrame({"target": labels, "batch": rng.choice(["x", "y"], N_CELLS)}, np.arange(N_CELLS).astype(str))
    obs["escaped"] = rng.random(N_CELLS) < obs["target"].map(SHARES).fillna(1)
    x = rng.normal(size=(N_CELLS, N_GENES)) + np.outer(obs["batch"] == "x", rng.normal(size=N_GENES))
    for i, label in enumerate("ABC"):
        x[(labels == label) & ~obs["escaped"], 4 * i : 4 * i + 4] += 1.5
    return ad.AnnData(x.astype(np.float32), obs=obs)


def fit(adata, **settings):
    tl.fit(adata, env_key="target", batch_key="batch", transform="none", **settings)
    return adata


def test_the_shares_are_the_true_ones_and_the_probabilities_hold(screen):
    tl.escapes(fit(screen))
    shares = get.perturbations(screen).obs["escaped"]
    np.testing.assert_allclose(shares[["control", *SHARES]], [1, *SHARES.values()], atol=0.04)
    mixed = screen.obs[screen.obs["target"].isin(["B", "C"])]
    assert roc_auc_score(mixed["escaped"], mixed["cirrl_escape"]) > 0.97
    bins = mixed.groupby(pd.cut(mixed["cirrl_escape"], [0, 0.1, 0.5, 0.9, 1]), observed=True)
    np.testing.assert_allclose(bins["escaped"].mean(), bins["cirrl_escape"].mean(), atol=0.08)


def test_new_cells_of_an_unseen_perturbation_need_no_genes(screen):
    train, new = screen[:3000].copy(), screen[3000:].copy()
    new.obs["target"] = new.obs["target"].replace("B", "unseen")
    new.obs.loc[new.obs_names[0], "target"] = None
    tl.predict(new, fit(train))
    new.X = None
    marked = tl.escapes(new, copy=True)
    assert "cirrl_escape" not in new.obs
    assert np.isnan(marked.obs["cirrl_escape"].iloc[0])
    np.testing.assert_allclose(get.perturbations(marked).obs["escaped"][["unseen", "C"]], [0.3, 0.6], atol=0.06)


def test_a_perturbation_that_acts_in_one_context(screen):
    is_idle = (screen.obs["batch"] == "y") & (screen.obs["target"] == "A")
    screen.X[is_idle.to_numpy(), :4] -= 1.5
    tl.escapes(fit(screen), groupby="batch")
    shares = get.perturbations(screen, groupby="batch").obs["escaped"]
    np.testing.assert_allclose(shares[["A (x)", "A (y)"]], [0, 1], atol=0.04)


def test_a_knockdown_of_the_target_alone_shows_which_guides_worked(screen):
    is_null = (screen.obs["target"] == "null").to_numpy()
    worked = is_null & (np.arange(N_CELLS) < N_CELLS // 2)
    screen.X[worked, 30] -= 4
    screen.var_names = [*screen.var_names[:30], "null", *screen.var_names[31:]]
    tl.escapes(fit(screen))
    assert roc_auc_score(~worked[is_null], screen.obs["cirrl_escape"][is_null]) > 0.98
    assert get.perturbations(screen).obs.loc["null", "padj"] > 0.01


def test_cells_that_can_barely_be_told_from_the_controls_have_mostly_escaped(screen):
    screen.X[(screen.obs["target"] == "null").to_numpy(), :4] += 0.125
    tl.escapes(fit(screen))
    table = get.perturbations(screen).obs
    assert table.loc["null", "padj"] < 0.01
    assert 0.65 < table.loc["null", "escaped"] < 0.9


def test_effects_among_the_other_cells_are_true_in_genes_that_did_not_choose_them():
    """The manual's two ways, beside the wrong one."""
    rng, is_perturbed = np.random.default_rng(0), np.arange(16_000) >= 8000
    worked = is_perturbed & (rng.random(len(is_perturbed)) < 0.6)
    rates = 4 * 2.0 ** -np.outer(worked, np.repeat([0.5, 0], [16, 24]))
    obs = pd.DataFrame({"target": np.where(is_perturbed, "A", "control"), "depth": 1e4}, np.arange(16_000).astype(str))
    adata = ad.AnnData(rng.poisson(rates).astype(np.float32), obs=obs)

    def among_the_others(tested, exclude):
        tl.fit(adata, env_key="target", depth_key="depth", exclude=exclude)
        tl.escapes(adata)
        kept = (adata.obs["cirrl_escape"] < 0.5) | (adata.obs["target"] == "control")
        return tl.fold_changes(adata[kept, tested].copy()).layers["observed"].mean()

    tested = adata.var_names[:4]
    assert -0.5 < among_the_others(tested, exclude=tested) < -0.38
    assert among_the_others(tested, exclude=tested) > among_the_others(tested, exclude=None) + 0.02
    share = 1 - get.perturbations(adata).obs.loc["A", "escaped"]
    in_all_cells = tl.fold_changes(adata[:, tested].copy()).layers["observed"].mean()
    assert np.log2(1 + (2**in_all_cells - 1) / share) == pytest.approx(-0.5, abs=0.05)


def test_without_controls_nothing_is_written(screen):
    some = fit(screen)[screen.obs["target"] != "control"].copy()
    with pytest.raises(ValueError, match="controls"):
        tl.escapes(some)
    assert "cirrl_escape" not in some.obs


@needs_shared
def test_a_quarter_of_the_interferon_knockouts_escaped():
    adata = ad.read_h5ad(SHARED / "papalexi2021_thp1.h5ad")
    tl.fit(adata, env_key="grna_target", depth_key="response_n_umis", batch_key="bio_rep")
    tl.escapes(adata)
    assert get.perturbations(adata).obs["escaped"][["IFNGR1", "IFNGR2", "JAK2", "STAT1"]].between(0.15, 0.55).all()
