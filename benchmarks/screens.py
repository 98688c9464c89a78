"""The default beside tuned peers on real screens, and how well its uncertainty and adaptation hold.

python benchmarks/screens.py [SCREEN ...]
"""

import sys
from typing import Any

import numpy as np
import pandas as pd
from _common import SCREENS, Task, clocked, in_parallel, judge, ratios, show, tasks
from anchorboosting import AnchorBooster
from lightgbm import LGBMRegressor, early_stopping
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold

from sc_cirrl import get, tl

SEED, N_LABELLED = 7, 10
TREES: dict[str, Any] = {"learning_rate": 0.07, "max_bin": 63, "verbose": -1}


def tuned_peers(task: Task) -> dict[str, tuple[np.ndarray, float]]:
    """Each peer's test predictions and its seconds. The trees are tuned on a third of the training perturbations."""
    (x, y, env), new = task.arrays(task.train), task.arrays(task.test)[0]
    codes, sizes = np.unique(env, return_inverse=True, return_counts=True)[1:]
    is_left_out = np.isin(env, np.random.default_rng(SEED).permutation(sorted(set(env) - {"control"}))[::3])
    inner, weights, best = ~is_left_out, 1 / sizes[codes][is_left_out], {}

    def ridge() -> np.ndarray:
        folds = list(GroupKFold(3).split(x, groups=env))
        return RidgeCV(np.logspace(0, 4, 5), cv=folds, scoring="neg_mean_squared_error").fit(x, y).predict(new)

    def lightgbm() -> np.ndarray:
        watch = {"eval_X": x[is_left_out], "eval_y": y[is_left_out], "eval_sample_weight": [weights]}
        trials = [
            LGBMRegressor(n_estimators=500, num_leaves=leaves, n_jobs=1, **TREES).fit(
                x[inner], y[inner], **watch, callbacks=[early_stopping(30, verbose=False)]
            )
            for leaves in (7, 31)
        ]
        chosen = min(trials, key=lambda model: model.best_score_["valid_0"]["l2"])
        best.update(leaves=chosen.num_leaves, rounds=max(chosen.best_iteration_, 20))
        return (
            LGBMRegressor(n_estimators=best["rounds"], num_leaves=best["leaves"], n_jobs=1, **TREES)
            .fit(x, y)
            .predict(new)
        )

    def anchor_boosting() -> np.ndarray:
        def trained(gamma: float, rows: np.ndarray) -> AnchorBooster:
            model = AnchorBooster(
                gamma,
                num_boost_round=best["rounds"],
                num_leaves=best["leaves"],
                num_threads=1,
                min_gain_to_split=0.1,
                **TREES,
            )
            return model.fit(x[rows], y[rows], Z=np.unique(env[rows], return_inverse=True)[1])

        gamma = min(
            (1, 2, 8), key=lambda g: weights @ (trained(g, inner).predict(x[is_left_out]) - y[is_left_out]) ** 2
        )
        return trained(gamma, np.ones(len(y), bool)).predict(new)

    return {"ridge": clocked(ridge), "LightGBM": clocked(lightgbm), "anchorboosting": clocked(anchor_boosting)}


def with_labels(task: Task, boosted: np.ndarray) -> dict[str, np.ndarray]:
    """Predictions for the other cells, once a few in each perturbation are labelled."""
    _, y, env = task.arrays(task.test)
    known = (task.test.obs.groupby("env", observed=True).cumcount() < N_LABELLED).to_numpy()
    residuals = pd.Series(np.where(known, y - boosted, np.nan)).groupby(env)
    offset = residuals.transform("mean")
    offset *= (1 - residuals.transform("sem") ** 2 / offset**2).clip(lower=0)
    ours = tl.adapt(task.test, task.train, env_key="env", labelled=known, copy=True).obs["cirrl_pred"].to_numpy()
    methods = {"adapt, 10 labels": ours, "LightGBM, 10 labels": boosted + offset}
    return {name: np.where(known, np.nan, values) for name, values in methods.items()}


