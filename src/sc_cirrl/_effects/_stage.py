"""What the training perturbations teach about a new one's effect, before any of its cells is measured.

The cells' mean prediction gets two corrections: what counting noise made the predictor miss, and a Gaussian process
of the misses that remain in training perturbations, over their shifts in the genes. Arrays are (perturbations,
responses) unless they say otherwise. Within this file, effects are in standard deviations of a cell's residual.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from sc_cirrl._effects._errors import UNKNOWN, USUAL_CHANCES, Errors, Forecast, fitted_chances, fitted_scale
from sc_cirrl._effects._readouts import Readouts
from sc_cirrl._utils._linear import principal_axes

#: Two shifts share e^(−this × (1 − their cosine)) of their misses.
_SHARPNESS = 4
#: The prior standard deviation of the share by which a response's predicted effects are all too small.
_SLOPE_SD = 0.25
#: The variance of a miss that is a perturbation's own, beside 1 for the part that a typical shift shares with those
#: like it: in any perturbation, and in proportion to its squared shift.
_OWN_MISS, _OWN_MISS_BY_SHIFT = 0.5, 0.3
#: The unit of those variances, until the training perturbations say otherwise.
_USUAL_AMPLITUDE = 0.005
_GAIN_VAR = 1.0
_ROW_GAIN_VAR = 1.0
_FAR = 1.65
_GATE = 2.0
_N_ROUNDS = 1
_AMP = 2.0
_CAL = _FX = 1
_EM = 0
_CARRY = 1
_ABS = 1
_RB = 0
_A0 = 0
_SH2 = 0
_FLOOR = 0.004
#: These bound the work and the memory.
_MAX_LANDMARKS, _MAX_FEATURES, _VALUES_AT_ONCE = 256, 64, 2**22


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
    #: The measured effect, and the sampling variance of its residual over a cell's, which is infinite if there is none.
    effect: np.ndarray
    noise: np.ndarray
    #: Whether it targets the response itself.
    is_own: np.ndarray

    def predicted(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By the models that never saw each, and by those that did, for heads of (fits, latents + 1, responses)."""
        blind = np.empty(self.score.shape)
        for fold in np.unique(self.fold):
            rows = self.fold == fold
            blind[rows] = self.latents[rows] @ coef[fold, :-1] + self.left_out_score[rows] * coef[fold, -1]
        return blind, self.latents @ coef[-1, :-1] + self.score * coef[-1, -1]


@dataclass(frozen=True)
class Shifts:
    """Any perturbations, as shifts from their controls."""

    #: Of the read-outs, and their sampling variances.
    readouts: np.ndarray
    variances: np.ndarray
    #: Of the predictions, by models that never saw the perturbation and by those that saw all.
    blind: np.ndarray
    informed: np.ndarray
    is_own: np.ndarray
    fold: np.ndarray
    #: (perturbations, training perturbations): the cosine of their sets of targets.
    shared_targets: sparse.csr_array
    unlikeness: np.ndarray


@dataclass(frozen=True)
class EffectsModel:
    readouts: Readouts
    #: (read-outs, responses): the regression on the programs, among the cells of one perturbation.
    slopes: np.ndarray
    #: The training controls: their mean read-outs and their number.
    origin: np.ndarray
    n_controls: int
    #: For each response, the variance of a cell's left-out residual about its perturbation's mean.
    cell_variance: np.ndarray
    trained: Trained
    #: From the leave-one-out errors: a factor for each response's variances, and the chance of each kind of error.
    calibration: np.ndarray
    chances: np.ndarray

    @property
    def axes(self) -> np.ndarray:
        return self.readouts.axes

    def calibrated(self, coef: np.ndarray) -> "EffectsModel":
        """With the `calibration` and `chances` that the training perturbations show under these heads."""
        process = Process(replace(self, chances=USUAL_CHANCES, calibration=np.ones(1)), coef)
        errors, expected = process.leave_one_out()
        noise = process.noise + self.trained.is_own * UNKNOWN
        fixed = _GAIN_VAR * process._trained.understated**2 + _FLOOR
        calibration = fitted_scale(errors, expected - fixed, noise + _FX * fixed, USUAL_CHANCES) ** _CAL
        chances = (
            fitted_chances(errors, calibration * (expected - fixed) + fixed, noise, noise < UNKNOWN)
            if _EM
            else USUAL_CHANCES
        )
        return replace(self, calibration=calibration, chances=chances)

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
        """A shift that is unexplored by more than a cell's spread may move a response as far as it moves the genes."""
        return np.outer(np.log(np.maximum(self.unexplored(shifts, variances) / _GATE, 1)), _FAR * self.cell_variance)


