"""The default recipe's steps: take out depth, find programs, choose how many, and train them by equation 4."""

import numpy as np
import pandas as pd

from sc_cirrl._latents._autoencoder._depth import DepthTrend
from sc_cirrl._latents._autoencoder._programs import Programs
from sc_cirrl._latents._autoencoder._shifts import Axes, evident_shifts
from sc_cirrl._latents._autoencoder._training import train
from sc_cirrl._latents._encoders import LinearEncoder
from sc_cirrl._latents._matching import Matching
from sc_cirrl._latents._representation import MAX_LATENTS, Found
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._groups import members
from sc_cirrl._utils._settings import Training

#: α weighs the perturbations against the cells in the start as it does in equation 4. At 0 the start is PCA.
_EMPHASIS_PER_ALPHA = 400
#: The encoder draws on, and the decoder has to give back, this many programs more than there are latents.
_SPARE_PROGRAMS = 16
_MIN_AUTO_LATENTS = 2


def _centre_batches(x: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """Centre `x` in place on all of each batch's cells.

    Levelling by the controls alone gives a batch's other cells their sampling noise, which would pass for a program.
    """
    if np.ptp(batch):
        for rows in members(batch, batch.max() + 1):
            x[rows] -= x[rows].sum(0) / max(len(rows), 1)
    return x


def _size(programs: Programs, n_latent: int | None) -> int:
    """The size asked for, or the least that leaves out no signal and is still a bottleneck: up to half the genes."""
    n_genes, available = programs.weight.shape
    if n_latent is None:
        supported = 1 + int(np.count_nonzero(programs.signal_left_out))
        return min(max(min(supported, n_genes // 2), _MIN_AUTO_LATENTS), MAX_LATENTS, available)
    if n_latent > available:
        raise ValueError(
            f"n_latent={n_latent} is more than the {available} directions in which the cells vary. Lower it."
        )
    return n_latent


def fit_autoencoder(cells: Cells, n_latent: int | None, training: Training, rng: np.random.Generator) -> Found:
    """Learn latents that describe the cells and tell the perturbations apart. They never see the response."""
    trend = DepthTrend.fit(cells)
    x = _centre_batches(trend.residuals(cells), cells.batch)
    is_evident, shifts = evident_shifts(x, Matching.of(cells.env, 0, cells.batch), Axes.of(x, rng))
    programs = Programs.of(shifts, _EMPHASIS_PER_ALPHA * training.alpha, MAX_LATENTS + _SPARE_PROGRAMS)
    size = _size(programs, n_latent)

    basis = programs.weight[:, : size + _SPARE_PROGRAMS].astype(np.float32)
    mixing, history = train(x @ basis, cells, is_evident, size, training, rng)
    # Distances between cells should heed a latent by its importance, as they do a principal component by its variance.
    weight = basis @ mixing * np.sqrt(programs.importance[:size], dtype=np.float32)

    encoder = LinearEncoder(weight, -trend.slope @ weight, trend.limits, -trend.intercept @ weight)
    left_out = programs.signal_left_out[:MAX_LATENTS]
    elbow = pd.DataFrame({"n_latent": np.arange(len(left_out)) + 1, "loss": left_out})
    return Found("autoencoder", encoder, history, elbow)
