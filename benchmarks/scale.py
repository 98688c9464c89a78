"""Time and memory on screens too large for memory. Needs 6 GB in the folder given, where the files are kept.

python benchmarks/scale.py FOLDER
"""

import sys
from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from _common import isolated, judge, peak_gb, show, timed
from scipy import sparse

from sc_cirrl import get, pl, sim, tl

#: Cells and perturbations.
SMALL, MANY_PERTURBATIONS, LARGE = (100_000, 200), (100_000, 2000), (1_000_000, 2000)
N_PROTEINS = 200
HOLDOUT = [f"gene{i}" for i in range(0, 200, 2)]
FIT: dict[str, Any] = {"env_key": "target", "holdout": HOLDOUT}


def held_out_mse(adata: ad.AnnData) -> float:
    return get.errors(adata).loc[HOLDOUT, "mse"].mean()


def simulate(path: Path, n_cells: int, n_perturbations: int) -> None:
    panel = {"n_proteins": N_PROTEINS} if (n_cells, n_perturbations) == SMALL else {}
    if not path.exists():
        sim.screen(n_cells=n_cells, n_genes=5000, n_perturbations=n_perturbations, density=0.1, path=path, **panel)


def read_pass(adata: ad.AnnData) -> None:
    for _ in adata.chunked_X(10_000):
        pass


def fit(path: Path, response: str = "fitness") -> dict[str, float]:
    adata = ad.read_h5ad(path, backed="r")
    read_pass(adata)  # fills the page cache, for the timed pass and the fit alike
    row = {"read pass (s)": timed(read_pass, adata), "fit (s)": timed(tl.fit, adata, **FIT, response=response)}
    return row | {"peak (GB)": peak_gb(), "held-out MSE": held_out_mse(adata) if response == "fitness" else np.nan}


def afterwards(path: Path, response: str) -> pd.Series:
    """The seconds of every other call."""
    adata, new = (ad.read_h5ad(path, backed="r") for _ in range(2))
    tl.fit(adata, **FIT, response=response)
    calls: dict[str, Callable[..., object]] = {
        "tl.predict": partial(tl.predict, new),
        "tl.adapt": partial(tl.adapt, new, env_key="target", labelled=np.arange(new.n_obs) % 50 == 0),
        "tl.set_gamma": partial(tl.set_gamma, gamma="auto"),
        "tl.effects": tl.effects,
        "tl.rank_perturbations": tl.rank_perturbations,
    }
    one = {"response": get.predictions(adata).columns[0]}
    for name in sorted(set(get.__all__) - {"summary", "verdict"}):
        calls[f"get.{name}"] = partial(getattr(get, name), **one if name == "risk_bound" else {})
    for name in sorted(set(pl.__all__) - {"compare", "effects"}):
        plot = getattr(pl, name)
        calls[f"pl.{name}"] = partial(draw, plot, **one if "response" in signature(plot).parameters else {})
    return pd.Series({name: timed(call, adata) for name, call in calls.items()})


def draw(plot: Callable[..., Any], adata: ad.AnnData, **arguments: str) -> None:
    plot(adata, **arguments, return_fig=True).canvas.draw()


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
    paths = {size: Path(sys.argv[1], "screen_{}_{}.h5ad".format(*size)) for size in (SMALL, MANY_PERTURBATIONS, LARGE)}
    for size, path in paths.items():
        isolated(simulate, path, *size)
    rows = {size: isolated(fit, path) for size, path in paths.items()}
    panel, released = isolated(fit, paths[SMALL], "protein"), isolated(fit, paths[LARGE], released=True)
    table = {str(size): row for size, row in rows.items()}
    table |= {f"{SMALL}, {N_PROTEINS} responses": panel, f"{LARGE}, version 0.1.0": released}
    table |= {f"{SMALL}, {name} in memory": isolated(peer, paths[SMALL], name) for name in ("ridge", "LightGBM")}
    show("A default fit of a backed file, by (cells, perturbations)", pd.DataFrame(table).T)
    cases = {str(LARGE): (paths[LARGE], "fitness"), f"{SMALL}, {N_PROTEINS} responses": (paths[SMALL], "protein")}
    show("Seconds after a fit", pd.DataFrame({name: isolated(afterwards, *case) for name, case in cases.items()}), 2)
    judge(
        {
            "peak memory under 3 GB": max(rows[LARGE]["peak (GB)"], panel["peak (GB)"]) < 3,
            "a million cells twice as fast as 0.1.0": 2 * rows[LARGE]["fit (s)"] <= released["fit (s)"],
            f"{N_PROTEINS} responses in 3 times the time of one": panel["fit (s)"] <= 3 * rows[SMALL]["fit (s)"],
            "at most linear in cells": rows[LARGE]["fit (s)"] < 10 * rows[MANY_PERTURBATIONS]["fit (s)"],
            "at most linear in perturbations": rows[MANY_PERTURBATIONS]["fit (s)"] < 10 * rows[SMALL]["fit (s)"],
        }
    )


if __name__ == "__main__":
    main()
