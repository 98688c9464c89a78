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
    mixscape.perturbation_signature(adata, "env", "control", use_rep="X_pca")
    mixscape.mixscape(adata, labels="env", control="control", layer="X_pert")
    np.save(path.with_suffix(".npy"), 1 - adata.obs["mixscape_class_p_ko"].to_numpy(float))
