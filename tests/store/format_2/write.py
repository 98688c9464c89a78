"""How the files beside this script were made. It runs only against the last commit of format 2, 874fccd.

Each file holds cells with a model, and in `uns["expected"]` what that commit reported for them. `uns["new"]` marks the
files that `predict` or `adapt` wrote.
"""

from pathlib import Path

import numpy as np

from sc_cirrl import get, sim, tl

SCREEN = {"env_key": "target", "holdout": "gene1", "width": 6}


def screen(n_genes, n_cells=360):
    return sim.screen(
        n_cells=n_cells,
        n_genes=n_genes,
        n_perturbations=7,
        n_batches=2,
        n_proteins=2,
        density=0.5,
        control_fraction=0.25,
    )


def normalised(adata):
    x = adata.X.toarray()
    adata.X = np.log1p(100 * x / x.sum(1, keepdims=True))
    return adata


def scaled(adata):
    x = normalised(adata).X
    adata.X = (x - x.mean(0)) / x.std(0)
    return adata


def with_gaps(adata):
    adata.obsm["protein"] = np.rint(10 * np.exp(adata.obsm["protein"]))
    adata.obsm["protein"].iloc[::7, 0] = np.nan
    return adata


def fitted(adata, **arguments):
    return tl.fit(adata, **arguments, copy=True)


def applied(function, **arguments):
    adata = screen(20, 720)
    train, new = fitted(adata[:360].copy(), **SCREEN, response="fitness", batch_key="batch"), adata[360:].copy()
    new.obs["label"] = new.obs.pop("target")
    new.obs["few"] = np.arange(new.n_obs) % 9 == 0
    new.obs["batch"] = new.obs["batch"].cat.rename_categories({"batch2": "other"})
    new = function(new[:, :-1].copy(), train, env_key="label", **arguments, copy=True)
    new.uns["new"] = True
    return new


def expected(adata):
    model, latents = adata.uns["cirrl"], get.perturbations(adata)
    tables = {"map": latents.X, "distance": latents.obs["distance"].to_numpy()}
    tables["gene_effects"] = get.gene_effects(adata).iloc[:, 0].to_numpy()
    if not len(model["responses"]):
        return tables
    tables |= {name: np.asarray(model[name]) for name in ("coef", "score_coef", "intercept", "worst_case_risk")}
    tables |= {name: get.errors(adata)[name].to_numpy() for name in ("mse", "left_out_mse")}
    tables |= {name: get.responses(adata, level=0.5)[name].to_numpy() for name in ("gain", "risk_bound")}
    tables["upper"] = get.intervals(adata)["upper"].to_numpy()
    tables["covering_gamma"] = get.shifts(adata)["covering_gamma"].to_numpy()
    if model["adapted"]:
        return tables
    effects = tl.effects(adata).sort_values(["response", "perturbation"])
    tables |= {name: effects[name].to_numpy() for name in ("effect", "effect_high", "predicted", "observed")}
    tables["gamma_path"] = get.gamma_path(adata, gammas=[0, 0.5, 1])["mse"].to_numpy()
    tl.set_gamma(at_zero := adata.copy(), 0)
    return tables | {"pred_at_gamma_0": get.predictions(at_zero).to_numpy()}


def cases():
    scm = sim.scm(n_cells=250, n_test_cells=20, mixing="relu", rng=3)
    panel = {"response": ["gene3", "fitness", "protein"], "batch_key": "batch", "depth_key": "depth"}
    return {
        "autoencoder": fitted(screen(56), **SCREEN, response="gene20"),
        "paper": fitted(screen(12), **SCREEN, response="fitness", objective="paper", n_latent=2, batch_norm=True),
        "recovered": fitted(scm, env_key="env", response="y", holdout="test", gamma=4.5),
        "panel": fitted(with_gaps(screen(16)), **SCREEN | {"env_key": "guide"}, target_key="target", **panel),
        "no_response": fitted(screen(24), env_key="target"),
        "normalised": fitted(normalised(screen(24)), **SCREEN, response="gene9"),
        "scaled": fitted(scaled(screen(40)), **SCREEN, response="gene9"),
        "embedding": fitted(screen(12), **SCREEN, response="gene9", obsm="X_true"),
        "predicted": applied(tl.predict),
        "adapted": applied(tl.adapt, labelled="few"),
    }


if __name__ == "__main__":
    for name, adata in cases().items():
        adata.uns["expected"] = expected(adata)
        adata.write_h5ad(Path(__file__).with_name(f"{name}.h5ad"))
