"""The predictors of new data: the fit's reader, adapted to the genes and the scale that these data have."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._applying._imputing import is_padding, require_enough_genes
from sc_cirrl._data._applying._locating import better_symbols, gene_source
from sc_cirrl._data._applying._scales import Match, match_scale
from sc_cirrl._data._genes import Source, locate
from sc_cirrl._data._labels import Labels
from sc_cirrl._data._schema import Locations, Schema
from sc_cirrl._data._screen import Screen
from sc_cirrl._data._values._reader import Panel
from sc_cirrl._data._values._survey import Survey, survey_size
from sc_cirrl._utils._messages import listing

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
    panel: Panel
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
                f"The model's genes, such as {listing(panel.symbols, 2)}, are not `var_names`. "
                f"Pass gene_symbols={key!r}."
            )
        # A column more or less makes it another embedding.
        can_impute = schema.profile is not None and where.obsm is None
        require_enough_genes(panel, found, can_impute=can_impute)
        survey = survey_of(source, cells, are_genes=where.obsm is None)
        if can_impute:
            found = _without_padding(schema, found, survey, labels)
            require_enough_genes(panel, found, can_impute=True)
        match = match_scale(panel, panel.reader(source.columns, found), survey, source.columns.is_gene)
        return cls(panel, source, survey, found, match)


def _without_padding(schema: Schema, found: np.ndarray, survey: Survey, labels: Labels | None) -> np.ndarray:
    """Once some genes show that the data were padded, every gene that is all zeros counts as missing."""
    assert schema.profile is not None
    read = np.flatnonzero(found[: schema.predictors.n_read] >= 0)
    # A knockout may silence its gene in all the cells only if it is all that they hold.
    targets = [] if labels is None else [labels.targets[code] for code in np.unique(labels.codes[labels.codes >= 0])]
    is_targeted = schema.targeted(targets)[:, read].sum(axis=0) >= max(len(targets), 1)
    padding = is_padding(
        survey.values[:, found[read]], schema.profile.unlevelled.genes.share_detected[read], is_targeted
    )
    if not padding.any():
        return found
    return np.where((found >= 0) & survey.values[:, found].any(axis=0), found, -1)
