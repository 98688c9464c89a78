"""A few linear read-outs of the genes, and what a perturbation's mean shift in them means."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._comparison import Design
from sc_cirrl._effects._errors import UNKNOWN
from sc_cirrl._utils._arrays import group_means, principal_axes

_MAX_READOUTS, _MAX_PROGRAMS, _MAX_PATTERNS = 64, 32, 16
#: Added to each gene's noise, as a share of the mean, so that switching on a silent gene is no endless distance.
_NOISE_FLOOR = 0.02
#: A gene's own variance is mostly counting noise, which averages out. This share of it is real.
_OWN_SHARE = 0.1
#: In a small panel a weak program cannot be told from single genes. With this few, all own variance counts as real.
_TOO_FEW_GENES = 4
#: A shift may be sampling error up to this many times the squared length that is expected of that.
_BEYOND_CHANCE = 3


def real_share(n_genes: int) -> float:
    """The share of a gene's own variance that is no counting noise, and so does not average out over cells."""
    return min(_OWN_SHARE + _TOO_FEW_GENES / n_genes, 1)


def _noise(own_variance: np.ndarray) -> np.ndarray:
    return own_variance + _NOISE_FLOOR * own_variance.mean()


def choose_axes(x: np.ndarray, env: np.ndarray, loadings: np.ndarray, own_variance: np.ndarray) -> np.ndarray:
    """(genes, read-outs), which are orthogonal once each gene is in units of its noise.

    They are the decoder's programs, then the other patterns in which training perturbations clearly move the genes,
    and then random directions, scaled to stand for all that remain.
    """
    noise_sd, sizes = np.sqrt(_noise(own_variance)), np.bincount(env)
    programs = np.linalg.svd(loadings / noise_sd[:, None], full_matrices=False)[0][:, :_MAX_PROGRAMS]
    means = group_means(x, env, len(sizes))[sizes > 0] / noise_sd
    z = (means - sizes[sizes > 0] @ means / len(x)) * np.sqrt(sizes[sizes > 0, None])
    z -= z @ programs @ programs.T
    if len(z) < z.shape[1]:
        squares, combinations = principal_axes(z @ z.T, _MAX_PATTERNS)
        patterns = z.T @ combinations
    else:
        squares, patterns = principal_axes(z.T @ z, _MAX_PATTERNS)
    chosen = np.hstack([programs, patterns[:, np.sqrt(squares) > np.sqrt(z.shape).sum()]])  # the edge of pure noise

    n_left = len(noise_sd) - chosen.shape[1]
    n_random = max(min(n_left, _MAX_READOUTS - chosen.shape[1]), 0)
    axes = np.linalg.qr(np.hstack([chosen, np.random.default_rng(0).standard_normal((len(noise_sd), n_random))]))[0]
    axes[:, chosen.shape[1] :] *= np.sqrt(max(n_left, 1) / max(n_random, 1))
    return (axes / noise_sd[:, None]).astype(np.float32)


@dataclass(frozen=True)
class Readouts:
    """Each read-out's variance among cells is `signal`, from the programs, plus `noise`, from single genes."""

    #: (genes, read-outs).
    axes: np.ndarray
    signal: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, axes: np.ndarray, loadings: np.ndarray, own_variance: np.ndarray) -> "Readouts":
        signal = ((loadings.T @ axes) ** 2).sum(axis=0)
        return cls(axes, np.where(signal > 1e-6, signal, 0), _noise(own_variance) @ axes**2)

    @property
    def _own_share(self) -> float:
        return real_share(len(self.axes))

    def sampling(self, noise: np.ndarray, cell_variance: np.ndarray | float = 0.0) -> np.ndarray:
        """The variances of shifts that have `noise` times those of one cell, which may be noisier than in training."""
        return np.outer(np.minimum(noise, UNKNOWN), np.maximum(self.signal + self.noise, cell_variance))

    def sampling_in(self, design: Design, summary: np.ndarray, coef: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The same for the perturbations of `coef = design.fit(summary)`.

        They are larger where a perturbation's own cells scatter more than the others, as shallow ones do.
        """
        of_cell = (design.within(summary, coef) ** 2).sum(axis=0) / max(len(design.some_cells), 1)
        scatter = design.scatter(summary, coef, 1 / self.sampling(np.ones(1), of_cell)[0] / len(of_cell))
        return self.sampling(noise * np.maximum(scatter, 1), of_cell)

    def slopes(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        """(read-outs, responses): the regression on the programs, of cells that are centred within perturbations."""
        slopes, is_program = np.zeros((z.shape[1], y.shape[1])), self.signal > 0
        z = z[:, is_program]
        gram = z.T @ z
        # A read-out of rare genes varies less than its noise allows for, and would get a wild slope.
        np.fill_diagonal(gram, np.maximum(np.diag(gram), len(z) * (self.signal + self.noise)[is_program]))
        slopes[is_program] = np.linalg.solve(gram, z.T @ y)
        return slopes

    def denoised(self, shifts: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """The posterior means of (perturbations, read-outs), given their sampling variances.

        A true shift varies as the real part of the cells' variance does, times the perturbation's own strength.
        """
        real = self.signal + self._own_share * self.noise
        weights = real / (self.signal + self.noise) ** 2
        strength = np.maximum((shifts**2 - variances) @ weights, 0) / (real @ weights or 1)
        prior = np.outer(strength, real)
        return shifts * prior / (prior + variances)

    def reliability(self, shifts: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """(perturbations, 1): from 0 for a shift that sampling could give, to 1 for one far beyond that."""
        squares, by_chance = ((self.as_patterns(part) ** 2).sum(axis=1) for part in (shifts, np.sqrt(variances)))
        return (1 - np.minimum(_BEYOND_CHANCE * by_chance / np.maximum(squares, 1e-100), 1) ** 2)[:, None]

    def understated(self, shifts: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """(perturbations, responses): what a regression on single cells, with these slopes, misses of the effects.

        Counting noise shrinks each slope to the real share of its read-out's variance. A true shift has no such noise.
        A program much weaker than its genes' own real variance is hardly one, and its shrinkage stays.
        """
        is_program = self.signal / (self.signal + self._own_share / 2)
        return (shifts * is_program * (1 - self._own_share) / (self.signal + self._own_share)) @ slopes

    def as_distances(self, shifts: np.ndarray) -> np.ndarray:
        """In standard deviations of a cell."""
        return shifts / np.sqrt(self.signal + 1)

    def as_patterns(self, shifts: np.ndarray) -> np.ndarray:
        """The same without the read-outs that stand for many directions, which tell a length but not a pattern."""
        return self.as_distances(shifts)[:, self.noise < 1.001]
