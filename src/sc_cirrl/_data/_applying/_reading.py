"""Readers of new data: the fit's own, adapted to the genes and the scale that these data have."""

from dataclasses import dataclass, replace

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._applying._imputing import is_padding, require_enough_genes
from sc_cirrl._data._applying._locating import better_symbols, gene_source
from sc_cirrl._data._applying._scales import Match, match_scale
from sc_cirrl._data._genes import Source, locate
from sc_cirrl._data._labels import Labels
from sc_cirrl._data._responses import Response, read_values
from sc_cirrl._data._schema import Locations, Schema
from sc_cirrl._data._screen import Screen
from sc_cirrl._data._stream import ResponseReader
from sc_cirrl._data._values._identify import are_counts
from sc_cirrl._data._values._reader import Reader
from sc_cirrl._data._values._survey import Survey, survey_size
from sc_cirrl._utils._messages import listing, logger

#: A file is surveyed in this many runs of cells, so that little of it is read.
_N_RUNS = 16


def survey_of(source: Source, cells: Annotations, *, are_genes: bool) -> Survey:
    size = survey_size(source.matrix.n_columns)
    if source.matrix.in_memory or len(cells) <= 4 * size:
        few = cells.thinned(size)
    else:
        starts = np.linspace(0, len(cells) - size // _N_RUNS, _N_RUNS).astype(int)
        few = cells[np.unique(starts[:, None] + np.arange(size // _N_RUNS))]
    return Survey.of(few, source.matrix.read(few), source.columns.is_gene & are_genes)


@dataclass(frozen=True)
class Predictors:
    source: Source
    survey: Survey
    #: The column of each of the panel's genes, or −1 if it is missing or padding.
    found: np.ndarray
    match: Match

    @classmethod
    def of(
        cls, screen: Screen, schema: Schema, where: Locations, cells: Annotations, labels: Labels | None
    ) -> "Predictors":
        panel = schema.predictors
        if where.obsm is None:
            source = gene_source(screen, panel, where, prefers_raw=schema.uses_raw)
        else:
            source = Source.embedding(screen, where.obsm)
        found = locate(panel.names, panel.symbols, source.columns)
        if (n_found := (found >= 0).sum()) < len(found) / 2 and (key := better_symbols(screen, panel, n_found)):
            raise KeyError(
                f"The model's genes, such as {listing(panel.symbols, 2)}, are not `var_names`. Pass gene_symbols={key!r}."
            )
        # A column more or less makes it another embedding.
        can_impute = schema.profile is not None and where.obsm is None
        require_enough_genes(panel, found, can_impute=can_impute)
        survey = survey_of(source, cells, are_genes=where.obsm is None)
        if can_impute:
            found = _without_padding(schema, found, survey, labels)
            require_enough_genes(panel, found, can_impute=True)
        match = match_scale(panel, panel.reader(source.columns, found), survey, source.columns.is_gene)
        return cls(source, survey, found, match)


def _without_padding(schema: Schema, found: np.ndarray, survey: Survey, labels: Labels | None) -> np.ndarray:
    """Once some genes show that the data were padded, every gene that is all zeros counts as missing."""
    assert schema.profile is not None
    read = np.flatnonzero(found[: schema.predictors.n_read] >= 0)
    # A knockout may silence its gene in all the cells only if it is all that they hold.
    targets = [] if labels is None else [labels.targets[code] for code in np.unique(labels.codes[labels.codes >= 0])]
    is_targeted = schema.targeted(targets).all(axis=0) & bool(targets)
    padding = is_padding(
        survey.values[:, found[read]], schema.profile.unlevelled.genes.share_detected[read], is_targeted[read]
    )
    if not padding.any():
        return found
    return np.where((found >= 0) & survey.values.any(axis=0)[found], found, -1)


def _outside_values(
    schema: Schema, responses: list[Response | None], is_in_block: np.ndarray, cells: Annotations
) -> Annotations:
    """The cells with the responses that are not genes of the matrix, in the units predicted."""
    outside = np.flatnonzero(~is_in_block)
    values = read_values([None if schema.kinds[r] == "gene" else responses[r] for r in outside], len(cells))
    for r, column in zip(outside, values.T, strict=True):
        known = column[~np.isnan(column)]
        if schema.kinds[r] == "counts" and not are_counts(known):
            raise ValueError(
                f"The model was fitted on raw counts of {schema.responses[r]!r}, and these are not counts."
            )
        if schema.kinds[r] == "assay" and schema.profile and are_counts(known) and len(known):
            trained = schema.profile.unlevelled.responses
            if known.mean() > trained.mean[r] + 3 * np.sqrt(trained.variance[r]):
                raise ValueError(
                    f"The model was fitted on normalised values of {schema.responses[r]!r}, and these are raw counts."
                )
    return replace(cells, values=values).with_logs(schema.kinds[outside] == "counts")


def _gene_reader(
    schema: Schema, source: Source, survey: Survey, columns: np.ndarray, predictors: Match
) -> tuple[Reader, np.ndarray]:
    """A reader of the gene responses in `columns`, and which of them it can read in the fit's units."""
    panel = schema.response_genes
    found = locate(panel.names, panel.symbols, source.columns)
    found[: panel.n_read] = columns
    if schema.profile is not None:
        detected = schema.profile.unlevelled.responses.share_detected[schema.kinds == "gene"]
        is_zero = ~survey.values.any(axis=0)[columns]
        found[: panel.n_read][is_zero & (detected * len(survey.values) > 200)] = -1
    match = match_scale(panel, panel.reader(source.columns, found), survey, source.columns.is_gene)
    if match.reader.depth_share < 0.5 or (match.assumes_total and not predictors.assumes_total):
        logger.info("The gene responses cannot be normalised as they were in the fit, so they count as unmeasured.")
        found[: panel.n_read] = -1
    return match.reader, found[: panel.n_read] >= 0


def read_responses(
    screen: Screen,
    schema: Schema,
    where: Locations,
    responses: list[Response | None],
    predictors: Predictors,
    cells: Annotations,
) -> tuple[ResponseReader, Annotations]:
    """How to read the responses that the data have. The others are NaN."""
    is_in_block, genes = np.zeros(len(responses), bool), np.flatnonzero(schema.kinds == "gene")
    if schema.response_genes is None or not any(responses[r] for r in genes):
        return ResponseReader(is_in_block), _outside_values(schema, responses, is_in_block, cells)
    source = gene_source(screen, schema.response_genes, where, prefers_raw=schema.uses_raw)
    if any(responses[r] and responses[r].place.kind == "raw" for r in genes):
        source = Source.genes(screen, None, where.gene_symbols, raw=True)
    is_shared = source.name == predictors.source.name
    survey = predictors.survey if is_shared else survey_of(source, cells, are_genes=True)
    columns = np.array([-1 if responses[r] is None else responses[r].column_in(source.columns) for r in genes])
    reader, is_in_block[genes] = _gene_reader(schema, source, survey, columns, predictors.match)
    cells = _outside_values(schema, responses, is_in_block, cells)
    if not is_in_block.any():
        return ResponseReader(is_in_block), cells
    both = ResponseReader(is_in_block, reader)
    return (both, cells) if is_shared else both.read_ahead(source.matrix, cells)
