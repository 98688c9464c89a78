"""Run pertpy's Mixscape on the screens in a folder. It is a script, as pertpy needs an environment of its own."""

import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pertpy
import scanpy as sc

for path in Path(sys.argv[1]).glob("*.h5ad"):
    adata, mixscape = ad.read_h5ad(path), pertpy.tl.Mixscape()
    sc.pp.pca(adata, n_comps=15)
    # It takes each label on its own, so those that are not scored would only cost time.
    is_needed = ((adata.obs["part"] != "other") | (adata.obs["env"] == "control")).to_numpy()
    needed, escape = adata[is_needed].copy(), np.full(adata.n_obs, np.nan)
    mixscape.perturbation_signature(needed, "env", "control", use_rep="X_pca")
    mixscape.mixscape(needed, "env", "control", layer="X_pert")
    escape[is_needed] = 1 - needed.obs["mixscape_class_p_ko"].to_numpy(float)
    np.save(path.with_suffix(".npy"), escape)
