"""How the files beside this script were made. It runs only against the last commit of format 1, 541a3f6.

Each file holds fitted cells, and in `uns["expected"]` what that commit reported for them.
"""

from pathlib import Path

import numpy as np

from sc_cirrl import get, sim, tl

SCREEN = {"env_key": "target", "holdout": "gene1", "width": 6}
SCM = {"env_key": "env", "response": "y", "holdout": "test"}


def screen(n_genes):
    return sim.screen(n_cells=360, n_genes=n_genes, n_perturbations=7, n_batches=2, density=0.5, control_fraction=0.25)


def logged(adata):
    x = adata.X.toarray()
    adata.X = np.log1p(100 * x / x.sum(1, keepdims=True))
    return adata


def expected(adata, key):
    at_zero = adata.copy()
    tl.set_gamma(at_zero, 0, key=key)
    return {
        "left_out_mse": get.errors(adata, key=key)["left_out_mse"].to_numpy(),
        "risk_bound": get.risk_bound(adata, key=key, level=0.5),
        "upper": get.intervals(adata, key=key)["upper"].to_numpy(),
        "gene_effects": get.gene_effects(adata, key=key)["effect"].to_numpy(),
        "covering_gamma": get.shifts(adata, key=key)["covering_gamma"].to_numpy(),
        "pred_at_gamma_0": at_zero.obs[f"{key}_pred"].to_numpy(),
    }


CASES = {
    "ensemble": (screen(56), SCREEN | {"response": "gene20"}),
    "paper": (screen(12), SCREEN | {"response": "fitness", "objective": "paper", "n_latent": 2, "batch_norm": True}),
    "recovered": (sim.scm(n_cells=250, n_test_cells=20, mixing="relu", rng=3), SCM | {"gamma": 5}),
    "batches": (screen(12), SCREEN | {"response": "fitness", "batch_key": "batch", "depth_key": "depth"}),
    "responses": (logged(screen(12)), SCREEN | {"response": ["gene9", "fitness"]}),
    "embedding": (screen(12), SCREEN | {"response": "gene9", "obsm": "X_true"}),
}

if __name__ == "__main__":
    for name, (adata, arguments) in CASES.items():
        tl.fit(adata, **arguments)
        adata.uns["expected"] = {key: expected(adata, key) for key in get.model(adata).uns}
        adata.write_h5ad(Path(__file__).with_name(f"{name}.h5ad"))
