"""What the training perturbations teach about another's effect, before any of its cells is measured.

The cells' mean prediction gets two corrections: what counting noise made the predictor understate, and a Gaussian
process of the misses that remain in the training perturbations, over their shifts in the genes. Arrays are
(perturbations, responses) unless they say otherwise, and inside the process in standard deviations of a cell.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from sc_cirrl._effects._errors import IS_ORDINARY, UNKNOWN, Errors, Forecast, fitted_scale
from sc_cirrl._effects._stage import EffectsModel
from sc_cirrl._utils._arrays import principal_axes

#: Two shifts' misses have the correlation exp(−this × (1 − their cosine)), apart from what is each one's own.
_SHARPNESS = 4
#: The variance of a perturbation's own miss, beside 1 for what a typical shift shares with those like it: in any
#: perturbation, and in proportion to its shift's length.
_OWN_MISS, _OWN_MISS_BY_SHIFT = 0.25, 0.1
#: The variance of the miss that all share, as when any guide differs from the controls' in ways that no gene shows.
_COMMON_MISS = 0.1
#: A miss of an eighth of a cell's standard deviation is always expected, and is the first guess of the others' unit.
_USUAL_MISS = (1 / 8) ** 2
#: The share by which a regularised predictor makes all of a response's effects too small: its prior mean and spread.
_SLOPE, _SLOPE_SD = 0.2, 0.1
#: The standard deviation of the share by which another screen stretches all effects.
STRETCH_SD = 0.25
#: These bound the work and the memory.
_MAX_LANDMARKS, _MAX_FEATURES, _VALUES_AT_ONCE = 256, 64, 2**22


@dataclass(frozen=True)
class Shifts:
    """Any perturbations, as shifts from their controls."""

    #: Of the read-outs, and their sampling variances.
    readouts: np.ndarray
    variances: np.ndarray
    is_own: np.ndarray
    #: See `Trained.overlap`.
    overlap: sparse.csr_array
    #: For each response, what the cells add to the squared error by being unlike the training screen's.
    added_variance: np.ndarray


def _kernel(shifts: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A miss's variance grows with the shift's length, and misses are alike where the shifts point the same way."""
    lengths = np.outer(np.linalg.norm(shifts, axis=1), np.linalg.norm(others, axis=1))
    return np.sqrt(lengths) * np.exp(_SHARPNESS * (shifts @ others.T / np.maximum(lengths, 1e-300) - 1))


@dataclass(frozen=True)
class _Rows:
    """Perturbations as the regression sees them."""

    #: (perturbations, features), whose products approximate the kernel.
    features: np.ndarray
    #: The mean prediction with the slope's prior mean; and what counting noise hid, as uncertain as it is large.
    predicted: np.ndarray
    understated: np.ndarray
    #: (perturbations, 1): the prior variance of the miss, over the amplitude: in all, and the part no feature carries.
    total: np.ndarray
    alone: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "_Rows":
        return _Rows(*(part[rows] for part in vars(self).values()))


