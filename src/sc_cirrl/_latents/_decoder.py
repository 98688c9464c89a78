"""The model's one description of the genes: a Gaussian with a few shared factors.

Given a cell's latents it is the autoencoder's stochastic decoder: the Gaussian of the genes, conditional on them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sc_cirrl._utils._arrays import column_scale, leading_axes, whitener

#: The decoder has this many factors, and the encoder draws on this many programs, beyond the latents.
N_SPARE = 16
#: Each gene keeps at least this share of its variance as its own, so that none is known exactly from the others.
_MIN_OWN_SHARE = 0.01
_N_CELLS, _CELLS_FOR_AXES, _N_ROUNDS = 10_000, 2500, 8


def some_cells(n_cells: int, rng: np.random.Generator) -> np.ndarray:
    """The positions of enough cells to fit a decoder: they give a correlation to within 0.01."""
    return np.sort(rng.choice(n_cells, min(n_cells, _N_CELLS), replace=False))


@dataclass(frozen=True)
class Decoder:
    """A Gaussian for the levelled predictors, with covariance `loadings @ loadings.T + diag(own_variance)`."""

    mean: np.ndarray
    #: (genes, factors).
    loadings: np.ndarray
    own_variance: np.ndarray

    @classmethod
    def fit(cls, centred: np.ndarray, mean: np.ndarray, weights: np.ndarray) -> "Decoder":
        """Factor analysis, with the factors sought among the latents `centred @ weights` and the leading axes.

        Given the own variances Ψ, the likeliest loadings are C v √(μ − 1) / μ, where C v = μ Ψ v and vᵀΨv = 1. Solving
        that within so few directions v takes one pass over the cells, and never forms their covariance C.
        """
        n_cells, n_genes = centred.shape
        variance = np.einsum("ij,ij->j", centred, centred).astype(float) / n_cells
        scale = column_scale(variance)
        some = centred[:: -(-n_cells // _CELLS_FOR_AXES)] / scale.astype(np.float32)
        axes = leading_axes(some, min(N_SPARE, max(1, n_genes // 3)))[1] / scale[:, None]
        directions = np.hstack([weights, axes]).astype(float)
        directions = directions @ whitener((directions.T * scale**2) @ directions)
        cross = (centred.T @ (centred @ directions.astype(np.float32))).astype(float) / n_cells

        own_variance = scale**2 / 2
        for _ in range(_N_ROUNDS):
            unit = whitener((directions.T * own_variance) @ directions)
            ratios, vectors = np.linalg.eigh(unit.T @ (directions.T @ cross) @ unit)
            ratios = np.maximum(ratios, 1)
            loadings = cross @ (unit @ vectors * np.sqrt(ratios - 1) / ratios)
            own_variance = np.maximum(variance - (loadings**2).sum(1), _MIN_OWN_SHARE * scale**2)
        return cls(np.asarray(mean, float), loadings[:, ::-1][:, : max(1, (ratios > 1).sum())].copy(), own_variance)

    @cached_property
    def variance(self) -> np.ndarray:
        return (self.loadings**2).sum(1) + self.own_variance

    @property
    def least_own_variance(self) -> np.ndarray:
        return _MIN_OWN_SHARE * self.variance

    def rescaled(self, log_scale: np.ndarray) -> "Decoder":
        """With stronger or weaker factors. The own variances make up for it, so each gene keeps its variance."""
        loadings = self.loadings * np.exp(log_scale)
        return Decoder(self.mean, loadings, np.maximum(self.variance - (loadings**2).sum(1), self.least_own_variance))

    def subset(self, genes: np.ndarray) -> "Decoder":
        """The Gaussian of some genes, given as positions or as a mask."""
        return Decoder(self.mean[genes], self.loadings[genes], self.own_variance[genes])

    @cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray]:
        """The factors' expected values are `(x - mean) @ weights`. Returns those weights, and the covariance left."""
        scaled = self.loadings / self.own_variance[:, None]
        left = np.linalg.inv(np.eye(self.loadings.shape[1]) + self.loadings.T @ scaled)
        return scaled @ left, left

    def precision_times(self, x: np.ndarray) -> np.ndarray:
        """Centred rows times the inverse covariance, by Woodbury's identity."""
        return (x - x @ self._factors[0] @ self.loadings.T) / self.own_variance

    @cached_property
    def precision_diagonal(self) -> np.ndarray:
        """One over each gene's variance given all the others."""
        return (1 - (self._factors[0] * self.loadings).sum(1)) / self.own_variance

    def fill(self, x: np.ndarray, is_present: np.ndarray) -> np.ndarray:
        """(cells, genes), with the missing genes replaced by their means given the present ones."""
        if is_present.all():
            return x
        present, missing = self.subset(is_present), self.subset(~is_present)
        factors = (x[:, is_present] - present.mean.astype(x.dtype)) @ present._factors[0].astype(x.dtype)
        filled = x.copy()
        filled[:, ~is_present] = factors @ missing.loadings.T + missing.mean
        return filled

    def variance_given(self, is_present: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The variance of `x @ weights` that the present genes leave unknown. With none present, all of it."""
        missing, weights = self.subset(~is_present), weights[~is_present]
        shared = missing.loadings.T @ weights
        return (shared * (self.subset(is_present)._factors[1] @ shared)).sum(0) + missing.own_variance @ weights**2

    def programs(self, weights: np.ndarray) -> np.ndarray:
        """(genes, latents): how each gene's expected value moves with each of the latents `x @ weights`."""
        cross = self.loadings @ (self.loadings.T @ weights) + self.own_variance[:, None] * weights
        root = whitener(weights.T @ cross)
        return cross @ root @ root.T
