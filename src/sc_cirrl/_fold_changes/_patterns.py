"""Patterns of genes that change together, and each perturbation's regression on them.

Some are the programs that vary among cells. These are both a prior for a real change and noise in a group's mean. The
others are learnt from the perturbations. All are in units of each gene's standard deviation among cells.
"""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._fold_changes._priors import SCALES

_SPARE_PROGRAMS, _MAX_SHARED, _N_STEPS = 8, 24, 6


def own_share(programs: np.ndarray) -> np.ndarray:
    """The share of each gene's variance among cells that the programs leave. Counting noise always leaves some."""
    return np.maximum(1 - (programs**2).sum(axis=1), 0.1)


def extend_programs(residuals: np.ndarray, latents: np.ndarray) -> np.ndarray:
    """Factor analysis of standardised (cells, genes), by subspace iteration from the genes' regression on the latents.

    That regression alone would count a gene's own noise as a program's, since the latents contain it. Spare
    directions find what varies outside the model's genes, and those that independent genes could give are dropped.
    """
    n_cells, n_genes = residuals.shape
    start = np.hstack([latents, np.random.default_rng(0).normal(size=(n_cells, _SPARE_PROGRAMS))], dtype=np.float32)
    programs, own_sd = residuals.T @ start[:, : max(n_genes // 2, 1)], np.ones((n_genes, 1), np.float32)
    for step in range(_N_STEPS):
        scores = residuals @ (np.linalg.qr(programs / own_sd)[0] / own_sd)
        variances, axes = np.linalg.eigh(scores.T @ scores / n_cells)
        is_kept = variances > (1 + np.sqrt(n_genes / n_cells)) ** 2 if step > 1 else variances > 1e-3
        lengths = np.sqrt(np.maximum(variances[is_kept] - 1, 1e-3)) / variances[is_kept]
        programs = residuals.T @ (scores @ (axes[:, is_kept] * lengths / n_cells).astype(np.float32))
        own_sd = np.sqrt(own_share(programs))[:, None]
    return programs


def shared_weights(changes: np.ndarray, programs: np.ndarray) -> np.ndarray:
    """(perturbations, patterns), such that `changes.T @ weights` are the leading patterns of the changes.

    Together they are as large as the programs, so that neither kind is favoured.
    """
    size = min(_MAX_SHARED, -(-len(changes) // 4), -(-changes.shape[1] // 2))
    sketch = np.random.default_rng(0).standard_normal((2 * size, changes.shape[1]), np.float32)
    for _ in range(_N_STEPS // 2):
        sketch = (basis := np.linalg.qr(changes @ sketch.T)[0]).T @ changes
    squares, axes = np.linalg.eigh(sketch @ sketch.T)
    return basis @ axes[:, -size:] * np.sqrt(max((programs**2).sum(), 1) / (squares[-size:].sum() + 1e-20))


def _products(patterns: np.ndarray) -> np.ndarray:
    """(pairs of patterns, genes), in the order of `np.triu_indices`. It makes all rows' quadratic forms one product."""
    rows, size = np.ascontiguousarray(patterns.T), patterns.shape[1]
    products, start = np.empty((size * (size + 1) // 2, len(patterns)), np.float32), 0
    for i in range(size):
        np.multiply(rows[i], rows[i:], out=products[start : (start := start + size - i)])
    return products


def gene_variances(covariances: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """(perturbations, genes): the variance of `patterns @ strengths`, from the strengths' covariances."""
    i, j = np.triu_indices(patterns.shape[1])
    return np.maximum((covariances[:, i, j] * np.where(i == j, 1, 2)).astype(np.float32) @ _products(patterns), 0)


@dataclass(frozen=True)
class PatternFit:
    """Some perturbations' weighted regressions on the patterns, of which the first are programs and so also noise.

    Along `axes` the real strengths are independent a posteriori, whatever the scale of their prior.
    """

    patterns: np.ndarray
    axes: np.ndarray
    information: np.ndarray
    evidence: np.ndarray
    #: Given the real strengths on `axes`, the noise along the programs has mean `noise - overlap @ strengths`.
    noise: np.ndarray
    overlap: np.ndarray
    noise_covariance: np.ndarray

    @classmethod
    def of(
        cls, change: np.ndarray, weights: np.ndarray, patterns: np.ndarray, k: int, noise: np.ndarray
    ) -> "PatternFit":
        """Along each of the first `k` patterns, each perturbation's mean has the variance `noise`."""
        size = patterns.shape[1]
        gram, (i, j) = np.empty((len(change), size, size)), np.triu_indices(size)
        gram[:, i, j] = gram[:, j, i] = weights @ _products(patterns).T
        moments = ((weights * change) @ patterns)[..., None].astype(float)
        covariance = np.linalg.inv(gram[:, :k, :k] + np.eye(k) / noise[:, None, None])
        overlap, mean = covariance @ gram[:, :k], covariance @ moments[:, :k]
        information, axes = np.linalg.eigh(gram - gram[..., :k] @ overlap)
        evidence = axes.swapaxes(1, 2) @ (moments - gram[..., :k] @ mean)
        # Patterns may repeat each other, and what rounding leaves along their difference is no evidence.
        is_seen = information > 1e-6 * information[:, -1:]
        parts = (axes, information * is_seen, evidence[..., 0] * is_seen, mean[..., 0], overlap @ axes, covariance)
        return cls(patterns, *(part.astype(np.float32) for part in parts))

    def _variances(self) -> np.ndarray:
        """(perturbations, SCALES, axes)."""
        return 1 / (1 / SCALES[:, None] + self.information[:, None])

    def log_likelihood(self) -> np.ndarray:
        variances = self._variances()
        return (self.evidence[:, None] ** 2 * variances + np.log(variances / SCALES[:, None])).sum(axis=2) / 2

    def real(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance of the real strengths, averaged over the posterior of their scale."""
        first, second = (np.einsum("ps,psa->pa", scales, self._variances() ** power) for power in (1, 2))
        variances = first + (second - first**2) * self.evidence**2
        mean = np.einsum("pia,pa->pi", self.axes, first * self.evidence).astype(np.float32)
        return mean, (self.axes * variances[:, None]) @ self.axes.swapaxes(1, 2)

    def with_noise(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The same of the strengths plus their noise, and the share of any more evidence that would count as real."""
        variances, k = np.einsum("ps,psa->pa", scales, self._variances()), self.noise.shape[1]
        axes = self.axes.copy()
        axes[:, :k] -= self.overlap
        mean = np.einsum("pia,pa->pi", axes, variances * self.evidence).astype(np.float32)
        mean[:, :k] += self.noise
        weighted, gram = axes * variances[:, None].astype(np.float32), self.patterns.T @ self.patterns
        covariance = weighted @ axes.swapaxes(1, 2)
        covariance[:, :k, :k] += self.noise_covariance
        real = (gram @ weighted * self.axes).sum(axis=(1, 2)) / ((gram * covariance).sum(axis=(1, 2)) + 1e-30)
        return mean, covariance, np.clip(real, 0, 1)[:, None]