@dataclass(frozen=True)
class Process:
    """The Gaussian process of the training misses, under heads of (fits, latents + 1, responses)."""

    model: EffectsModel
    coef: np.ndarray

    @cached_property
    def _unit(self) -> np.ndarray:
        return np.sqrt(self.model.cell_variance)

    @cached_property
    def _basis(self) -> tuple[float, np.ndarray, np.ndarray]:
        """The typical shift's length, the longest shifts in that unit, and Nyström's map from a kernel to features."""
        patterns = self.model.readouts.as_patterns(self.model.trained.readouts).astype(float)
        squares = (patterns**2).sum(axis=1)
        length = np.sqrt(squares.mean() + 1 / self.model.n_controls)
        landmarks = patterns[np.argsort(-squares, kind="stable")[:_MAX_LANDMARKS]] / length
        values, vectors = principal_axes(_kernel(landmarks, landmarks), _MAX_FEATURES)
        is_kept = values > 1e-6
        return length, landmarks, vectors[:, is_kept] / np.sqrt(values[is_kept])

    def _rows(self, readouts: np.ndarray, predicted: np.ndarray) -> _Rows:
        length, landmarks, to_features = self._basis
        patterns = self.model.readouts.as_patterns(readouts) / length
        common = np.full(len(patterns), np.sqrt(_COMMON_MISS))
        features = np.column_stack([_kernel(patterns, landmarks) @ to_features, common])
        total = _COMMON_MISS + _OWN_MISS + (1 + _OWN_MISS_BY_SHIFT) * np.linalg.norm(patterns, axis=1, keepdims=True)
        understated = self.model.readouts.understated(readouts, self.model.slopes)
        predicted = (1 + _SLOPE) * predicted
        alone = total - (features**2).sum(axis=1, keepdims=True)
        return _Rows(features, predicted / self._unit, understated / self._unit, total, alone)

    @cached_property
    def _trained(self) -> _Rows:
        return self._rows(self.model.trained.readouts, self.model.trained.predicted(self.coef)[0])

    @cached_property
    def _misses(self) -> np.ndarray:
        return self.model.trained.effect / self._unit - self._trained.predicted - self._trained.understated

    @cached_property
    def _noise(self) -> np.ndarray:
        """Of each miss, as evidence about the others. A knockdown of the response itself is none."""
        trained = self.model.trained
        return np.where((trained.n_measured > 0) & ~trained.is_own, 1 / np.maximum(trained.n_measured, 1), UNKNOWN)

    @cached_property
    def _amplitude(self) -> np.ndarray:
        noise = self._noise + 1 / self.model.n_controls
        return _USUAL_MISS * fitted_scale(self._misses, _USUAL_MISS * self._trained.total, noise)

    def _terms(self, rows: _Rows, some: np.ndarray, of_controls: float = 0.0) -> np.ndarray:
        """(responses, perturbations, terms), scaled so that every coefficient has a standard normal prior.

        The last term is the training controls' sampling error, which is in every training miss and in no new one.
        """
        slope = _SLOPE_SD * rows.predicted.T[some, :, None]
        shared = np.sqrt(self._amplitude[some, None, None]) * rows.features
        return np.concatenate([shared, slope, np.full(slope.shape, of_controls)], axis=2)

    def _regress(self, weights: np.ndarray, rows: _Rows, own: np.ndarray) -> np.ndarray:
        """The posterior mean and variance of what `rows` share with the training misses, which have these precisions.

        Each is computed without the training perturbation `own`, unless that is −1.
        """
        seen, paired = np.flatnonzero(weights.any(axis=1)), np.flatnonzero(own >= 0)
        paired = paired[np.isin(own[paired], seen)]
        trained, own = self._trained[seen], np.searchsorted(seen, own[paired])
        (n_rows, n_responses), found = rows.predicted.shape, np.empty((2, *rows.predicted.shape))
        step = max(1, _VALUES_AT_ONCE // (max(len(seen), n_rows) * (rows.features.shape[1] + 2)))
        for some in np.split(np.arange(n_responses), range(step, n_responses, step)):
            x, new = self._terms(trained, some, self.model.n_controls**-0.5), self._terms(rows, some)
            w, y = (part[np.ix_(seen, some)].T for part in (weights, self._misses))
            covariance = np.linalg.inv((x * w[..., None]).mT @ x + np.eye(x.shape[2]))
            coef = covariance @ (x.mT @ (w * y)[..., None])
            mean, variance = (new @ coef)[..., 0], np.vecdot(new @ covariance, new)
            # Sherman and Morrison's formula takes one observation back out.
            x, w, y = x[:, own], w[:, own], y[:, own]
            spread = x @ covariance
            link = np.vecdot(spread, new[:, paired])
            pull = link * w / (1 - w * np.vecdot(spread, x))
            mean[:, paired] -= pull * (y - (x @ coef)[..., 0])
            variance[:, paired] += pull * link
            found[:, :, some] = mean.T, variance.T
        return found

    def _left_out(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each training perturbation's error when the others correct it, and the variance of that correction."""
        mean, variance = self._regress(weights, self._trained, np.arange(len(weights)))
        return self._misses - mean, variance

    @cached_property
    def _weights(self) -> np.ndarray:
        """The precision of each training miss, which is low for one that looks like a direct effect."""
        alone = self._amplitude * self._trained.alone + self._trained.understated**2
        errors, (left, variance) = Errors.of(alone).plus(self._noise), self._left_out(1 / (alone + self._noise))
        return errors.plus(variance).given(left).mean(1 / np.where(IS_ORDINARY, alone + self._noise, errors.variances))

    def calibration(self) -> np.ndarray:
        """See `EffectsModel`."""
        rows, (left, variance) = self._trained, self._left_out(self._weights)
        fixed = rows.understated**2 + _USUAL_MISS
        return fitted_scale(left, self._amplitude * rows.alone + variance, self._noise, fixed)

    def _forecast(
        self, shifts: Shifts, rows: _Rows, found: np.ndarray, unknown: np.ndarray, null: np.ndarray
    ) -> Forecast:
        """From the correction's mean and variance, and the share of each one's own miss that is still unknown."""
        model, unit, value = self.model, self.model.cell_variance, rows.predicted + rows.understated + found[0]
        own = model.calibration * self._amplitude * rows.alone + rows.understated**2
        # Another batch, depth or cell line may stretch the effects, which no left-out error shows.
        stretch = np.minimum(shifts.added_variance / unit, 1) * (2 * STRETCH_SD * value) ** 2
        return Forecast(
            value=value * self._unit,
            expected=(unknown * own + model.calibration * found[1] + _USUAL_MISS) * unit,
            knockdown_variance=shifts.is_own * unknown * unit,
            far_variance=model.far_variance(shifts.readouts, shifts.variances) + stretch * unit,
            null_variance=null * unit,
            cell_variance=unit,
            gain=1 + _SLOPE,
        )

    def blind(self, shifts: Shifts, predicted: np.ndarray, folds: np.ndarray) -> Forecast:
        """From nothing that depends on a perturbation's own response: `predicted` is by the models of its fold.

        The other folds' models have seen that response, so only the misses of its own fold may correct it.
        """
        rows = self._rows(self.model.readouts.denoised(shifts.readouts, shifts.variances), predicted)
        own, found = np.full(len(folds), -1), np.empty((2, *predicted.shape))
        row, same = (shifts.overlap > 0.999).nonzero()
        own[row] = same
        for fold in np.unique(folds):
            is_asked, is_visible = folds == fold, (self.model.trained.fold == fold) | (fold < 0)
            found[:, is_asked] = self._regress(self._weights * is_visible[:, None], rows[is_asked], own[is_asked])
        return self._forecast(shifts, rows, found, np.ones(1), np.zeros(1))

    def _likeness(self, readouts: np.ndarray, link: sparse.csr_array) -> float:
        """How alike the two contexts are: the share of the same targets' shifts in the genes that recurs."""
        is_linked, prior = link.sum(axis=1) > 0, 1 / self.model.n_controls
        pair = readouts, link @ self.model.trained.readouts
        new, old = (self.model.readouts.as_patterns(part[is_linked]) for part in pair)
        return np.clip(((new * old).sum() + prior) / ((old**2).sum() + prior), 0, 1)

    def informed(self, shifts: Shifts, predicted: np.ndarray) -> Forecast:
        """From all that training measured: `predicted` is by the models that saw every training perturbation.

        A perturbation also inherits the own misses of those with its targets, as far as the contexts are alike.
        """
        trained, weights = self.model.trained, self._weights
        rows = self._rows(self.model.readouts.denoised(shifts.readouts, shifts.variances), predicted)
        found, (shared, _) = (
            self._regress(weights, part, np.full(len(part.total), -1)) for part in (rows, self._trained)
        )
        # The models that saw a perturbation already predict a part of its miss.
        absorbed = trained.predicted(self.coef)[1] * (1 + _SLOPE) / self._unit - self._trained.predicted
        noise = 1 / np.maximum(trained.n_measured, 1)
        trust = (trained.n_measured > 0) * (1 - noise * weights)
        link = sparse.diags_array(1 / np.maximum(shifts.overlap.sum(axis=1), 1)) @ shifts.overlap
        link *= self._likeness(shifts.readouts, link)
        found[0] += link @ (trust * (self._misses - shared - absorbed))
        return self._forecast(shifts, rows, found, 1 - link.power(2) @ trust, link.power(2) @ (trust**2 * noise))
