"""What the effects keep of the training screen. Arrays are (perturbations, responses) unless they say otherwise."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._effects._readouts import Readouts
from sc_cirrl._head import linear_by_fit

#: A shift is unlike anything in training if its unexplored part is over one standard deviation of a cell long. A
#: response then gets this many times a cell's variance for each factor of e in the square of that.
_FAR_VARIANCE = 1.3


@dataclass(frozen=True)
class Trained:
    """The training perturbations, as shifts from their controls. Guides of one target are one perturbation."""

    target_names: np.ndarray
    #: (pairs, 2): each perturbation with each of its targets.
    target_pairs: np.ndarray
    #: The fold whose models never saw it, or −1.
    fold: np.ndarray
    #: Of the read-outs, denoised; and of the latents.
    readouts: np.ndarray
    latents: np.ndarray
    #: Of the scores: by the fold's models, and by those that saw every perturbation.
    left_out_score: np.ndarray
    score: np.ndarray
    #: The measured effect, the cells that it rests on, and whether it is on the target's own gene.
    effect: np.ndarray
    n_measured: np.ndarray
    is_own: np.ndarray

    def predicted(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By the models that never saw each, and by those that did, for heads of (fits, latents + 1, responses)."""
        blind = linear_by_fit(coef, self.fold, self.latents, self.left_out_score)
        return blind, linear_by_fit(coef, np.full(len(self.fold), -1), self.latents, self.score)

    def overlap(self, targets: sparse.csr_array, target_names: np.ndarray) -> sparse.csr_array:
        """(others, training perturbations): the squared cosine of their sets of targets, from (others, targets)."""
        row, target = self.target_pairs.T
        column = pd.Index(target_names).get_indexer(self.target_names)[target]
        weights, is_shared = np.bincount(row)[row] ** -0.5, column >= 0
        own = sparse.csr_array(
            (weights[is_shared], (column[is_shared], row[is_shared])), (len(target_names), len(self.fold))
        )
        return sparse.csr_array(sparse.diags_array(1 / np.maximum(targets.sum(axis=1), 1)) @ (targets @ own).power(2))


@dataclass(frozen=True)
class EffectsModel:
    readouts: Readouts
    #: (read-outs, responses): the regression on the programs, among the cells of one perturbation.
    slopes: np.ndarray
    #: The training controls: their mean read-outs and their number.
    origin: np.ndarray
    n_controls: int
    trained: Trained
    #: For each response, the variance of a cell's left-out residual about its perturbation's mean; and the factor by
    #: which the expected variances of the training perturbations' leave-one-out errors were too small.
    cell_variance: np.ndarray
    calibration: np.ndarray

    @property
    def axes(self) -> np.ndarray:
        return self.readouts.axes

    def unexplored(self, shifts: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Each shift's squared length, in standard deviations of a cell, in directions that training did not explore.

        It is the posterior variance of a linear effect, with unit priors for its slopes and for each training miss.
        What sampling adds is taken off, and so are two standard errors.
        """
        trained, shifts, sd = map(self.readouts.as_distances, (self.trained.readouts, shifts, np.sqrt(variances)))
        metric = np.linalg.inv(np.eye(trained.shape[1]) + trained.T.astype(float) @ trained)
        by_chance = sd**2 @ np.diag(metric) + 2 * np.sqrt(2 * (sd**2 @ metric**2 * sd**2).sum(axis=1))
        return (shifts @ metric * shifts).sum(axis=1) - by_chance

    def far_variance(self, shifts: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """It is 0 unless the shift is unlike anything in training. Then it may be a pathway that the response is in."""
        excess = np.log(np.maximum(self.unexplored(shifts, variances), 1))
        return np.outer(excess, _FAR_VARIANCE * self.cell_variance)
