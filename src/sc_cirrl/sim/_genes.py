"""From a simulated cell's state to its counts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import brentq

SIZE_SD = 0.35
_KNOCKDOWN = 0.15
_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class States:
    """All that decides each cell's expected counts."""

    programs: np.ndarray
    log_size: np.ndarray
    batch: np.ndarray
    #: The gene that is knocked down, or -1.
    knocked: np.ndarray

    def take(self, rows: slice) -> "States":
        return States(self.programs[rows], self.log_size[rows], self.batch[rows], self.knocked[rows])


@dataclass(frozen=True)
class Genes:
    """Each gene's log rate is `base` + programs @ `loadings` + its batch's effect + the cell's log size."""

    base: np.ndarray
    loadings: np.ndarray
    batch_effects: np.ndarray

    @classmethod
    def draw(cls, n_genes: int, n_programs: int, n_batches: int, density: float, rng: np.random.Generator) -> "Genes":
        loadings = rng.normal(0, 0.35, (n_programs, n_genes)) * (rng.random((n_programs, n_genes)) < 0.25)
        base = np.sort(rng.normal(0, 1.5, n_genes))[::-1]
        typical = base + rng.normal(size=(200, n_programs)) @ loadings + rng.normal(0, SIZE_SD, (200, 1))
        level = brentq(lambda level: -np.expm1(-np.exp(typical + level)).mean() - density, -30, 15)
        effects = rng.normal(0, 0.15, (n_batches, n_genes)) * (n_batches > 1)
        return cls(*(part.astype(np.float32) for part in (base + level, loadings, effects)))

    def rates(self, states: States) -> np.ndarray:
        """The expected counts, cells × genes."""
        rate = states.programs.astype(np.float32) @ self.loadings
        rate += (self.base + self.batch_effects)[states.batch]
        rate += states.log_size[:, None].astype(np.float32)
        np.exp(np.minimum(rate, 12, out=rate), out=rate)
        hit = np.flatnonzero(states.knocked >= 0)
        rate[hit, states.knocked[hit]] *= _KNOCKDOWN
        return rate

    def counts(self, states: States, rng: np.random.Generator) -> Iterator[sparse.csr_matrix]:
        """Poisson counts, in blocks of cells."""
        n_genes = len(self.base)
        for start in range(0, len(states.batch), step := max(1, _BLOCK_VALUES // n_genes)):
            rate = self.rates(states.take(slice(start, start + step)))
            # A Poisson count is 0 unless its first arrival comes in time, so only the non-zero ones need a full draw.
            rate -= rng.standard_exponential(rate.shape, np.float32)
            flat = np.flatnonzero(rate > 0)
            data = (1 + rng.poisson(rate.ravel()[flat])).astype(np.float32)
            pointers = np.searchsorted(flat, np.arange(len(rate) + 1) * n_genes)
            yield sparse.csr_matrix((data, flat % n_genes, pointers), shape=rate.shape)
