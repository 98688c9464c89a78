"""Our fits beside the published recipe, the previous release and LightGBM; and the seconds of every call and command.

python benchmarks/speed.py
"""

import os
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
from _calls import after_a_fit, command, draw
from _common import DATA, RELEASED, SCREENS, clocked, isolated, judge, show, tasks, timed
from lightgbm import LGBMRegressor

from sc_cirrl import get, pl, pp, sim, tl

PUBLISHED = {"width": 400, "depth": 2, "batch_norm": True, "skip": False, "learning_rate": 1e-4, "schedule": "constant"}
#: Cells and genes.
SMALL, LARGE = (2000, 200), (40_000, 2000)
FIT = {"env_key": "target", "response": "fitness"}
OPTIONS = ["--env-key", "target", "--overwrite"]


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
    for name, call in (
        ('objective="paper", 3 latents, γ = 10', paper),
        ("default", fit),
        ("default, γ = 10", partial(fit, gamma=10)),
    ):
        runs = [
            (timed(call, rng=seed), get.errors(adata).query("split == 'holdout'")["mse"].mean()) for seed in range(3)
        ]
        rows[name] = dict(zip(("seconds", "held-out MSE"), np.median(runs, axis=0), strict=True))
    table = pd.DataFrame(rows).T
    return table.assign(speedup=table["seconds"].iloc[0] / table["seconds"])


def on_real_screens() -> pd.Series:
    """The median seconds of a fit, over each screen's first three responses."""
    tl.fit(sim.screen(n_cells=500, n_genes=20), env_key="target", response="fitness")  # pays for the imports
    return pd.Series(
        {
            name: np.median(
                [
                    timed(tl.fit, task.train, env_key="env", response=task.response)
                    for task in islice(tasks([name], seed=7, all_folds=False), 3)
                ]
            )
            for name in SCREENS
        }
    )


def on_a_panel(n_responses: int = 50) -> pd.Series:
    """Random Papalexi genes in one fit, beside an untuned LightGBM for each, on one thread and unseen knockouts."""
    adata, rng = SCREENS["Papalexi"].read(), np.random.default_rng(7)
    values, env = adata.to_df(), adata.obs["env"]
    detected = values.gt(0).mean().drop(env.unique(), errors="ignore")  # a knocked-out gene is no fair response
    panel = list(rng.choice(detected.index[detected > 0.2], n_responses, replace=False))
    unseen = rng.permutation(sorted(set(env) - {"control"}))[::3]
    x, y, is_test = values.drop(columns=panel).to_numpy(), values[panel], env.isin(unseen)

    def boosted(response: pd.Series) -> pd.Series:
        model = LGBMRegressor(n_estimators=150, learning_rate=0.07, num_leaves=15, n_jobs=1, verbose=-1)
        return pd.Series(model.fit(x[~is_test], response[~is_test]).predict(x[is_test]), y.index[is_test])

    def mse(predicted: pd.DataFrame) -> pd.Series:
        return ((predicted - y[is_test]) ** 2).groupby(env[is_test]).mean().mean()

    with patch.dict(os.environ, OMP_NUM_THREADS="1"):
        seconds = timed(tl.fit, adata, env_key="env", response=panel, holdout=unseen)
    theirs, their_seconds = clocked(y.apply, boosted)
    ratio = np.exp(np.log(mse(get.predictions(adata)[is_test]) / mse(theirs)).mean())
    return pd.Series({"seconds": seconds, "LightGBM's": their_seconds, "MSE over LightGBM's": ratio})


def small_command(folder: Path) -> float:
    """The best of two, as the first also compiles the source."""
    arguments = ["fit", folder / "a.h5ad", *OPTIONS, "--response", "fitness", "--n-folds", 0, "--out", folder / "out"]
    return min(command(*arguments) for _ in range(2))


def beside_the_release(folder: Path) -> pd.DataFrame:
    """The two take turns, and each keeps its best of three: a shared machine's speed drifts by a third in minutes."""
    rounds = []
    for name in ("now", RELEASED) * 3:
        rounds.append(isolated(on_real_screens, released=name == RELEASED).rename(name))
        rounds[-1]["command"] = isolated(small_command, folder, released=name == RELEASED)
    return pd.DataFrame(rounds).groupby(level=0, sort=False).min().T


