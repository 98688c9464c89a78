"""One fit from start to finish: prepared data in, a result out."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._data import Prepared, Problem, prepare
from sc_cirrl._head import Calibration, Head, Regression, environment_sums
from sc_cirrl._latents import learn_representation
from sc_cirrl._pipeline._comparing import Compared
from sc_cirrl._pipeline._describing import log_performance
from sc_cirrl._pipeline._effects import learn_effects, summary_axes
from sc_cirrl._pipeline._encoding import Pass, Stages, require_room_for_results
from sc_cirrl._pipeline._options import Options
from sc_cirrl._predictor import LinearStart, fit_predictor
from sc_cirrl._store import Encoded, Genes, Model, Reading, Result
from sc_cirrl._utils._arrays import linear_approximation
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._cluster import in_background, one_blas_thread
from sc_cirrl._utils._messages import listing, logger

_CELLS_FOR_GENES = 4000


def prepare_for(problem: Problem, is_held: np.ndarray, options: Options) -> Prepared:
    return prepare(problem, is_held, supervised=options.objective != "paper", rng=options.rng)


def _own_environments(data: Prepared, options: Options) -> np.ndarray:
    """(environments, responses): the perturbations of a response's own gene. The published recipe learns from them."""
    return data.is_own & (options.objective != "paper")


def training_cells(data: Prepared, options: Options) -> Cells:
    """The sample, without the responses that the other genes cannot explain."""
    cells, is_own = data.sample, _own_environments(data, options)
    return replace(cells, y=np.where(is_own[cells.env], np.nan, cells.y)) if is_own.any() else cells


def _check_responses(cells: Cells, names: list[str], min_cells: int) -> None:
    is_known, needed = ~np.isnan(cells.y), max(min_cells, cells.folds.n_folds)
    is_constant = np.fmax.reduce(cells.y) - np.fmin.reduce(cells.y) <= 1e-12 * np.fmax.reduce(np.abs(cells.y))
    faults = {
        f"measured in fewer than {needed} control cells": is_known[cells.env == 0].sum(0) < needed,
        "measured in no training perturbation but those that target it": ~is_known[cells.env > 0].any(0),
        "constant in the training cells, so there is nothing to predict": is_constant,
    }
    for fault, is_bad in faults.items():
        if is_bad.any():
            raise ValueError(
                f"The response {listing(np.array(names)[is_bad])} is {fault}. Leave it out, or check the labels."
            )


def _targeted_genes(problem: Problem, data: Prepared) -> sparse.csr_array:
    """(environments, genes): the transcripts that each environment's first cell has a guide against."""
    env, labels = data.split.env, problem.labels
    first = np.unique(env, return_index=True)[1][-data.sample.n_envs :]
    return labels.carries[labels.codes[first]] @ data.preprocessor.targeted(labels.target_names)