def _kernel(shifts: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Misses grow with the shifts, and are alike where the shifts point the same way."""
    lengths = np.outer(np.linalg.norm(shifts, axis=1), np.linalg.norm(others, axis=1))
    return lengths * np.exp(_SHARPNESS * (shifts @ others.T / np.maximum(lengths, 1e-300) - 1))


@dataclass(frozen=True)
class _Rows:
    """Perturbations as the regression sees them."""

    #: (perturbations, features), whose products approximate the kernel.
    features: np.ndarray
    #: The mean prediction, and what counting noise made it miss.
    predicted: np.ndarray
    understated: np.ndarray
    #: (perturbations, 1): the prior variance of the miss, over the amplitude: in all, and the part no feature carries.
    total: np.ndarray
    alone: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "_Rows":
        return _Rows(*(part[rows] for part in vars(self).values()))


@dataclass(frozen=True)
class Process:
    """The Gaussian process of the training perturbations' misses, under the heads `coef`."""

    model: EffectsModel
    coef: np.ndarray

    @cached_property
    def _unit(self) -> np.ndarray:
        return np.sqrt(self.model.cell_variance)

    @cached_property
    def _basis(self) -> tuple[float, np.ndarray, np.ndarray]:
        """The typical shift's length, the longest shifts in that unit, and Nyström's map from a kernel to features."""
        patterns = self.model.readouts.as_patterns(self.model.trained.readouts)
        squares = (patterns**2).sum(axis=1)
        length = np.sqrt(squares.mean() + 1 / self.model.n_controls)
        landmarks = patterns[np.argsort(-squares, kind="stable")[:_MAX_LANDMARKS]] / length
        values, vectors = principal_axes(_kernel(landmarks, landmarks), _MAX_FEATURES)
        is_kept = values > 1e-6
        return length, landmarks, vectors[:, is_kept] / np.sqrt(values[is_kept])

    def _rows(self, readouts: np.ndarray, predicted: np.ndarray) -> _Rows:
        length, landmarks, to_features = self._basis
        patterns = self.model.readouts.as_patterns(readouts) / length
        features = _kernel(patterns, landmarks) @ to_features
        total = _OWN_MISS + (1 + _OWN_MISS_BY_SHIFT) * (patterns**2).sum(axis=1, keepdims=True)
        understated = self.model.readouts.understated(readouts, self.model.slopes) + _A0 * predicted
        alone = total - (features**2).sum(axis=1, keepdims=True)
        return _Rows(features, predicted / self._unit, understated / self._unit, total, alone)

    @cached_property
    def _trained(self) -> _Rows:
        return self._rows(self.model.trained.readouts, self.model.trained.predicted(self.coef)[0])

    @cached_property
    def noise(self) -> np.ndarray:
        return np.minimum(self.model.trained.noise.astype(float), UNKNOWN)

    @cached_property
    def _misses(self) -> np.ndarray:
        misses = self.model.trained.effect / self._unit - self._trained.predicted - self._trained.understated
        return np.where(self.noise < UNKNOWN, misses, 0)

    @cached_property
    def _amplitude(self) -> np.ndarray:
        noise = self.noise + 1 / self.model.n_controls + self.model.trained.is_own * UNKNOWN
        expected = _USUAL_AMPLITUDE * self._trained.total
        return _AMP * _USUAL_AMPLITUDE * fitted_scale(self._misses, expected, noise, self.model.chances)

    def _terms(self, rows: _Rows, some: np.ndarray, of_controls: float = 0.0) -> np.ndarray:
        """(responses, perturbations, terms), scaled so that every coefficient has a standard normal prior.

        The last term is the training controls' sampling error, which is in every training miss and in no new one.
        """
        slope = _SLOPE_SD * rows.predicted.T[some, :, None]
        shared = np.sqrt(self._amplitude[some, None, None]) * rows.features
        return np.concatenate([shared, slope, np.full(slope.shape, of_controls)], axis=2)

    def _regress(self, seen: np.ndarray, weights: np.ndarray, rows: _Rows, own: np.ndarray) -> np.ndarray:
        """The posterior mean and variance of what `rows` share with the misses of the training perturbations `seen`.

        Each is computed without the one at its position `own` among them, unless that is −1.
        """
        trained, found = self._trained[seen], np.empty((2, *rows.predicted.shape))
        (n_rows, n_responses), paired = rows.predicted.shape, np.flatnonzero(own >= 0)
        step = max(1, _VALUES_AT_ONCE // (max(len(seen), n_rows) * (rows.features.shape[1] + 2)))
        for some in np.split(np.arange(n_responses), range(step, n_responses, step)):
            x, new = self._terms(trained, some, self.model.n_controls**-0.5), self._terms(rows, some)
            w, y = (part[np.ix_(seen, some)].T for part in (weights, self._misses))
            covariance = np.linalg.inv((x * w[..., None]).mT @ x + np.eye(x.shape[2]))
            coef = covariance @ (x.mT @ (w * y)[..., None])
            mean, variance = (new @ coef)[..., 0], np.einsum("rpi,rpi->rp", new @ covariance, new)
            # Sherman and Morrison's formula takes one observation back out.
            x, w, y = x[:, own[paired]], w[:, own[paired]], y[:, own[paired]]
            spread = x @ covariance
            link = np.einsum("rpi,rpi->rp", spread, new[:, paired])
            pull = link * w / (1 - w * np.einsum("rpi,rpi->rp", spread, x))
            mean[:, paired] -= pull * (y - (x @ coef)[..., 0])
            variance[:, paired] += pull * link
            found[:, :, some] = mean.T, variance.T
        return found

    def _errors(self, rows: _Rows, shared: np.ndarray | float) -> np.ndarray:
        return (
            self.model.calibration * (self._amplitude * rows.alone + shared) + _GAIN_VAR * rows.understated**2 + _FLOOR
        )

    @cached_property
    def _weights(self) -> np.ndarray:
        """The precision of each training miss as evidence about the others, which is low for a direct effect."""
        everyone = np.arange(len(self.noise))
        alone = self._amplitude * self._trained.alone + _ROW_GAIN_VAR * self._trained.understated**2
        noise = self.noise + self.model.trained.is_own * UNKNOWN
        errors, weights = Errors.of(alone, 1, self.model.chances).plus(noise), 1 / (alone + noise)
        for _ in range(_N_ROUNDS):
            mean, variance = self._regress(everyone, weights, self._trained, everyone)
            weights = (
                errors.plus(variance)
                .given(self._misses - mean)
                .mean(
                    1
                    / (errors.variances if _RB else np.concatenate([errors.variances[[1, 1, 1]], errors.variances[3:]]))
                )
            )
        return weights

    def leave_one_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Each training perturbation's error when the others correct it, and the variance that was expected."""
        everyone = np.arange(len(self.noise))
        mean, variance = self._regress(everyone, self._weights, self._trained, everyone)
        return self._misses - mean, self._errors(self._trained, variance)

    def _forecast(
        self, shifts: Shifts, value: np.ndarray, expected: np.ndarray, unknown: np.ndarray, null: np.ndarray
    ) -> Forecast:
        """`unknown` is the share of each perturbation's own miss that training did not measure."""
        model, unit = self.model, self.model.cell_variance
        return Forecast(
            value=value * self._unit,
            expected=expected * unit,
            knockdown_variance=shifts.is_own * unknown * unit,
            far_variance=model.far_variance(shifts.readouts, shifts.variances) + shifts.unlikeness * value**2 * unit,
            null_variance=null * unit,
            cell_variance=unit,
            chances=model.chances,
        )

    def blind(self, shifts: Shifts) -> Forecast:
        """From nothing that depends on the perturbation's own response.

        The other folds' models have seen a training perturbation's response, so only its own fold's misses correct it.
        """
        rows, n_trained = (
            self._rows(self.model.readouts.denoised(shifts.readouts, shifts.variances), shifts.blind),
            len(self.noise),
        )
        same, own = shifts.shared_targets.tocoo(), np.full(len(shifts.fold), -1)
        own[same.row[same.data > 0.999]] = same.col[same.data > 0.999]
        mean, variance = np.empty((2, *shifts.blind.shape))
        for fold in np.unique(shifts.fold):
            asked, seen = shifts.fold == fold, np.flatnonzero((self.model.trained.fold == fold) | (fold < 0))
            position = np.full(n_trained + 1, -1)
            position[seen] = np.arange(len(seen))
            mean[asked], variance[asked] = self._regress(seen, self._weights, rows[asked], position[own[asked]])
        value = rows.predicted + rows.understated + mean
        return self._forecast(shifts, value, self._errors(rows, variance), np.ones(1), np.zeros(1))

    def _likeness(self, shifts: Shifts, link: sparse.csr_array) -> float:
        """How alike the two contexts are, from 0 to 1: the correlation of the same targets' shifts in the genes."""
        readouts, is_linked = self.model.readouts, link.sum(axis=1) > 0
        new, old = (
            readouts.as_distances(part)[is_linked]
            for part in (readouts.denoised(shifts.readouts, shifts.variances), link @ self.model.trained.readouts)
        )
        prior = 1 / self.model.n_controls
        return float(np.clip(((new * old).sum() + prior) / (np.sqrt((new**2).sum() * (old**2).sum()) + prior), 0, 1))

    def informed(self, shifts: Shifts) -> Forecast:
        """From all that training measured: a perturbation that shares a target with a training one inherits its miss."""
        trained, everyone = self.model.trained, np.arange(len(self.noise))
        rows, nobody = (
            self._rows(self.model.readouts.denoised(shifts.readouts, shifts.variances), shifts.informed),
            np.full(len(shifts.fold), -1),
        )
        mean, variance = self._regress(everyone, self._weights, rows, nobody)
        fitted = self._regress(everyone, self._weights, self._trained, np.full(len(everyone), -1))[0]
        # The predictions that saw a perturbation already hold a part of its miss.
        absorbed = trained.predicted(self.coef)[1] / self._unit - self._trained.predicted
        trust = np.where(trained.is_own, 1 / (1 + self.noise), 1 - self.noise * self._weights) * (self.noise < UNKNOWN)
        own_miss = trust * (self._misses - fitted - _ABS * absorbed)

        link = shifts.shared_targets.power(2)
        link = sparse.diags_array(1 / np.maximum(link.sum(axis=1), 1)) @ link
        link *= self._likeness(shifts, link) ** _CARRY
        value = rows.predicted + rows.understated + mean + link @ own_miss
        unknown = 1 - link.power(2) @ trust
        expected = self._errors(rows, 0) * unknown + variance
        return self._forecast(shifts, value, expected, unknown, link.power(2) @ (trust**2 * self.noise))
