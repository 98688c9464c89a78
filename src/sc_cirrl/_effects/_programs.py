"""A factor analysis of the cells: the programs that genes share, apart from each gene's own noise."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._utils._linear import column_scale, principal_axes

_MAX_PROGRAMS, _N_ROUNDS = 32, 3
#: Added to every gene's variance, as a share of the mean, so that a rare gene's few counts do not look like a program.
_VARIANCE_FLOOR = 0.02
_LEAST_NOISE_SHARE = 0.05
#: A gene's own noise is mostly sampling, which averages out. This share of it also differs between perturbations.
OWN_SHARE = 0.07
#: In a small panel a weak program cannot be told from single genes. With this few, no shrinkage is undone.
_TOO_FEW_GENES = 4


def _spikes(eigenvalues: np.ndarray, genes_per_cell: float) -> tuple[np.ndarray, np.ndarray]:
    """Each sample axis's true excess over unit noise, and its squared cosine with the true axis (Paul 2007).

    Both are 0 for an eigenvalue that noise alone would reach.
    """
    excess = eigenvalues - 1 - genes_per_cell
    is_clear = excess > 2 * np.sqrt(genes_per_cell)
    spike = np.where(is_clear, (excess + np.sqrt(np.maximum(excess**2 - 4 * genes_per_cell, 0))) / 2, 1)
    return spike * is_clear, (1 - genes_per_cell / spike**2) / (1 + genes_per_cell / spike) * is_clear


@dataclass(frozen=True)
class Programs:
    """In units of each gene's noise, cells have the covariance axes · diag(signal) · axesᵀ + I."""

    noise_sd: np.ndarray
    #: (genes, programs), orthonormal.
    axes: np.ndarray
    signal: np.ndarray
    #: How well each axis is known, from 0 to 1.
    reliability: np.ndarray

    @classmethod
    def fit(cls, covariance: np.ndarray, dof: float) -> "Programs":
        """Alternate between the axes and the noise that they leave, starting from all variance being noise."""
        n_genes = len(covariance)
        covariance = covariance + _VARIANCE_FLOOR * np.diag(covariance).mean() * np.eye(n_genes, dtype=np.float32)
        noise = total = column_scale(np.diag(covariance)) ** 2
        for _ in range(_N_ROUNDS):
            noise_sd = np.sqrt(noise)
            eigenvalues, axes = principal_axes(covariance / np.outer(noise_sd, noise_sd), _MAX_PROGRAMS)
            # Half the ratio admits the weak programs at the edge of the noise, which still predict.
            spike, reliability = _spikes(eigenvalues.astype(float), n_genes / dof / 2)
            signal = spike * reliability
            noise = np.maximum(total - noise * (axes**2 @ signal), _LEAST_NOISE_SHARE * total).astype(total.dtype)
        kept = signal > 0
        return cls(noise_sd, axes[:, kept], signal[kept], reliability[kept])

    def whitened(self, shifts: np.ndarray) -> np.ndarray:
        """Rows times (axes · diag(signal) · axesᵀ + OWN_SHARE · I)^(−1/2)."""
        along = (self.signal + OWN_SHARE) ** -0.5 - OWN_SHARE**-0.5
        return shifts * OWN_SHARE**-0.5 + (shifts @ self.axes * along).astype(shifts.dtype) @ self.axes.T

    def imputed(self, shifts: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        """Replace some genes' shifts by what the other genes imply."""
        shifts, shared = shifts.copy(), self.axes * np.sqrt(self.signal / (self.signal + OWN_SHARE))
        for row in np.flatnonzero(is_missing.any(1)):
            genes = np.flatnonzero(is_missing[row])
            shifts[row, genes] = 0
            own = shared[genes]
            shifts[row, genes] = np.linalg.solve(np.eye(len(genes)) - own @ own.T, own @ (shifts[row] @ shared))
        return shifts

    def gain(self, shifts: np.ndarray, sampling: np.ndarray) -> np.ndarray:
        """(perturbations, programs): the share by which a regression on single cells understates each shift's effect.

        That regression shrinks a program by signal / (signal + 1), for the noise of one cell. A perturbation's mean
        has only `sampling` times that noise, so the stronger its shift the less of the shrinkage is due.
        """
        n_genes, scores, cell = shifts.shape[1], shifts @ self.axes, self.signal + 1
        excess = (shifts**2).sum(1) - sampling * (self.signal.sum() + n_genes)
        strength = np.maximum(excess / (self.signal.sum() + OWN_SHARE * n_genes), 1e-3 * sampling)
        noise = np.outer(sampling / strength, cell)
        is_real = scores**2 / (scores**2 + 2 * np.outer(sampling, cell))
        own = min(OWN_SHARE + _TOO_FEW_GENES / n_genes, 1)
        return (1 - own) / (self.signal + own + noise) * self.reliability * is_real
