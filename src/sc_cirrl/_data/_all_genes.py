"""Every gene of a screen's matrix as it is now, for the tables that are not limited to the model's genes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from sc_cirrl._data._annotations import Annotations, annotate
from sc_cirrl._data._applying._predictors import survey_of
from sc_cirrl._data._genes import Source
from sc_cirrl._data._labels import targeting
from sc_cirrl._data._schema import Preprocessor
from sc_cirrl._data._screen import Screen
from sc_cirrl._data._storage._blocks import Block, refuse_values, row_totals, take_columns
from sc_cirrl._data._storage._matrix import Matrix
from sc_cirrl._data._values._transform import Scale

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Linear:
    names: np.ndarray
    columns: np.ndarray
    scale: Scale
    counted: np.ndarray | None
    is_normalised: bool

    def __call__(self, function: Callable, cells: Annotations, block: Block) -> Any:
        if len(self.columns) < block.shape[1]:
            block = take_columns(block, self.columns)
        elif not self.scale.is_straight:
            block = block.copy()
        block = self.scale.undo(block)
        refuse_values(block, self.names, negative=True)
        if self.counted is not None:
            return function(cells.rows, block, row_totals(block, self.counted))
        return function(cells.rows, block, np.ones(len(cells)) if self.is_normalised else cells.depth)


@dataclass(frozen=True)
class AllGenes:
    #: The genes' `var_names`, and their names by `gene_symbols`.
    names: np.ndarray
    symbols: np.ndarray
    #: False for values that were already divided by depth.
    are_counts: bool
    matrix: Matrix
    cells: Annotations
    linear: _Linear

    def targeted(self, target_names: Iterable[str]) -> sparse.csr_array:
        """(targets, genes): whether the target is the gene, under any guide name, prefix or gene id."""
        return targeting(target_names, np.column_stack([self.names, self.symbols]))

    def map(
        self, function: Callable[[np.ndarray, Block, np.ndarray], Result], rows: np.ndarray | None = None
    ) -> Iterator[Result]:
        """Yield `function(rows, values, depth)` in row order. The float32 values must not be written to."""
        return self.matrix.map(partial(self.linear, function), self.cells if rows is None else self.cells[rows])


def all_genes(screen: Screen, preprocessor: Preprocessor, locations: dict[str, Any], client: Any = None) -> AllGenes:
    """Read the fit's layer or `X`; or `raw`, if those are neither counts nor normalised counts."""
    where, n_cells = vars(preprocessor.locations) | locations, screen.adata.n_obs
    cells = annotate(screen, None, None, np.empty((n_cells, 0)), np.ones(n_cells, bool))[0]
    for raw in (False, True)[screen.adata.X is None and where["layer"] is None : 1 + (screen.adata.raw is not None)]:
        source = Source.genes(screen, where["layer"], where["gene_symbols"], raw=raw)
        survey, genes = survey_of(source, cells, are_genes=True), np.flatnonzero(source.columns.is_gene)
        if survey.scale.curve == "unknown" or survey.scale.floor is not None:
            continue
        counted, names = None, source.columns.ids[genes]
        if not survey.is_normalised and where["depth_key"]:
            cells = annotate(screen, where["depth_key"], None, cells.values, cells.is_selected)[0]
        elif not survey.is_normalised:
            share = survey.linear[:, genes].sum(axis=0, dtype=float)
            counted = np.flatnonzero(share <= max(0.05, 3 / len(genes)) * share.sum())
        linear = _Linear(names, genes, survey.scale, counted, survey.is_normalised)
        symbols = source.columns.symbols[genes]
        return AllGenes(names, symbols, not survey.is_normalised, source.matrix.on(client), cells, linear)
    raise ValueError(
        "Fold changes need counts, or normalised counts that may be logged, and these values are neither. "
        "Keep the counts in `.raw`, or fit with `layer=`."
    )
