"""Our model and its baselines, trained on one split and scored on its held-out perturbations."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from sc_cirrl._baselines import ORACLE, Method, Predict, Task
from sc_cirrl._data import Chunk, Prepared, Problem, joined
from sc_cirrl._pipeline._effects import blind_effects
from sc_cirrl._pipeline._fitting import fit_prepared, prepare_for, training_cells
from sc_cirrl._pipeline._options import Options
from sc_cirrl._store import Result
from sc_cirrl._utils._arrays import group_means

OURS, OURS_POOLED, NOISE_FLOOR = "cirrl", "cirrl_pooled", "noise_floor"
#: A response's position, a method, and its γ if that is one of the `gammas` asked for.
Entrant = tuple[int, str, float | None]


@dataclass(frozen=True)
class Contest:
    """What to score."""

    problem: Problem
    options: Options
    baselines: dict[str, Method]
    gammas: list[float]
    #: The same problem with the true latents as predictors.
    oracle: Problem | None

    def portable(self) -> "Contest":
        return replace(self, problem=self.problem.portable(), oracle=self.oracle and self.oracle.portable())


def _our_predictions(result: Result, gammas: list[float], rows: np.ndarray) -> Iterator[tuple[Entrant, np.ndarray]]:
    for r, in_use in enumerate(result.model.heads):
        yield (r, OURS, None), result.predicted[rows, r]
        inputs = np.column_stack([result.latents[rows], result.score[rows, r]])
        for entrant, gamma in [((r, OURS_POOLED, None), 1.0), *(((r, OURS, gamma), gamma) for gamma in gammas)]:
            if gamma <= in_use.max_gamma:
                head = in_use.at(gamma)
                yield entrant, inputs @ head.coef + head.intercept + result.offset[rows, r]


def _predict_chunk(predictors: dict[Entrant, Predict], chunk: Chunk) -> np.ndarray:
    return np.array([np.ravel(predict(chunk.x)) + chunk.y_offset[:, r] for (r, *_), predict in predictors.items()])


def _baseline_predictions(
    methods: dict[str, Method], contest: Contest, data: Prepared, rows: np.ndarray
) -> Iterator[tuple[Entrant, np.ndarray]]:
    options = contest.options
    predictors: dict[Entrant, Predict] = {}
    cells = training_cells(data, options)
    for r, y in enumerate(cells.y.T if methods else ()):
        task = Task(
            replace(cells, y=y[:, None])[~np.isnan(y)], options.gamma, contest.gammas, options.training, options.rng
        )
        predictors |= {
            (r, name, gamma): predict for name, fit in methods.items() for gamma, predict in fit(task).items()
        }
    if predictors:
        yield from zip(
            predictors, np.hstack(list(data.stream.map(partial(_predict_chunk, predictors), rows))), strict=True
        )


def _errors(predicted: np.ndarray, observed: np.ndarray, levelled: np.ndarray, codes: np.ndarray) -> pd.DataFrame:
    """One entrant's errors by label code. The controls, which are code 0, serve as the reference for effects."""
    is_known = ~np.isnan(observed)
    labels, position, sizes = np.unique(codes[is_known], return_inverse=True, return_counts=True)
    error = (predicted - observed)[is_known]
    mse, bias, mean = group_means(np.column_stack([error**2, error, levelled[is_known]]), position, len(labels)).T
    observed_effect = mean - mean[0]
    columns = {"n_cells": sizes, "mse": mse, "bias": bias, "effect": observed_effect + bias - bias[0]}
    return (
        pd.DataFrame(columns | {"observed_effect": observed_effect}, labels).iloc[1:].replace([np.inf, -np.inf], np.nan)
    )


def _error_tables(
    problem: Problem, result: Result, rows: np.ndarray, predictions: list[tuple[Entrant, np.ndarray]]
) -> Iterator[pd.DataFrame]:
    labels, observed = problem.labels, result.observed[rows]
    levelled, targets = observed - result.offset[rows], np.array(joined(labels.carries, labels.target_names, "+"))
    is_own = (labels.carries @ result.model.preprocessor.targets_response(labels.target_names)).toarray()
    for (r, method, gamma), predicted in predictions:
        if gamma is not None and not np.isfinite(predicted).all():
            continue  # an unstable γ has no row, unlike a method that fails
        errors = _errors(predicted, observed[:, r], levelled[:, r], labels.codes[rows])
        yield errors.assign(
            response=problem.responses[r],
            perturbation=labels.names[errors.index],
            target=targets[errors.index],
            method=method,
            gamma=np.nan if gamma is None else gamma,
            is_own=is_own[errors.index, r],
        )


def _with_our_effects(table: pd.DataFrame, result: Result) -> pd.DataFrame:
    """Give our model the effects that `tl.effects` predicts, in place of its averaged predictions."""
    ours = blind_effects(result).unstack().reindex(pd.MultiIndex.from_frame(table[["response", "perturbation"]]))
    is_ours = (table["method"] == OURS) & table["gamma"].isna()
    return table.assign(effect=table["effect"].mask(is_ours, ours.to_numpy()))


def _with_noise_floor(table: pd.DataFrame) -> pd.DataFrame:
    """Add the least error that any method leaves in a perturbation once its bias there is taken out."""
    within = table.assign(mse=(table["mse"] - table["bias"] ** 2).clip(lower=0))
    floor = within.sort_values("mse").drop_duplicates(["response", "perturbation"]).sort_index()
    return pd.concat([table, floor.assign(method=NOISE_FLOOR, gamma=np.nan, bias=0.0, effect=np.nan)])


def score_split(contest: Contest, is_held: np.ndarray, is_scored: np.ndarray) -> tuple[Result, pd.DataFrame]:
    """Train without the labels in `is_held`, and give each method's errors on those in `is_scored`."""
    problem, labels = contest.problem, contest.problem.labels
    data = prepare_for(problem, is_held, contest.options)
    result = fit_prepared(problem, data, contest.options)
    rows = np.flatnonzero((np.append(is_scored, False)[labels.codes] | (labels.codes == 0)) & (result.env.codes >= 0))
    on_genes = {name: method for name, method in contest.baselines.items() if name != ORACLE}
    predictions = [
        *_our_predictions(result, contest.gammas, rows),
        *_baseline_predictions(on_genes, contest, data, rows),
    ]
    if contest.oracle is not None:
        true_latents = prepare_for(contest.oracle, is_held, contest.options)
        predictions += _baseline_predictions({ORACLE: contest.baselines[ORACLE]}, contest, true_latents, rows)

    table = pd.concat(_error_tables(problem, result, rows, predictions), ignore_index=True)
    return result, _with_noise_floor(_with_our_effects(table, result))
