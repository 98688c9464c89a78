"""Effects on a random panel of responses that was withheld, beside what a user would do instead.

    python benchmarks/effects.py [--draws 3]

The reference is the effect observed in all of a perturbation's cells, and coverage allows for its noise. A real hit has
an adjusted Welch p < 0.05 there. A predicted hit is unconfirmed if the measured effect is under one standard error in
its direction, which a small true effect can be too. A perturbation's own gene is not scored.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
from _common import SCREENS, in_parallel, judge, show
from lightgbm import LGBMRegressor
from scipy import stats
from sklearn.linear_model import RidgeCV

from sc_cirrl import tl
from sc_cirrl._effects import _process

FIRST_SEED, N_RESPONSES, MAX_GENES, N_MEASURED, Z90 = 100, 6, 500, (5, 20), 1.645
OURS, CROSSED = "`tl.effects`", "with priors chosen on the other screens"
PEERS = ["LightGBM with a fitted slope", "Pseudobulk ridge", "Ridge"]
TREES: dict[str, Any] = {"n_estimators": 60, "learning_rate": 0.15, "num_leaves": 15, "max_bin": 63, "verbose": -1}
NAMES = ["RPE1", "Ishikawa", "Papalexi", "Norman", "Frangieh", "Datlinger"]
#: The cells of each new context. The model learns from the others.
TRANSFERS = {
    "Papalexi": {"another replicate": "bio_rep == 'rep_3'"},
    "Ishikawa": {"later days": "day >= 4"},
    "Frangieh": {"with interferon": "culture == 'ifn'", "without it": "culture == 'untreated'"},
}
#: Each prior of the process is also tried at a third and at three times its value.
PRIORS = list(product(["_SHARPNESS", "_OWN_MISS", "_OWN_MISS_BY_SHIFT", "_SLOPE", "_SLOPE_SD"], [1 / 3, 3]))


@dataclass(frozen=True)
class Case:
    """One split of one screen, with the responses as columns of `obs`. Training and new cells share no control."""

    kind: str
    screen: str
    task: str
    draw: int
    responses: list[str]
    train: ad.AnnData
    new: ad.AnnData


def shifts(values: Any, env: pd.Series) -> pd.DataFrame:
    means = pd.DataFrame(values).groupby(env.to_numpy()).mean()
    return (means - means.loc["control"]).drop("control")


def with_panel(adata: ad.AnnData, rng: np.random.Generator) -> tuple[ad.AnnData, list[str]]:
    values = adata.to_df()
    candidates = values.var().nlargest(min(40, adata.n_vars // 2)).index
    panel = list(rng.choice(candidates, min(N_RESPONSES, len(candidates) * 3 // 5), replace=False))
    is_common = (values > 0).mean().rank(ascending=False, method="first") <= MAX_GENES
    adata = adata[:, is_common.to_numpy() & ~adata.var_names.isin(panel)].copy()
    adata.obs[panel] = values[panel]
    adata.obs["env"] = adata.obs["env"].map(lambda label: "+".join(sorted(label.split("+"))))
    return adata, panel


def cases(name: str, draw: int) -> Iterator[Case]:
    """Three random folds, the eight strongest perturbations at once, and the same perturbations in a new context."""
    rng = np.random.default_rng(FIRST_SEED + draw)

    def split(kind: str, task: str, is_new: pd.Series) -> Case:
        adata.obs["context"] = np.where(is_new & (kind == "transfer"), "new", "old")
        return Case(kind, name, task, draw, panel, adata[~is_new].copy(), adata[is_new].copy())

    adata, panel = with_panel(SCREENS[name].read(), rng)
    env = adata.obs["env"]
    standardised = shifts(adata.X, env) / (adata.X.std(0) + 0.05)
    strength = ((standardised**2).mean(axis=1) - 1 / env.value_counts()).dropna()
    order, some_controls = rng.permutation(strength.index), (env == "control") & (rng.random(len(env)) < 0.5)
    yield from (split("unseen", name, env.isin(order[fold::3]) | some_controls) for fold in range(3))
    yield split("strongest", name, env.isin(strength.nlargest(8).index) | some_controls)
    if name in TRANSFERS:
        adata, panel = with_panel(replace(SCREENS[name], query=None).read(), rng)
        yield from (split("transfer", task, adata.obs.eval(cells)) for task, cells in TRANSFERS[name].items())


def boosted(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    return LGBMRegressor(n_jobs=1, **TREES).fit(x, y).predict(new)


def fitted_slope(x: np.ndarray, y: np.ndarray, env: pd.Series) -> float:
    """The slope of observed effects on LightGBM's, in perturbations that it has not seen."""
    half = np.where(env == "control", np.arange(len(env)), env.factorize()[0]) % 2 == 0
    left_out = np.empty(len(y))
    for seen in (half, ~half):
        left_out[~seen] = boosted(x[seen], y[seen], x[~seen])
    predicted, observed = shifts(np.column_stack([left_out, y]), env).to_numpy().T
    return predicted @ observed / (predicted @ predicted)


