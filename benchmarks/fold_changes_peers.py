"""The peers of fold_changes.py that need an environment of their own: `pip install perturbvi illico statsmodels`.

    python fold_changes_peers.py {perturbvi,illico} CELLS.h5ad

The result goes to CELLS.npy.
"""

import sys
import time
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd


def perturbvi(cells: ad.AnnData) -> np.ndarray:
    """Perturbations × genes: the change in counts over depth, through ten sparse factors. Nothing is tuned."""
    from perturbvi import infer

    x = cells.to_df().div(cells.obs["depth"], axis=0).to_numpy(float)
    guides = pd.get_dummies(cells.obs["label"]).to_numpy(float)
    sizes = {"z_dim": min(10, cells.n_vars // 2), "l_dim": min(50, cells.n_vars)}
    fit = infer(x, guides, **sizes, tau=1.0, standardize=True, max_iter=200, tol=0.01, verbose=False)
    means = np.asarray(fit.params.mean_beta * fit.params.p_hat.T @ fit.W) * x.std(axis=0)
    return means[1:] - means[0]


def illico(cells: ad.AnnData) -> float:
    """The seconds for Wilcoxon's tests of normalised logs on two threads, without those for compiling."""
    from illico import asymptotic_wilcoxon

    cells.X.data = np.log1p(cells.X.data / cells.obs["depth"].to_numpy(np.float32).repeat(np.diff(cells.X.indptr)))
    settings = {"is_log1p": True, "group_keys": "label", "reference": "control", "n_threads": 2}
    asymptotic_wilcoxon(cells[:2000].copy(), **settings)
    start = time.perf_counter()
    asymptotic_wilcoxon(cells, **settings)
    return time.perf_counter() - start


if __name__ == "__main__":
    peer, path = {"perturbvi": perturbvi, "illico": illico}[sys.argv[1]], Path(sys.argv[2])
    np.save(path.with_suffix(".npy"), peer(ad.read_h5ad(path)))
