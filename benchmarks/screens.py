"""The default beside tuned peers on real screens, and how well its uncertainty and adaptation hold.

python benchmarks/screens.py [SCREEN ...]
"""

import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from _common import SCREENS, Task, in_parallel, judge, ratios, show, tasks
from anchorboosting import AnchorBooster
from lightgbm import LGBMRegressor, early_stopping
from scipy import linalg
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold

from sc_cirrl import get, tl
from sc_cirrl._store._slots import read_model
from sc_cirrl.get._summary import worst_fifth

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


def clocked(function: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    start = perf_counter()
    return function(), perf_counter() - start


def drig_a(control: np.ndarray, pooled: np.ndarray, new: np.ndarray) -> np.ndarray:
    """DRIG-A's coefficients (Shen, Bühlmann and Taeb) from second moments of (z, y), with Δ and its match floored."""

    def power(matrix: np.ndarray, exponent: float) -> np.ndarray:
        values, vectors = linalg.eigh(matrix)
        return (vectors * np.maximum(values, 1e-3 * np.abs(values).max()) ** exponent) @ vectors.T

    delta, gap = pooled - control, new - control
    root, inverse_root = power(delta[:-1, :-1], 0.5), power(delta[:-1, :-1], -0.5)
    stretch = inverse_root @ power(root @ gap[:-1, :-1] @ root, 0.5) @ inverse_root
    direction = stretch @ delta[:-1, -1]
    weighted = np.linalg.solve(new[:-1, :-1], direction)
    length = weighted @ gap[:-1, -1] / (weighted @ direction)
    return np.linalg.solve(control[:-1, :-1] + stretch @ root @ root @ stretch, control[:-1, -1] + length * direction)


def with_labels(task: Task, known: np.ndarray, boosted: np.ndarray) -> dict[str, np.ndarray]:
    """Predictions for the other cells, once a few in each perturbation are labelled."""
    _, y, env = task.arrays(task.test)
    head = read_model(task.train, None).head
    joint = np.column_stack([task.test.obsm["X_cirrl"], y]) - head.control_mean
    by_drig_a = np.empty(len(y))
    for own in (env == label for label in np.unique(env)):
        moments = joint[own & known].T @ joint[own & known] / (own & known).sum()
        moments[:-1, :-1] = joint[own, :-1].T @ joint[own, :-1] / own.sum()
        by_drig_a[own] = (
            joint[own, :-1] @ drig_a(head.problem.control, head.problem.pooled, moments) + head.control_mean[-1]
        )
    seen = pd.Series(np.where(known, y - boosted, np.nan)).groupby(env)
    offset = seen.transform("mean")
    offset *= (1 - seen.transform("sem") ** 2 / offset**2).clip(lower=0)
    ours = tl.adapt(task.test, task.train, env_key="env", labelled=known, copy=True).obs["cirrl_pred"].to_numpy()
    methods = {"adapt, 10 labels": ours, "DRIG-A, 10 labels": by_drig_a, "LightGBM, 10 labels": boosted + offset}
    return {name: np.where(known, np.nan, values) for name, values in methods.items()}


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
    known = (task.test.obs.groupby("env", observed=True).cumcount() < N_LABELLED).to_numpy()
    errors = task.errors(predictions | with_labels(task, known, predictions["LightGBM"]))

    mse, intervals, trained = (
        errors["sc_cirrl"],
        get.intervals(task.test),
        get.errors(task.train).query("split == 'train'"),
    )
    is_inside = task.test.obs["cirrl_observed"].between(intervals["lower"], intervals["upper"])
    head = read_model(task.train, None).head
    head_only = type(head)(head.sums, head.sums, head.group, head.env_weights, head.shrinkage)
    labels = mse.index.get_level_values("perturbation")
    honesty = pd.DataFrame(
        {
            "mse": mse,
            "under the 50% bound": mse <= get.risk_bound(task.train, level=0.5),
            "under the 90% bound": mse <= get.risk_bound(task.train, level=0.9),
            "cells in 90% intervals": is_inside.groupby(task.test.obs["env"], observed=True).mean()[labels].to_numpy(),
            "covering_gamma": get.shifts(task.test).loc[labels, "covering_gamma"].to_numpy(),
            "head left out": head_only.left_out_mse(task.train.uns["cirrl"]["gamma"]).mean(),
            "cross-fitted": trained["left_out_mse"].mean(),
        }
    )
    return errors, honesty, {"screen": task.screen} | {name: seconds for name, (_, seconds) in results.items()}


def show_honesty(honesty: pd.DataFrame) -> None:
    by_task = honesty.groupby(["screen", "response"], sort=False)
    table = honesty.filter(like="%").groupby("screen", sort=False).mean()
    estimates = ratios(by_task[["mse", "head left out", "cross-fitted"]].mean(), "mse").T
    table[["estimate / truth: head left out", "estimate / truth: cross-fitted"]] = estimates.iloc[:, 1:]
    ranks = by_task.apply(lambda rows: rows["mse"].corr(rows["covering_gamma"], method="spearman"))
    table["Spearman of covering γ and MSE"] = ranks.groupby("screen").median()
    is_flagged, is_worst = (by_task[name].rank(pct=True) > 0.8 for name in ("covering_gamma", "mse"))
    table["worst fifth among the most shifted fifth"] = is_worst[is_flagged].groupby("screen").mean()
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
