"""A sparse regression of any values on the perturbations that a cell carries and on its batch.

It needs only sums over cells, so a matrix can stream past it:

    sums = sum(design.sums(rows, block) for rows, block in blocks)
    coef = design.solve(sums)

With one perturbation in each cell and one batch, a coefficient is the group's mean less the controls'.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np
from scipy import linalg, sparse

from sc_cirrl._utils._cluster import in_slices
from sc_cirrl._utils._memory import require_memory

# Weak priors, as a number of cells. They decide only what the cells leave open, and then give it a large variance.
#: Of a batch's level, which may be three times a cell's standard deviation.
_LEVEL_PRIOR = 0.1
#: Of the effect of a target that shares cells with others, since two targets may always come together.
_SHARED_PRIOR = 0.01
_INTERCEPT_PRIOR = 1e-8
_CELLS_AT_ONCE = 2**15


def _indicators(codes: np.ndarray) -> sparse.csr_array:
    """(cells, codes), with an empty row for a negative code."""
    rows = np.flatnonzero(codes >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, codes[rows])), (len(codes), codes.max(initial=-1) + 1))


def _only(matrix: sparse.csr_array, is_kept: np.ndarray) -> sparse.csr_array:
    """The matrix with the other rows emptied."""
    return sparse.csr_array(sparse.diags_array(is_kept.astype(float)) @ matrix)


@dataclass(frozen=True)
class _Solver:
    """The normal equations, with the perturbations that share no cell eliminated first.

    So a screen of 20,000 single labels costs no more than a dense system of its batches.
    """

    alone: np.ndarray
    rest: np.ndarray
    #: Of each term that is alone: its weight, and its weighted mean of the other terms.
    weight: np.ndarray
    means: sparse.csr_array
    #: The inverse of the Cholesky factor of what is left for the other terms.
    root: np.ndarray

    @classmethod
    def of(cls, terms: sparse.csr_array, weights: np.ndarray, is_alone: np.ndarray, prior: np.ndarray) -> "_Solver":
        alone, rest = np.flatnonzero(is_alone), np.flatnonzero(~is_alone)
        what = f"Adjusting {len(rest):,} targets and batches for each other"
        require_memory(24.0 * len(rest) ** 2, what, "Compare fewer at a time.")
        others = terms[:, rest]
        weighted = sparse.diags_array(weights) @ others
        weight, cross = (weights @ terms)[alone], terms[:, alone].T @ weighted
        weight = np.where(weight > 0, weight, np.inf)
        means = sparse.csr_array(sparse.diags_array(1 / weight) @ cross)
        gram = (others.T @ weighted).toarray(order="F")
        explained = sparse.coo_array(means.T @ cross)
        gram[explained.coords] -= explained.data
        gram[np.diag_indices_from(gram)] += prior[rest]
        factor = linalg.cholesky(gram, lower=True, overwrite_a=True, check_finite=False)
        return cls(alone, rest, weight, means, linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0])

    def solve(self, sums: np.ndarray) -> np.ndarray:
        coef = np.empty(sums.shape)
        coef[self.rest] = self.root.T @ (self.root @ (sums[self.rest] - self.means.T @ sums[self.alone]))
        coef[self.alone] = sums[self.alone] / self.weight[:, None] - self.means @ coef[self.rest]
        return coef

    def variances(self) -> np.ndarray:
        """The diagonal of the equations' inverse."""
        variances = np.empty(len(self.alone) + len(self.rest))
        variances[self.rest] = np.einsum("ij,ij->j", self.root, self.root)
        levels = np.unique(self.means.indices)
        means, root = self.means[:, levels], self.root[:, levels]
        variances[self.alone] = 1 / self.weight + means.multiply(means @ (root.T @ root)).sum(axis=1)
        return variances