def _describe_genes(stages: Stages, cells: Cells) -> Genes:
    def some(rows: np.ndarray, n_wanted: int) -> np.ndarray:
        return rows[:: max(1, len(rows) // n_wanted)]

    few = cells[some(np.arange(len(cells.env)), max(_CELLS_FOR_GENES, 5 * cells.x.shape[1]))]
    latents, score, _ = stages(few.x, few.depth, np.full(len(few.env), -1))
    slopes, sd = linear_approximation(few.x, np.hstack([latents, score]))
    controls = cells.x[some(np.flatnonzero(cells.env == 0), _CELLS_FOR_GENES // 2)]
    error = (stages.representation.decoder.residuals(controls) ** 2).mean(axis=0)
    return Genes(slopes[:, : latents.shape[1]], slopes[:, latents.shape[1] :], sd, controls.mean(axis=0), error)


def _train(
    problem: Problem, data: Prepared, cells: Cells, options: Options, rngs: tuple[np.random.Generator, ...]
) -> tuple[Stages, pd.DataFrame | None, np.ndarray]:
    """The latents and the predictor; the predictor's history; and the read-outs of the genes that effects need."""
    preprocessor, training = data.preprocessor, options.training
    learn_latents = partial(
        learn_representation,
        cells,
        preprocessor.latent_genes,
        objective=options.objective,
        n_latent=None if options.n_latent == "auto" else int(options.n_latent),
        training=training,
        rng=rngs[0],
        targeted=_targeted_genes(problem, data),
    )
    if not preprocessor.responses:
        return Stages(preprocessor, learn_latents(), None), None, np.zeros((cells.x.shape[1], 0), np.float32)
    if options.objective == "paper":
        stages = Stages(preprocessor, learn_latents(), None)
        return stages, None, summary_axes(cells, stages.representation)
    with in_background(LinearStart.of, cells, data.is_allowed) as linear_start:
        stages = Stages(preprocessor, learn_latents(), None)
        latents, start = stages.latents(cells.x, cells.depth), linear_start()
    # Where the latents explain every gene, no perturbation hit one directly, and swapping them would only bias.
    swaps_genes = stages.representation.recipe != "recovered"
    with in_background(summary_axes, cells, stages.representation) as axes:
        predictor, history = fit_predictor(start, latents, training, rngs[1], swaps_genes=swaps_genes)
        return replace(stages, predictor=predictor), history, axes()


def _fit_heads(encoded: Encoded, data: Prepared, options: Options, may_drop_score: bool) -> list[Head]:
    """Each is fitted to every training cell, not only to the sample."""
    y, folds, heads = encoded.observed - encoded.offset, data.sample.folds, []
    all_sums = environment_sums(encoded.latents, encoded.left_out_score, y, data.split.env, data.sample.n_envs)
    for sums, is_own in zip(all_sums, _own_environments(data, options).T, strict=True):
        regression = Regression(sums, folds, is_own, options.env_weights, options.selection.min_cells)
        if may_drop_score and not regression.needs_score():
            regression = regression.without_score()
        heads.append(regression.head(options.gamma))
    return heads


# One BLAS thread gives the same model on any number of cores, and loses little on matrices this small.
@one_blas_thread()
def fit_prepared(problem: Problem, data: Prepared, options: Options) -> Result:
    """Train the latents and the predictor on the sample, encode every cell, and fit the rest to what comes out."""
    latent_rng, predictor_rng, head_rng = np.random.default_rng(options.rng).spawn(3)
    preprocessor, split, cells = data.preprocessor, data.split, training_cells(data, options)
    has_responses, n_genes = bool(preprocessor.responses), cells.x.shape[1]
    _check_responses(cells, preprocessor.responses, preprocessor.min_cells)
    require_room_for_results(len(split.env), len(preprocessor.responses))

    stages, history, axes = _train(problem, data, cells, options, (latent_rng, predictor_rng))
    representation, predictor, genes = stages.representation, stages.predictor, _describe_genes(stages, cells)

    reading, fold = Reading(problem.labelling, {}), split.fold.astype(np.int16)
    screen = Pass(data.stream, reading, problem.labels, problem.batch, fold, np.ones(n_genes, bool), split.env >= 0)
    encoded = screen.encode(stages, axes, genes)[0]
    logger.info(f"Learnt {encoded.latents.shape[1]} latents ({representation.recipe}).")

    heads, calibration, effects = [], None, None
    if has_responses:
        # Only true latents can be trusted alone. On real screens the score gains most under shifts that no fold shows.
        with in_background(_fit_heads, encoded, data, options, representation.recipe == "recovered") as fitted_heads:
            y = encoded.observed - encoded.offset
            calibration = Calibration.of(split.env, fold, encoded.latents, encoded.left_out_score, y, head_rng)
            training = Compared.of(encoded, preprocessor.min_cells, is_used=split.env >= 0)
            heads = fitted_heads()
        effects = learn_effects(training, axes, heads, preprocessor, representation)
    model = Model(
        params=options.as_params() | {"control": problem.labelling.control},
        preprocessor=preprocessor,
        environments=split.table,
        folds=cells.folds,
        representation=representation,
        predictor=predictor if any(head.uses_score for head in heads) else None,
        predictor_history=history,
        heads=heads,
        calibration=calibration,
        effects=effects,
        genes=genes,
    )
    log_performance(model)
    return Result.of(model, encoded)
