from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from sc_cirrl._store._model import GeneMeans, Model


@dataclass(frozen=True)
class Result:
    """A model, and what it says of the cells of one screen. Arrays but the first two are (cells, responses)."""

    model: Model
    #: Each cell's perturbation. It is missing in a cell that is unassigned, empty or masked.
    env: pd.Categorical
    latents: np.ndarray
    score: np.ndarray
    #: The score of a model that never saw the cell's perturbation or, for a control, the cell.
    left_out_score: np.ndarray
    predicted: np.ndarray
    observed: np.ndarray
    #: What a cell adds to the squared error by being unlike the training screen; `None` if no cell does.
    added: np.ndarray | None = None

    @property
    def added_variance(self) -> np.ndarray:
        return np.broadcast_to(0.0, self.predicted.shape) if self.added is None else self.added

    @property
    def gene_means(self) -> GeneMeans | None:
        return self.model.gene_means

    @cached_property
    def offset(self) -> np.ndarray:
        """The level of each cell's batch, plus any correction by `adapt`."""
        return self.predicted - self.model.predict(self.latents, self.score)

    def centred_on_controls(self) -> "Result":
        """With intercepts that leave the training controls no mean residual, as effects are differences from them."""
        model = replace(self.model, regression=replace(self.model.heads, follows_perturbed=False))
        return replace(self, model=model, predicted=model.predict(self.latents, self.score) + self.offset)

    @cached_property
    def left_out(self) -> np.ndarray:
        """The predictions, with those for training perturbations and controls made by models blind to them."""
        env = np.append(self.model.training_env(self.env.categories), -1)[self.env.codes]
        left_out, rows = self.predicted.copy(), np.flatnonzero(env >= 0)
        env, latents = env[rows], self.latents[rows]
        for r in range(left_out.shape[1]):
            head = self.model.heads[r]
            coef = head.left_out_coef
            # Format 1 kept the left-out latents only as sums, so there each environment is moved as a whole.
            moved = (head.sums - head.fitted_sums)[:, 0, 1:-1] / np.maximum(head.sizes, 1)[:, None]
            intercept = head.left_out_intercept + (moved * coef).sum(1) * (not self.model.applied)
            linear = np.einsum("ij,ij->i", latents, coef[env, :-1]) + self.left_out_score[rows, r] * coef[env, -1]
            left_out[rows, r] = linear + intercept[env] + self.offset[rows, r]
        return left_out
