"""Time and memory on screens too large for memory. The files, 6 GB, are made in the folder given and then reused.

python benchmarks/scale.py FOLDER [--peers]
"""

import resource
import sys
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from _calls import after_a_fit, command, draw
from _common import RELEASED, isolated, judge, peak_gb, show, timed
from scipy import sparse

from sc_cirrl import get, pl, sim, tl

#: Cells, genes and perturbations.
SMALL, LARGE, MANY_PERTURBATIONS = (100_000, 5000, 200), (1_000_000, 5000, 2000), (200_000, 1000, 10_000)
N_PROTEINS, N_TURNS = 200, 5
HOLDOUT = [f"gene{i}" for i in range(0, 200, 2)]
FIT: dict[str, Any] = {"env_key": "target", "holdout": HOLDOUT}


def held_out_mse(adata: ad.AnnData) -> float:
    return get.errors(adata).loc[HOLDOUT, "mse"].mean()


def simulate(path: Path, size: tuple[int, int, int]) -> None:
    settings = dict(zip(("n_cells", "n_genes", "n_perturbations"), size, strict=True))
    if not path.exists():
        sim.screen(**settings, n_proteins=N_PROTEINS * (size == SMALL), density=0.1, path=path)


def read_pass(adata: ad.AnnData) -> None:
    for _ in adata.chunked_X(10_000):
        pass


def fit(path: Path, response: str = "fitness", goes_on: bool = False) -> tuple[dict[str, float], pd.Series | None]:
    """The fit's figures and, if asked, the seconds of every later call."""
    adata, new = (ad.read_h5ad(path, backed="r") for _ in range(2))
    read_pass(adata)  # fills the page cache, for the timed pass and the fit alike
    row = {"read pass (s)": timed(read_pass, adata), "fit (s)": timed(tl.fit, adata, **FIT, response=response)}
    row |= {"peak (GB)": peak_gb(), "held-out MSE": held_out_mse(adata) if response == "fitness" else np.nan}
    return row, after_a_fit(adata, new) if goes_on else None


def beside_the_release(path: Path) -> tuple[pd.Series, pd.Series]:
    """Our median figures and the previous release's. They take turns, as a shared machine's speed drifts."""
    turns = [[isolated(fit, path, released=is_old)[0] for is_old in (False, True)] for _ in range(N_TURNS)]
    ours, theirs = map(pd.DataFrame, zip(*turns, strict=True))
    print("Times as fast, in each turn:", (theirs["fit (s)"] / ours["fit (s)"]).round(2).tolist())
    return ours.median(), theirs.median()


def many_perturbations(path: Path) -> pd.Series:
    tl.fit(adata := ad.read_h5ad(path, backed="r"), env_key="target")
    row = {"pl.perturbations (s)": timed(draw, pl.perturbations, adata), "peak with the fit (GB)": peak_gb()}
    row["sc-cirrl fit (s)"] = command("fit", path, "--env-key", "target", "--out", path.parent / "out", "--overwrite")
    return pd.Series(row | {"its peak (GB)": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6})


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
    sizes = (SMALL, LARGE, MANY_PERTURBATIONS)
    paths = {size: Path(sys.argv[1], "screen_{}_{}_{}.h5ad".format(*size)) for size in sizes}
    for size, path in paths.items():
        isolated(simulate, path, size)
    small, after_large = isolated(fit, paths[SMALL])[0], isolated(fit, paths[LARGE], "fitness", True)[1]
    large, released = beside_the_release(paths[LARGE])
    panel, after_panel = isolated(fit, paths[SMALL], "protein", True)
    panel_name = f"{SMALL}, {N_PROTEINS} responses"
    table = {str(SMALL): small, panel_name: panel, str(LARGE): dict(large), f"{LARGE}, {RELEASED}": dict(released)}
    for name in ("ridge", "LightGBM") if "--peers" in sys.argv else ():
        table[f"{SMALL}, {name} in memory"] = isolated(peer, paths[SMALL], name)
    show("A default fit of a backed file, by (cells, genes, perturbations)", pd.DataFrame(table).T)
    show("Seconds after a fit", pd.DataFrame({str(LARGE): after_large, panel_name: after_panel}), 2)
    many = isolated(many_perturbations, paths[MANY_PERTURBATIONS])
    show("Without a response", many.to_frame(str(MANY_PERTURBATIONS)).T, 1)
    peaks = [large["peak (GB)"], panel["peak (GB)"], *many.filter(like="GB")]
    with_panel = after_panel / after_panel["tl.predict"]
    judge(
        {
            "peak memory under 3 GB": max(peaks) < 3,
            f"a million cells 1.5 times faster than {RELEASED}": 1.5 * large["fit (s)"] <= released["fit (s)"],
            "and at most 1% less accurate": large["held-out MSE"] <= 1.01 * released["held-out MSE"],
            "at most linear in cells": large["fit (s)"] < 10 * small["fit (s)"],
            f"{N_PROTEINS} responses in 3 times the time of one": panel["fit (s)"] <= 3 * small["fit (s)"],
            "their effects no slower than predict": with_panel["tl.effects"] <= 1,
            "adapt, beyond the prediction that it makes, no slower than predict": with_panel["tl.adapt"] <= 2,
        }
    )


if __name__ == "__main__":
    main()
