"""The steps from a screen and a stored schema to a stream of its cells."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sc_cirrl._data._annotations import Annotations, annotate, batch_categorical, evenly_spaced
from sc_cirrl._data._applying._centring import refuse_own_centring
from sc_cirrl._data._applying._imputing import Imputer, imputer_for
from sc_cirrl._data._applying._levelling import batch_levels, levels_of_format_1
from sc_cirrl._data._applying._locating import new_labelling, resolve_locations
from sc_cirrl._data._applying._observed import read_responses
from sc_cirrl._data._applying._predictors import Predictors
from sc_cirrl._data._applying._scales import refuse_unlike
from sc_cirrl._data._applying._shallowness import Shallowness
from sc_cirrl._data._applying._shift import Means, Reference
from sc_cirrl._data._batches import Levels
from sc_cirrl._data._genes import other_genes
from sc_cirrl._data._labels import Labelling, Labels
from sc_cirrl._data._profile import Profile
from sc_cirrl._data._schema import Schema
from sc_cirrl._data._screen import Screen
from sc_cirrl._data._storage._blocks import Block
from sc_cirrl._data._stream import Chunk, Chunker, ResponseReader, Stream, Thinning
from sc_cirrl._utils._cluster import one_blas_thread
from sc_cirrl._utils._messages import logger

#: Without batches, this many controls tell well enough how far the screen has moved.
_CONTROLS_FOR_SHIFT = 2000


@dataclass(frozen=True)
class NewData:
    stream: Stream
    #: The stored labelling, if the data have no labels.
    labelling: Labelling
    labels: Labels | None
    #: Arguments that open the same data again.
    locations: dict[str, Any]
    #: A `pd.Categorical` or None.
    batch: Any
    #: Marks the model's genes that the data have. The others are 0 in `Chunk.x`.
    is_present: np.ndarray


@dataclass(frozen=True)
class _Mender:
    """A chunker that fills in missing predictors, and counts what that and a low depth add to the errors."""

    chunker: Chunker
    imputer: Imputer | None
    shallowness: Shallowness | None

    def __call__(self, cells: Annotations, block: Block) -> Chunk:
        chunk = self.chunker(cells, block)
        if self.imputer is not None:
            chunk = replace(chunk, x=self.imputer(chunk.x))
            chunk = chunk.with_variance(self.imputer.added_variance) if chunk.y.shape[1] else chunk
        return chunk if self.shallowness is None else chunk.with_variance(self.shallowness(chunk.depth[:, 0]))


@dataclass(frozen=True)
class _Opened:
    """New data that can be read, before they are levelled."""

    schema: Schema
    predictors: Predictors
    chunker: Chunker
    stream: Stream
    controls: np.ndarray
    batch_names: np.ndarray | None

    @property
    def present(self) -> np.ndarray:
        return np.flatnonzero(self.predictors.found[: len(self.schema.genes)] >= 0)

    def means(self, rows: np.ndarray) -> Means:
        n_batches = 1 if self.batch_names is None else len(self.batch_names)
        return Means.of(self.stream, rows, n_batches, (len(self.present), len(self.schema.responses)))


def _chunker(schema: Schema, predictors: Predictors, responses: ResponseReader) -> Chunker:
    is_present, summary = predictors.found[: len(schema.genes)] >= 0, schema.depth_summary
    if summary is not None:
        summary = replace(summary, genes=(np.cumsum(is_present) - 1)[summary.genes[is_present[summary.genes]]])
    genes = None
    if schema.profile is not None and schema.locations.obsm is None:
        own = [] if responses.genes is None else list(responses.genes.columns)
        genes = np.flatnonzero(other_genes(predictors.source.columns, own))
    return Chunker(predictors.match.reader, responses, genes, summary)


def _levels(data: _Opened, profile: Profile, loadings: np.ndarray) -> Levels:
    schema, surveyed = data.schema, data.predictors.survey.cells.rows
    on_responses = loadings[data.present, : len(schema.responses)]
    reference = Reference(profile, data.present, on_responses, schema.kinds == "gene", max(schema.min_cells, 1))
    if schema.batches is not None and data.batch_names is not None:
        return batch_levels(
            reference, schema.batches, data.batch_names, data.means(data.controls), data.means(surveyed)
        )
    controls = np.intersect1d(data.controls, surveyed)
    if len(controls) < 200 or data.stream.matrix.in_memory:
        controls = data.controls[evenly_spaced(len(data.controls), _CONTROLS_FOR_SHIFT)]
    variance = reference.variance_of_shift(data.means(controls), data.means(surveyed))
    return Levels(np.zeros((1, len(data.present)), np.float32), np.zeros((1, len(variance))), variance[None])


def _checked(data: _Opened, profile: Profile, loadings: np.ndarray, *, quiet: bool = False) -> _Mender:
    """Hold the data against the training cells."""
    schema, predictors, survey = data.schema, data.predictors, data.predictors.survey
    chunk = data.chunker(data.stream.cells[survey.cells.rows], data.stream.matrix.read(survey.cells))
    x, depth = chunk.x[chunk.is_usable], chunk.depth[chunk.is_usable]
    if len(x):
        refuse_unlike(x, schema.predictors, predictors.match, profile.unlevelled, data.present)
        refuse_own_centring(data.stream, x, profile.unlevelled, schema.locations.obsm)
    if predictors.match.is_converted:
        logger.info(f"These data are {survey.scale}. Converted them to the scale of the training data.")
    if quiet:
        levels = None if schema.batches is None else _levels(data, profile, loadings)
        return _Mender(replace(data.chunker, levels=levels), None, None)
    imputer = imputer_for(schema.predictors, predictors.found, profile, loadings)
    shallowness = Shallowness.of(schema, profile, loadings, depth[:, 0]) if depth.size else None
    return _Mender(replace(data.chunker, levels=_levels(data, profile, loadings)), imputer, shallowness)


def _unchecked(data: _Opened) -> Chunker:
    """A model of format 1 has no record of its training cells."""
    if (batches := data.schema.batches) is None or data.batch_names is None:
        return data.chunker
    levels = levels_of_format_1(batches, data.batch_names, data.means(data.controls), data.schema.min_cells)
    return replace(data.chunker, levels=levels)


def _open(screen: Screen, schema: Schema, locations: dict[str, Any], client: Any) -> tuple[_Opened, NewData]:
    where = resolve_locations(screen, schema.locations, locations)
    labelling = new_labelling(screen, schema.labelling, locations)
    labels, n_cells = labelling.read(screen) if labelling else None, screen.adata.n_obs
    cells, batch_names = annotate(
        screen, where.depth_key, where.batch_key, np.empty((n_cells, 0)), np.ones(n_cells, bool)
    )
    predictors = Predictors.of(screen, schema, where, cells, labels)
    responses, cells = read_responses(screen, schema, where, predictors, cells)

    chunker = _chunker(schema, predictors, responses)
    stream = Stream(predictors.source.matrix.on(client), cells, chunker)
    controls = np.flatnonzero(labels.codes == 0) if labels else np.empty(0, np.intp)
    data = _Opened(schema, predictors, chunker, stream, controls, batch_names)
    return data, NewData(
        stream,
        labelling or schema.labelling,
        labels,
        asdict(where),
        cells.batch,
        predictors.found[: len(schema.genes)] >= 0,
    )


@one_blas_thread()
def open_new(
    screen: Screen, schema: Schema, locations: dict[str, Any], loadings: np.ndarray, client: Any = None
) -> NewData:
    """`loadings` is the change in each predicted response, or without any in each latent, for a unit of each gene."""
    data, new = _open(screen, schema, locations, client)
    chunker = _unchecked(data) if schema.profile is None else _checked(data, schema.profile, loadings)
    return replace(new, stream=replace(new.stream, chunker=chunker))


def _widened(chunker: Chunker, is_present: np.ndarray, cells: Annotations, block: Block) -> Chunk:
    chunk = chunker(cells, block)
    if is_present.all():
        return chunk
    x = np.zeros((len(chunk.x), len(is_present)), np.float32)
    x[:, is_present] = chunk.x
    return replace(chunk, x=x)


@one_blas_thread()
def open_screen(screen: Screen, preprocessor: Schema, locations: dict[str, Any], client: Any = None) -> NewData:
    """Read new data as the training data were read. Genes that they lack are 0 in `Chunk.x`."""
    data, new = _open(screen, preprocessor, locations, client)
    if preprocessor.profile is None:
        chunker = _unchecked(data)
    else:
        nothing = np.zeros((len(preprocessor.genes), max(len(preprocessor.responses), 1)))
        chunker = _checked(data, preprocessor.profile, nothing, quiet=True).chunker
    thinning = Thinning.of(data.predictors.survey, data.predictors.source.columns.is_gene)
    if preprocessor.predictors.transform.output.curve == "counts":
        thinning = None
    stream = replace(new.stream, chunker=partial(_widened, chunker, new.is_present), thinning=thinning)
    return replace(new, stream=stream, batch=batch_categorical(new.batch, data.batch_names))
