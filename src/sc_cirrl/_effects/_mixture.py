"""Errors with heavy tails, as mixtures of centred Gaussians."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

_N_BISECTIONS = 17
#: These keep every chance above 0, and far from the tiny numbers that processors are slow with.
_TINY, _MAX_EXPONENT = 1e-30, 80


@dataclass(frozen=True)
class Mixture:
    """The distribution of each estimate's error, as (estimates, components). The last component is a wide one."""

    variances: np.ndarray
    chances: np.ndarray

    def plus(self, variance: np.ndarray | float) -> "Mixture":
        return Mixture(self.variances + np.asarray(variance)[..., None], self.chances)

    def reweighted(self, weights: np.ndarray) -> "Mixture":
        joint = (self.chances + _TINY) * weights
        return Mixture(self.variances, joint / (joint @ np.ones(joint.shape[1]))[:, None])

    def likelihoods(self, errors: np.ndarray) -> np.ndarray:
        """Of each error under each component, up to a factor for each row."""
        precisions = 1 / self.variances
        exponents = (errors**2 / 2)[:, None] * (precisions[:, -1:] - precisions)
        return np.exp(np.clip(exponents, -_MAX_EXPONENT, _MAX_EXPONENT).astype(np.float32)) * np.sqrt(precisions)

    def given(self, errors: np.ndarray, noise: np.ndarray | float = 0.0) -> "Mixture":
        """The posterior, once each error is seen through a further noise of this variance."""
        return self.reweighted(self.plus(noise).likelihoods(errors))

    @property
    def precision(self) -> np.ndarray:
        return np.einsum("ij,ij->i", self.chances, 1 / self.variances)

    def pvalue(self, errors: np.ndarray) -> np.ndarray:
        """The chance of an error at least as far from 0."""
        return np.minimum(2 * (self.chances * ndtr(-np.abs(errors)[:, None] / np.sqrt(self.variances))).sum(1), 1)

    def margin(self, level: float) -> np.ndarray:
        """Half the width of the interval that holds the error with chance `level`."""
        matters = self.chances.max(0) > 1e-5 * (1 - level)
        error = Mixture(self.variances[:, matters], self.chances[:, matters])
        low, high = np.sqrt(error.variances.min(1)) * level, np.sqrt(error.variances.max(1)) * 10
        for _ in range(_N_BISECTIONS):
            middle = np.sqrt(low * high)
            is_short = error.pvalue(middle) > 1 - level
            low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
        return high
