"""One fit from start to finish: prepared data in, a result out."""

from dataclasses import replace

import numpy as np
import pandas as pd

from sc_cirrl._data import Prepared, Problem, prepare
from sc_cirrl._effects import GeneModel
from sc_cirrl._head import Calibration, Heads, Sums
from sc_cirrl._latents import Representation, learn_latents
from sc_cirrl._pipeline._encoding import Encoded, Stages, encode, require_room_for_results
from sc_cirrl._pipeline._options import Options
from sc_cirrl._pipeline._performance import log_performance
from sc_cirrl._predictor import fit_predictor
from sc_cirrl._store import Loadings, Model, Result
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._cluster import one_blas_thread
from sc_cirrl._utils._linear import linear_approximation
from sc_cirrl._utils._messages import listing, logger

_CELLS_FOR_LOADINGS = 4000


def prepare_for(problem: Problem, is_held: np.ndarray, options: Options) -> Prepared:
    return prepare(problem, is_held, supervised=options.objective != "paper", rng=options.rng)


def own_environments(problem: Problem, data: Prepared, options: Options) -> np.ndarray:
    """(environments, responses): the perturbations of a response's own gene, which the other genes cannot explain."""
    is_trained = data.split.table["split"].isin(["control", "train"]).to_numpy()
    return problem.targets_response[is_trained] & (options.objective != "paper")


def without_own(cells: Cells, is_own: np.ndarray) -> Cells:
    return replace(cells, y=np.where(is_own[cells.env], np.nan, cells.y)) if is_own.any() else cells


def _check_responses(cells: Cells, names: list[str], min_cells: int) -> None:
    is_known, needed = ~np.isnan(cells.y), max(min_cells, cells.folds.n_folds)
    spread = np.fmax.reduce(cells.y) - np.fmin.reduce(cells.y)
    faults = {
        f"measured in fewer than {needed} control cells": is_known[cells.env == 0].sum(0) < needed,
        "measured in no training perturbation but those that target it": ~is_known[cells.env > 0].any(0),
        "constant in the training cells, so there is nothing to predict": spread
        <= 1e-12 * np.fmax.reduce(np.abs(cells.y)),
    }
    for fault, is_bad in faults.items():
        if is_bad.any():
            raise ValueError(
                f"The response {listing(np.array(names)[is_bad])} is {fault}. Leave it out, or check the labels."
            )


def _represent(cells: Cells, options: Options, rng: np.random.Generator) -> Representation:
    from sc_cirrl._utils._training import torch_defaults

    n_latent = None if options.n_latent == "auto" else int(options.n_latent)
    if n_latent and n_latent > cells.x.shape[1]:
        raise ValueError(f"n_latent={n_latent} is more than the {cells.x.shape[1]} predictors.")
    with torch_defaults():
        return learn_latents(cells, objective=options.objective, n_latent=n_latent, training=options.training, rng=rng)


def _loadings(stages: Stages, cells: Cells) -> Loadings:
    n_wanted = max(_CELLS_FOR_LOADINGS, 5 * cells.x.shape[1])
    some = cells[np.arange(0, len(cells.env), max(1, len(cells.env) // n_wanted))]
    latents, score, _ = stages(some.x, some.depth, np.full(len(some.env), -1))
    slopes, gene_sd = linear_approximation(some.x, np.hstack([latents, score]))
    return Loadings(slopes[:, : latents.shape[1]], slopes[:, latents.shape[1] :], gene_sd)


def _add_last_stages(
    model: Model,
    encoded: Encoded,
    data: Prepared,
    cells: Cells,
    is_own: np.ndarray,
    options: Options,
    rng: np.random.Generator,
) -> Model:
    """Fit the heads to every training cell, and the effects' model of the genes."""
    env, y = data.split.env, encoded.observed - encoded.offset
    sums = Sums.of(encoded.latents, encoded.left_out_score, y, env, cells.n_envs)
    heads = Heads.of(
        sums,
        cells.folds,
        options.env_weights,
        is_own.T,
        options.selection.min_cells,
        has_scores=model.predictor is not None,
    )
    # Only true latents can be trusted alone. On real screens the score gains most under shifts that no fold shows.
    if model.recipe == "recovered":
        heads = heads.without_idle_scores()
    groups = encoded.gene_means
    trained = pd.Index(groups.labels).get_indexer(model.trained)
    return replace(
        model,
        predictor=model.predictor if heads.uses_score.any() else None,
        regression=heads.with_gamma(options.gamma, list(range(len(heads)))),
        calibration=Calibration.of(encoded.latents, encoded.left_out_score, y, env, rng),
        gene_model=GeneModel.fit(cells, groups.means[trained], groups.n_cells[trained], groups.targeted[trained]),
    )


# One BLAS thread gives the same model on any number of cores, and loses little on matrices this small.
@one_blas_thread()
def fit_prepared(problem: Problem, data: Prepared, options: Options) -> Result:
    """Train stages 1 and 2 on the sample, pass every cell through them, and fit stages 3 and 4 to what comes out."""
    latent_rng, predictor_rng, head_rng = np.random.default_rng(options.rng).spawn(3)
    is_own, n_responses = own_environments(problem, data, options), len(problem.responses)
    cells = without_own(data.sample, is_own)
    _check_responses(cells, problem.responses, options.selection.min_cells)
    require_room_for_results(len(data.split.env), n_responses)

    found = _represent(cells.with_genes(data.schema.latent_genes), options, latent_rng)
    stages, predictor_history = Stages(data.schema.latent_genes, found.encoder, None, n_responses), None
    if n_responses and options.objective != "paper":
        latents = replace(stages, n_responses=0)(cells.x, cells.depth, cells.fold)[0]
        # Where the latents explain every gene, no perturbation hit one directly, and swapping them would only bias.
        predictor, predictor_history = fit_predictor(
            cells, latents, data.is_allowed, options.training, predictor_rng, swaps_genes=found.recipe != "recovered"
        )
        stages = replace(stages, predictor=predictor)
    encoded = encode(data.stream, stages, data.schema, problem.labels, data.split.fold)

    model = Model(
        params=options.as_params() | {"control": problem.labelling.control},
        schema=data.schema,
        environments=data.split.table,
        own_pairs=np.argwhere(problem.targets_response),
        recipe=found.recipe,
        weights=found.encoder,
        history=found.history,
        elbow=found.elbow,
        predictor=stages.predictor,
        predictor_history=predictor_history,
        regression=None,
        calibration=None,
        gene_model=None,
        loadings=_loadings(stages, cells),
        labelling=problem.labelling,
        locations={},
        gene_means=encoded.gene_means,
        added_risk=np.zeros(n_responses),
    )
    logger.info(f"Learnt {model.n_latent} latents ({found.recipe}).")
    if n_responses:
        model = _add_last_stages(model, encoded, data, cells, is_own, options, head_rng)
        log_performance(model)
    return encoded.result(model)
