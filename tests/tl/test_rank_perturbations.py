import numpy as np
from helpers import assert_refused, fit

from sc_cirrl import sim, tl


def test_direct_effects_come_first():
    adata = sim.screen(n_cells=6000, n_genes=300, n_perturbations=20, density=0.6)
    ranking = tl.rank_perturbations(fit(adata, n_steps=None, holdout="gene14"))
    truth = adata.obs.groupby("target", observed=True)["direct_effect"].first()
    assert set(ranking.index[:2]) == {"gene4", "gene14"}
    np.testing.assert_allclose(ranking["effect"].iloc[:2], truth[ranking.index[:2]], atol=0.3)


def test_controls_posing_as_perturbations_give_uniform_p_values():
    adata = sim.screen(n_cells=12_000, n_genes=60, n_perturbations=10, control_fraction=0.8)
    labels, rng = adata.obs["target"].astype(str), np.random.default_rng(0)
    poses = (labels == "non-targeting") & (rng.random(adata.n_obs) < 0.6)
    adata.obs["target"] = labels.mask(poses, np.char.add("fake", rng.integers(200, size=adata.n_obs).astype(str)))
    fakes = tl.rank_perturbations(fit(adata, n_steps=None)).filter(like="fake", axis=0)
    assert (fakes["pvalue"] < 0.05).mean() < 0.08
    assert 0.35 < (fakes["pvalue"] < 0.5).mean() < 0.6


def test_new_cells_are_ranked_against_their_own_controls(fitted):
    new = fitted.copy()
    new.obs["fitness"] += 10 + 5 * (new.obs["target"] == "gene0")
    ranking = tl.rank_perturbations(tl.predict(new, fitted, copy=True))
    assert ranking.index[0] == "gene0"
    assert 4 < ranking["effect"].iloc[0] < 6


def test_refusals(fitted):
    is_control = fitted.obs["target"] == "non-targeting"
    assert_refused(fitted[~is_control | (is_control.cumsum() <= 5)].copy(), "needs 10 controls", tl.rank_perturbations)
    del fitted.obs["fitness"]
    assert_refused(tl.predict(fitted, fitted, copy=True), "use `tl.effects`", tl.rank_perturbations)


def test_the_models_ordinary_errors_are_not_discoveries():
    false, true = 0, 0
    for seed in (2, 3):
        adata = sim.screen(n_cells=16_000, n_genes=100, rng=seed)
        hits = tl.rank_perturbations(fit(adata, n_steps=None)).query("padj < 0.05").index
        is_direct = adata.obs.groupby("target", observed=True)["direct_effect"].first()[hits] != 0
        false, true = false + (~is_direct).sum(), true + is_direct.sum()
    assert false <= 2
    assert true >= 6


def test_predicting_the_training_cells_keeps_the_ranking_out_of_sample(fitted):
    before, after = (tl.rank_perturbations(a)["effect"] for a in (fitted, tl.predict(fitted, fitted, copy=True)))
    np.testing.assert_allclose(after[before.index], before, atol=0.03)
