"""One response's effects: blind from the predictions, then informed by whichever cells were measured."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sc_cirrl._effects._correction import Corrected
from sc_cirrl._effects._groups import GroupMeans
from sc_cirrl._effects._mixture import Mixture
from sc_cirrl._effects._model_error import IS_ORDINARY, ModelError

_N_ROUNDS = 5


@dataclass(frozen=True)
class Estimate:
    """A value for each group, and the distribution of its error."""

    value: np.ndarray
    error: Mixture

    @property
    def pvalue(self) -> np.ndarray:
        """For a true value of 0, which a perturbation with a direct effect does not have."""
        return self.error.reweighted(IS_ORDINARY).pvalue(self.value)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        margin = self.error.margin(level)
        return self.value - margin, self.value + margin


@dataclass(frozen=True)
class Effects:
    """The evidence on one response. Arrays have a row for each group; the first, the controls', means nothing."""

    #: Of the predictions in all cells, and of the response and the residuals in the measured cells.
    predicted: GroupMeans
    observed: GroupMeans
    residual: GroupMeans
    corrected: Corrected
    #: What the model's error grows by, as these cells are unlike the training screen's.
    added: np.ndarray
    #: The variance of the knockdown, which no other gene shows, in a perturbation that targets the response itself.
    own: np.ndarray
    #: Guides of one target share a number.
    target: np.ndarray

    @property
    def is_measured(self) -> np.ndarray:
        return self.residual.n_cells > 0

    @cached_property
    def _known_variance(self) -> np.ndarray:
        """The part of the correction's error that does not have heavy tails."""
        return self.corrected.amplified + self.added

    @cached_property
    def blind(self) -> Estimate:
        """From no measured cell."""
        variance = self.predicted.shift_error(self.predicted.n_cells) + self._known_variance + self.own
        return Estimate(self.predicted.shift + self.corrected.value, self.corrected.error.plus(variance))

    @cached_property
    def _level(self) -> tuple[float, float, ModelError]:
        """The controls' true mean residual and its variance, and the model's error as the measured cells show it.

        A few measured controls give that level poorly, so the measured perturbations help. So does the training screen,
        where it was 0: it counts as one more perturbation.
        """
        rows = np.flatnonzero(self.is_measured[1:] & (self.own[1:] == 0)) + 1
        sampling, error = self.residual.error(self.residual.n_cells), self.corrected.model_error
        values = np.append((self.residual.mean - self.corrected.value)[rows], 0)
        difficulty, noise = (
            np.append(self.corrected.difficulty[rows], 1),
            np.append((sampling + self._known_variance)[rows], 0),
        )
        codes = np.unique(self.target[rows], return_inverse=True)[1]
        shares = np.append(1 / np.bincount(codes)[codes], 1)
        of_controls = self.is_measured[0] / sampling[0]
        level, variance = (self.residual.mean[0], sampling[0]) if of_controls else (np.median(values), 0)
        for _ in range(_N_ROUNDS):
            misses = values - level
            error = self.corrected.model_error.learn(misses[:-1], difficulty[:-1], noise[:-1] + variance, shares[:-1])
            weights = shares * error.of(difficulty).plus(noise).given(misses, variance).precision
            variance = 1 / (weights.sum() + of_controls)
            level = variance * (weights @ values + of_controls * self.residual.mean[0])
        return level, variance, error

    @cached_property
    def informed(self) -> Estimate:
        """Measured cells count as they are, and the others' residuals are imputed by their posterior mean.

        So it is `blind` where no cell is measured, and the difference of the measured means where all are.
        """
        if not self.is_measured[1:].any():
            return self.blind
        (level, level_variance, model_error), n_cells = self._level, self.predicted.n_cells
        sampling, measured = self.residual.error(self.residual.n_cells), self.residual.n_cells / n_cells
        prior = model_error.of(self.corrected.difficulty).plus(self._known_variance + self.own)
        miss, noise = self.residual.mean - level - self.corrected.value, sampling + level_variance
        chances = np.where(self.is_measured[:, None], prior.plus(noise).given(miss).chances, prior.chances)
        # How far the measured cells are believed, under each component of the prior and on average.
        trust = (1 - (1 - measured)[:, None] * noise[:, None] / (prior.variances + noise[:, None])) * self.is_measured[
            :, None
        ]
        mean_trust, in_both = (chances * trust).sum(1), np.minimum(measured, measured[0])
        value = self.blind.value + mean_trust * miss - in_both * (self.residual.mean[0] - level)

        variances = trust**2 * noise[:, None] + (1 - trust) ** 2 * prior.variances
        variances += ((trust - mean_trust[:, None]) * miss[:, None]) ** 2
        of_predictions = self.predicted.shift_error(n_cells)
        of_controls = in_both**2 * (sampling[0] - level_variance)
        covariance = in_both * (
            self.observed.shift_error(n_cells) - self.residual.shift_error(n_cells) - of_predictions
        )
        variances = np.maximum(variances + (of_predictions + of_controls + covariance)[:, None], 1e-3 * variances)
        return Estimate(value, Mixture(variances, chances))

    @cached_property
    def unexplained(self) -> Estimate:
        """The measured cells' mean residual from `blind`, and how large it would be if the state explained it all."""
        variance = self.residual.shift_error(self.residual.n_cells) + self._known_variance
        error = self._level[2].of(self.corrected.difficulty).reweighted(IS_ORDINARY).plus(variance)
        return Estimate(self.residual.shift - self.corrected.value, error)
