"""Our model and its baselines, trained on one split and scored on its held-out perturbations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._baselines import _classical as base
from sc_cirrl._data._matrix import Block
from sc_cirrl._data._prepare import Prepared, prepare
from sc_cirrl._data._problem import Problem
from sc_cirrl._data._reader import Reader
from sc_cirrl._data._screen import as_list
from sc_cirrl._pipeline._fitting import fit_prepared
from sc_cirrl._pipeline._options import Options
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._messages import suggestion

OURS, OURS_POOLED, NOISE_FLOOR = "cirrl", "cirrl_pooled", "noise_floor"
SIMPLE_BASELINES = ("control_mean", "perturbed_mean", "ridge", "control_ridge", "boosting")
_PATHS = {"linear_drig": base.drig_path, "anchor": base.anchor_path, "oracle": base.drig_path}
_NAMED = (*SIMPLE_BASELINES, "erm", "irm", *_PATHS)

#: A method, and its γ if it is one of the `gammas` asked for.
Variant = tuple[str, float]


@dataclass(frozen=True)
class Contest:
    """What to score."""

    problem: Problem
    options: Options
    #: Each baseline's name, with its scikit-learn regressor if it is not one of ours.
    baselines: dict[str, Any]
    gammas: list[float]
    #: The same problem with the true latents as predictors.
    oracle: Problem | None

    def portable(self) -> "Contest":
        return replace(self, problem=self.problem.portable(), oracle=self.oracle and self.oracle.portable())


def baseline_table(baselines: Any, simple: bool) -> dict[str, Any]:
    """Read the user's `baselines`: names, regressors, or a mapping from names to regressors."""
    table: dict[str, Any] = dict.fromkeys(SIMPLE_BASELINES if simple else ())
    items = [baselines] if isinstance(baselines, Mapping) or hasattr(baselines, "fit") else as_list(baselines)
    for item in items:
        if isinstance(item, str):
            if item not in _NAMED:
                raise ValueError(f"{item!r} is not a baseline. {suggestion(item, _NAMED)}")
            table[item] = None
            continue
        for name, regressor in (item if isinstance(item, Mapping) else {type(item).__name__: item}).items():
            if not (hasattr(regressor, "fit") and hasattr(regressor, "predict")):
                raise TypeError(f"A baseline must be a name or a scikit-learn regressor, not {regressor!r}.")
            if name in (*table, *_NAMED, OURS, OURS_POOLED, NOISE_FLOOR):
                raise ValueError(f"Two methods are called {name!r}. Name yours with a dict.")
            table[name] = regressor
    return table


def _baseline(name: str, contest: Contest, data: Prepared) -> Iterator[tuple[Variant, base.Predictor]]:
    cells, options = data.sample, contest.options
    if name in _PATHS:
        own = base.tuned(_PATHS[name], cells) if options.gamma == "auto" else options.gamma
        for gamma, coefs in zip([np.nan, *contest.gammas], _PATHS[name](cells, [own, *contest.gammas]).T, strict=True):
            yield (name, gamma), partial(base.linear_predictions, coefs)
        return
    if name in ("erm", "irm"):
        from sc_cirrl._baselines._neural import neural_baseline

        yield (name, np.nan), neural_baseline(name, cells, options.training, np.random.default_rng(options.rng))
        return
    simple = {
        "control_mean": lambda: base.constant(cells.y[cells.env == 0].mean()),
        "perturbed_mean": lambda: base.constant(cells.y[cells.env > 0].mean()),
        "ridge": lambda: base.ridge(cells),
        "control_ridge": lambda: base.ridge(cells[cells.env == 0]),
        "boosting": lambda: base.boosting(cells, options.rng),
    }
    yield (name, np.nan), simple[name]() if name in simple else base.estimator(contest.baselines[name], cells)


def _predict_block(reader: Reader, predictors: list[base.Predictor], cells: pd.DataFrame, block: Block) -> np.ndarray:
    x = reader(cells, block)[0]
    return np.array([np.ravel(predict(x)) for predict in predictors]) + cells["offset"].to_numpy()


def _baseline_predictions(
    names: list[str], contest: Contest, data: Prepared, rows: np.ndarray
) -> list[tuple[Variant, np.ndarray]]:
    if not names:
        return []
    variants, predictors = zip(*(pair for name in names for pair in _baseline(name, contest, data)), strict=True)
    blocks = data.matrix.map(partial(_predict_block, data.reader, list(predictors)), data.cells.iloc[rows])
    return list(zip(variants, np.hstack(list(blocks)), strict=True))


def score_split(contest: Contest, is_held: np.ndarray, is_scored: np.ndarray, client: Any = None) -> pd.DataFrame:
    """Train without the environments in `is_held`, and give each method's errors on those in `is_scored`."""
    problem, options = contest.problem, contest.options
    data = prepare(problem, is_held, options, client)
    result, control_residuals = fit_prepared(problem, data, options, client)
    rows = np.flatnonzero(np.append(is_scored, False)[problem.labels.codes] & ~np.isnan(result.observed))
    if not len(rows):
        return pd.DataFrame()
    head, offset = result.model.head, data.cells["offset"].to_numpy()[rows]
    predictions = [((OURS, np.nan), result.predicted[rows])]
    for variant, gamma in [((OURS_POOLED, np.nan), 1.0), *(((OURS, gamma), gamma) for gamma in contest.gammas)]:
        if gamma <= head.problem.max_gamma:
            coef, intercept = head.solve(gamma)
            predictions.append((variant, result.latents[rows] @ coef + intercept + offset))
    predictions += _baseline_predictions([name for name in contest.baselines if name != "oracle"], contest, data, rows)
    if contest.oracle is not None:
        predictions += _baseline_predictions(
            ["oracle"], contest, prepare(contest.oracle, is_held, options, client), rows
        )

    errors = [(variant, values - result.observed[rows]) for variant, values in predictions if np.isfinite(values).all()]
    errors.append(((NOISE_FLOOR, np.nan), -np.random.default_rng(options.rng).choice(control_residuals, len(rows))))
    envs, codes, sizes = np.unique(problem.labels.codes[rows], return_inverse=True, return_counts=True)
    return pd.concat(
        pd.DataFrame(
            {"perturbation": problem.labels.names[envs], "method": method, "gamma": gamma, "n_cells": sizes}
        ).assign(mse=group_means(error**2, codes, len(envs)), bias=group_means(error, codes, len(envs)))
        for (method, gamma), error in errors
    )
