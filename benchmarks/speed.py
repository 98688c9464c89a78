"""Our fits beside the published recipe, and through each interface.

python benchmarks/speed.py
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import numpy as np
import pandas as pd
from _common import DATA, judge, show, timed

from sc_cirrl import get, sim, tl

PUBLISHED = {"width": 400, "depth": 2, "batch_norm": True, "skip": False, "learning_rate": 1e-4, "schedule": "constant"}


def against_the_recipe() -> pd.DataFrame:
    """The recipe's 1,000 full-batch epochs are extrapolated from 5 and 15."""
    adata = ad.read_h5ad(DATA / "replogle2022_rpe1.h5ad")
    fit = partial(
        tl.fit, adata, env_key="gene", response="EIF1", holdout=adata.obs["gene"][adata.obs["split"] == "test"].unique()
    )
    paper = partial(fit, objective="paper", n_latent=3, gamma=10)
    paper(n_steps=1)  # imports torch
    short, long = (timed(paper, **PUBLISHED, batch_size=adata.n_obs, n_steps=n, gamma=1) for n in (5, 15))
    rows = {"published settings": {"seconds": short + 995 * (long - short) / 10}}
    for name, call in (('objective="paper", 3 latents, γ = 10', paper), ("default", fit)):
        runs = [
            (
                timed(call, rng=seed),
                get.errors(adata).query("split == 'holdout'")["mse"].mean(),
                adata.uns["cirrl"]["history"]["dpa"].iloc[-1],
            )
            for seed in range(5)
        ]
        rows[name] = dict(zip(("seconds", "held-out MSE", "L_DPA"), np.median(runs, axis=0), strict=True))
    table = pd.DataFrame(rows).T
    return table.assign(speedup=table["seconds"].iloc[0] / table["seconds"])


def by_interface(n_cells: int, n_genes: int, folder: Path) -> dict[str, float]:
    adata, h5ad, store = (
        sim.screen(n_cells=n_cells, n_genes=n_genes, density=0.15, rng=1),
        folder / "a.h5ad",
        folder / "a.zarr",
    )
    adata.write_h5ad(h5ad)
    adata.write_zarr(store)
    forms = {
        "sparse": adata,
        "dense": ad.AnnData(adata.X.toarray(), obs=adata.obs),
        "backed h5ad": ad.read_h5ad(h5ad, backed="r"),
        "lazy zarr": ad.experimental.read_lazy(store),
    }
    seconds = {
        f"fit, {name}": timed(tl.fit, data, env_key="target", response="fitness") for name, data in forms.items()
    }
    seconds["predict, sparse"] = timed(tl.predict, adata, adata)
    command = [
        Path(sys.executable).with_name("sc-cirrl"),
        "fit",
        h5ad,
        "--env-key",
        "target",
        "--response",
        "fitness",
        "--n-folds",
        "0",
    ]
    return seconds | {
        "sc-cirrl fit, with report": timed(
            subprocess.run, [*command, "--out", folder / "out"], check=True, capture_output=True
        )
    }


def main() -> None:
    show("RPE1, EIF1: medians of 5 seeds", table := against_the_recipe())
    seconds = {}
    for size in ((2000, 200), (50_000, 3000)):
        with TemporaryDirectory() as folder:
            seconds["{:,} × {:,}".format(*size)] = by_interface(*size, Path(folder))
    show("Seconds by interface", pd.DataFrame(seconds), 2)
    paper, default = table["speedup"].iloc[1:]
    judge({'objective="paper" 300 times faster': paper >= 300, "the default 20 times faster": default >= 20})


if __name__ == "__main__":
    main()
