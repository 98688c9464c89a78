"""Fitting the preprocessor: the steps from a problem to training arrays."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sc_cirrl._data import _leaks
from sc_cirrl._data._batches import Batches, Totals
from sc_cirrl._data._blocks import Annotations, Block, dense, row_totals
from sc_cirrl._data._genes import Source, Survey
from sc_cirrl._data._labels import targeting
from sc_cirrl._data._normaliser import DepthSummary, Normaliser
from sc_cirrl._data._preprocessor import Locations, Preprocessor, Profile
from sc_cirrl._data._problem import Problem, Selection
from sc_cirrl._data._responses import refuse_codes, with_logs
from sc_cirrl._data._sampling import Sample, draw_sample
from sc_cirrl._data._scales import LOG, UNKNOWN, Scale, are_counts
from sc_cirrl._data._screen import as_list
from sc_cirrl._data._screening import SMALL_PANEL, screen_genes
from sc_cirrl._data._split import Split
from sc_cirrl._data._stream import Chunker, Crowding, Stream, Thinning, read_ahead
from sc_cirrl._utils._arrays import column_scale, principal_axes
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._cluster import one_blas_thread
from sc_cirrl._utils._messages import listing, logger


@dataclass(frozen=True)
class Prepared:
    """The training sample, and the means to read any cell in the same way."""

    sample: Cells
    split: Split
    preprocessor: Preprocessor
    #: (folds + 1, genes): the genes that screening chose without each fold, and lastly with all cells.
    is_allowed: np.ndarray
    #: (environments, responses): the perturbations of a response's own gene, which the other genes cannot explain.
    is_own: np.ndarray
    stream: Stream


def _obeys_depth_key(survey: Survey, selection: Selection) -> bool:
    """`depth_key` is obeyed, unless it is the matrix's own total."""
    if selection.depth_key is None:
        return False
    if selection.transform == "auto" and survey.scale.curve != "counts":
        raise ValueError(
            f"`depth_key` does not apply: the data are {survey.scale}, and only counts are divided by depth. "
            "Leave it out, or pass transform='log_normalize'."
        )
    ratio = row_totals(survey.values, np.flatnonzero(survey.columns.is_gene)) / survey.cells.depth
    return bool(np.mean(np.abs(ratio - np.median(ratio)) < 0.01 * np.median(ratio)) < 0.9)


def _as_asked(
    survey: Survey, selection: Selection, read: np.ndarray, pool: np.ndarray | None, *, are_responses: bool = False
) -> Normaliser:
    """What `transform=` asks for, or what counts get: a depth from `pool`, or else from `depth_key`."""
    scale, name = survey.scale, selection.transform
    if name == "none" or (name == "auto" and scale.curve != "counts"):
        return Normaliser.of(survey, read, scale, scale)
    logged = Normaliser.of(survey, read, scale if scale.is_straight else UNKNOWN, LOG)
    if name == "log1p" or (name == "auto" and pool is not None and not survey.has_depth):
        return logged
    counted = None if pool is None else survey.without_abundant(pool)
    return logged.dividing(survey, counted, leaves_own_out=are_responses)


def _response_normaliser(source: Source, survey: Survey, selection: Selection, columns: np.ndarray) -> Normaliser:
    """A gene's depth is that of all genes but itself, whichever of them are predictors or responses."""
    pool = None if _obeys_depth_key(survey, selection) else source.genes_but(columns[:0])
    return _as_asked(survey, selection, columns, pool, are_responses=True)


