"""Can `tl.escapes` find real controls that were hidden among a perturbation's cells? Beside pertpy's Mixscape.

python benchmarks/escapes.py [--mixscape PYTHON]

PYTHON is the interpreter of another environment, with pertpy==1.0.3, filelock, statsmodels<0.15 and scikit-learn<1.7.
"""

import argparse
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import numpy as np
import pandas as pd
from _common import SCREENS, judge, show
from sklearn.metrics import roc_auc_score

from sc_cirrl import tl

NAMES, N_STRONGEST, SEED = ["Papalexi", "Ishikawa", "Frangieh", "Norman"], 6, 7


def with_hidden_controls(name: str) -> ad.AnnData:
    """Half the controls are dealt to the strongest perturbations, as at most a third of each; a twelfth pose alone."""
    adata, rng = SCREENS[name].read(), np.random.default_rng(SEED)
    env = adata.obs["env"].to_numpy(object, copy=True)
    groups = (adata.to_df() / (adata.X.std(axis=0) + 0.05)).groupby(env)
    shifts = (groups.mean() - groups.mean().loc["control"]).drop("control")
    for label in shifts.index:
        shifts.loc[label, shifts.columns.isin(label.split("+"))] = 0
    strongest = ((shifts**2).mean(axis=1) - 1 / groups.size()).nlargest(N_STRONGEST).index

    part = np.where(np.isin(env, strongest), "own", "other").astype(object)
    posing, *dealt = np.array_split(rng.permutation(np.flatnonzero(env == "control")), 2 * N_STRONGEST)
    for label, rows in zip(strongest, dealt, strict=False):
        rows = rows[: (env == label).sum() // 2]
        env[rows], part[rows] = label, "hidden"
    env[posing] = part[posing] = "posing"
    obs = pd.DataFrame({"env": pd.Categorical(env), "part": pd.Categorical(part)}, adata.obs_names)
    return ad.AnnData(adata.X, obs=obs, var=adata.var)


def ours(adata: ad.AnnData) -> np.ndarray:
    fitted = tl.fit(adata, env_key="env", control="control", transform="none", copy=True)
    tl.escapes(fitted)
    return fitted.obs["cirrl_escape"].to_numpy()


def mixscape(screens: dict[str, ad.AnnData], python: str) -> dict[str, np.ndarray]:
    with TemporaryDirectory() as folder:
        for name, adata in screens.items():
            adata.write_h5ad(Path(folder) / f"{name}.h5ad")
        subprocess.run([python, Path(__file__).with_name("_mixscape.py"), folder], check=True)
        return {name: np.load(Path(folder) / f"{name}.npy") for name in screens}


def figures(adata: ad.AnnData, escape: np.ndarray) -> dict[str, float]:
    obs = adata.obs.assign(escape=escape)
    mixed = obs[obs["part"].isin(["own", "hidden"])].groupby("env", observed=True)
    auc = np.mean([roc_auc_score(cells["part"] == "hidden", cells["escape"]) for _, cells in mixed])
    return {"AUC": auc} | obs.groupby("part", observed=True)["escape"].mean()[["hidden", "own", "posing"]].to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixscape", metavar="PYTHON")
    screens = {name: with_hidden_controls(name) for name in NAMES}
    found = {"ours": {name: ours(adata) for name, adata in screens.items()}}
    if python := parser.parse_args().mixscape:
        found["Mixscape"] = mixscape(screens, python)
    tables = {}
    for method, escapes in found.items():
        table = pd.DataFrame({name: figures(adata, escapes[name]) for name, adata in screens.items()})
        tables[method] = table.assign(mean=table.mean(axis=1)).T
        show(f"{method}: the AUC, and the mean probability of having escaped", tables[method], 2)
    mean = tables["ours"].loc["mean"]
    judge(
        {"a mean AUC of 0.86": mean["AUC"] >= 0.86, "controls posing as a perturbation escape": mean["posing"] >= 0.8}
    )


if __name__ == "__main__":
    main()
