"""Choosing and running the recipe that learns the latents. No choice here depends on γ."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import linalg

from sc_cirrl._head._head import Head, clearly_best, moment_sums
from sc_cirrl._latents._recovery._decoder import energy_loss
from sc_cirrl._latents._recovery._recover import recover
from sc_cirrl._predictor._ensemble import fit_ensemble
from sc_cirrl._utils._linear import column_scale, weighted_gram
from sc_cirrl._utils._settings import Training
from sc_cirrl._utils._types import Cells, Encoder, Representation

#: How firmly each recipe's head is held to its first latent. Only the ensemble's is already a prediction.
SHRINKAGE = {"paper": 0.0, "recovered": 0.0, "ensemble": 3.0}
#: The usual size comes first: another must clearly beat it.
_ENSEMBLE_SIZES = (4, 2, 3, 5, 6, 7, 8)
_CELLS_FOR_CHOICES = 20_000


def _thinned(cells: Cells) -> Cells:
    return cells[np.arange(0, len(cells.y), -(-len(cells.y) // _CELLS_FOR_CHOICES))]


def _ensemble(
    cells: Cells,
    group: np.ndarray,
    n_latent: int | None,
    env_weights: str,
    training: Training,
    rng: np.random.Generator,
) -> Representation:
    sizes = [n_latent] if n_latent else [size for size in _ENSEMBLE_SIZES if size <= cells.x.shape[1] + 1]
    encoder, history, latents = fit_ensemble(cells, max(sizes), training, rng)
    sums, cross_fitted = (moment_sums(z, cells.y, cells.env, len(group)) for z in latents)
    head = Head(sums, cross_fitted, group, env_weights, SHRINKAGE["ensemble"])
    errors = np.array([head.first_latents(size).left_out_mse(1) for size in sizes])
    elbow = pd.DataFrame({"n_latent": sizes, "loss": errors.mean(1)}).sort_values("n_latent", ignore_index=True)
    return Representation("ensemble", replace(encoder, n_latent=sizes[clearly_best(errors)]), history, elbow)


def learn_latents(
    cells: Cells,
    group: np.ndarray,
    *,
    objective: str,
    n_latent: int | None,
    env_weights: str,
    training: Training,
    rng: np.random.Generator,
) -> Representation:
    """Learn an encoder: the published one, or else the true latents if the data have them, or else the ensemble."""
    if objective == "paper":
        from sc_cirrl._latents._paper import fit_paper

        return fit_paper(cells, n_latent, training, rng)
    recovery_rng, rng = rng.spawn(2)
    found = recover(cells, n_latent, training, recovery_rng) or _ensemble(
        cells, group, n_latent, env_weights, training, rng
    )
    x = cells.x[np.sort(rng.permutation(len(cells.x))[:5000])]
    found.history["dpa"] = np.nan
    found.history.loc[found.history.index[-1], "dpa"] = energy_loss(found.encoder(x), x, rng)
    return found


def gene_loadings(encoder: Encoder, cells: Cells) -> np.ndarray:
    """The encoder's best linear approximation: the change in each latent for one standard deviation of each gene."""
    x = _thinned(cells).x
    z = encoder(x)
    x = x - x.mean(0, dtype=float).astype(np.float32)
    covariance = weighted_gram(x, np.full(len(x), 1 / len(x)))
    scale = column_scale(np.diag(covariance))
    correlation = covariance / np.outer(scale, scale) + 1e-3 * np.eye(len(scale))
    cross = x.T @ (z - z.mean(0)).astype(np.float32) / len(x) / scale[:, None]
    return linalg.cho_solve(linalg.cho_factor(correlation), cross)