def peers(case: Case, response: str) -> pd.DataFrame:
    train = case.train[[response not in label.split("+") for label in case.train.obs["env"]]]
    x, y, env, new_env = np.asarray(train.X), train.obs[response].to_numpy(), train.obs["env"], case.new.obs["env"]
    ridge = RidgeCV(np.logspace(0, 5, 6)).fit(x, y)
    table = shifts({"LightGBM": boosted(x, y, case.new.X), "Ridge": ridge.predict(case.new.X)}, new_env)
    bulk = RidgeCV(np.logspace(-3, 3, 13), fit_intercept=False).fit(shifts(x, env), shifts(y, env)[0])
    table["Pseudobulk ridge"] = bulk.predict(shifts(case.new.X, new_env))
    table[PEERS[0]] = table["LightGBM"] * fitted_slope(x, y, env)
    return table


def predicted(case: Case, n_measured: int) -> ad.AnnData:
    new = case.new.copy()
    new.obs[case.responses] = new.obs[case.responses].where(new.obs.groupby("env").cumcount() < n_measured, axis=0)
    tl.predict(new, case.train)
    return new


def ours(new: ad.AnnData) -> pd.DataFrame:
    return tl.effects(new).set_index(["response", "perturbation"])


def scored(case: Case) -> pd.DataFrame:
    """A row for each response and perturbation, with the reference and every method's effect."""
    batch_key = "context" if case.kind == "transfer" else None
    tl.fit(case.train, env_key="env", response=case.responses, control="control", sep="+", batch_key=batch_key)
    env, blind = case.new.obs["env"], predicted(case, 0)
    table = pd.concat({response: peers(case, response) for response in case.responses})
    table.index.names = ["response", "perturbation"]
    variance = case.new.obs.groupby("env")[case.responses].sem() ** 2
    table["measured"] = shifts(case.new.obs[case.responses], env).unstack().rename_axis(table.index.names)
    table["noise"] = np.sqrt(variance + variance.loc["control"]).unstack().rename_axis(table.index.names)
    for n, found in [(0, ours(blind)), *((n, ours(predicted(case, n))) for n in N_MEASURED)]:
        slack = Z90**2 * table["noise"] ** 2
        low, high = (
            found["effect"] + side * np.sqrt((found[end] - found["effect"]) ** 2 + slack)
            for side, end in ((-1, "effect_low"), (1, "effect_high"))
        )
        table[f"effect {n}"], table[f"padj {n}"] = found["effect"], found["padj"]
        table[f"covered {n}"] = table["measured"].between(low[table.index], high[table.index])
        table[f"width {n}"] = found["effect_high"] - found["effect_low"]
    for name, factor in PRIORS:
        with patch.object(_process, name, getattr(_process, name) * factor):
            table[f"{name} × {factor:.2g}"] = ours(blind)["effect"]
    table = table[[response not in label.split("+") for response, label in table.index]].query("noise > 0")
    return table.assign(kind=case.kind, screen=case.screen, task=case.task, draw=case.draw)