def _predictor_normaliser(problem: Problem, survey: Survey) -> Normaliser:
    """The predictors' depth is their own sum wherever another would give a response away."""
    selection, genes, own, scale = problem.selection, problem.candidates, problem.own_columns, survey.scale
    if selection.obsm is not None:
        return Normaliser.of(survey, genes, UNKNOWN, UNKNOWN)
    by_key = _obeys_depth_key(survey, selection) and not _leaks.total_leaks(survey, genes, own, survey.cells.depth)
    if selection.depth_key is not None and not by_key:
        logger.info("`depth_key` is little more than these genes' own total, so the predictors' sum is their depth.")
    if scale.curve == "counts" and len(own) and selection.transform != "none":
        _leaks.refuse_downsampled(survey, genes, own)
    is_undone = selection.transform == "auto" or (selection.transform == "log1p" and scale.is_straight)
    if scale.curve in ("counts", "unknown") or not is_undone:
        return _as_asked(survey, selection, genes, None if by_key else genes)
    output = LOG if selection.transform == "log1p" else Scale(scale.curve, scale.slope)
    unscaled = Normaliser.of(survey, genes, scale, output)
    if _leaks.total_leaks(survey, genes, own):
        logger.info("Cells were normalised with the response in their total. Renormalising the predictors without it.")
    elif Crowding.of(survey) is None:
        return unscaled
    return unscaled.dividing(survey, survey.without_abundant(genes))


def _kinds(problem: Problem, rows: np.ndarray) -> np.ndarray:
    """Raw counts of proteins and the like are too skewed for squared errors. `obs` is always taken as it is."""
    kinds = problem.kinds.copy()
    for response, values in zip(np.flatnonzero(kinds != "gene"), problem.cells.values.T, strict=True):
        if kinds[response] == "assay" and problem.selection.transform != "none":
            kinds[response] = "counts" if are_counts(values[rows]) and not (values[rows] < 0).any() else "assay"
    return kinds


def _most_variable(normaliser: Normaliser, survey: Survey, size: int) -> tuple[Normaliser, np.ndarray]:
    """A normaliser of the genes that vary most in the surveyed cells, and their values there."""
    x = dense(normaliser.predictors(survey.cells, survey.values)[0])
    genes = np.sort(np.argsort(-x.var(axis=0), kind="stable")[:size])
    return normaliser.reading(genes), x[:, genes]


def _projected(normaliser: Normaliser, axes: np.ndarray, cells: Annotations, block: Block) -> np.ndarray:
    return dense(normaliser.predictors(cells, block)[0]) @ axes


def _split(problem: Problem, sample: Sample, predictors: Normaliser, is_held: np.ndarray, seed: int) -> Split:
    min_cells = problem.selection.min_cells
    if not problem.has_many_guides:
        return Split.by_label(problem.labels, sample.group, sample.is_usable, is_held, min_cells, seed)
    variable, x = _most_variable(predictors, sample.survey, SMALL_PANEL)
    axes = principal_axes(np.atleast_2d(np.cov(x.T)), 32)[1].astype(np.float32)
    state = np.vstack(list(sample.matrix.map(partial(_projected, variable, axes), problem.cells[sample.rows])))
    state = (state - state.mean(axis=0)) / column_scale(state.var(axis=0))
    return Split.by_strongest_target(problem.labels, sample.group, sample.rows, state, min_cells, seed)


def _batch_means(y: np.ndarray, batch: np.ndarray, n_batches: int) -> np.ndarray:
    """The mean of all batches counts as one more cell, so that a batch without any has it."""
    totals = Totals.of(y, batch, n_batches)
    overall = totals.sums.sum(axis=0) / np.maximum(totals.n_known.sum(axis=0), 1)
    return (totals.sums + overall) / (totals.n_known + 1)


def _centres(chunker: Chunker, cells: Annotations, few: Annotations, survey: Survey) -> np.ndarray:
    """(cells, responses): each cell's batch mean. For a gene that is yet to be read, that of the surveyed cells."""
    n_batches = cells.batch.max() + 1
    means = _batch_means(chunker.responses(few, survey.block), few.batch, n_batches)
    means[:, ~chunker.is_in_block] = _batch_means(cells.values, cells.batch, n_batches)
    return means[cells.batch]


def _load(sample: Sample, split: Split, cells: Annotations, chunker: Chunker) -> Cells:
    """The sample before batches are levelled. It is filled in place, so that it is never held twice."""
    x = np.empty((len(cells), chunker.predictors.n_read), np.float32)
    y, depths, start = np.empty((len(cells), len(chunker.is_in_block))), [], 0
    for chunk in sample.matrix.map(chunker, cells):
        x[start : start + len(chunk.x)], y[start : start + len(chunk.x)] = chunk.x, chunk.y
        depths.append(chunk.depth)
        start += len(chunk.x)
    if all((row == x[0]).all() for row in x):
        raise ValueError("Every predictor is constant in the training cells.")
    return Cells(x, np.vstack(depths), y, split.env[cells.rows], split.fold[cells.rows], split.folds, cells.batch)


