"""How wrong an effect may be: errors with heavy tails, as mixtures of centred Gaussians."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri, softmax

#: The kinds of error, and their chances. Each has a multiple of the expected variance, plus a multiple of one cell's.
#: The last two are direct effects, which reach the response by a route that the genes do not show.
_OF_EXPECTED, _OF_A_CELL, _CHANCES = np.array(
    [[1 / 6, 1 / 2, 2, 1, 1], [0, 0, 0, 1 / 4, 9], [0.4, 0.4, 0.17, 0.025, 0.005]]
)[..., None, None]
IS_ORDINARY, IS_LARGE = _OF_A_CELL == 0, _OF_EXPECTED >= 1
#: The logs of the scales that are tried, and their standard deviations among responses and among screens.
_LOG_SCALES, _AMONG_RESPONSES, _AMONG_SCREENS = np.arange(-6.0, 7), 1.5, 2.0
_ENOUGH_PERTURBATIONS = 300
#: The sampling variance of what was not measured.
UNKNOWN = 1e12


@dataclass(frozen=True)
class Errors:
    """The distribution of each estimate's error, as (kinds, perturbations, responses)."""

    variances: np.ndarray
    chances: np.ndarray

    @classmethod
    def of(cls, expected: np.ndarray, cell_variance: np.ndarray | float = 1.0) -> "Errors":
        return cls(_OF_EXPECTED * expected + _OF_A_CELL * cell_variance, _CHANCES)

    def plus(self, variance: np.ndarray | float) -> "Errors":
        return Errors(self.variances + variance, self.chances)

    def weighted(self, weights: np.ndarray) -> "Errors":
        joint = self.chances * weights
        return Errors(self.variances, joint / joint.sum(axis=0))

    def densities(self, errors: np.ndarray) -> np.ndarray:
        """Up to a constant, and never quite 0, so that an error beyond every kind goes to the widest."""
        return np.exp(-np.minimum(errors**2 / self.variances / 2, 500 - _OF_A_CELL)) / np.sqrt(self.variances)

    def given(self, errors: np.ndarray) -> "Errors":
        """With each kind's chance of having made each error."""
        return self.weighted(self.densities(errors))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Average over the kinds."""
        return (self.chances * values).sum(axis=0)

    def margin(self, level: float) -> np.ndarray:
        """Half the width of the interval that holds the error with chance `level`.

        The tail is convex, so Newton's method climbs to it from below without overshooting.
        """
        sd, wanted = np.sqrt(self.variances).reshape(len(self.variances), -1), (1 - level) / 2
        chances = np.broadcast_to(self.chances, self.variances.shape).reshape(sd.shape)
        margin, active = -ndtri(wanted) * sd.min(axis=0), np.arange(sd.shape[1])
        while len(active):
            z, own = margin[active] / sd[:, active], chances[:, active]
            density = (own * np.exp(-(z**2) / 2) / sd[:, active]).sum(axis=0) / np.sqrt(2 * np.pi)
            step = ((own * ndtr(-z)).sum(axis=0) - wanted) / density
            margin[active] += step
            active = active[step > 1e-3 * margin[active]]
        return margin.reshape(self.variances.shape[1:])


def fitted_scale(
    errors: np.ndarray,
    expected: np.ndarray,
    noise: np.ndarray,
    fixed: np.ndarray | float = 0.0,
    direct_odds: float = 1.0,
) -> np.ndarray:
    """For each response, the factor by which (perturbations, responses) expected variances are too small.

    The errors are in standard deviations of a cell, and seen through `noise`. A `fixed` variance is expected too,
    and is not scaled. The responses' factors are log-normal about a common one, so that each learns from the others.
    Direct effects count as `direct_odds` times as common as usual.
    """
    some = np.flatnonzero((noise < UNKNOWN).any(axis=1))
    some = some[:: 1 + len(some) // _ENOUGH_PERTURBATIONS]
    errors, expected, noise, fixed = (
        part[some] for part in np.broadcast_arrays(errors, expected, np.minimum(noise, UNKNOWN), fixed)
    )
    odds = np.where(IS_ORDINARY, 1, direct_odds)
    candidates = (Errors.of(scale * expected + fixed).weighted(odds).plus(noise) for scale in np.exp(_LOG_SCALES))
    likelihood = softmax([np.log(each.mean(each.densities(errors))).sum(axis=0) for each in candidates], axis=0)
    prior = softmax(-((np.subtract.outer(_LOG_SCALES, _LOG_SCALES) / _AMONG_RESPONSES) ** 2) / 2, axis=1)
    common = softmax(np.log(prior @ likelihood).sum(axis=1) - (_LOG_SCALES / _AMONG_SCREENS) ** 2 / 2)
    posterior = (common @ prior)[:, None] * likelihood
    return np.exp(_LOG_SCALES @ posterior / posterior.sum(axis=0))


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
    #: The factor by which `value` enlarges the cells' mean prediction, and so also what chance puts into that.
    gain: float = 1.0

    def errors(self, is_far: np.ndarray | bool = False) -> Errors:
        """`is_far` marks the (kinds, perturbations, responses) of error that have the far variance too."""
        return Errors.of(self.expected, self.cell_variance).plus(self.knockdown_variance + is_far * self.far_variance)


@dataclass(frozen=True)
class Estimate:
    """Effects as (perturbations, responses), with all that is known of their errors."""

    value: np.ndarray
    errors: Errors
    #: The variance of `value` if the perturbation does nothing.
    null_variance: np.ndarray
    #: A further variance, which is that of the effect's size, far from training.
    far_variance: np.ndarray

    @cached_property
    def z(self) -> np.ndarray:
        return self.value / np.sqrt(self.null_variance)

    @property
    def variance(self) -> np.ndarray:
        """That of the Gaussian with the same 95% interval, leaving out the far variance."""
        return (self.errors.margin(0.95) / ndtri(0.975)) ** 2

    @cached_property
    def wrong_sign(self) -> np.ndarray:
        """The chance that the true effect is on the other side of 0."""
        return self.errors.mean(ndtr(-np.abs(self.value) / np.sqrt(self.errors.variances)))

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """A model understates what it has not seen. So where there is an effect, being far moves only the outer end."""
        margin, quantile = self.errors.margin(level), ndtri((1 + level) / 2)
        wide = np.sqrt(margin**2 + quantile**2 * self.far_variance)
        below, above = (np.where(side * self.z > quantile, margin, wide) for side in (1, -1))
        return self.value - below, self.value + above
