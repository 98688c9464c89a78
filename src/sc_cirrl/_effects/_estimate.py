"""One response's effects: blind from the predictions, then informed by whichever cells were measured."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sc_cirrl._effects._correction import Corrected
from sc_cirrl._effects._groups import GroupMeans
from sc_cirrl._effects._mixture import Mixture
from sc_cirrl._effects._model_error import IS_ORDINARY
from sc_cirrl._effects._shared_miss import Misses, SharedMiss

#: The share of a response's variance by which its level may differ between two experiments that look alike.
_LEVEL_SHARE = 0.05
#: Standard deviations of what is extrapolated: as a share of an effect's excess over every training effect, and in
#: those of the response for each unit by which the programs move farther than in training.
_EXTRAPOLATED_EFFECT, _EXTRAPOLATED_SHIFT = 0.5, 0.3


@dataclass(frozen=True)
class Estimate:
    """A value for each group, and the distribution of its error."""

    value: np.ndarray
    error: Mixture
    #: The part of each variance that concerns only the size of a real effect.
    size_variance: np.ndarray | float = 0.0

    @property
    def pvalue(self) -> np.ndarray:
        """For a true value of 0, with which there is no direct effect and no size to get wrong."""
        return self.error.plus(-self.size_variance).reweighted(IS_ORDINARY).pvalue(self.value)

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
    #: The mean of the variance that cells add by being unlike the training screen's, and the response's own variance.
    added: np.ndarray
    response_variance: float
    #: Whether it targets the response itself.
    is_own: np.ndarray
    #: Guides of one target share a number.
    target: np.ndarray

    @property
    def is_measured(self) -> np.ndarray:
        return self.residual.n_cells > 0

    @property
    def _blind_value(self) -> np.ndarray:
        return self.predicted.shift + self.corrected.value

    @property
    def _size_variance(self) -> np.ndarray:
        """The variance of a real effect's size that the left-out errors cannot show.

        A level or noise that all cells share cancels against the controls, but it may shrink or stretch the effects.
        """
        size = np.abs(self._blind_value)
        return (
            np.minimum(self.added / self.response_variance, 1) * size**2
            + (_EXTRAPOLATED_EFFECT * np.maximum(size - self.corrected.largest_seen, 0)) ** 2
            + (_EXTRAPOLATED_SHIFT * self.corrected.beyond_seen) ** 2 * self.response_variance
        )

    @property
    def _known_variance(self) -> np.ndarray:
        """The part of the correction's error that is not learnt from the perturbations.

        What a group adds beyond the controls, such as its batch's unknown level, counts in full.
        """
        return self.corrected.amplified + self._size_variance + np.maximum(self.added - self.added[0], 0)

    @property
    def _knockdown(self) -> np.ndarray:
        """The variance allowed for a knockdown of the response itself, which no other gene shows."""
        return self.is_own * self.response_variance

    @cached_property
    def blind(self) -> Estimate:
        """From no measured cell."""
        variance = self.predicted.shift_error(self.predicted.n_cells) + self._known_variance + self._knockdown
        return Estimate(self._blind_value, self.corrected.error.plus(variance), self._size_variance)

    @cached_property
    def _shared(self) -> SharedMiss:
        rows = np.flatnonzero(self.is_measured[1:] & ~self.is_own[1:]) + 1
        sampling = self.residual.error(self.residual.n_cells)
        misses = Misses(
            value=(self.residual.mean - self.corrected.value)[rows],
            noise=(sampling + self._known_variance)[rows],
            difficulty=self.corrected.difficulty[rows],
            predicted_effect=self._blind_value[rows],
            target=self.target[rows],
        )
        controls = (self.residual.mean[0], sampling[0]) if self.is_measured[0] else None
        level_variance = self.added[0] + _LEVEL_SHARE * self.response_variance
        return SharedMiss.fit(misses, self.corrected.model_error, controls, level_variance)

    @cached_property
    def informed(self) -> Estimate:
        """Measured cells count as they are, and the others' residuals are imputed by their posterior mean.

        So it is `blind` where no cell is measured, and the difference of the measured means where all are.
        """
        if not self.is_measured[1:].any():
            return self.blind
        shared, measured_share = self._shared, self.residual.n_cells / self.predicted.n_cells
        stretched = self.is_measured * self._blind_value
        miss = self.residual.mean - self.corrected.value - shared.level - shared.slope * stretched
        noise = self.residual.error(self.residual.n_cells) + shared.level_variance
        known = self._known_variance + self._knockdown + shared.slope_variance * stretched**2
        prior = shared.model_error.of(self.corrected.difficulty).plus(known)
        is_measured, with_noise = self.is_measured[:, None], prior.plus(noise)
        chances = np.where(is_measured, with_noise.given(miss).chances, prior.chances)
        # How far the miss is believed, under each component of the prior and on average.
        trust = is_measured * (1 - ((1 - measured_share) * noise)[:, None] / with_noise.variances)
        mean_trust = (chances * trust).sum(1)
        variances = trust**2 * noise[:, None] + (1 - trust) ** 2 * prior.variances
        variances += ((trust - mean_trust[:, None]) * miss[:, None]) ** 2

        in_both = np.minimum(measured_share, measured_share[0])
        value = self._blind_value + shared.slope * stretched + mean_trust * miss
        value -= in_both * (self.residual.mean[0] - shared.level)
        variances = np.maximum(variances + self._sampling(in_both)[:, None], variances / 1e3)
        return Estimate(value, Mixture(variances, chances), ~self.is_measured * self._size_variance)

    def _sampling(self, in_both: np.ndarray) -> np.ndarray:
        """What `informed` owes to the predictions' sampling, and to counting a share of the controls as they are."""
        n_cells = self.predicted.n_cells
        of_predictions = self.predicted.shift_error(n_cells)
        of_controls = self.residual.error(self.residual.n_cells)[0] - self._shared.level_variance
        covariance = self.observed.shift_error(n_cells) - self.residual.shift_error(n_cells) - of_predictions
        return of_predictions + in_both**2 * of_controls + in_both * covariance

    @cached_property
    def unexplained(self) -> Estimate:
        """The measured cells' mean residual from `blind`, and its error if the cells' state explained everything."""
        variance = self.residual.shift_error(self.residual.n_cells) + self._known_variance
        error = self._shared.model_error.of(self.corrected.difficulty).reweighted(IS_ORDINARY).plus(variance)
        return Estimate(self.residual.shift - self.corrected.value, error)
