"""How one fit reads its predictors and its responses."""

from dataclasses import dataclass, replace

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._problem import Problem
from sc_cirrl._data._stream import ResponseReader
from sc_cirrl._data._training._normalising import Normaliser
from sc_cirrl._data._training._sampling import Sample
from sc_cirrl._data._values._depth import DepthSummary
from sc_cirrl._data._values._identify import are_counts
from sc_cirrl._data._values._reader import Panel, Reader
from sc_cirrl._data._values._transform import Transform


@dataclass(frozen=True)
class Readers:
    #: Of the predictors' matrix, and of the gene responses' if there are any. They are usually one.
    normaliser: Normaliser
    response_normaliser: Normaliser | None
    #: Reads every candidate.
    predictors: Reader
    responses: ResponseReader
    response_genes: Panel | None
    kinds: np.ndarray
    #: Every cell, with the responses that are not read from the predictors' matrix, in the units predicted.
    cells: Annotations

    @property
    def uses_depth_key(self) -> bool:
        return any(part.transform.uses_depth_key for part in (self.predictors, self.response_genes) if part is not None)

    def depth_summary(self, genes: np.ndarray) -> DepthSummary | None:
        """How to summarise depth from these columns of x, if the values tell it."""
        survey, transform = self.normaliser.survey, self.predictors.transform
        if transform.stored.curve == "counts" and transform.target_sum is not None:
            return DepthSummary(genes, "divisor", transform.output)
        if not survey.is_sequencing or transform.output.floor is not None:
            return None
        return DepthSummary(genes, "unit" if survey.is_normalised else "total", transform.output)


def _with_logged_counts(problem: Problem, sample: Sample) -> tuple[np.ndarray, Annotations]:
    """Raw counts of proteins and the like are too skewed for squared errors. `obs` is always taken as it is."""
    kinds, cells = problem.kinds.copy(), problem.cells
    outside = np.flatnonzero(kinds != "gene")
    values = np.nan_to_num(sample.cells.values)
    is_logged = np.array([kinds[r] == "assay" and are_counts(y) for r, y in zip(outside, values.T, strict=True)], bool)
    if problem.selection.transform == "none" or values[:, is_logged].max(initial=0) <= 1:
        return kinds, cells
    kinds[outside[is_logged]] = "counts"
    return kinds, cells.with_logs(is_logged)


def choose_readers(problem: Problem, sample: Sample) -> Readers:
    selection, source, other = problem.selection, problem.layout.source, problem.layout.response_source
    kinds, cells = _with_logged_counts(problem, sample)
    normaliser = Normaliser.of(
        sample.matrix,
        source.columns,
        sample.cells,
        selection,
        problem.layout.own_columns,
        are_genes=selection.obsm is None,
    )
    if selection.obsm is None:
        predictors = normaliser.predictors(problem.layout.candidates)
    else:
        predictors = Reader(source.columns.ids, problem.layout.candidates, problem.layout.candidates, Transform())
    readers = Readers(normaliser, None, predictors, ResponseReader(kinds == "gene"), None, kinds, cells)
    if not len(problem.layout.response_columns):
        return readers
    if other is not None:
        normaliser = Normaliser.of(
            other.matrix, other.columns, sample.cells, selection, problem.layout.response_columns, are_genes=True
        )
    genes = normaliser.gene_responses()
    responses = replace(readers.responses, genes=genes)
    if other is not None:
        responses, cells = responses.read_ahead(other.matrix, cells)
    return replace(
        readers,
        response_normaliser=normaliser,
        responses=responses,
        response_genes=normaliser.panel(genes),
        cells=cells,
    )