def honesty_of(task: Task, mse: pd.Series) -> pd.DataFrame:
    """What the model said of each test perturbation beforehand, beside its MSE."""
    intervals, labels = get.intervals(task.test), mse.index.get_level_values("perturbation")
    is_inside = task.test.obs["cirrl_observed"].between(intervals["lower"], intervals["upper"])
    return pd.DataFrame(
        {
            "mse": mse,
            "under the 50% bound": mse <= get.risk_bound(task.train, level=0.5),
            "under the 90% bound": mse <= get.risk_bound(task.train, level=0.9),
            "cells in 90% intervals": is_inside.groupby(task.test.obs["env"], observed=True).mean()[labels].to_numpy(),
            "covering_gamma": get.shifts(task.test).loc[labels, "covering_gamma"].to_numpy(),
            "left out": get.responses(task.train)["left_out_mse"].item(),
        }
    )


def worst_fifth(mse: pd.Series) -> float:
    return mse.nlargest(max(1, round(mse.count() / 5))).mean()


def run(task: Task) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, Any]]:
    def ours() -> np.ndarray:
        tl.fit(task.train, env_key="env", response=task.response, rng=SEED)
        tl.predict(task.test, task.train)
        return task.test.obs["cirrl_pred"].to_numpy()

    results = {"sc_cirrl": clocked(ours)} | tuned_peers(task)
    predictions = {name: values for name, (values, _) in results.items()}
    predictions["adapt, no labels"] = (
        tl.adapt(task.test, task.train, env_key="env", copy=True).obs["cirrl_pred"].to_numpy()
    )
    errors = task.errors(predictions | with_labels(task, predictions["LightGBM"]))
    seconds = {"screen": task.screen} | {name: seconds for name, (_, seconds) in results.items()}
    return errors, honesty_of(task, errors["sc_cirrl"]), seconds


def show_honesty(honesty: pd.DataFrame) -> None:
    by_task = honesty.groupby(["screen", "response"], sort=False)
    table = honesty.filter(like="%").groupby("screen", sort=False).mean()
    table["left-out MSE over the true one"] = ratios(by_task[["mse", "left out"]].mean(), "mse").loc["left out"]
    ranks = by_task.apply(lambda rows: rows["mse"].corr(rows["covering_gamma"], method="spearman"))
    table["Spearman of covering γ and MSE"] = ranks.groupby("screen").median()
    show("Uncertainty on held-out perturbations", table.T, 2)


def main() -> None:
    errors, honesty, seconds = zip(*in_parallel(run, tasks(sys.argv[1:] or list(SCREENS), seed=SEED)), strict=True)
    by_task = pd.concat(errors).groupby(["screen", "response"], sort=False)
    means, tails, methods = (
        by_task.mean(),
        by_task.agg(worst_fifth),
        ["sc_cirrl", "ridge", "LightGBM", "anchorboosting"],
    )
    mean, tail = ratios(means[[*methods, "adapt, no labels"]], "LightGBM"), ratios(tails[methods], "LightGBM")
    show("Mean MSE over LightGBM's", mean)
    show("Worst-fifth MSE over LightGBM's", tail)
    show("With ten labels a perturbation", ratios(means.filter(like="10 labels"), "LightGBM, 10 labels"))
    over_peers = means[methods[1:]].rdiv(means["sc_cirrl"], axis=0)
    show(
        f"Our mean MSE over each peer's, in the tasks of {len(means)} that we lose by 1%",
        over_peers[over_peers.max(axis=1) > 1.01].reset_index(level=1),
        2,
    )
    show(
        "Median seconds, on one thread, tuning included",
        pd.DataFrame(seconds).groupby("screen", sort=False).median().T,
        1,
    )
    show_honesty(pd.concat(honesty))
    judge(
        {
            "mean and worst-fifth MSE at most 0.98 of LightGBM's": max(
                mean.loc["sc_cirrl", "all"], tail.loc["sc_cirrl", "all"]
            )
            <= 0.98,
            "no task above 1.1 times ridge's": over_peers["ridge"].max() <= 1.1,
        }
    )


if __name__ == "__main__":
    main()
