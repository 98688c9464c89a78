"""The methods that ours is compared with. Each is tuned on left-out folds of the training perturbations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sc_cirrl._head._head import GAMMAS, Drig
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._linear import weighted_gram
from sc_cirrl._utils._types import Cells

Predictor = Callable[[np.ndarray], np.ndarray]
#: Fits a linear model at each setting: (predictors + 1, settings), the intercept last and NaN where there is no fit.
Path = Callable[[Cells, Sequence[float]], np.ndarray]

_PENALTIES = 10.0 ** np.arange(-5, 2.5, 0.5)


def perturbation_mse(predictions: np.ndarray, cells: Cells) -> np.ndarray:
    """The MSE of each column of predictions, averaged over the perturbations, or over the controls if none."""
    errors = group_means((predictions - cells.y[:, None]) ** 2, cells.env, cells.env.max() + 1)
    return errors[1:].mean(0) if len(errors) > 1 else errors[0]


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


def linear_predictions(coefs: np.ndarray, x: np.ndarray) -> np.ndarray:
    return x @ coefs[:-1] + coefs[-1]


def tuned(path: Path, cells: Cells, settings: Any = GAMMAS) -> float:
    """The setting with the least error on left-out folds, among those that every fold can fit."""
    predictions = np.empty((len(cells.y), len(settings)))
    for fold in np.unique(cells.fold):
        left_out = cells.fold == fold
        predictions[left_out] = linear_predictions(path(cells[~left_out], settings), cells.x[left_out])
    can_fit = np.isfinite(path(cells, settings)[-1])
    return float(settings[np.nanargmin(np.where(can_fit, perturbation_mse(predictions, cells), np.nan))])


def ridge(cells: Cells) -> Predictor:
    return partial(linear_predictions, ridge_path(cells, [tuned(ridge_path, cells, _PENALTIES)])[:, 0])


def constant(value: float) -> Predictor:
    return lambda x: np.full(len(x), value)


def estimator(regressor: Any, cells: Cells) -> Predictor:
    from sklearn.base import clone

    return clone(regressor).fit(cells.x, cells.y).predict


def boosting(cells: Cells, seed: int) -> Predictor:
    from sklearn.ensemble import HistGradientBoostingRegressor

    settings = {"learning_rate": 0.07, "max_leaf_nodes": 15, "max_iter": 400, "max_bins": 63, "n_iter_no_change": 20}
    return estimator(HistGradientBoostingRegressor(**settings, early_stopping=True, random_state=seed % 2**32), cells)
