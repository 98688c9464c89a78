"""The one gradient-descent loop, for numpy arrays and torch tensors alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._utils._messages import progress_bar
from sc_cirrl._utils._settings import Training

_HISTORY_ROWS = 50


@dataclass(frozen=True)
class Descent:
    """The trained weights, and each loss as (recorded steps, models). Several small models train as one."""

    weights: dict[str, np.ndarray]
    steps: list[int]
    losses: dict[str, np.ndarray]

    def history(self, models: list[int] | slice = slice(None)) -> pd.DataFrame:
        return pd.DataFrame({"step": self.steps} | {name: by[:, models].mean(1) for name, by in self.losses.items()})


def flatten(weights: dict[str, np.ndarray]) -> np.ndarray:
    """All weights as one vector, because for networks this small the cost is per array, not per number."""
    return np.concatenate([array.ravel() for array in weights.values()], dtype=np.float32)


def unflatten(flat: np.ndarray, like: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Views of `flat` with the names and shapes of `like`."""
    parts = np.split(flat, np.cumsum([array.size for array in like.values()])[:-1])
    return {name: part.reshape(like[name].shape) for name, part in zip(like, parts, strict=True)}


def default_steps(n_cells: int) -> int:
    """Steps of 256 cells for a regression: thirty epochs on small data, and fewer as cells become plentiful."""
    return int(np.clip(min(30 * n_cells / 256, 10 * n_cells**0.5), 150, 2000))


def _share_of_rate(step: int, n_steps: int, schedule: str) -> float:
    warm_up = 0.15 * n_steps
    if schedule == "constant":
        return 1.0
    if step < warm_up:
        return (step + 1) / (warm_up + 1)
    return float(np.cos(np.pi / 2 * (step - warm_up) / (n_steps - warm_up)) ** 2)


def adamw(
    flat: Any,
    gradient_and_losses: Callable[[], tuple[Any, dict[str, Any]]],
    *,
    n_steps: int,
    learning_rate: float,
    weight_decay: Any,
    training: Training,
) -> tuple[list[int], dict[str, np.ndarray]]:
    """Update `flat` in place. Return the recorded steps, and each loss averaged over the steps since the last one."""
    momentum, squares = 0 * flat, 0 * flat
    steps, records, recent = [], [], []
    for step in progress_bar(range(1, n_steps + 1), "training"):
        gradient, losses = gradient_and_losses()
        rate = learning_rate * _share_of_rate(step - 1, n_steps, training.schedule)
        # These are sums where Adam has averages, which saves two passes; `size` and the floor make up for it.
        momentum *= 0.9
        momentum += gradient
        squares *= 0.999
        squares += gradient * gradient
        size = rate * (1000 * (1 - 0.999**step)) ** 0.5 * 0.1 / (1 - 0.9**step)
        flat *= 1 - rate * weight_decay
        flat -= size * momentum / (squares**0.5 + 3e-7)
        recent.append(losses)
        if step % max(1, n_steps // _HISTORY_ROWS) == 0 or step == n_steps:
            steps.append(step)
            records.append(np.mean([[loss.tolist() for loss in past.values()] for past in recent], axis=0))
            recent.clear()
            if not np.isfinite([*np.ravel(records[-1]), float(flat.sum())]).all():
                raise ValueError(f"The loss is not finite at step {step}. Lower `learning_rate`.")
    return steps, dict(zip(losses, np.swapaxes(records, 0, 1), strict=True))