@dataclass(frozen=True)
class Design:
    """Which cells take part, and what each carries. Matrices have a row for every cell of the screen.

    The terms of the regression are the perturbations, then an intercept, then the levels of batches.
    """

    #: (cells, perturbations), 0 or 1. A control carries nothing.
    carries: sparse.csr_array
    is_used: np.ndarray
    #: (cells, levels): the batches, and the replicates that hold controls beside perturbed cells.
    levels: sparse.csr_array
    #: Each cell's well or donor as a code, if they are to count.
    replicate: np.ndarray | None = None
    #: Each cell's weight. With depths as weights and counts as values, the coefficients are counts for a unit of depth.
    weights: np.ndarray | None = None

    @classmethod
    def of(
        cls, carries: Any, is_used: np.ndarray, batch: np.ndarray | None = None, replicate: np.ndarray | None = None
    ) -> "Design":
        carries = _only(sparse.csr_array(carries, dtype=float), is_used)
        levels = [sparse.csr_array((len(is_used), 0))]
        if batch is not None and len(np.unique(batch[is_used])) > 1:
            levels.append(_indicators(batch))
        if replicate is not None:
            is_control = is_used & (np.diff(carries.indptr) == 0)
            # Where no cell is a control, the cells that lack a target are its reference.
            holds_reference = np.isin(replicate, replicate[is_control]) | ~is_control.any()
            holds_perturbed = np.isin(replicate, replicate[is_used & ~is_control])
            levels.append(_indicators(np.where(holds_reference & holds_perturbed, replicate, -1)))
        return cls(carries, is_used, _only(sparse.hstack(levels, format="csr"), is_used), replicate)

    def among(self, is_kept: np.ndarray) -> "Design":
        """The same terms, in those of the cells that are marked."""
        carries, levels = _only(self.carries, is_kept), _only(self.levels, is_kept)
        return replace(self, carries=carries, levels=levels, is_used=self.is_used & is_kept)

    def weighted(self, weights: np.ndarray) -> "Design":
        return replace(self, weights=weights)

    @property
    def n_perturbations(self) -> int:
        return self.carries.shape[1]

    @cached_property
    def is_control(self) -> np.ndarray:
        return self.is_used & (np.diff(self.carries.indptr) == 0)

    @property
    def has_many_targets(self) -> bool:
        """Whether most cells carry several. Those that lack one are then its reference, and no controls are needed."""
        return bool(2 * (np.diff(self.carries.indptr) > 1).sum() > self.is_used.sum())

    @cached_property
    def n_cells(self) -> np.ndarray:
        """Of each perturbation."""
        return np.bincount(self.carries.indices, minlength=self.n_perturbations)

    @cached_property
    def terms(self) -> sparse.csr_array:
        """(cells, terms)."""
        intercept = sparse.csr_array(self.is_used[:, None].astype(float))
        return sparse.hstack([self.carries, intercept, self.levels], format="csr")

    @cached_property
    def _weights(self) -> np.ndarray:
        return self.is_used.astype(float) if self.weights is None else np.where(self.is_used, self.weights, 0.0)

    @cached_property
    def _solver(self) -> _Solver:
        n_levels, is_shared = self.levels.shape[1], (np.diff(self.carries.indptr) > 1) @ self.carries > 0
        prior = np.repeat([_SHARED_PRIOR, _INTERCEPT_PRIOR, _LEVEL_PRIOR], [self.n_perturbations, 1, n_levels])
        one_cell = self._weights.sum() / self.is_used.sum() if self._weights.any() else 1.0
        return _Solver.of(self.terms, self._weights, np.append(~is_shared, [False] * (1 + n_levels)), prior * one_cell)

    @cached_property
    def _units(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """A unit is one perturbation, or the controls, in one replicate.

        Returns (cells, units), and (units, perturbations + 1) with the controls last.
        """
        if self.replicate is None:
            return sparse.csr_array((len(self.is_used), 0)), sparse.csr_array((0, self.n_perturbations + 1))
        cell, owner = sparse.hstack([self.carries, sparse.csr_array(self.is_control[:, None])]).nonzero()
        n_replicates = int(self.replicate.max()) + 1
        pairs, unit = np.unique(owner.astype(np.int64) * n_replicates + self.replicate[cell], return_inverse=True)
        owners = _indicators(pairs // n_replicates)
        owners.resize(len(pairs), self.n_perturbations + 1)
        return sparse.csr_array((np.ones(len(cell)), (cell, unit)), (len(self.is_used), len(pairs))), owners

    @cached_property
    def summed(self) -> sparse.csr_array:
        """(cells, terms + units): what `sums` adds the cells up by."""
        return sparse.hstack([self.terms, self._units[0]], format="csr")

    def sums(self, rows: np.ndarray | slice, values: Any) -> Any:
        """(terms + units, columns), from these cells' values. It is sparse if they are."""
        return self.summed[rows].T @ values

    def solve(self, sums: np.ndarray) -> np.ndarray:
        """(terms, columns): the coefficients. A perturbation without cells gets 0."""
        return self._solver.solve(sums[: self.terms.shape[1]])

    def fit(self, values: np.ndarray) -> np.ndarray:
        """`solve` for (cells, columns) in memory. A block at a time, so that they are never copied whole."""
        terms = self.terms
        sums = in_slices(lambda rows: terms[rows].T @ values[rows], len(values), _CELLS_AT_ONCE)
        return self.solve(reduce(add, sums))

    def shift(self, values: np.ndarray) -> np.ndarray:
        """(perturbations, columns): the part of `fit` that is theirs."""
        return self.fit(values)[: self.n_perturbations]

    @cached_property
    def some_cells(self) -> np.ndarray:
        """The positions of enough of the cells to tell how they vary."""
        rows = np.flatnonzero(self.is_used)
        return rows[:: 1 + len(rows) // _CELLS_AT_ONCE]

    def within(self, values: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """The values of `some_cells`, less their perturbations' and batches' part of `coef`."""
        return values[self.some_cells] - self.terms[self.some_cells] @ coef

    def scatter(self, values: np.ndarray, coef: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each perturbation's variance about its part of `coef`, as a weighted sum over the columns."""
        terms, coef, weights = (part.astype(np.float32) for part in (self.terms, coef, weights))
        squares = in_slices(lambda rows: (values[rows] - terms[rows] @ coef) ** 2 @ weights, len(values))
        return self.carries.T @ np.concatenate(list(squares)) / np.maximum(self.n_cells - 1, 1)

    def shared(self, codes: np.ndarray) -> np.ndarray:
        """The code that all of a perturbation's cells have, or −1."""
        mean, square = (np.stack([codes, codes**2.0]) @ self.carries) / np.maximum(self.n_cells, 1)
        return np.where((self.n_cells > 0) & (square == mean**2), mean, -1).astype(int)

    @cached_property
    def noise(self) -> np.ndarray:
        """The variance of each perturbation's coefficient, if a cell's is 1 (or its weight); inf without cells."""
        return np.where(self.n_cells > 0, self._solver.variances()[: self.n_perturbations], np.inf)

    @cached_property
    def own_noise(self) -> np.ndarray:
        """The part of `noise` that comes from the perturbation's own cells. The rest is its reference's."""
        weight = self._weights @ self.carries
        return np.divide(1, weight, out=np.full(len(weight), np.inf), where=weight > 0)

    @cached_property
    def replicate_dof(self) -> float:
        """The degrees of freedom of the spread between replicates; inf where they do not count."""
        if self.replicate is None:
            return np.inf
        units, owners = self._units
        cells, unit = units.nonzero()
        replicate_of_unit = self.replicate[cells[np.unique(unit, return_index=True)[1]]]
        n_shared = (np.bincount(replicate_of_unit) > 1).sum()  # their levels are fitted too
        return float(max(units.shape[1] - len(np.unique(owners.indices)) - max(n_shared - 1, 0), 0))

    def between_replicates(self, sums: np.ndarray, coef: np.ndarray, cell_variance: np.ndarray) -> np.ndarray | float:
        """(perturbations, columns): what the spread between replicates adds to the variance of each coefficient.

        Each unit has a random effect. Its variance is estimated by moments from all units, or from a perturbation's own
        if they differ more. `cell_variance` is that of a cell, for a unit of weight.
        """
        if self.replicate is None or not self.replicate_dof:
            return 0.0
        units, owners = self._units
        weight = np.maximum(self._weights @ units, 1e-300)
        fitted = (units.T @ (sparse.diags_array(self._weights) @ self.terms)) @ coef
        n_free = np.maximum(owners.sum(axis=0) - 1, 0)
        squares = owners.T @ ((sums[len(coef) :] - fitted) ** 2 / weight[:, None]) * n_free.sum() / self.replicate_dof
        total = np.maximum(weight @ owners, 1e-300)
        concentration = weight**2 @ owners / total / total
        excess, size = squares - np.outer(n_free, cell_variance), (n_free > 0) * total * (1 - concentration)
        pooled = np.maximum(excess[size > 0].sum(axis=0) / size.sum(), 0)
        own = np.maximum(excess / np.where(size > 0, size, np.inf)[:, None], pooled)
        return (own * concentration[:, None])[:-1] + pooled * concentration[-1]
