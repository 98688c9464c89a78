"""Redraw Figures 1 to 5 of Sola, Bühlmann and Shen, over several seeds, into docs/figures.

python benchmarks/paper_figures.py
"""

from pathlib import Path
from typing import Any

import anndata as ad
import matplotlib.pyplot as plt
import pandas as pd
from _common import DATA, in_parallel, show

from sc_cirrl import get, pl, sim, tl

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
SEEDS, ETAS, ALPHAS = range(5), [1, 2, 5, 10, 20], [0, 0.001, 0.01, 0.1, 1, 10]
GAMMAS, DATASETS = [0, 0.5, 1, 2, 5, 10, 20, 50], ("simulation", "RPE1")
NEURAL: dict[str, Any] = {"baselines": ["erm", "irm"], "simple_baselines": False}
COLOURS = {"default": "#0072B2", "equation 4": "#D55E00", "erm": "#E69F00", "irm": "#009E73", "oracle": "#222222"}


def dataset(name: str, seed: int) -> tuple[ad.AnnData, dict[str, Any]]:
    """The data, and the arguments of the published method on them."""
    paper = {"objective": "paper", "rng": seed}
    if name == "simulation":
        return sim.scm(rng=seed), paper | {"env_key": "env", "response": "y", "holdout": "test", "n_latent": 2}
    adata = ad.read_h5ad(DATA / "replogle2022_rpe1.h5ad")
    test = list(adata.obs["gene"][adata.obs["split"] == "test"].unique())
    return adata, paper | {"env_key": "gene", "response": "EIF1", "holdout": test, "n_latent": 3}


def save(figure: plt.Figure, name: str) -> None:
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURES / f"{name}.png", dpi=90)


def panels(rows: int = 1) -> tuple[plt.Figure, Any]:
    with plt.rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        return plt.subplots(rows, 2, figsize=(11, 3.8 * rows), layout="constrained")


def rpe1_comparison(seed: int) -> pd.DataFrame:
    adata, arguments = dataset("RPE1", seed)
    return tl.compare(adata, **arguments, **NEURAL, gammas=GAMMAS)


def figure_1() -> pd.DataFrame:
    runs = pd.concat(in_parallel(rpe1_comparison, SEEDS))
    table = runs.groupby(["response", "perturbation", "method", "gamma"], dropna=False)["mse"].mean().reset_index()
    figure, axes = plt.subplots(2, figsize=(9, 7), layout="constrained")
    for ax, paired in zip(axes, (False, True), strict=True):
        pl.compare(table[table["gamma"].isna() | table["gamma"].isin([0, 1, 5, 10, 20])], paired=paired, ax=ax)
    save(figure, "paper_1")
    show(
        "Figure 1: held-out MSE on RPE1",
        table.groupby(["method", "gamma"], dropna=False)["mse"].agg(["mean", "median", "max"]),
    )
    return table


def losses_by_size(case: tuple[str, int]) -> pd.Series:
    adata, arguments = dataset(*case)
    tl.fit(adata, **arguments | {"n_latent": "auto"})
    return adata.uns["cirrl"]["elbow"].set_index("n_latent")["loss"].rename(len(adata.uns["cirrl"]["coef"]))


def figure_2() -> None:
    figure, axes = panels()
    for ax, name in zip(axes, DATASETS, strict=True):
        curves = in_parallel(losses_by_size, [(name, seed) for seed in SEEDS])
        for curve in curves:
            ax.plot(curve / curve.iloc[0], ".-", color=COLOURS["equation 4"], alpha=0.6)
        ax.set(
            title=f"{name}: a line for each seed", xlabel="number of latents", ylabel="equation 4, over its value at 1"
        )
        print(f"Figure 2: sizes chosen on {name}: {[curve.name for curve in curves]}")
    save(figure, "paper_2")


def errors_by_strength(case: tuple[str, int]) -> pd.DataFrame:
    """Each method's MSE at each η, with γ = η, and at η = 10 for each γ."""
    shift, seed = case
    adata = sim.scm(eta=ETAS, test_shift=shift, rng=seed)
    shared = {
        "env_key": "env",
        "response": "y",
        "holdout": [f"test_{eta}" for eta in ETAS],
        "gammas": GAMMAS,
        "rng": seed,
    }
    default = tl.compare(adata, **shared, baselines=["erm", "irm", "oracle"], simple_baselines=False)
    paper = tl.compare(adata, **shared, objective="paper", n_latent=2, simple_baselines=False)
    table = pd.concat(
        [default.replace({"cirrl": "default"}), paper.replace({"cirrl": "equation 4"})], ignore_index=True
    )
    table = table.assign(eta=table["perturbation"].str[5:].astype(int), seed=seed, shift=shift)
    oracle = table.query("method == 'oracle' and gamma == eta").set_index("eta")["mse"]
    return table.assign(over_oracle=table["mse"] / table["eta"].map(oracle))


