"""Every gene of a screen's matrix as it is now, for the tables that are not limited to the model's genes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from sc_cirrl._data._blocks import Annotations, Block, refuse_values, row_totals, stored_values, take_columns
from sc_cirrl._data._genes import Source, Survey
from sc_cirrl._data._labels import targeting
from sc_cirrl._data._matrix import Matrix
from sc_cirrl._data._preprocessor import Preprocessor
from sc_cirrl._data._scales import COUNTS, Scale, by_whole_multiples
from sc_cirrl._data._screen import Screen
from sc_cirrl._data._stream import annotate

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Unlogger:
    names: np.ndarray
    columns: np.ndarray
    scale: Scale
    are_counts: bool
    #: The genes whose sum is the depth, unless that comes with the cells; and the sum that stands for a depth of 1.
    counted: np.ndarray
    unit: float

    def __call__(self, function: Callable, cells: Annotations, block: Block) -> Any:
        if len(self.columns) < block.shape[1] or not self.scale.is_straight:
            block = self.scale.undo(take_columns(block, self.columns))
        if self.are_counts and not self.scale.is_straight:
            np.rint(stored_values(block), out=stored_values(block))
        refuse_values(block, self.names, negative=True)
        depth = row_totals(block, self.counted) / self.unit if len(self.counted) else cells.depth
        return function(cells.rows, block, depth)


@dataclass(frozen=True)
class AllGenes:
    #: The genes' `var_names`, their names by `gene_symbols`, and all their names with tabs between.
    names: np.ndarray
    symbols: np.ndarray
    aliases: np.ndarray
    #: False for values that were already divided by depth.
    are_counts: bool
    #: Marks the genes whose sum is the depth. Without any, it is `depth_key` for counts and 1 for other values.
    in_depth: np.ndarray
    matrix: Matrix
    cells: Annotations
    unlogger: _Unlogger

    def targeted(self, target_names: Iterable[str]) -> sparse.csr_array:
        """(targets, genes): whether the target is the gene, under any guide name, prefix or gene id."""
        return targeting(target_names, self.aliases)

    def map(
        self, function: Callable[[np.ndarray, Block, np.ndarray], Result], rows: np.ndarray | None = None
    ) -> Iterator[Result]:
        """Yield `function(rows, values, depth)` in row order. The float32 values must not be written to."""
        return self.matrix.map(partial(self.unlogger, function), self.cells if rows is None else self.cells[rows])


def _sources(screen: Screen, where: dict[str, Any], *, prefers_raw: bool) -> Iterator[Source]:
    for raw in (prefers_raw, not prefers_raw):
        if screen.adata.raw is not None if raw else screen.adata.X is not None or where["layer"] is not None:
            yield Source.genes(screen, where["layer"], where["gene_symbols"], raw=raw)


def _usable(sources: Iterator[Source], cells: Annotations, model: Preprocessor) -> tuple[Source, Survey]:
    """The first that is counts or normalised counts. Failing that, one whose scaling was recorded."""
    scaled = []
    for source in sources:
        survey = source.survey(cells)
        if survey.scale.curve == "unknown":
            is_vouched = model.predictors.stored.curve == "unknown" and model.predictors.target_depth is not None
            scale = by_whole_multiples(survey.values[:, source.columns.is_gene])
            scale = COUNTS if scale.curve == "unknown" and is_vouched and survey.values.min() >= 0 else scale
            survey = replace(survey, scale=scale, linear=scale.linear(survey.values))
        if survey.scale.floor is not None:
            scaled += [(source, survey)] if source.record and source.record.std is not None else []
        elif survey.scale.curve != "unknown" and (
            survey.is_normalised or survey.has_depth or model.locations.depth_key
        ):
            return source, survey
    if scaled:
        return scaled[0]
    raise ValueError(
        "Fold changes need sequencing counts, which may be normalised and logged. These values are something else, "
        "such as fluorescence, residuals or z-scores. Keep the counts in `.raw`, or fit on them with `layer=`."
    )


def all_genes(screen: Screen, preprocessor: Preprocessor, locations: dict[str, Any], client: Any = None) -> AllGenes:
    """Read the fit's layer or `X`; or `raw`, if the fit did or if only that is usable."""
    where, cells = vars(preprocessor.locations) | locations, annotate(screen, None, None)[0]
    source, survey = _usable(_sources(screen, where, prefers_raw=preprocessor.uses_raw), cells, preprocessor)
    columns, genes, are_counts = source.columns, np.flatnonzero(source.columns.is_gene), not survey.is_normalised
    in_depth, unit = np.zeros(len(genes), bool), 1.0
    if are_counts and where["depth_key"]:
        # A cell without a depth was outside the fit's `mask_obs`, and gets 0.
        cells = annotate(screen, where["depth_key"], None, ~cells.is_selected)[0]
    elif are_counts or survey.total is not None:  # a constant total has the abundant genes in it
        in_depth = np.isin(genes, survey.without_abundant(genes))
        unit = 1.0 if are_counts else float(survey.mean[genes[in_depth]].sum())
    else:
        cells = replace(cells, depth=np.ones(len(cells)))
    unlogger = _Unlogger(columns.ids[genes], genes, survey.scale[genes], are_counts, np.flatnonzero(in_depth), unit)
    names = columns.ids[genes], columns.symbols[genes], columns.aliases(genes)
    return AllGenes(*names, are_counts, in_depth, source.matrix.on(client), cells, unlogger)
