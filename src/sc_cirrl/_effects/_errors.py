"""How wrong an effect may be: errors with heavy tails, as mixtures of centred Gaussians."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri, softmax

#: The kinds of error. Each has a multiple of the expected variance, plus a multiple of one cell's. The last two are
#: direct effects, which reach the response by a route that the genes do not show, and can occur in any perturbation.
_OF_EXPECTED, _OF_A_CELL = np.array([1 / 3, 1, 4, 1, 1]), np.array([0, 0, 0, 0.25, 9])
_IS_ORDINARY, _IS_LARGE = _OF_A_CELL == 0, _OF_EXPECTED + _OF_A_CELL > 1
#: Their chances before any perturbation is seen, which count as much as this many errors.
USUAL_CHANCES, _PRIOR_COUNT = np.array([0.4, 0.4, 0.17, 0.025, 0.005]), 50
#: The logs of the scales that are tried, and their standard deviations among responses and among screens.
_LOG_SCALES, _AMONG_RESPONSES, _AMONG_SCREENS = np.arange(-6.0, 7), 1.5, 2.0
_N_EM_STEPS, _ENOUGH_PERTURBATIONS = 5, 300
#: The sampling variance of an effect that was not measured.
UNKNOWN = 1e12


@dataclass(frozen=True)
class Errors:
    """The distribution of each estimate's error. The first axis has the Gaussians."""

    variances: np.ndarray
    chances: np.ndarray

    @classmethod
    def of(cls, expected: np.ndarray, cell_variance: np.ndarray | float, chances: np.ndarray) -> "Errors":
        """For (perturbations, responses) expected variances."""
        variances = _OF_EXPECTED[:, None, None] * expected + _OF_A_CELL[:, None, None] * cell_variance
        return cls(variances, chances[:, None, None])

    def plus(self, variance: np.ndarray | float) -> "Errors":
        return Errors(self.variances + variance, self.chances)

    def ordinary(self) -> "Errors":
        """If there is no direct effect."""
        chances = self.chances[_IS_ORDINARY]
        return Errors(self.variances[_IS_ORDINARY], chances / chances.sum(axis=0))

    def _log_densities(self, errors: np.ndarray) -> np.ndarray:
        return np.log(self.chances + 1e-30) - (np.log(self.variances) + errors**2 / self.variances) / 2

    def given(self, errors: np.ndarray) -> "Errors":
        """With each Gaussian's chance of having made each error."""
        return Errors(self.variances, softmax(self._log_densities(errors), axis=0))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Average over the Gaussians."""
        return (self.chances * values).sum(axis=0)

    def tail(self, errors: np.ndarray) -> np.ndarray:
        """The chance of an error at least as far from 0, on the same side."""
        return self.mean(ndtr(-np.abs(errors) / np.sqrt(self.variances)))

    def margin(self, level: float) -> np.ndarray:
        """Half the width of the interval that holds the error with chance `level`.

        The tail is convex, so Newton's method climbs to it from below without overshooting.
        """
        sd, wanted = np.sqrt(self.variances), (1 - level) / 2
        margin = -ndtri(wanted) * sd.min(axis=0)
        active, sd = np.arange(margin.size), sd.reshape(len(sd), -1)
        chances, flat = np.broadcast_to(self.chances, self.variances.shape).reshape(sd.shape), margin.reshape(-1)
        while len(active):
            z, own = flat[active] / sd[:, active], chances[:, active]
            density = (own * np.exp(-(z**2) / 2) / sd[:, active]).sum(axis=0) / np.sqrt(2 * np.pi)
            step = ((own * ndtr(-z)).sum(axis=0) - wanted) / density
            flat[active] += step
            active = active[step > 1e-3 * flat[active]]
        return flat.reshape(margin.shape)


def fitted_scale(errors: np.ndarray, expected: np.ndarray, noise: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """For each response, the factor by which (perturbations, responses) expected variances are too small.

    The errors are in standard deviations of a cell, and seen through `noise`. The responses' factors are log-normal
    about a common one, so that each learns from the others.
    """
    some = slice(None, None, 1 + len(errors) // _ENOUGH_PERTURBATIONS)
    errors, expected, noise = errors[some], expected[some], np.minimum(noise[some], UNKNOWN)
    evidence = np.array(
        [
            logsumexp(Errors.of(scale * expected, 1, chances).plus(noise)._log_densities(errors), axis=0).sum(axis=0)
            for scale in np.exp(_LOG_SCALES)
        ]
    )
    prior = softmax(-((np.subtract.outer(_LOG_SCALES, _LOG_SCALES) / _AMONG_RESPONSES) ** 2) / 2, axis=1)
    likelihood = softmax(evidence, axis=0)
    common = softmax(np.log(prior @ likelihood).sum(axis=1) - (_LOG_SCALES / _AMONG_SCREENS) ** 2 / 2)
    posterior = (common @ prior)[:, None] * likelihood
    return np.exp(_LOG_SCALES @ posterior / posterior.sum(axis=0))


def fitted_chances(errors: np.ndarray, expected: np.ndarray, noise: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """The chance of each kind of error, by expectation-maximisation over all perturbations and responses."""
    chances = USUAL_CHANCES
    for _ in range(_N_EM_STEPS):
        counts = Errors.of(expected, 1, chances).plus(noise).given(errors).chances[:, is_known].sum(axis=1)
        chances = (counts + _PRIOR_COUNT * USUAL_CHANCES) / (is_known.sum() + _PRIOR_COUNT)
    return chances


@dataclass(frozen=True)
class Forecast:
    """Effects from no measured cell, as (perturbations, responses). The variances leave out the cells' sampling."""

    value: np.ndarray
    #: The variances of an ordinary error; of a knockdown of the response itself; and of an effect far from training.
    expected: np.ndarray
    knockdown_variance: np.ndarray
    far_variance: np.ndarray
    #: What the training measurements add to the variance of `value` if the perturbation does nothing.
    null_variance: np.ndarray
    cell_variance: np.ndarray
    chances: np.ndarray

    def errors(self, is_far: np.ndarray | bool = False) -> Errors:
        """Where `is_far`, the larger kinds of error have the far variance too."""
        far = _IS_LARGE[:, None, None] * (is_far * self.far_variance)
        return Errors.of(self.expected, self.cell_variance, self.chances).plus(self.knockdown_variance + far)


@dataclass(frozen=True)
class Estimate:
    """Effects as (perturbations, responses), with all that is known of their errors."""

    value: np.ndarray
    errors: Errors
    #: The variance of `value` if the perturbation does nothing.
    null_variance: np.ndarray
    #: A further variance, far from training, which is about the effect's size.
    far_variance: np.ndarray

    @property
    def z(self) -> np.ndarray:
        """In standard deviations, if the perturbation does nothing."""
        return self.value / np.sqrt(np.maximum(self.null_variance, 1e-300))

    @property
    def variance(self) -> np.ndarray:
        """That of the Gaussian with the same 95% interval."""
        return (self.errors.margin(0.95) / ndtri(0.975)) ** 2 + self.far_variance

    @cached_property
    def wrong_sign(self) -> np.ndarray:
        """The chance that the true effect is on the other side of 0."""
        return self.errors.tail(self.value)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Where the sign is established at this level, the far variance moves only the outer end."""
        margin = self.errors.margin(level)
        wide = np.sqrt(margin**2 + ndtri((1 + level) / 2) ** 2 * self.far_variance)
        side = np.sign(self.value) * (np.abs(self.z) > ndtri((1 + level) / 2))
        return self.value - np.where(side > 0, margin, wide), self.value + np.where(side < 0, margin, wide)