def _unmeasured(problem: Problem, cells: Cells) -> np.ndarray | None:
    """(batches, responses): where a response is zero throughout, controls included. It is made NaN in `cells`."""
    if problem.batch is None:
        return None
    totals = Totals.of(cells.y, cells.batch, n_batches := len(problem.batch.categories))
    detected = totals.n_detected.sum(axis=0) / np.maximum((totals.n_known * (totals.n_detected > 0)).sum(axis=0), 1)
    is_unmeasured = totals.are_padding(detected) & np.isin(np.arange(n_batches), cells.batch[cells.env == 0])[:, None]
    if is_unmeasured.any():
        names = listing(np.array(problem.responses)[is_unmeasured.any(axis=0)])
        batches = listing(problem.batch.categories[is_unmeasured.any(axis=1)])
        logger.info(f"Took {names} for unmeasured where it is zero in a whole batch: {batches}.")
        cells.y[is_unmeasured[cells.batch]] = np.nan
    return is_unmeasured


def _audit(problem: Problem, sample: Sample, cells: Cells, kinds: np.ndarray, predictors: Normaliser) -> None:
    """Refuse what normalising could not close: a shared total, a score's own genes, a response's own embedding."""
    names, selection, survey = np.array(problem.responses, dtype=object), problem.selection, sample.survey
    if selection.transform == "none":  # the user vouches for the values
        return
    if selection.obsm is None:
        for few, some in _leaks.rounds(cells.y, np.isin(kinds, ("obs", "assay"))):
            _leaks.refuse_scores(cells.x[few], cells.y[np.ix_(few, some)], names[some], predictors, survey)
        is_unknown = survey.scale.curve == "unknown" and selection.transform == "auto"
        for few, some in _leaks.rounds(cells.y, (kinds == "gene") & is_unknown):
            _leaks.refuse_shared_total(cells.x[few], cells.y[np.ix_(few, some)], names[some])
    elif (source := problem.response_source) is not None and len(others := source.genes_but(problem.response_columns)):
        survey = Survey.of(source, problem.cells[survey.cells.rows].at_most(source.survey_size), survey.given_depth)
        pool = None if _obeys_depth_key(survey, selection) else others
        beside = _most_variable(_as_asked(survey, selection, others, pool), survey, 1000)[0]
        for few, some in _leaks.rounds(cells.y, kinds == "gene"):
            genes = np.vstack(
                [dense(x) for x, _ in source.matrix.map(beside.predictors, problem.cells[sample.rows[few]])]
            )
            _leaks.refuse_embedded(cells.x[few], genes, cells.y[np.ix_(few, some)], names[some], beside, selection.obsm)


def _level(problem: Problem, cells: Cells, chunker: Chunker) -> tuple[Batches | None, Chunker]:
    """Find the batches' levels, and subtract them from `cells` in place."""
    if problem.batch is None:
        return None, chunker
    names, is_control = np.asarray(problem.batch.categories, dtype=object), (cells.env == 0) | problem.has_many_guides
    batches = Batches.fit(cells.x, cells.y, cells.batch, is_control, names, problem.selection.min_cells)
    levels = batches.stored_levels(names)
    for start in range(0, len(cells.x), 4096):
        some = slice(start, start + 4096)
        cells.x[some] -= levels.x[cells.batch[some]]
        cells.y[some] -= levels.y[cells.batch[some]]
    return batches, replace(chunker, levels=levels)


