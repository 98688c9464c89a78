from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._settings import Training

#: From the genes of some cells to their predictions.
Predict = Callable[[np.ndarray], np.ndarray]
#: A trained method: as tuned under the key `None` and, if it has a γ, at each of the task's `gammas`.
Fitted = dict[float | None, Predict]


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


def left_out_mse(predictions: np.ndarray, cells: Cells) -> np.ndarray:
    """The MSE of each column of predictions, averaged over the perturbations, or over the controls if none."""
    is_scored = cells.fold >= 0
    envs, codes = np.unique(cells.env[is_scored], return_inverse=True)
    errors = group_means((predictions - cells.y)[is_scored] ** 2, codes, len(envs))
    return errors[envs > 0].mean(0) if envs.any() else errors[0]
