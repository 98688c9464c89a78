"""One fit from start to finish: prepared data in, a result out."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from sc_cirrl._data._matrix import Block, Matrix
from sc_cirrl._data._prepare import Prepared
from sc_cirrl._data._problem import Problem
from sc_cirrl._data._reader import Reader
from sc_cirrl._head._head import Head, moment_sums
from sc_cirrl._pipeline._options import Options
from sc_cirrl._pipeline._recipes import SHRINKAGE, gene_loadings, learn_latents
from sc_cirrl._store._slots import Model, Result
from sc_cirrl._utils._groups import balanced_sample
from sc_cirrl._utils._messages import logger
from sc_cirrl._utils._types import Encoder

_CALIBRATION_CELLS = 4000
_RECIPES = {
    "paper": "Trained the published autoencoder",
    "recovered": "Recovered latents that explain the cells and are Gaussian in each perturbation",
    "ensemble": "Trained the response-aware ensemble",
}


def _encode_block(reader: Reader, encoder: Encoder, cells: pd.DataFrame, block: Block) -> tuple[np.ndarray, ...]:
    x, y = reader(cells, block)
    with np.errstate(over="ignore", invalid="ignore"):
        z, cross_fitted = (latents.astype(np.float32) for latents in encoder.cross_fitted(x, cells["fold"].to_numpy()))
    if not np.isfinite(z).all():
        raise ValueError("Some cells' values are so far outside the training range that their latents overflow.")
    return z, cross_fitted, y


def encode(matrix: Matrix, reader: Reader, encoder: Encoder, cells: pd.DataFrame, client: Any) -> list[np.ndarray]:
    """Stream the cells through the encoder: their latents, their cross-fitted latents and their response."""
    blocks = matrix.map(partial(_encode_block, reader, encoder), cells, client)
    return [np.concatenate(part) for part in zip(*blocks, strict=True)]


def log_head(model: Model) -> None:
    """Say which γ is in use, and how the model does on perturbations that it has not seen."""
    head = model.head
    how = "as given"
    if model.params["gamma"] == "auto":
        how = "chosen on left-out perturbations" if head.n_groups >= 3 else "as choosing it takes 3 perturbations"
    limit = f"; stable up to {head.problem.max_gamma:g}" if np.isfinite(head.problem.max_gamma) else ""
    logger.info(f"γ = {model.gamma:g}, {how}{limit}.")
    ours, of_mean = head.left_out_mse(model.gamma).mean(), head.left_out_mse_of_mean().mean()
    verdict = "" if ours < 0.99 * of_mean else " The mean is not beaten."
    logger.info(f"MSE on left-out perturbations: {ours:.4g}, against {of_mean:.4g} for the mean response.{verdict}")


def fit_prepared(problem: Problem, data: Prepared, options: Options, client: Any) -> tuple[Result, np.ndarray]:
    """Return the result, and the control cells' cross-fitted residuals."""
    n_latent = None if options.n_latent == "auto" else int(options.n_latent)
    if n_latent and n_latent > data.features.n_predictors:
        raise ValueError(f"n_latent={n_latent} is more than the {data.features.n_predictors} predictors.")
    rng, group = np.random.default_rng(options.rng), data.split.group
    # One BLAS thread gives the same model on any number of cores, and loses little on matrices this small.
    with threadpool_limits(1, "blas"):
        found = learn_latents(
            data.sample,
            group,
            objective=options.objective,
            n_latent=n_latent,
            env_weights=options.env_weights,
            training=options.training,
            rng=rng,
        )
    z, cross_fitted, y = encode(data.matrix, data.reader, found.encoder, data.cells, client)
    logger.info(f"{_RECIPES[found.recipe]}: {z.shape[1]} latents.")

    offset = data.cells["offset"].to_numpy()
    rows = np.flatnonzero((data.split.env >= 0) & ~np.isnan(y))
    env, centred_y, cross_fitted = data.split.env[rows], (y - offset)[rows], cross_fitted[rows]
    sums, cross_fitted_sums = (moment_sums(latents, centred_y, env, len(group)) for latents in (z[rows], cross_fitted))
    perturbed = np.flatnonzero(env > 0)
    kept = perturbed[balanced_sample(env[perturbed], _CALIBRATION_CELLS, rng)]
    model = Model(
        params=options.as_params()
        | {
            "response": problem.response,
            "response_is_gene": problem.response_is_gene,
            "control": problem.labelling.control,
        },
        recipe=found.recipe,
        weights=found.encoder,
        history=found.history,
        elbow=found.elbow,
        gamma=np.nan,
        coef=np.empty(0),
        intercept=np.nan,
        head=Head(sums, cross_fitted_sums, group, options.env_weights, SHRINKAGE[found.recipe]),
        environments=data.split.table,
        calibration=np.column_stack([env[kept], cross_fitted[kept], centred_y[kept]]),
        loadings=gene_loadings(found.encoder, data.sample),
        labelling=problem.labelling,
        features=data.features,
        response_features=data.response_features,
        batches=data.batches,
    ).at_gamma(options.gamma)
    log_head(model)
    residuals = (centred_y - cross_fitted @ model.coef)[env == 0]
    result = Result(model, z, z @ model.coef + model.intercept + offset, y, problem.labels.categorical())
    return result, residuals - residuals.mean()
