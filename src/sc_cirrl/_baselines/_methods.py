"""Every baseline by name: a function from a `Task` to its predictors, tuned on left-out training perturbations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sc_cirrl._head import GAMMAS, Drig
from sc_cirrl._utils._arrays import group_means, weighted_gram
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._messages import suggestion
from sc_cirrl._utils._networks import Training

#: From the genes of some cells to their predictions.
Predict = Callable[[np.ndarray], np.ndarray]
#: A trained method: as tuned under the key `None` and, if it has a γ, at each of the task's `gammas`.
Fitted = dict[float | None, Predict]
#: Fits a linear model at each setting: (predictors + 1, settings), the intercept last and NaN where there is no fit.
Path = Callable[[Cells, Sequence[float]], np.ndarray]

_PENALTIES = 10.0 ** np.arange(-5, 2.5, 0.5)


@dataclass(frozen=True)
class Task:
    """What a baseline is given: the cells that our model learnt one response from, and the same settings."""

    cells: Cells
    gamma: float | str
    gammas: list[float]
    training: Training
    seed: int

    @property
    def y(self) -> np.ndarray:
        return self.cells.y[:, 0]


Method = Callable[[Task], Fitted]


def left_out_mse(predictions: np.ndarray, cells: Cells) -> np.ndarray:
    """The MSE of each column of predictions, averaged over the perturbations, or over the controls if none."""
    is_scored = cells.fold >= 0
    envs, codes = np.unique(cells.env[is_scored], return_inverse=True)
    errors = group_means((predictions - cells.y)[is_scored] ** 2, codes, len(envs))
    return errors[envs > 0].mean(0) if envs.any() else errors[0]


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


def _constant(value: float, x: np.ndarray) -> np.ndarray:
    return np.full(len(x), value)


def _mean_response(task: Task, *, of_controls: bool) -> Fitted:
    return {None: partial(_constant, task.y[(task.cells.env == 0) == of_controls].mean())}


def _regressor(regressor: Any, task: Task) -> Fitted:
    from sklearn.base import clone

    return {None: clone(regressor).fit(task.cells.x, task.y).predict}


def _boosting(task: Task) -> Fitted:
    from sklearn.ensemble import HistGradientBoostingRegressor

    settings = {"learning_rate": 0.07, "max_leaf_nodes": 15, "max_iter": 400, "max_bins": 63, "n_iter_no_change": 20}
    return _regressor(
        HistGradientBoostingRegressor(**settings, early_stopping=True, random_state=task.seed % 2**32), task
    )


def _neural(name: str, task: Task) -> Fitted:
    from sc_cirrl._baselines._neural import neural_baseline

    return neural_baseline(name, task)


MEANS: dict[str, Method] = {
    "control_mean": partial(_mean_response, of_controls=True),
    "perturbed_mean": partial(_mean_response, of_controls=False),
}
_SIMPLE: dict[str, Method] = MEANS | {"ridge": ridge, "control_ridge": control_ridge, "boosting": _boosting}
#: This one is given the true latents in place of the genes.
ORACLE = "oracle"
_NAMED: dict[str, Method] = _SIMPLE | {
    "erm": partial(_neural, "erm"),
    "irm": partial(_neural, "irm"),
    "linear_drig": partial(along_gamma, drig_path),
    "anchor": partial(along_gamma, anchor_path),
    ORACLE: partial(along_gamma, drig_path),
}


def choose_methods(baselines: Any, *, simple: bool, reserved: tuple[str, ...]) -> dict[str, Method]:
    """Read the user's `baselines`: names, regressors, or a mapping from names to regressors."""
    methods = dict(_SIMPLE) if simple else {}
    is_one = isinstance(baselines, str | Mapping) or hasattr(baselines, "fit")
    for item in [baselines] if is_one else baselines or ():
        if isinstance(item, str):
            if item not in _NAMED:
                raise ValueError(f"{item!r} is not a baseline. {suggestion(item, _NAMED)}")
            methods[item] = _NAMED[item]
            continue
        for name, regressor in (item if isinstance(item, Mapping) else {type(item).__name__: item}).items():
            if not (hasattr(regressor, "fit") and hasattr(regressor, "predict")):
                raise TypeError(f"A baseline must be a name or a scikit-learn regressor, not {regressor!r}.")
            if name in (*methods, *_NAMED, *reserved):
                raise ValueError(f"Two methods are called {name!r}. Name yours with a dict.")
            methods[name] = partial(_regressor, regressor)
    return methods
