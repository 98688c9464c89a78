"""What the measured perturbations' residuals have in common, which each one's few cells alone would not show."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._effects._model_error import ModelError

_N_ROUNDS = 3
#: The share of the model's error that all perturbations have in common, so that it does not average out.
_COMMON_SHARE = 0.25
#: The prior variance of the share by which all predicted effects are too small or too large.
_SLOPE_VARIANCE = 0.05


@dataclass(frozen=True)
class Misses:
    """Measured perturbations' mean residuals from their corrected predictions."""

    value: np.ndarray
    #: The variance that is not the model's error.
    noise: np.ndarray
    difficulty: np.ndarray
    predicted_effect: np.ndarray
    target: np.ndarray


@dataclass(frozen=True)
class SharedMiss:
    """A miss is level + slope × the predicted effect + the model's error. The level is the controls' true residual."""

    level: float
    level_variance: float
    slope: float
    slope_variance: float
    model_error: ModelError

    @classmethod
    def fit(
        cls, misses: Misses, before: ModelError, controls: tuple[float, float] | None, prior_variance: float
    ) -> "SharedMiss":
        """A robust regression. `controls` is their measured mean residual with its variance.

        The level was 0 in the training screen. That is one more row, with the noise `prior_variance`.
        """
        codes = np.unique(misses.target, return_inverse=True)[1]
        values, noise = np.append(0, misses.value), np.append(prior_variance, misses.noise)
        difficulty, shares = np.append(1, misses.difficulty), np.append(1, 1 / np.bincount(codes)[codes])
        # The last term is the perturbations' common error, which must not be taken for the controls' level.
        terms = np.column_stack([np.ones(len(values)), np.append(0, misses.predicted_effect), np.append(0, codes >= 0)])
        level, variance = controls or (float(np.median(values)), 0)
        of_controls, slope = 1 / variance if controls else 0, 0.0
        from_controls = np.array([of_controls * level, 0, 0])
        for _ in range(_N_ROUNDS):
            errors = values - terms @ [level, slope, 0]
            error = before.learn(errors[1:], difficulty[1:], noise[1:] + variance, shares[1:])
            weights = shares * error.of(difficulty).plus(noise).given(errors, variance).precision
            common = _COMMON_SHARE * error.typical * np.median(difficulty)
            covariance = np.linalg.inv(
                terms.T * weights @ terms + np.diag([of_controls, 1 / _SLOPE_VARIANCE, 1 / common])
            )
            (level, slope, _), variance = covariance @ (terms.T @ (weights * values) + from_controls), covariance[0, 0]
        return cls(level, variance, slope, covariance[1, 1], error)
