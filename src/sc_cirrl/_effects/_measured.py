"""The one posterior given measured cells, for every table and for adapted predictions.

A measured perturbation's mean residual from its forecast is a level, plus a slope times the forecast, plus the
forecast's error, plus sampling noise. All perturbations share the first two. Arrays are (perturbations, responses).
"""

from dataclasses import dataclass, replace

import numpy as np

from sc_cirrl._comparison import Contrast
from sc_cirrl._effects._errors import IS_LARGE, IS_ORDINARY, UNKNOWN, Errors, Estimate, Forecast, fitted_scale
from sc_cirrl._effects._process import STRETCH_SD
from sc_cirrl._utils._arrays import group_sums

_N_ROUNDS = 3
#: A search for direct effects allows for this many times as many, or they would pass for large ordinary errors.
_DIRECT_ODDS = 3
#: The share of a cell's residual variance by which the response's level may differ between screens that look alike.
_LEVEL_SHARE = 0.05
#: A forecast that misses a perturbation's mean also misses its cells' differences, by this share of that square.
_OWN_SLOPES = 1 / 3


@dataclass(frozen=True)
class Misses:
    """The measured cells' mean residuals from the forecast, less those of their reference."""

    value: np.ndarray
    #: The sampling variance of each, which is infinite without a measured cell; and, for each response, the level's.
    noise: np.ndarray
    level_variance: np.ndarray

    @classmethod
    def of(cls, forecast: Forecast, blind: Contrast, residual: Contrast) -> "Misses":
        """The controls' sampling error is common to all perturbations, so it is the level."""
        is_measured = residual.n_cells > 0
        of_reference = residual.variance - np.where(is_measured, residual.own_variance, 0)
        level_variance = np.where(is_measured.any(axis=0), np.maximum(of_reference.min(axis=0), 0), 0)
        return cls(blind.shift + residual.shift - forecast.value, residual.variance - level_variance, level_variance)

    @classmethod
    def of_cells(
        cls, residuals: np.ndarray, group: np.ndarray, forecast: Forecast, level_variance: np.ndarray
    ) -> "Misses":
        """Without a reference, from (cells, responses). They count as varying by no less than training cells did."""
        is_known = ~np.isnan(residuals)
        known, n_groups = np.where(is_known, residuals, 0), len(forecast.value)
        sizes, sums, squares = (group_sums(part, group, n_groups) for part in (1.0 * is_known, known, known**2))
        mean = sums / np.maximum(sizes, 1)
        variance = np.maximum((squares - sums * mean) / np.maximum(sizes - 1, 1), forecast.cell_variance)
        noise = np.where(sizes > 0, variance / np.maximum(sizes, 1), np.inf)
        return cls(mean, noise, level_variance + _LEVEL_SHARE * forecast.cell_variance)


def _shared(misses: Misses, forecast: np.ndarray, errors: Errors) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The level, the slope's part of each miss, and the variance of their sum, by a robust regression."""
    is_measured = np.isfinite(misses.noise)
    noisy = errors.plus(np.where(is_measured, misses.noise, 1))
    terms = np.stack([np.broadcast_to(np.sqrt(misses.level_variance), forecast.shape), STRETCH_SD * forecast], axis=2)
    terms = terms.swapaxes(0, 1)
    weights = is_measured / noisy.mean(noisy.variances)
    for _ in range(_N_ROUNDS):
        weighted = terms.mT * weights.T[:, None]
        covariance = np.linalg.inv(weighted @ terms + np.eye(2))
        level, stretch = (terms * (covariance @ weighted @ misses.value.T[..., None]).mT).T
        variance = np.einsum("rpi,rpi->pr", terms @ covariance, terms)
        left = misses.value - level - stretch
        weights = is_measured * noisy.plus(variance).given(left).mean(1 / noisy.variances)
    return level[0], stretch, variance


@dataclass(frozen=True)
class Posterior:
    """What the measured cells say of a forecast's errors."""

    #: What to add to the forecast, and the distribution of the error that is left.
    correction: np.ndarray
    errors: Errors
    #: The share of each miss that is believed, beyond the level that all share.
    trust: np.ndarray
    level: np.ndarray
    #: The sampling variance of each miss from that level.
    noise: np.ndarray

    @classmethod
    def of(cls, forecast: Forecast, misses: Misses, measured_share: np.ndarray | float = 0.0) -> "Posterior":
        """The `measured_share` of a perturbation's cells count as they are, and the others get their posterior mean."""
        is_measured, unit = np.isfinite(misses.noise), forecast.cell_variance
        # Far from training, an error as large as the interval allows for is as rare as a direct effect.
        is_far = is_measured & ~IS_ORDINARY
        level, stretch, shared_variance = _shared(misses, forecast.value, forecast.errors(is_far))
        left = np.where(is_measured, misses.value - level - stretch, 0)
        noise = np.where(is_measured, misses.noise + shared_variance, np.inf)
        apart = (noise + forecast.knockdown_variance + forecast.far_variance) / unit
        # The expected errors rise to those measured. They never fall, as the level may hold an error that all share.
        scale = fitted_scale(left / np.sqrt(unit), forecast.expected / unit, apart)
        forecast = replace(forecast, expected=forecast.expected * np.maximum(is_measured * scale, 1))

        prior, noise = forecast.errors(is_far), np.where(is_measured, noise, 1)
        noisy = prior.plus(noise)
        noisy = replace(noisy, chances=np.where(is_measured, noisy.given(left).chances, prior.chances))
        trust = is_measured * (1 - (1 - measured_share) * noise / noisy.variances)
        mean_trust = noisy.mean(trust)
        variances = trust**2 * noise + (1 - trust) ** 2 * prior.variances + ((trust - mean_trust) * left) ** 2
        correction = is_measured * stretch + mean_trust * left
        return cls(correction, replace(noisy, variances=variances), mean_trust, level, noise)

    @property
    def mean_square(self) -> np.ndarray:
        """Of the forecast's error."""
        return self.correction**2 + self.errors.mean(self.errors.variances)