def every_call(n_cells: int, n_genes: int, folder: Path) -> pd.Series:
    adata, simulated = clocked(sim.screen, n_cells=n_cells, n_genes=n_genes, density=0.15, rng=1)
    adata.write_h5ad(h5ad := folder / "a.h5ad")
    adata.write_zarr(store := folder / "a.zarr")
    calls = ad.AnnData(obs=adata.obs[[]], obsm={"guides": pd.get_dummies(adata.obs["target"], dtype="float32")})
    seconds = {"sim.screen": simulated, "pp.label_cells": timed(pp.label_cells, calls, guides="guides")}
    seconds["tl.fit, no response"] = timed(tl.fit, adata, env_key="target")
    forms = {
        "dense": ad.AnnData(adata.X.toarray(), obs=adata.obs),
        "backed h5ad": ad.read_h5ad(h5ad, backed="r"),
        "lazy zarr": ad.experimental.read_lazy(store),
        "sparse": adata,
    }
    seconds |= {f"tl.fit, {name}": timed(tl.fit, data, **FIT) for name, data in forms.items()}
    seconds |= after_a_fit(adata, adata.copy()).to_dict()
    table, seconds["tl.compare"] = clocked(tl.compare, adata, **FIT, holdout=[f"gene{i}" for i in range(10)])
    seconds |= {"get.summary": timed(get.summary, table), "get.verdict": timed(get.verdict, table)}
    seconds["pl.compare"] = timed(draw, pl.compare, table)
    out, model = ["--out", folder / "out"], ["--model", folder / "out" / "model.h5ad"]
    commands = {
        "fit, no response": ["fit", h5ad, *OPTIONS],
        "fit --n-folds 0": ["fit", h5ad, *OPTIONS, "--response", "fitness", "--n-folds", 0],
        "predict": ["predict", h5ad, *OPTIONS, *model],
    }
    if (n_cells, n_genes) == SMALL:  # on the larger screen, cross-validation is `tl.compare` once for each fold
        seconds |= {"sim.scm": timed(sim.scm), "tl.cross_validate": timed(tl.cross_validate, adata, **FIT)}
        commands["cross-validate"] = ["cross-validate", h5ad, *OPTIONS, "--response", "fitness"]
        commands["demo"] = ["demo", "--overwrite"]
    return pd.Series(seconds | {f"sc-cirrl {name}": command(*words, *out) for name, words in commands.items()})


def main() -> None:
    show("RPE1, EIF1: medians of 3 seeds", table := against_the_recipe())
    show("Fifty responses", (panel := on_a_panel()).to_frame("").T)
    with TemporaryDirectory() as small, TemporaryDirectory() as large:
        sizes = {SMALL: Path(small), LARGE: Path(large)}
        seconds = {"{:,} × {:,}".format(*size): every_call(*size, folder) for size, folder in sizes.items()}
        show("Seconds of every call, by cells × genes", pd.concat(seconds, axis=1), 2)
        releases = beside_the_release(Path(small))
    speedup = releases[RELEASED] / releases["now"]
    show("Seconds for one response, and for `sc-cirrl fit --n-folds 0`", releases.assign(speedup=speedup).T, 2)
    paper, default = table["speedup"].iloc[1:3]
    judge(
        {
            'objective="paper" 300 times faster than the published settings': paper >= 300,
            "the default 20 times faster than those": default >= 20,
            f"a fit no slower than {RELEASED}'s, over the screens": np.log(speedup.drop("command")).mean() >= 0,
            f"the command twice as fast as {RELEASED}'s": speedup["command"] >= 2,
            "fifty responses 15 times faster than LightGBM": panel["LightGBM's"] >= 15 * panel["seconds"],
            "and at 0.99 of its MSE": panel["MSE over LightGBM's"] <= 0.99,
        }
    )


if __name__ == "__main__":
    main()
