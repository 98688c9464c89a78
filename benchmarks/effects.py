"""Each unseen perturbation's effect on responses that were withheld from it, beside what a user would do instead.

    python benchmarks/effects.py

The reference is the effect observed in all of a perturbation's cells. Coverage allows for that reference's own noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from _common import SCREENS, in_parallel, judge, ratios, show
from anchorboosting import AnchorBooster
from lightgbm import LGBMRegressor
from ppi_py import ppi_mean_ci
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold

from sc_cirrl import tl

SEED, N_RESPONSES, MAX_GENES, N_MEASURED, Z90 = 7, 3, 500, (5, 10, 50), 1.645
OURS, PEERS = "sc_cirrl", ["LightGBM", "LightGBM, calibrated", "ridge", "anchorboosting", "pseudobulk"]
TREES: dict[str, Any] = {"learning_rate": 0.07, "num_leaves": 15, "max_bin": 63, "num_threads": 1, "verbose": -1}
NAMES = ["RPE1", "Ishikawa", "Papalexi", "Norman", "Frangieh", "Datlinger"]
#: The cells of the new context. The model learns from the others.
TRANSFERS = {"Papalexi": "bio_rep == 'rep_3'", "Ishikawa": "day >= 4", "Frangieh": "culture == 'untreated'"}


@dataclass(frozen=True)
class Case:
    """One split of one screen. The new cells are the held-out perturbations and controls."""

    kind: str
    screen: str
    responses: list[str]
    train: ad.AnnData
    new: ad.AnnData


def shifts(values: Any, env: pd.Series) -> pd.DataFrame:
    means = pd.DataFrame(values).groupby(env.to_numpy()).mean()
    return (means - means.loc["control"]).drop("control")


def cases(name: str) -> Iterator[Case]:
    """Three random folds, the eight strongest perturbations at once, and the same folds in a new context."""
    screen = SCREENS[name]
    responses = screen.responses.split()[:N_RESPONSES]

    def split(kind: str, adata: ad.AnnData, held: Any, is_old: Any = True, is_new: Any = True) -> Case:
        env = adata.obs["env"]
        is_usable = env.map(lambda label: set(responses).isdisjoint(label.split("+")))
        train, new = is_usable & is_old & ~env.isin(held), is_usable & is_new & env.isin([*held, "control"])
        return Case(kind, name, responses, adata[train].copy(), adata[new].copy())

    adata = screen.read()
    is_common = (adata.to_df() > 0).mean().rank(ascending=False, method="first") <= MAX_GENES
    adata = adata[:, is_common.to_numpy() | adata.var_names.isin(responses)].copy()
    standardised = shifts(adata.X, adata.obs["env"]) / (adata.X.std(0) + 0.05)
    strength = ((standardised**2).mean(axis=1) - 1 / adata.obs["env"].value_counts()).dropna()
    order = np.random.default_rng(SEED).permutation(strength.index)
    yield from (split("random", adata, order[fold::3]) for fold in range(3))
    yield split("strongest", adata, strength.nlargest(8).index)
    if name in TRANSFERS:
        adata = replace(screen, query=None).read()
        is_new = adata.obs.eval(TRANSFERS[name])
        yield from (split("transfer", adata, order[fold::3], ~is_new, is_new) for fold in range(3))


def boosted(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    return LGBMRegressor(n_estimators=150, **TREES).fit(x, y).predict(new)


def calibrated_slope(x: np.ndarray, y: np.ndarray, env: pd.Series) -> float:
    """The slope of observed effects on LightGBM's, in perturbations that it has not seen."""
    groups, left_out = env.mask(env == "control", np.arange(len(env)).astype(str)), np.empty(len(y))
    for seen, unseen in GroupKFold(3).split(x, groups=groups):
        left_out[unseen] = boosted(x[seen], y[seen], x[unseen])
    predicted, observed = shifts(np.column_stack([left_out, y]), env).to_numpy().T
    return predicted @ observed / (predicted @ predicted)