def own_slopes(predicted: np.ndarray, latents: np.ndarray, residuals: np.ndarray, missed: np.ndarray) -> np.ndarray:
    """What a ridge regression of one perturbation's known residuals adds to its cells, as (cells, responses).

    Each response has a slope on its own prediction and on each latent, which come in standard deviations. `missed` is
    the perturbation's `Posterior.mean_square` over a cell's variance.
    """
    own, shared = predicted - predicted.mean(axis=0), (latents - latents.mean(axis=0)) / np.sqrt(latents.shape[1])
    rows, size = np.flatnonzero(~np.isnan(residuals).all(axis=1)), 1 + latents.shape[1]
    is_known, z = ~np.isnan(residuals[rows]), shared[rows]
    p, y = own[rows] * is_known, np.nan_to_num(residuals[rows])
    gram = np.empty((len(missed), size, size))
    gram[:, 1:, 1:] = np.tensordot(is_known.T, z[:, :, None] * z[:, None], 1)
    gram[:, 0] = gram[:, :, 0] = np.column_stack([(p * p).sum(axis=0), p.T @ z])
    cross = np.column_stack([(p * y).sum(axis=0), y.T @ z])[..., None]
    # A miss also adds to the cells' scatter about any slopes, so even a vast one leaves them shrunk.
    prior = (_OWN_SLOPES * missed / (1 + missed))[:, None, None]
    slopes = np.linalg.solve(prior * gram + np.eye(size), prior * cross)[..., 0]
    return own * slopes[:, 0] + shared @ slopes[:, 1:].T


def best_estimate(forecast: Forecast, blind: Contrast, observed: Contrast, residual: Contrast) -> Estimate:
    """The forecast where no cell is measured, and the plain difference where all are."""
    sampling, is_measured = np.where(blind.n_cells > 0, blind.variance, 1), observed.n_cells > 0
    by_chance = forecast.gain**2 * sampling + forecast.null_variance
    if not is_measured.any():
        return Estimate(forecast.value, forecast.errors().plus(sampling), by_chance, forecast.far_variance)
    share = observed.n_cells / np.maximum(blind.n_cells, 1)
    posterior = Posterior.of(forecast, Misses.of(forecast, blind, residual), share)
    # In this share both a perturbation and its reference are measured, so the level needs no estimate.
    in_both = np.minimum(share, (observed.n_controls + 1e-9) / (blind.n_controls + 1e-9))
    # A response can be constant in some cells, as a gene that is silent there.
    of_both = in_both**2 * np.where(is_measured, observed.variance, 0) + forecast.cell_variance / UNKNOWN
    left = posterior.errors.plus(sampling)
    null_variance = by_chance + posterior.trust**2 * posterior.noise
    return Estimate(
        value=forecast.value + posterior.correction + in_both * posterior.level,
        errors=replace(left, variances=(1 - in_both) * left.variances + of_both),
        null_variance=(1 - in_both) * null_variance + of_both,
        far_variance=forecast.far_variance * (1 - posterior.trust) ** 2,
    )


def unexplained(forecast: Forecast, blind: Contrast, residual: Contrast) -> Estimate:
    """Each measured miss, with the error that it would have if the cells' state explained everything."""
    value, unit = blind.shift + residual.shift - forecast.value, forecast.cell_variance
    apart = (residual.variance + forecast.knockdown_variance + forecast.far_variance) / unit
    stretch = (STRETCH_SD * forecast.value) ** 2
    scale = fitted_scale(value / np.sqrt(unit), forecast.expected / unit, apart, stretch / unit, _DIRECT_ODDS)
    forecast = replace(forecast, expected=forecast.expected * scale + stretch, knockdown_variance=np.zeros(1))
    sampling = np.where(residual.n_cells > 0, residual.variance, 1) + unit / UNKNOWN
    return Estimate(value, forecast.errors(is_far=IS_LARGE).weighted(IS_ORDINARY).plus(sampling), sampling, np.zeros(1))