def draw_methods(ax: plt.Axes, rows: pd.DataFrame, x: str) -> None:
    for method, colour in COLOURS.items():
        by_x = rows[rows["method"] == method].groupby(x)["over_oracle"]
        if len(by_x):
            ax.plot(by_x.median(), ":" if method == "oracle" else ".-", color=colour, label=method)
            ax.fill_between(
                by_x.min().index, by_x.quantile(0.25), by_x.quantile(0.75), color=colour, alpha=0.15, linewidth=0
            )
    ax.set(ylabel="MSE / oracle (median, quartiles)")
    ax.legend(frameon=False)


def figures_3_and_4(rpe1: pd.DataFrame) -> None:
    runs = pd.concat(
        in_parallel(errors_by_strength, [(shift, seed) for shift in ("gaussian", "chi2") for seed in SEEDS])
    )
    matched = runs[(runs["gamma"] == runs["eta"]) | runs["method"].isin(["erm", "irm"])]
    figure, axes = panels()
    for ax, (shift, title) in zip(
        axes, (("gaussian", "Gaussian shifts"), ("chi2", "χ² shifts (misspecified)")), strict=True
    ):
        draw_methods(ax, matched[matched["shift"] == shift], "eta")
        ax.set(title=title, xlabel="shift strength η")
    save(figure, "paper_3")
    show(
        "Figure 3: median MSE over the oracle's",
        matched.pivot_table("over_oracle", ["shift", "method"], "eta", "median"),
        2,
    )

    figure, (left, right) = panels()
    at_ten = runs.query("shift == 'gaussian' and eta == 10").dropna(subset="gamma")
    draw_methods(left, at_ten, "gamma")
    by_gamma = rpe1.query("method == 'cirrl'").groupby("gamma")["mse"]
    for tail in (0, 0.1, 0.25):
        right.fill_between(
            by_gamma.min().index,
            by_gamma.quantile(tail),
            by_gamma.quantile(1 - tail),
            color=COLOURS["equation 4"],
            alpha=0.2,
            linewidth=0,
        )
    right.plot(by_gamma.median(), color=COLOURS["equation 4"], label="median")
    right.plot(by_gamma.mean(), "k--", label="mean")
    right.legend(frameon=False)
    right.set(ylabel="MSE: range, 10% to 90%, quartiles")
    for ax, title in ((left, "simulation at η = 10"), (right, "RPE1, equation 4")):
        ax.set_xscale("symlog", linthresh=1, linscale=0.4)
        ax.set_xticks(GAMMAS, [f"{gamma:g}" for gamma in GAMMAS])
        ax.set(title=title, xlabel="γ", xlim=(0, 50))
    save(figure, "paper_4")
    show(
        "Figure 4: median MSE over the oracle's at η = 10",
        at_ten.pivot_table("over_oracle", "method", "gamma", "median"),
    )


def alpha_run(case: tuple[str, float, int]) -> pd.DataFrame:
    name, alpha, seed = case
    adata, arguments = dataset(name, seed)
    tl.fit(adata, **arguments, alpha=alpha, n_steps=1000)
    tl.set_gamma(adata, min(10, adata.uns["cirrl"]["max_gamma"]))
    mse = get.errors(adata).groupby("split")["mse"].mean()
    return adata.uns["cirrl"]["history"].assign(
        data=name, alpha=alpha, seed=seed, train=mse["train"], test=mse["holdout"]
    )


def figure_5() -> None:
    runs = pd.concat(
        in_parallel(alpha_run, [(name, alpha, seed) for name in DATASETS for alpha in ALPHAS for seed in SEEDS])
    )
    figure, axes = panels(2)
    finals = runs[runs["step"] == 1000].groupby(["data", "alpha"])[["train", "test", "dpa", "prior"]].median()
    for (top, bottom), name in zip(axes.T, DATASETS, strict=True):
        for column, label in (("train", "training perturbations"), ("test", "held out")):
            top.plot([f"{alpha:g}" for alpha in ALPHAS], finals.loc[name, column], "o-", label=label)
        top.set(title=name, xlabel="α", ylabel="median MSE at γ = 10", ylim=(0, 1.15 * finals.loc[name, "test"].max()))
        for alpha, rows in runs[runs["data"] == name].groupby("alpha"):
            bottom.plot(rows.groupby("step")["dpa"].median(), label=f"α = {alpha:g}")
        bottom.set(xlabel="step", ylabel="median L_DPA")
    for ax in axes[:, 0]:
        ax.legend(frameon=False)
    save(figure, "paper_5")
    show("Figure 5: medians after 1,000 steps", finals)


if __name__ == "__main__":
    comparison = figure_1()
    figure_2()
    figures_3_and_4(comparison)
    figure_5()
