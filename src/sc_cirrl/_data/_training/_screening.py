"""Narrowing a transcriptome to the genes that can matter.

A gene is chosen for the representation by how it varies, and for the predictor by what it varies with. The second
choice is made again without each fold, so that it cannot flatter that fold's errors.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import chdtri

from sc_cirrl._data._annotations import Annotations, evenly_spaced
from sc_cirrl._data._batches import measured_means
from sc_cirrl._data._storage._blocks import Block, dense
from sc_cirrl._data._training._association import associations
from sc_cirrl._data._training._sampling import Sample
from sc_cirrl._data._training._variability import Variability
from sc_cirrl._data._values._reader import Reader
from sc_cirrl._utils._linear import column_scale, leading_axes

#: Panels up to this size are used whole, and the representation gets this many genes of a larger one.
SMALL_PANEL = 512
MAX_PREDICTORS = 1280
_MOST_VARIABLE = 1024
_SCREENED_VALUES = 2_000_000
_MIN_BY_RESPONSE, _MAX_FOR_PROGRAMS = 8, 640
_N_PROGRAMS, _CELLS_FOR_PROGRAMS, _CELLS_AGAINST_PROGRAMS = 10, 5000, 30_000


@dataclass(frozen=True)
class Choice:
    """The columns of the matrix that become x, and the use that each has."""

    columns: np.ndarray
    latent_genes: np.ndarray
    #: (folds + 1, genes): chosen for the predictor without each fold, and lastly with all cells.
    is_allowed: np.ndarray

    @classmethod
    def whole(cls, columns: np.ndarray, n_models: int) -> "Choice":
        return cls(columns, np.arange(len(columns)), np.ones((n_models, len(columns)), bool))


def _strongest(score: np.ndarray, n_columns: int, at_least: int = 0) -> np.ndarray:
    """The clearly associated genes, best first. Each that passes by chance costs accuracy, so about one may."""
    size = np.clip((score > chdtri(n_columns, 1 / len(score))).sum(), at_least, min(MAX_PREDICTORS, len(score) - 1))
    best = np.sort(np.argpartition(-score, size)[:size])
    return best[np.argsort(-score[best], kind="stable")]


def _in_turn(rankings: list[np.ndarray]) -> np.ndarray:
    """Merge rankings: the first gene of each, then the second of each, and so on."""
    places = np.concatenate([np.arange(len(ranking)) for ranking in rankings])
    return _distinct(np.concatenate(rankings)[np.argsort(places, kind="stable")])


def _distinct(genes: np.ndarray) -> np.ndarray:
    return genes[np.sort(np.unique(genes, return_index=True)[1])]


def _own_values(cells: Annotations, x: Block) -> np.ndarray:
    return cells.values


def _projected(loadings: np.ndarray, cells: Annotations, x: Block) -> np.ndarray:
    return x @ loadings


def _standardised(y: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """The responses about their batch's mean. A missing value counts as that mean."""
    centred = np.nan_to_num(y - measured_means(y, batch, batch.max() + 1)[0][batch])
    return centred / column_scale((centred**2).mean(axis=0))


def _by_response(sample: Sample, reader: Reader, y: np.ndarray, is_own: np.ndarray) -> list[np.ndarray]:
    """For each model, the genes that vary with some response.

    Each of many responses has room for only its few strongest genes, and fewer cells tell those.
    """
    measured = np.flatnonzero(~np.isnan(y).all(axis=1))
    chosen = measured[evenly_spaced(len(measured), max(_CELLS_AGAINST_PROGRAMS, _SCREENED_VALUES // y.shape[1]))]
    # The controls are in every model, so that none is left without cells.
    chosen = np.union1d(chosen, np.flatnonzero(sample.env == 0)[: 10 * len(sample.is_visible)])
    cells = sample.cells[chosen]
    cells = replace(cells, values=_standardised(np.where(is_own[chosen], np.nan, y[chosen]), cells.batch))
    return [
        _in_turn([_strongest(score, 1, _MIN_BY_RESPONSE) for score in found.with_each().T])
        for found in associations(sample, reader, cells, _own_values)
    ]


def _by_program(sample: Sample, reader: Reader, related: list[np.ndarray]) -> list[np.ndarray]:
    """For each model, the genes that vary with the main programs of its related genes.

    They let the model subtract what a predictor shares with other programs or with the cell's size.
    """
    union, few = np.unique(np.concatenate(related)), sample.cells.thinned(_CELLS_FOR_PROGRAMS)
    narrow = replace(reader, columns=reader.columns[union])
    x = np.vstack([dense(block) for block, _ in sample.matrix.map(narrow.predictors, few)])
    is_visible = sample.is_visible_among(few)
    loadings = np.zeros((len(reader.columns), len(related), _N_PROGRAMS), np.float32)
    for model, genes in enumerate(related):
        seen = x[np.ix_(is_visible[model], np.searchsorted(union, genes))]
        axes = leading_axes(seen - seen.mean(axis=0), _N_PROGRAMS)[1]
        loadings[genes, model, : axes.shape[1]] = axes
    found = associations(
        sample,
        reader,
        sample.cells.thinned(_CELLS_AGAINST_PROGRAMS),
        partial(_projected, loadings.reshape(len(loadings), -1)),
    )
    own = (slice(model * _N_PROGRAMS, (model + 1) * _N_PROGRAMS) for model in range(len(related)))
    return [_strongest(each.with_all(columns), _N_PROGRAMS) for each, columns in zip(found, own, strict=True)]


def _allowed(rankings: list[np.ndarray], is_latent: np.ndarray) -> np.ndarray:
    """Allow each model the head of its ranking, as far down as `MAX_PREDICTORS` columns in all permit."""
    place = np.full((len(rankings), len(is_latent)), np.inf)
    for model, ranking in enumerate(rankings):
        place[model, ranking] = np.arange(len(ranking))
    best, room = np.sort(place.min(axis=0)[~is_latent]), MAX_PREDICTORS - is_latent.sum()
    return place < (best[room] if room < len(best) else np.inf)


def screen_genes(sample: Sample, reader: Reader, y: np.ndarray, is_own: np.ndarray, *, supervised: bool) -> Choice:
    """Choose among `reader.columns`. Without `supervised`, the most variable genes serve every purpose.

    `is_own` marks the responses that a cell's perturbation targets, which other genes cannot explain.
    """
    n_models = len(sample.is_visible)
    if len(reader.columns) <= SMALL_PANEL:
        return Choice.whole(reader.columns, n_models)
    variability = Variability.of(sample, reader)
    if not supervised:
        most_variable = np.argsort(-variability.variance, kind="stable")[:_MOST_VARIABLE]
        return Choice.whole(reader.columns[np.sort(most_variable)], n_models)
    is_latent = np.isin(np.arange(len(reader.columns)), variability.ranking()[:SMALL_PANEL])
    if not y.shape[1]:
        return Choice.whole(reader.columns[is_latent], n_models)
    related = _by_response(sample, reader, y, is_own)
    first = [genes[:_MAX_FOR_PROGRAMS] for genes in related]
    parts = zip(first, _by_program(sample, reader, first), related, strict=True)
    is_allowed = _allowed([_distinct(np.concatenate(genes)) for genes in parts], is_latent)
    kept = np.flatnonzero(is_latent | is_allowed.any(axis=0))
    return Choice(reader.columns[kept], np.flatnonzero(is_latent[kept]), is_allowed[:, kept])
