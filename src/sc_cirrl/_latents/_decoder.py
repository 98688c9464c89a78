"""The model's one description of the genes: a Gaussian with a few shared factors.

Given a cell's latents it is the autoencoder's stochastic decoder: the Gaussian of the genes, conditional on them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sc_cirrl._utils._arrays import column_scale, narrow_product, principal_axes, whitener

_MAX_FACTORS = 32
#: Each gene keeps at least this share of its variance as its own, so that none is known exactly from the others.
_MIN_OWN_SHARE = 0.01
#: Factors are sought with this share of the mean variance added to each gene's, or a rare gene's few counts make one.
_VARIANCE_FLOOR = 0.02
_N_CELLS, _N_ROUNDS = 10_000, 8


def some_cells(n_cells: int, rng: np.random.Generator) -> np.ndarray:
    """The positions of enough cells to fit a decoder: they give a correlation to within 0.01."""
    return np.sort(rng.choice(n_cells, min(n_cells, _N_CELLS), replace=False))


def _signal(eigenvalues: np.ndarray, genes_per_cell: float) -> np.ndarray:
    """The true variance along each sample axis, beyond a noise of 1; or 0 if noise alone could give it (Paul 2007)."""
    excess = eigenvalues - 1 - genes_per_cell
    is_clear = excess > 2 * np.sqrt(genes_per_cell)
    spike = np.where(is_clear, excess + np.sqrt(np.maximum(excess**2 - 4 * genes_per_cell, 0)), 2) / 2
    squared_cosine = (1 - genes_per_cell / spike**2) / (1 + genes_per_cell / spike)
    return is_clear * spike * squared_cosine


@dataclass(frozen=True)
class Decoder:
    """A Gaussian for the levelled predictors, with covariance `loadings @ loadings.T + diag(own_variance)`."""

    mean: np.ndarray
    #: (genes, factors).
    loadings: np.ndarray
    own_variance: np.ndarray

    @classmethod
    def fit(cls, centred: np.ndarray, mean: np.ndarray) -> "Decoder":
        """Factor analysis that keeps of each factor only what sampling cannot explain.

        It alternates between the principal axes, in units of the own variances, and the variances that those leave.
        All variance starts as the genes' own, so that a few genes do not get as many factors. Each round takes a step
        of subspace iteration, which is all that the axes need.
        """
        n_cells, n_genes = centred.shape
        covariance = (centred.T @ centred).astype(float) / n_cells
        own_variance = variance = column_scale(np.diag(covariance)) ** 2
        floor = _VARIANCE_FLOOR * (np.diag(covariance).mean() or 1)
        covariance += floor * np.eye(n_genes)
        cross = covariance @ np.random.default_rng(0).standard_normal((n_genes, min(2 * _MAX_FACTORS, n_genes)))
        for _ in range(_N_ROUNDS):
            sd = np.sqrt(own_variance + floor)[:, None]
            basis = np.linalg.qr(cross / sd).Q
            cross = covariance @ (basis / sd)
            values, vectors = principal_axes(basis.T @ (cross / sd), _MAX_FACTORS)
            # Half the ratio admits the weak factors at the edge of the noise, which still predict.
            signal = _signal(values, n_genes / n_cells / 2)
            loadings = sd * (basis @ vectors) * np.sqrt(signal)
            own_variance = np.maximum(variance - (loadings**2).sum(1), _MIN_OWN_SHARE * variance)
        return cls(np.asarray(mean, float), loadings[:, : max(1, np.count_nonzero(signal))].copy(), own_variance)

    @cached_property
    def variance(self) -> np.ndarray:
        return (self.loadings**2).sum(1) + self.own_variance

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

    def residuals(self, x: np.ndarray) -> np.ndarray:
        """Each gene less what is expected of it, given the cell's other genes."""
        return self.precision_times(x - self.mean) / self.precision_diagonal

    def some_residuals(self, x: np.ndarray, cell: np.ndarray, gene: np.ndarray) -> np.ndarray:
        """`residuals(x)[cell, gene]`, without the others."""
        weights = self._factors[0]
        factors = narrow_product(x, weights.astype(x.dtype)) - self.mean @ weights
        beyond = x[cell, gene] - self.mean[gene] - np.einsum("ij,ij->i", factors[cell], self.loadings[gene])
        return beyond / (self.own_variance * self.precision_diagonal)[gene]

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