def peers(case: Case, response: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Their effects, and LightGBM's prediction for each cell."""
    genes, env, new_env = ~case.train.var_names.isin(case.responses), case.train.obs["env"], case.new.obs["env"]
    x, y, new = case.train.X[:, genes], case.train.to_df()[response].to_numpy(), case.new.X[:, genes]
    anchored = AnchorBooster(2, num_boost_round=150, min_gain_to_split=0.1, **TREES).fit(x, y, Z=env.factorize()[0])
    by_cell = {
        "LightGBM": boosted(x, y, new),
        "ridge": RidgeCV(np.logspace(0, 5, 6)).fit(x, y).predict(new),
        "anchorboosting": anchored.predict(new),
    }
    table = shifts(by_cell, new_env)
    bulk = RidgeCV(np.logspace(-3, 3, 13), fit_intercept=False).fit(shifts(x, env), shifts(y, env)[0])
    table["pseudobulk"] = bulk.predict(shifts(new, new_env))
    table["LightGBM, calibrated"] = table["LightGBM"] * calibrated_slope(x, y, env)
    return table, by_cell["LightGBM"]


def prediction_powered(y: np.ndarray, predicted: np.ndarray, env: pd.Series, is_measured: np.ndarray) -> pd.DataFrame:
    """Each group's mean by PPI++, less the controls'. With no cell to spare, or no spread, it is the plain mean."""
    rows = {}
    for label in env.unique():
        known, unknown = ((env == label).to_numpy() & mask for mask in (is_measured, ~is_measured))
        if unknown.sum() > 1 and y[known].std() > 0:
            low, high = np.ravel(ppi_mean_ci(y[known], predicted[known], predicted[unknown], alpha=0.1))
            rows[label] = (low + high) / 2, (high - low) / 2
        else:
            rows[label] = y[known].mean(), Z90 * y[known].std() / known.sum() ** 0.5
    table = pd.DataFrame(rows, ["effect", "margin"]).T
    control, table = table.loc["control"], table.drop("control")
    return table.assign(effect=table["effect"] - control["effect"], margin=np.hypot(table["margin"], control["margin"]))


def ours(case: Case, is_measured: np.ndarray) -> pd.DataFrame:
    """The responses are given as columns of `obs`, which can have gaps."""
    genes = ~case.new.var_names.isin(case.responses)
    new = case.new[:, genes].copy()
    new.obs[case.responses] = case.new.to_df().loc[is_measured, case.responses]
    tl.predict(new, case.train)
    table = tl.effects(new).set_index(["response", "perturbation"]).sort_index()
    return table.assign(margin=table["effect_high"] - table["effect"])


def scored(case: Case) -> pd.DataFrame:
    """Each method's error in each effect, and whether its interval covers the reference."""
    train = case.train[:, ~case.train.var_names.isin(case.responses)].copy()
    train.obs[case.responses] = case.train.to_df()[case.responses]
    tl.fit(train, env_key="env", response=case.responses, control="control")
    env, parts = case.new.obs["env"], []
    rank = env.groupby(env).cumcount().to_numpy()
    estimates = {n: ours(replace(case, train=train), rank < n) for n in (0, *N_MEASURED)}
    for response in case.responses:
        y = case.new.to_df()[response]
        (table, by_cell), variance = peers(case, response), y.groupby(env).sem() ** 2
        with_intervals = {OURS: estimates[0].loc[response]}
        for n in N_MEASURED:
            with_intervals[f"{OURS}, {n} measured"] = estimates[n].loc[response]
            with_intervals[f"PPI, {n} measured"] = prediction_powered(y.to_numpy(float), by_cell, env, rank < n)
        methods = {name: table[name].to_frame("effect") for name in PEERS} | with_intervals
        observed, noise = shifts(y, env)[response], variance.drop("control") + variance["control"]
        for method, found in methods.items():
            squared = (found["effect"] - observed) ** 2
            covered = squared.le(found.get("margin", np.nan) ** 2 + Z90**2 * noise)
            parts.append(
                pd.DataFrame({"squared": squared, "covered": covered}).assign(response=response, method=method)
            )
    return pd.concat(parts).assign(kind=case.kind, screen=case.screen)


def main() -> None:
    rows = pd.concat(in_parallel(scored, (case for name in NAMES for case in cases(name))))
    by_task = rows.pivot_table("squared", ["kind", "screen", "response"], "method", sort=False)
    coverage = rows.pivot_table("covered", "method", "kind", sort=False).drop(PEERS)
    errors = {kind: ratios(by_task.loc[kind, [OURS, *PEERS]], "LightGBM") for kind in coverage}
    for kind, table in errors.items():
        show(f"Squared error over that of LightGBM's averaged predictions: {kind}", table, 2)
    measured = ratios(by_task.loc["random", by_task.columns.str.endswith("measured") | (by_task.columns == OURS)], OURS)
    show("With measured cells, over the blind estimate's: random", measured, 2)
    show("Coverage of 90% intervals", coverage, 2)
    overall = measured["all"]
    judge(
        {f"ahead of every peer: {kind}": table["all"].idxmin() == OURS for kind, table in errors.items()}
        | {
            f"{n} measured cells beat the blind estimate and PPI": overall[f"{OURS}, {n} measured"]
            < min(1, overall[f"PPI, {n} measured"])
            for n in N_MEASURED
        }
        | {"intervals cover 85% on random folds": coverage.filter(like=OURS, axis=0)["random"].min() >= 0.85}
    )


if __name__ == "__main__":
    main()
