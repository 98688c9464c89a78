"""How often controls that pose as perturbations are hits, on every real screen.

    python benchmarks/calibration.py [screen ...]

Up to half of a screen's controls are dealt at random into groups of 1 to 300 cells. In further fits their counts
are thinned to a half or a quarter. Responses are drawn at random. `measured` and `predicted` are `tl.effects` with and
without the responses, `unexplained` is `tl.rank_perturbations`, and `map` is `get.perturbations`.
"""

import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import anndata as ad
import numpy as np
import pandas as pd
from _common import DATA, SCREENS, in_parallel, judge, show
from scipy import sparse

import sc_cirrl
from sc_cirrl import get, tl

SIZES, N_RESPONSES, MAX_GROUPS, N_DRAWS = (1, 3, 10, 30, 100, 300), 10, 60, 1
#: These were published as normalised logs or as fluorescence, so they have no counts to thin.
WITHOUT_COUNTS = {"RPE1", "Sachs", "Norman", "McFaline"}


@dataclass(frozen=True)
class Case:
    """One fit: the sizes of its posing groups, and the share of their counts that they keep."""

    screen: str
    sizes: tuple[int, ...]
    depth: float
    seed: int


def posing_screen(case: Case) -> ad.AnnData:
    screen, rng = SCREENS[case.screen], np.random.default_rng([case.seed, *case.sizes])
    adata = ad.read_h5ad(DATA / screen.file)
    adata = adata[adata.obs.eval(screen.query).to_numpy()].copy() if screen.query else adata
    adata.X = np.array(adata.X.toarray() if sparse.issparse(adata.X) else adata.X, np.float32)
    labels = adata.obs[screen.env_key].astype(str).to_numpy(object)
    controls = rng.permutation(np.flatnonzero(labels == screen.control))
    room = len(controls) // 2 // len(case.sizes)
    groups = [
        f"posing{size}_{i}" for size in case.sizes for i in range(min(room // size, MAX_GROUPS)) for _ in range(size)
    ]
    rows = controls[: len(groups)]
    labels[rows] = groups
    adata.obs["label"] = labels
    if case.depth < 1:
        adata.X[rows] = rng.binomial(np.rint(adata.X[rows]).astype(int), case.depth)
        if screen.depth_key:
            adata.obs[screen.depth_key] *= np.where(np.isin(np.arange(len(labels)), rows), case.depth, 1)
    return adata


def tests_of(case: Case) -> pd.DataFrame:
    """A row for each posing group in each table: its number of tests, of p < 0.05 and p < 0.001, and of hits."""
    screen, adata = SCREENS[case.screen], posing_screen(case)
    expressed = adata.var_names[(adata.X > 0).mean(axis=0) > 0.02]
    panel = list(np.random.default_rng(case.seed).choice(expressed, min(N_RESPONSES, adata.n_vars // 3), replace=False))
    transform = "log1p" if case.screen == "Sachs" else "auto"
    settings = {"control": screen.control, "depth_key": screen.depth_key, "transform": transform, "rng": case.seed}
    sc_cirrl.tl.fit(adata, env_key="label", response=panel, **settings)
    tables = {
        "measured": tl.effects(adata),
        "predicted": tl.effects(tl.predict(adata[:, ~adata.var_names.isin(panel)], adata, copy=True)),
        "unexplained": tl.rank_perturbations(adata).reset_index(),
        "map": get.perturbations(adata).obs.reset_index(),
    }
    with suppress(ValueError):  # fluorescence has no fold changes
        changes = tl.fold_changes(adata)
        padj = changes.to_df("padj").rename_axis("perturbation").stack().rename("padj")
        tables["fold changes"] = padj.reset_index().assign(pvalue=np.nan)
    rows = pd.concat(
        {name: table[["perturbation", "pvalue", "padj"]] for name, table in tables.items()}, names=["table"]
    )
    rows = rows[rows["perturbation"].astype(str).str.startswith("posing")].reset_index("table")
    return pd.DataFrame(
        {
            "screen": case.screen,
            "table": rows["table"],
            "depth": case.depth,
            "cells": rows["perturbation"].astype(str).str.extract(r"posing(\d+)", expand=False).astype(int),
            "p < 0.05": (rows["pvalue"] < 0.05).where(rows["pvalue"].notna()).astype(float),
            "hits": (rows["padj"] < 0.05).astype(float),
        }
    )


if __name__ == "__main__":
    cases = [
        Case(name, sizes, depth, seed)
        for name, sizes, depth, seed in product(
            sys.argv[1:] or SCREENS, (SIZES[:4], SIZES[4:5], SIZES[5:]), (1, 0.5, 0.25), range(N_DRAWS)
        )
        if depth == 1 or name not in WITHOUT_COUNTS
    ]
    rows = pd.concat(in_parallel(tests_of, cases), ignore_index=True)
    hits, small = (100 * rows.pivot_table(name, ["table", "depth"], "cells") for name in ("hits", "p < 0.05"))
    show("Hits at 5%, in percent of the posing rows, by cells in a group", hits, 1)
    show("p < 0.05, in percent of those tested", small, 1)
    by_screen = 100 * rows.pivot_table("hits", ["table", "depth"], "screen")
    show("Hits by screen", by_screen, 1)
    overall = rows.groupby(["table", "depth"])[["hits", "p < 0.05"]].mean()
    judge(
        {
            "at most 1% of posing rows are hits, in every table and at each depth": overall["hits"].max() <= 0.01,
            "at most 7% have p < 0.05": overall["p < 0.05"].max() <= 0.07,
        }
    )
