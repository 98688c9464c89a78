"""The steps from a problem to training arrays."""

from dataclasses import dataclass, replace

import numpy as np

from sc_cirrl._data._batches import Batches
from sc_cirrl._data._problem import Problem
from sc_cirrl._data._profile import Profile, Unlevelled
from sc_cirrl._data._schema import Locations, Preprocessor
from sc_cirrl._data._stream import Chunker, ResponseReader, Stream, Thinning
from sc_cirrl._data._training._audit import audit_leaks, audit_responses
from sc_cirrl._data._training._footprint import require_room
from sc_cirrl._data._training._readers import Readers, choose_readers
from sc_cirrl._data._training._sampling import Sample, draw_sample
from sc_cirrl._data._training._screening import screen_genes
from sc_cirrl._data._training._split import Split
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._cluster import one_blas_thread
from sc_cirrl._utils._messages import logger


@dataclass(frozen=True)
class Prepared:
    """The training sample, and the means to read any cell in the same way."""

    sample: Cells
    split: Split
    preprocessor: Preprocessor
    #: (folds + 1, genes): the genes that screening chose without each fold, and lastly with all cells.
    is_allowed: np.ndarray
    stream: Stream
    #: (environments, responses): the perturbations of a response's own gene, which other genes cannot explain.
    is_own: np.ndarray

    @property
    def schema(self) -> Preprocessor:
        return self.preprocessor


def _load(sample: Sample, chunker: Chunker, y: np.ndarray) -> Cells:
    """The sample before batches are levelled. `x` is filled in place, so that it is never held twice."""
    x, depths, start = np.empty((len(y), len(chunker.predictors.columns)), np.float32), [], 0
    without_responses = replace(chunker, responses=ResponseReader(np.zeros(sample.cells.values.shape[1], bool)))
    for chunk in sample.matrix.map(without_responses, sample.cells):
        x[start : start + len(chunk.x)] = chunk.x
        depths.append(chunk.depth)
        start += len(chunk.x)
    if all((row == x[0]).all() for row in x):
        raise ValueError("Every predictor is constant in the training cells.")
    return Cells(x, np.vstack(depths), y, sample.env, sample.fold, sample.split.folds, sample.cells.batch)


def _level(problem: Problem, cells: Cells, batch: np.ndarray) -> Batches | None:
    """Find the batches' offsets, and subtract them from `cells` in place."""
    if (names := problem.batch_names) is None:
        return None
    batches = Batches.fit(cells.x, cells.y, batch, cells.env == 0, names, problem.selection.min_cells)
    levels = batches.levels(names)
    for code in np.unique(batch):
        cells.x[batch == code] -= levels.x[code]
        cells.y[batch == code] -= levels.y[code]
    return batches


def _locations(problem: Problem, readers: Readers) -> Locations:
    given = problem.selection
    if given.depth_key and not readers.predictors.transform.uses_depth_key and not given.obsm:
        logger.info(
            "`depth_key` is nearly these genes' own total, and would give the response away. Summing the others."
        )
    depth_key = given.depth_key if readers.uses_depth_key else None
    return Locations(given.layer, given.obsm, given.gene_symbols, depth_key, given.batch_key)


@one_blas_thread()
def prepare(problem: Problem, is_held: np.ndarray, supervised: bool, rng: int) -> Prepared:
    require_room(problem)
    sample = draw_sample(problem, is_held, rng)
    readers = choose_readers(problem, sample)
    sample = replace(sample, cells=readers.cells[sample.cells.rows])
    y = np.vstack(list(sample.matrix.map(readers.responses, sample.cells)))
    audit_responses(problem, readers, sample, y)

    is_own = problem.targets_response[problem.labels.codes[sample.cells.rows]]
    choice = screen_genes(sample, readers.predictors, y, is_own, supervised=supervised)
    predictors = replace(readers.predictors, columns=choice.columns)
    chunker = Chunker(predictors, readers.responses, problem.layout.genes, readers.depth_summary(choice.latent_genes))
    cells = _load(sample, chunker, y)
    panel = readers.normaliser.panel(predictors)
    unlevelled = Unlevelled.of(cells, panel, readers.response_genes, readers.kinds == "gene")
    audit_leaks(problem, readers, sample, cells, panel.symbols)
    batches = _level(problem, cells, sample.cells.batch)

    schema = Preprocessor(
        labelling=problem.labelling,
        locations=_locations(problem, readers),
        uses_raw=problem.layout.uses_raw,
        min_cells=problem.selection.min_cells,
        responses=problem.responses,
        lookups=problem.lookups,
        kinds=readers.kinds,
        predictors=panel,
        response_genes=readers.response_genes,
        latent_genes=choice.latent_genes,
        depth_summary=chunker.depth_summary,
        batches=batches,
        profile=Profile.of(unlevelled, cells),
    )
    logger.info(schema.describe())
    if batches is not None and problem.batch_names is not None:
        chunker = replace(chunker, levels=batches.levels(problem.batch_names))
    thinning = Thinning.of(readers.normaliser.survey, problem.layout.source.columns.is_gene)
    stream = Stream(
        sample.whole_matrix, readers.cells, chunker, None if problem.selection.transform == "none" else thinning
    )
    is_own = problem.targets_response[sample.split.table["split"].isin(["control", "train"]).to_numpy()]
    return Prepared(cells, sample.split, schema, choice.is_allowed, stream, is_own)
