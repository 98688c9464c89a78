"""Errors with heavy tails, as mixtures of centred Gaussians."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, softmax

_N_BISECTIONS = 20
_TINY = 1e-150


@dataclass(frozen=True)
class Mixture:
    """The distribution of each estimate's error, as (estimates, components)."""

    variances: np.ndarray
    chances: np.ndarray

    def plus(self, variance: np.ndarray | float) -> "Mixture":
        return Mixture(self.variances + np.asarray(variance)[..., None], self.chances)

    def reweighted(self, weights: np.ndarray) -> "Mixture":
        joint = (self.chances + _TINY) * weights
        return Mixture(self.variances, joint / joint.sum(1, keepdims=True))

    def likelihoods(self, errors: np.ndarray) -> np.ndarray:
        """Of each error under each component, up to a factor for each row."""
        return softmax(-(errors[:, None] ** 2 / self.variances + np.log(self.variances)) / 2, axis=1) + _TINY

    def given(self, errors: np.ndarray, noise: np.ndarray | float = 0.0) -> "Mixture":
        """The posterior, once each error is seen through a further noise of this variance."""
        return self.reweighted(self.plus(noise).likelihoods(errors))

    @property
    def precision(self) -> np.ndarray:
        return (self.chances / self.variances).sum(1)

    def pvalue(self, errors: np.ndarray) -> np.ndarray:
        """The chance of an error at least as far from 0."""
        return np.minimum(2 * (self.chances * ndtr(-np.abs(errors)[:, None] / np.sqrt(self.variances))).sum(1), 1)

    def margin(self, level: float) -> np.ndarray:
        """Half the width of the interval that holds the error with chance `level`."""
        low, high = np.sqrt(self.variances.min(1)) * level, np.sqrt(self.variances.max(1)) * 10
        for _ in range(_N_BISECTIONS):
            middle = np.sqrt(low * high)
            is_short = self.pvalue(middle) > 1 - level
            low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
        return high
