"""Time and memory on screens too large for memory. Needs 10 GB in the folder given, where the files are kept.

python benchmarks/scale.py FOLDER
"""

import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from _common import judge, show, timed
from scipy import sparse

from sc_cirrl import get, pl, sim, tl

SIZES = [(100_000, 200), (100_000, 2000), (300_000, 2000), (1_000_000, 2000), (1_000_000, 10_000)]
TARGET, MEDIUM = SIZES[3], SIZES[2]
HOLDOUT = [f"gene{i}" for i in range(0, 200, 2)]
FIT: dict[str, Any] = {"env_key": "target", "response": "fitness", "holdout": HOLDOUT}


def isolated(function: Callable[..., Any], *arguments: object) -> Any:
    """Run in a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def held_out_mse(adata: ad.AnnData) -> float:
    return get.errors(adata).loc[HOLDOUT, "mse"].mean()


def simulate(path: Path, n_cells: int, n_perturbations: int) -> None:
    if not path.exists():
        sim.screen(n_cells=n_cells, n_genes=5000, n_perturbations=n_perturbations, density=0.1, path=path)


def read_pass(adata: ad.AnnData) -> None:
    for _ in adata.chunked_X(10_000):
        pass


def fit(path: Path, max_cells: int = 100_000) -> dict[str, float]:
    adata = ad.read_h5ad(path, backed="r")
    read_pass(adata)  # fills the page cache, for the timed pass and the fit alike
    row = {"read pass (s)": timed(read_pass, adata), "fit (s)": timed(tl.fit, adata, **FIT, max_cells=max_cells)}
    return row | {"peak (GB)": peak_gb(), "held-out MSE": held_out_mse(adata)}


def afterwards(path: Path) -> dict[str, float]:
    adata, new = (ad.read_h5ad(path, backed="r") for _ in range(2))
    tl.fit(adata, **FIT)
    calls: dict[str, Callable[..., object]] = {
        "tl.predict": partial(tl.predict, new),
        "tl.adapt": partial(tl.adapt, new, env_key="target", labelled=np.arange(new.n_obs) % 50 == 0),
        "tl.set_gamma": partial(tl.set_gamma, gamma="auto"),
        "tl.rank_perturbations": tl.rank_perturbations,
    }
    calls |= {f"get.{name}": getattr(get, name) for name in get.__all__ if name not in ("summary", "verdict")}
    for name in sorted(set(pl.__all__) - {"compare"}):
        calls[f"pl.{name}"] = lambda adata, name=name: getattr(pl, name)(adata, return_fig=True).canvas.draw()
    return {name: timed(call, adata) for name, call in calls.items()}


def peer(path: Path, name: str) -> dict[str, float]:
    """Load, normalise, fit and predict, as a user of that library would."""
    from lightgbm import LGBMRegressor
    from sklearn.linear_model import Ridge

    row = {}

    def run() -> None:
        adata = ad.read_h5ad(path)
        x = (sparse.diags(np.float32(adata.obs["depth"].median() / adata.obs["depth"])) @ adata.X).log1p()
        y, is_held = adata.obs["fitness"], adata.obs["target"].isin(HOLDOUT).to_numpy()
        model = Ridge(1000) if name == "ridge" else LGBMRegressor(n_estimators=300, num_leaves=15, verbose=-1)
        errors = (model.fit(x[~is_held], y[~is_held]).predict(x) - y) ** 2
        row["held-out MSE"] = errors.groupby(adata.obs["target"], observed=True).mean()[HOLDOUT].mean()

    return {"fit (s)": timed(run), "peak (GB)": peak_gb()} | row


def main() -> None:
    paths = {size: Path(sys.argv[1], "screen_{}_{}.h5ad".format(*size)) for size in SIZES}
    for size, path in paths.items():
        isolated(simulate, path, *size)
    rows = pd.DataFrame({size: isolated(fit, path) for size, path in paths.items()}).T
    show("A default fit of a backed file, by (cells, perturbations)", rows)
    peers = {"sc_cirrl": rows.loc[MEDIUM], "sc_cirrl, trained on all cells": isolated(fit, paths[MEDIUM], 10**7)}
    peers |= {name: isolated(peer, paths[MEDIUM], name) for name in ("ridge", "LightGBM")}
    table = pd.DataFrame(peers).T.drop(columns="read pass (s)")
    show(f"Beside peers that need the matrix in memory, at {MEDIUM}", table)
    show(
        f"Seconds after a fit, at {SIZES[-1]}",
        pd.Series(isolated(afterwards, paths[SIZES[-1]]), name="s").to_frame(),
        2,
    )
    target, growth = rows.loc[TARGET], rows[["fit (s)", "peak (GB)"]]
    judge(
        {
            "peak memory under 3 GB": target["peak (GB)"] < 3,
            "a fit within 4 read passes and 60 s": target["fit (s)"] < 4 * target["read pass (s)"] + 60,
            "at most linear in cells": (growth.loc[TARGET] < 10 * growth.loc[SIZES[1]]).all(),
            "at most linear in perturbations": (growth.loc[SIZES[-1]] < 5 * growth.loc[TARGET]).all(),
            "the sample costs under 1% in MSE": table["held-out MSE"].iloc[0] < 1.01 * table["held-out MSE"].iloc[1],
        }
    )


if __name__ == "__main__":
    main()