def hits(rows: pd.DataFrame) -> pd.Series:
    """For one draw of one task."""
    z, is_called = rows["measured"] / rows["noise"], rows["padj 0"] < 0.05
    is_real, along = stats.false_discovery_control(2 * stats.norm.sf(z.abs())) < 0.05, z * np.sign(rows["effect 0"])
    squares = (rows["effect 0"] - rows["measured"]) ** 2
    is_widest = rows["width 0"] >= rows["width 0"].quantile(0.8)
    counts = {"real": is_real, "called": is_called, "found": is_called & is_real & (along > 0)}
    counts |= {"unconfirmed": is_called & (along < 1), "wrong": is_called & (along < 0)}
    return pd.Series(
        {name: rows.sum() for name, rows in counts.items()} | {"widest": squares[is_widest].sum() / squares.sum()}
    )


def by_task(logs: pd.DataFrame) -> pd.DataFrame:
    """Geometric means over the draws, and then over the tasks."""
    means = logs.groupby("task", sort=False).mean().T
    return np.exp(means.assign(All=means.mean(axis=1)))


def report(kind: str, rows: pd.DataFrame, logs: pd.DataFrame) -> dict[str, bool]:
    errors = by_task(logs[[OURS, CROSSED, *PEERS]])
    show(f"Squared error over that of LightGBM's averaged predictions: {kind}", errors, 2)
    measured = by_task(logs[[f"effect {n}" for n in N_MEASURED]].sub(logs[OURS], axis=0))
    draws = rows.groupby(["task", "draw"], sort=False).apply(hits, include_groups=False)
    counts = draws.groupby("task", sort=False).sum()
    counts.loc["All"] = counts.sum()
    shares = {
        "Real hits found": counts["found"] / counts["real"],
        "Hits unconfirmed": counts["unconfirmed"] / counts["called"],
        "Hits of the wrong sign": counts["wrong"] / counts["called"],
        "Error in the widest fifth of the intervals": draws["widest"].groupby("task").mean(),
    } | {f"Coverage, {n} measured": rows.groupby("task")[f"covered {n}"].mean() for n in (0, *N_MEASURED)}
    table = pd.DataFrame(shares).loc[counts.index].T
    table["All"] = table["All"].fillna(table.mean(axis=1))
    table = pd.concat([table, measured.rename(lambda name: f"Error with {name[7:]} measured, over none")])
    show(f"Hits, 90% intervals and measured cells: {kind}", table, 2)
    overall = table["All"]
    return {
        f"ahead of every peer: {kind}": errors["All"][OURS] < min(1, errors["All"][PEERS].min()),
        f"intervals cover 85%: {kind}": overall.filter(like="Coverage").min() >= 0.85,
        f"measured cells do not hurt: {kind}": measured["All"].max() <= 1,
        f"the widest intervals beat a random choice: {kind}": overall.filter(like="widest").item() > 0.2,
    } | (
        {"at most a tenth of the hits have the wrong sign": overall.filter(like="sign").item() <= 0.1}
        if kind == "unseen"
        else {}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=3)
    draws = range(parser.parse_args().draws)
    rows = pd.concat(in_parallel(scored, (case for draw in draws for name in NAMES for case in cases(name, draw))))
    priors = [OURS, *rows.filter(like="×")]
    effects = rows.assign(**{OURS: rows["effect 0"]})[[*priors, *PEERS, "LightGBM", *rows.filter(like="effect ")]]
    keys = [rows[name] for name in ("kind", "screen", "task", "draw")]
    logs = np.log((effects.sub(rows["measured"], axis=0) ** 2).groupby(keys, sort=False).mean())
    logs, screen = logs.sub(logs["LightGBM"], axis=0), logs.index.get_level_values("screen")
    chosen = {name: logs.loc[screen != name, priors].mean().idxmin() for name in NAMES}
    logs[CROSSED] = [row[chosen[name]] for name, (_, row) in zip(screen, logs.iterrows(), strict=True)]
    targets: dict[str, bool] = {}
    for kind in ("unseen", "strongest", "transfer"):
        targets |= report(kind, rows[rows["kind"] == kind], logs.loc[kind])
    judge(targets)


if __name__ == "__main__":
    main()