def _with_responses(
    problem: Problem, sample: Sample, kinds: np.ndarray, predictors: Normaliser
) -> tuple[Normaliser | None, Annotations, Chunker]:
    """The gene responses' normaliser, every cell with the responses that come with it, and a chunker of the rest."""
    is_gene, selection, columns = kinds == "gene", problem.selection, problem.response_columns
    cells = with_logs(problem.cells, kinds == "counts", ~is_gene)
    chunker = Chunker(predictors, np.zeros(len(kinds), bool), None, problem.source.genes_but(problem.own_columns))
    if not is_gene.any():
        return None, cells, chunker
    if (other := problem.response_source) is None:
        genes = _response_normaliser(problem.source, sample.survey, selection, columns)
        return genes, cells, replace(chunker, is_in_block=is_gene, response_genes=genes)
    survey = Survey.of(other, sample.survey.cells.at_most(other.survey_size), sample.survey.given_depth)
    genes = _response_normaliser(other, survey, selection, columns)
    return genes, read_ahead(genes, other.matrix, cells, is_gene), chunker


@one_blas_thread()
def prepare(problem: Problem, is_held: np.ndarray, supervised: bool, rng: int) -> Prepared:
    """Without `supervised`, the responses choose no genes, and are learnt from their own perturbations too."""
    selection, sample = problem.selection, draw_sample(problem, is_held, rng)
    survey, kinds = sample.survey, _kinds(problem, sample.rows)
    candidates = _predictor_normaliser(problem, survey)
    response_genes, every_cell, chunker = _with_responses(problem, sample, kinds, candidates)
    split, sampled = _split(problem, sample, candidates, is_held, rng), every_cell[sample.rows]

    is_own_cell = problem.targets_response[problem.labels.codes[sample.rows]]
    centre = np.where(is_own_cell, np.nan, _centres(chunker, sampled, every_cell[survey.cells.rows], survey))
    choice = screen_genes(sample.matrix, sampled, chunker, split, centre, sample.is_measured, supervised=supervised)
    predictors = candidates.reading(choice.genes)
    chunker = replace(
        chunker, predictors=predictors, depth_summary=DepthSummary.of(choice.latent_genes, predictors, survey)
    )
    cells = _load(sample, split, sampled, chunker)
    for response in np.flatnonzero(kinds == "gene") if response_genes and response_genes.is_identity else ():
        refuse_codes(cells.y[:, response], problem.responses[response], problem.cell_names[sample.rows])
    chunker = replace(chunker, is_unmeasured=_unmeasured(problem, cells))
    profile = Profile.of(cells.x, cells.y, predictors)
    _audit(problem, sample, cells, kinds, predictors)
    batches, chunker = _level(problem, cells, chunker)
    if problem.has_many_guides and supervised:  # such cells are in any environment
        cells.y[is_own_cell] = np.nan

    uses_key = predictors.uses_depth_key or (response_genes is not None and response_genes.uses_depth_key)
    depth_key, batch_keys = selection.depth_key if uses_key else None, as_list(selection.batch_key) or None
    preprocessor = Preprocessor(
        labelling=problem.labelling,
        locations=Locations(selection.layer, selection.obsm, selection.gene_symbols, depth_key, batch_keys),
        uses_raw=(problem.response_source or problem.source).name == "raw",
        min_cells=selection.min_cells,
        has_many_guides=problem.has_many_guides,
        responses=problem.responses,
        lookups=problem.lookups,
        kinds=kinds,
        predictors=predictors,
        response_genes=response_genes,
        gene_aliases=survey.columns.aliases(predictors.columns[: predictors.n_read]),
        response_aliases=problem.response_aliases,
        latent_genes=choice.latent_genes,
        depth_summary=chunker.depth_summary,
        drops_empty_cells=True,
        may_thin=selection.transform != "none" and (predictors.target_depth is not None or survey.is_normalised),
        batches=batches,
        profile=profile,
    )
    logger.info(preprocessor.describe())
    is_own = (split.carries @ targeting(problem.labels.target_names, problem.response_aliases)).toarray()
    chunker = replace(chunker, crowding=Crowding.of(survey) if preprocessor.may_thin else None)
    stream = Stream(sample.whole_matrix, every_cell, chunker, Thinning.of(survey) if preprocessor.may_thin else None)
    return Prepared(cells, split, preprocessor, choice.is_allowed, is_own, stream)
