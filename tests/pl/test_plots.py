import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scanpy as sc
from helpers import QUICK, fit, relabel
from matplotlib.text import Text

from sc_cirrl import get, pl, sim, tl

OF_A_MODEL = [name for name in pl.__all__ if name not in ("compare", "effects", "fold_changes")]
ODD = [r"$\nonsense{$", "_first", "<b>"]


def texts(ax):
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)
    return " ".join(text.get_text() for text in ax.findobj(Text))


@pytest.fixture(scope="module")
def odd(original):
    adata = relabel(original.copy(), {f"gene{i}": label for i, label in enumerate(ODD)})
    adata.var_names = [f"${name}^^$" for name in adata.var_names]
    adata.obs[ODD[0]] = adata.obs["fitness"]
    return fit(adata, response=ODD[0], holdout=ODD)


@pytest.mark.parametrize("name", OF_A_MODEL)
def test_every_plot_draws_on_given_axes_and_keeps_text_as_text(odd, name):
    figure, ax = plt.subplots()
    assert getattr(pl, name)(odd, ax=ax) is ax
    assert getattr(pl, name)(odd[::2], return_fig=True) not in (figure, None)
    assert ax.has_data()
    assert texts(ax)


def test_labels_appear_as_stored(odd):
    for ax in (pl.ood_mse(odd), pl.latents(odd, groups=ODD), pl.rank_perturbations(odd)):
        assert all(label in texts(ax) for label in ODD)
    assert ODD[0] in texts(pl.compare(tl.compare(odd, **QUICK, holdout=ODD[0])))


def test_ood_mse_marks_the_worst_held_out_perturbation(fitted):
    worst = get.errors(fitted).query("split == 'holdout'")["mse"]
    mark = next(line for line in pl.ood_mse(fitted).lines if line.get_label().startswith("worst"))
    assert worst.idxmax() in mark.get_label()
    assert mark.get_ydata()[0] == worst.max()


def test_ood_mse_draws_the_controls_as_left_out(fitted):
    line = next(line for line in pl.ood_mse(fitted).lines if line.get_label().startswith("controls"))
    assert line.get_ydata()[0] == get.errors(fitted).loc["non-targeting", "left_out_mse"]


def test_ood_mse_stays_compact_with_2000_perturbations():
    adata = fit(sim.screen(n_cells=24_000, n_genes=20, n_perturbations=2000), holdout=[f"gene{i}" for i in range(100)])
    ax = pl.ood_mse(adata)
    assert sum(bool(text.get_text()) for text in ax.findobj(Text)) < 100
    assert ax.figure.get_figwidth() <= 12


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("by_gamma", [False, True])
def test_compare(comparison, paired, by_gamma):
    ax = pl.compare(comparison if by_gamma else comparison[comparison["gamma"].isna()], paired=paired)
    assert "ridge" in texts(ax)
    assert (ax.get_xlabel() == "γ") == by_gamma


def test_the_gamma_plot_draws_the_mean_of_the_path(fitted):
    mean = get.gamma_path(fitted).query("split == 'holdout'").groupby("gamma")["mse"].mean()
    line = next(line for line in pl.gamma_path(fitted).lines if line.get_label() == "mean")
    np.testing.assert_allclose(line.get_xydata(), mean.reset_index())


@pytest.mark.parametrize("plot", [pl.gamma_path, pl.gene_paths])
def test_a_gamma_is_marked_as_in_use_only_if_it_is(fitted, plot):
    assert not get.responses(fitted)["uses_gamma"].any()
    assert "γ = 1 (no γ is in use)" in texts(plot(fitted))
    tl.set_gamma(pooled := fitted.copy(), 1)
    assert "γ in use (1)" in texts(plot(pooled))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore::DeprecationWarning")
def test_scanpy_draws_the_latents(fitted):
    assert len(sc.pl.embedding(fitted, "cirrl", color="cirrl_pred", show=False).collections[0].get_offsets()) == 1500
