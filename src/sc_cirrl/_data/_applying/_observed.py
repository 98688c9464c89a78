"""The responses of new data, where they have them, in the units that the model predicts."""

from dataclasses import replace

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._applying._locating import find_responses, gene_source
from sc_cirrl._data._applying._predictors import Predictors, survey_of
from sc_cirrl._data._applying._scales import Match, match_scale
from sc_cirrl._data._genes import Source, locate
from sc_cirrl._data._responses import Response, read_background, read_values
from sc_cirrl._data._schema import Locations, Schema
from sc_cirrl._data._screen import Screen
from sc_cirrl._data._stream import ResponseReader
from sc_cirrl._data._values._identify import are_counts
from sc_cirrl._data._values._reader import Panel, Reader
from sc_cirrl._data._values._survey import Survey
from sc_cirrl._utils._messages import logger

#: A gene response that is zero in all cells is taken for padding, if this many should have had it.
_EXPECTED_DETECTIONS = 200


def _refuse_other_units(schema: Schema, response: int, values: np.ndarray) -> None:
    name, kind, known = schema.responses[response], schema.kinds[response], values[~np.isnan(values)]
    if kind == "counts" and not are_counts(known):
        raise ValueError(f"The model was fitted on raw counts of {name!r}, and these are not counts.")
    if kind == "assay" and schema.profile is not None and len(known) and are_counts(known):
        trained = schema.profile.unlevelled.responses
        if known.mean() > trained.mean[response] + 3 * np.sqrt(trained.variance[response]):
            raise ValueError(f"The model was fitted on normalised values of {name!r}, and these are raw counts.")


def _with_values(
    cells: Annotations, schema: Schema, responses: list[Response | None], outside: np.ndarray
) -> Annotations:
    """The cells with the responses that are not read from the matrix. A gene among them is unmeasured."""
    values = read_values([None if schema.kinds[r] == "gene" else responses[r] for r in outside], len(cells))
    for response, column in zip(outside, values.T, strict=True):
        _refuse_other_units(schema, response, column)
    return replace(cells, values=values).with_logs(schema.kinds[outside] == "counts")


def _is_padding(schema: Schema, survey: Survey, columns: np.ndarray) -> np.ndarray:
    if schema.profile is None:
        return np.zeros(len(columns), bool)
    expected = schema.profile.unlevelled.responses.share_detected[schema.kinds == "gene"] * len(survey.values)
    return ~survey.values[:, columns].any(axis=0) & (expected > _EXPECTED_DETECTIONS)


def _has_training_total(panel: Panel, match: Match, predictors: Predictors) -> bool:
    """Predictors that are renormalised fit at any total, but a response that is taken as it is needs the fit's own.

    In the response's units, the predictors should add up to about what they did in training.
    """
    survey, reader = predictors.survey, predictors.match.reader
    is_renormalised = predictors.panel.transform.target_sum is not None and panel.transform.target_sum is None
    if not is_renormalised or (depth := reader.depth(survey.cells, survey.values)) is None:
        return True
    if (total := match.reader.depth(survey.cells, survey.values)) is not None:
        depth = depth * (panel.total or 1) / np.maximum(total, 1e-12)
    ratio = np.median(depth) / (reader.transform.target_sum or 1)
    return bool(len(depth) < 30 and not match.assumes_total) or abs(ratio - 1) < (0.15 if match.assumes_total else 0.4)


def _gene_reader(
    schema: Schema, panel: Panel, source: Source, predictors: Predictors, columns: np.ndarray, cells: Annotations
) -> tuple[Reader, np.ndarray]:
    """A reader of the gene responses, which are in `columns` or else −1; and a mark on those that it reads."""
    is_shared = source.name == predictors.source.name
    survey = predictors.survey if is_shared else survey_of(source, cells, are_genes=True)
    found = locate(panel.names, panel.symbols, source.columns)
    found[: panel.n_read] = np.where(_is_padding(schema, survey, columns), -1, columns)
    match = match_scale(panel, panel.reader(source.columns, found), survey, source.columns.is_gene)
    is_checked = is_shared and schema.profile is not None
    if match.reader.depth_share < 0.5 or (is_checked and not _has_training_total(panel, match, predictors)):
        logger.info("The gene responses cannot be normalised as they were in the fit, so they count as unmeasured.")
        return match.reader, np.zeros(panel.n_read, bool)
    return match.reader, found[: panel.n_read] >= 0


def read_responses(
    screen: Screen, schema: Schema, where: Locations, predictors: Predictors, cells: Annotations
) -> tuple[ResponseReader, Annotations]:
    """How to read the responses that the data have, and the cells with those that are not in the predictors' matrix."""
    responses, is_gene = find_responses(screen, schema, where), schema.kinds == "gene"
    genes = [response for response, marked in zip(responses, is_gene, strict=True) if marked]
    is_in_block = np.zeros(len(responses), bool)
    cells = replace(cells, background=read_background(responses, len(cells)))
    if (panel := schema.response_genes) is None or not any(genes):
        return ResponseReader(is_in_block), _with_values(cells, schema, responses, np.arange(len(responses)))
    if any(gene and gene.place.kind == "raw" for gene in genes):
        source = Source.genes(screen, None, where.gene_symbols, raw=True)
    else:
        source = gene_source(screen, panel, where, prefers_raw=schema.uses_raw)
    columns = np.array([-1 if gene is None else gene.column_in(source.columns) for gene in genes])
    gene_reader, is_in_block[is_gene] = _gene_reader(schema, panel, source, predictors, columns, cells)
    cells = _with_values(cells, schema, responses, np.flatnonzero(~is_in_block))
    reader = ResponseReader(is_in_block, gene_reader if is_in_block.any() else None)
    return (reader, cells) if source.name == predictors.source.name else reader.read_ahead(source.matrix, cells)
