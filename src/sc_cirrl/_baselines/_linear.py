"""Linear baselines, each tuned on left-out folds of the training perturbations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sc_cirrl._baselines._task import Fitted, Task, left_out_mse
from sc_cirrl._head import GAMMAS, Drig
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._linear import weighted_gram

#: Fits a linear model at each setting: (predictors + 1, settings), the intercept last and NaN where there is no fit.
Path = Callable[[Cells, Sequence[float]], np.ndarray]

_PENALTIES = 10.0 ** np.arange(-5, 2.5, 0.5)


def _moments(cells: Cells, centre: np.ndarray) -> np.ndarray:
    joint = np.column_stack([cells.x, cells.y]) - centre
    return weighted_gram(joint, np.full(len(joint), 1 / len(joint)))


def _mean(cells: Cells) -> np.ndarray:
    return np.append(cells.x.mean(0, dtype=float), cells.y.mean())


def _with_intercepts(coefs: list[np.ndarray], centre: np.ndarray) -> np.ndarray:
    return np.vstack([np.transpose(coefs), centre[-1] - np.array(coefs) @ centre[:-1]])


def ridge_path(cells: Cells, penalties: Sequence[float]) -> np.ndarray:
    moments = _moments(cells, centre := _mean(cells))
    values, vectors = np.linalg.eigh(moments[:-1, :-1])
    projected, unit = vectors.T @ moments[:-1, -1], max(values.mean(), 1e-12)
    return _with_intercepts([vectors @ (projected / (values + penalty * unit)) for penalty in penalties], centre)


def drig_path(cells: Cells, gammas: Sequence[float]) -> np.ndarray:
    controls = cells[cells.env == 0]
    centre = _mean(controls)
    problem = Drig(_moments(controls, centre), _moments(cells, centre))
    return _with_intercepts([problem.coef(g) * (1 if g <= problem.max_gamma else np.nan) for g in gammas], centre)


def anchor_path(cells: Cells, gammas: Sequence[float]) -> np.ndarray:
    """Anchor regression (Rothenhäusler et al. 2021) is DRIG with the within-environment moments as the controls'."""
    pooled, sizes = _moments(cells, centre := _mean(cells)), np.bincount(cells.env)
    means = group_means(np.column_stack([cells.x, cells.y]) - centre, cells.env, len(sizes))
    problem = Drig(pooled - weighted_gram(means, sizes / sizes.sum()), pooled)
    return _with_intercepts([problem.coef(gamma) for gamma in gammas], centre)


def _predict(coefs: np.ndarray, x: np.ndarray) -> np.ndarray:
    return x @ coefs[:-1] + coefs[-1]


def _tuned(path: Path, cells: Cells, settings: Any) -> np.ndarray:
    """The fit with the least error on left-out folds, among the settings that every fold can fit."""
    predictions, fits = np.zeros((len(cells.env), len(settings))), path(cells, settings)
    for fold in np.unique(cells.fold[cells.fold >= 0]):
        is_scored = cells.fold == fold
        predictions[is_scored] = _predict(path(cells[cells.visible_to(fold)], settings), cells.x[is_scored])
    return fits[:, np.nanargmin(np.where(np.isfinite(fits[-1]), left_out_mse(predictions, cells), np.nan))]


def ridge(task: Task) -> Fitted:
    return {None: partial(_predict, _tuned(ridge_path, task.cells, _PENALTIES))}


def control_ridge(task: Task) -> Fitted:
    return {None: partial(_predict, _tuned(ridge_path, task.cells[task.cells.env == 0], _PENALTIES))}


def along_gamma(path: Path, task: Task) -> Fitted:
    own = _tuned(path, task.cells, GAMMAS) if isinstance(task.gamma, str) else path(task.cells, [task.gamma])[:, 0]
    others = list(path(task.cells, task.gammas).T) if task.gammas else []
    return {gamma: partial(_predict, coefs) for gamma, coefs in zip([None, *task.gammas], [own, *others], strict=True)}
