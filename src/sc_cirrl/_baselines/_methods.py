"""Every baseline by name. Each is a function from a `Task` to its predictors."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from sc_cirrl._baselines._linear import along_gamma, anchor_path, control_ridge, drig_path, ridge
from sc_cirrl._baselines._task import Fitted, Task
from sc_cirrl._utils._messages import suggestion

Method = Callable[[Task], Fitted]


def _constant(value: float, x: np.ndarray) -> np.ndarray:
    return np.full(len(x), value)


def _mean(task: Task, *, of_controls: bool) -> Fitted:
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
    "control_mean": partial(_mean, of_controls=True),
    "perturbed_mean": partial(_mean, of_controls=False),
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
