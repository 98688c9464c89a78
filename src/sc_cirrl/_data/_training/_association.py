"""How strongly each gene varies with some columns, for every fold's model from one pass over the sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._storage._blocks import Block, dense, stored_values
from sc_cirrl._data._training._sampling import Sample
from sc_cirrl._data._values._reader import Reader
from sc_cirrl._utils._linear import whitener

#: A constant, the log depth and its square. Dividing by depth makes every gene vary with it, which tells nothing.
_N_NUISANCES = 3
#: Against more columns than this, a dense product is faster unless the genes are very sparse.
_DENSE_FROM = 64

#: From some cells and their genes to the columns that genes are tested against.
Targets = Callable[[Annotations, Block], np.ndarray]


def column_squares(x: Block) -> np.ndarray:
    if isinstance(x, np.ndarray):
        return np.einsum("ij,ij->j", x, x).astype(float)
    return np.bincount(x.indices, np.square(x.data), x.shape[1])


@dataclass(frozen=True)
class Sums:
    """Sums over cells of the products of genes and of columns, the nuisances first."""

    cross: np.ndarray
    among: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, x: Block, columns: np.ndarray) -> "Sums":
        is_dense_faster = columns.shape[1] > _DENSE_FROM and stored_values(x).size > 0.1 * x.shape[0] * x.shape[1]
        cross = (dense(x) if is_dense_faster else x).T @ columns.astype(np.float32)
        return cls(cross, columns.T @ columns, column_squares(x))

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.cross + other.cross, self.among + other.among, self.squares + other.squares)

    def association(self) -> "Association":
        k, n_cells = _N_NUISANCES, self.among[0, 0]
        basis = whitener(self.among[:k, :k])
        genes, targets = self.cross[:, :k] @ basis, self.among[k:, :k] @ basis
        squares = self.squares - (genes**2).sum(axis=1)
        squares[squares < 1e-5 * self.squares] = 0
        scaled = (self.cross[:, k:] - genes @ targets.T) * np.sqrt(n_cells / np.where(squares > 0, squares, np.inf))[
            :, None
        ]
        return Association(scaled, self.among[k:, k:] - targets @ targets.T)


@dataclass(frozen=True)
class Association:
    """Genes against columns, with the nuisances regressed out. Each score is n R², a χ² for an unrelated gene."""

    cross: np.ndarray
    among: np.ndarray

    def with_each(self) -> np.ndarray:
        """(genes, columns), with one degree of freedom."""
        return self.cross**2 / np.maximum(np.diag(self.among), 1e-9)

    def with_all(self, columns: slice) -> np.ndarray:
        """(genes,), with a degree of freedom for each of these columns."""
        return ((self.cross[:, columns] @ whitener(self.among[columns, columns])) ** 2).sum(axis=1)


def _group_sums(reader: Reader, targets: Targets, cells: Annotations, block: Block) -> dict[int, Sums]:
    x, depth = reader.predictors(cells, block)
    log_depth = np.zeros(len(cells)) if depth is None else np.log((depth + 1) / (reader.transform.target_sum or 1))
    columns = np.column_stack([np.vander(log_depth, _N_NUISANCES, increasing=True), targets(cells, x)])
    members = {int(group): np.flatnonzero(cells.batch == group) for group in np.unique(cells.batch)}
    return {group: Sums.of(x[rows], columns[rows]) for group, rows in members.items()}


def associations(sample: Sample, reader: Reader, cells: Annotations, targets: Targets) -> list[Association]:
    """One for each fold's model, and lastly for all cells. Cells that the same models see are summed together."""
    is_visible = sample.is_visible_among(cells)
    seen_by = (1 << np.arange(len(is_visible))) @ is_visible
    totals: dict[int, Sums] = {}
    for parts in sample.matrix.map(partial(_group_sums, reader, targets), replace(cells, batch=seen_by)):
        totals |= {group: totals[group] + sums if group in totals else sums for group, sums in parts.items()}
    return [
        reduce(add, (totals[group] for group in sorted(totals) if group >> model & 1)).association()
        for model in range(len(is_visible))
    ]
