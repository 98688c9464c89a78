"""Our fits beside the published recipe, the previous release and LightGBM, and through each interface.

python benchmarks/speed.py
"""

import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import numpy as np
import pandas as pd
from _common import DATA, SCREENS, clocked, isolated, judge, show, tasks, timed
from lightgbm import LGBMRegressor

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
    for name, call in (
        ('objective="paper", 3 latents, γ = 10', paper),
        ("default", fit),
        ("default, γ = 10", partial(fit, gamma=10)),
    ):
        runs = [
            (timed(call, rng=seed), get.errors(adata).query("split == 'holdout'")["mse"].mean()) for seed in range(5)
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
    """Random Papalexi genes in one fit, beside an untuned LightGBM for each. A third of the knockouts are unseen."""
    adata, rng = SCREENS["Papalexi"].read(), np.random.default_rng(7)
    values, env = adata.to_df(), adata.obs["env"]
    detected = values.gt(0).mean().drop(env.unique(), errors="ignore")  # a knocked-out gene is no fair response
    panel = list(rng.choice(detected.index[detected > 0.2], n_responses, replace=False))
    unseen = rng.permutation(sorted(set(env) - {"control"}))[::3]
    x, y, is_test = values.drop(columns=panel).to_numpy(), values[panel], env.isin(unseen)

    def boosted(response: pd.Series) -> pd.Series:
        model = LGBMRegressor(n_estimators=150, learning_rate=0.07, num_leaves=15, verbose=-1)
        return pd.Series(model.fit(x[~is_test], response[~is_test]).predict(x[is_test]), y.index[is_test])

    def mse(predicted: pd.DataFrame) -> pd.Series:
        return ((predicted - y[is_test]) ** 2).groupby(env[is_test]).mean().mean()

    seconds = timed(tl.fit, adata, env_key="env", response=panel, holdout=unseen)
    theirs, their_seconds = clocked(y.apply, boosted)
    ratio = np.exp(np.log(mse(get.predictions(adata)[is_test]) / mse(theirs)).mean())
    return pd.Series({"seconds": seconds, "LightGBM's": their_seconds, "MSE over LightGBM's": ratio})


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
    command = [Path(sys.executable).with_name("sc-cirrl"), "fit", h5ad, "--out", folder / "out", "--n-folds", "0"]
    command += ["--env-key", "target", "--response", "fitness"]
    return seconds | {"sc-cirrl fit, with report": timed(subprocess.run, command, check=True, capture_output=True)}


def main() -> None:
    show("RPE1, EIF1: medians of 5 seeds", table := against_the_recipe())
    releases = pd.DataFrame({"now": isolated(on_real_screens), "0.1.0": isolated(on_real_screens, released=True)})
    speedup = releases["0.1.0"] / releases["now"]
    show("Seconds for one response", releases.assign(speedup=speedup).T, 2)
    show("Fifty responses", (panel := on_a_panel()).to_frame("").T)
    seconds = {}
    for size in ((2000, 200), (50_000, 3000)):
        with TemporaryDirectory() as folder:
            seconds["{:,} × {:,}".format(*size)] = by_interface(*size, Path(folder))
    show("Seconds by interface", pd.DataFrame(seconds), 2)
    paper, default = table["speedup"].iloc[1:3]
    judge(
        {
            'objective="paper" 300 times faster': paper >= 300,
            "the default 20 times faster": default >= 20,
            "1.5 times faster than 0.1.0 on every screen": speedup.min() >= 1.5,
            "fifty responses 3 times faster than LightGBM": panel["LightGBM's"] >= 3 * panel["seconds"],
        }
    )


if __name__ == "__main__":
    main()
