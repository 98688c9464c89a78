"""The recipe that recovers the true latents, for data that follow the paper's model."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sc_cirrl._latents._encoders import RecoveredEncoder
from sc_cirrl._latents._recovery._decoder import KINK_ROUNDING
from sc_cirrl._latents._recovery._manifold import next_direction, polynomial_chart, signal_whitening, unexplained
from sc_cirrl._latents._representation import Representation
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._groups import random_ranks
from sc_cirrl._utils._messages import logger
from sc_cirrl._utils._settings import Training

if TYPE_CHECKING:
    from sc_cirrl._latents._recovery._unmixing import Unmixing

_MAX_AUTO_LATENTS = 12
_MAX_CELLS, _MIN_CELLS = 12_000, 500
#: A missing latent leaves some direction almost wholly unexplained; noise and a rough decoder leave far less.
_MAX_UNEXPLAINED, _HOPELESS = 0.75, 0.97
#: Non-Gaussianity is about 1 for Gaussian latents, and grows with the number of cells for any others.
_GAUSSIAN_ENOUGH, _MAX_NON_GAUSSIANITY = 1.5, 2.5
#: Noise that is this share of the latents' variance or more makes them Gaussian whatever the truth.
_MAX_LATENT_NOISE = 0.02


def _sample(cells: Cells, rng: np.random.Generator) -> Cells:
    """A bounded sample. Many environments are thinned, not shrunk: each must show the shape of its distribution."""
    n_envs = cells.env.max() + 1
    order = np.append(0, 1 + rng.permutation(n_envs - 1))
    ranks = random_ranks(cells.env, rng)
    cap = max(250, _MAX_CELLS // n_envs)
    priority = np.where(ranks < cap, order[cells.env], n_envs + ranks)
    return cells[np.sort(np.argsort(priority, kind="stable")[:_MAX_CELLS])]


def _latent_noise(x: np.ndarray, u: np.ndarray, n_latent: int) -> float:
    """Roughly the share of noise in the latents: the features' own, averaged over the features that each latent has."""
    signal = ((x.T @ u / len(x)) ** 2).sum(1)
    varies = (variance := x.var(0)) > 0
    explained = (signal[varies] / variance[varies]).mean()
    return (1 - explained) / explained * n_latent / varies.sum()


def _first_charts(
    u: np.ndarray, n_latent: int | None, rng: np.random.Generator
) -> tuple[np.ndarray | None, dict[int, float]]:
    """Grow a chart until it explains the cells, or to the size given. Also return the loss by size, a little beyond."""
    chart, found, losses = np.empty((u.shape[1], 0)), None, {}
    largest = min(u.shape[1], max(_MAX_AUTO_LATENTS, n_latent or 0))
    while chart.shape[1] < (largest if found is None else min(largest, found.shape[1] + 2)):
        # Past the size found, the next principal direction serves: it only shows that the loss stays flat.
        chart = (
            next_direction(u, chart, rng)
            if found is None
            else np.linalg.qr(np.hstack([chart, np.eye(len(chart))])).Q[:, : chart.shape[1] + 1]
        )
        losses[chart.shape[1]] = loss = unexplained(u, chart, rng)[-1]
        if found is None and (chart.shape[1] == n_latent if n_latent else loss < _MAX_UNEXPLAINED):
            found = chart
    return found, losses


def _unmix(
    u: np.ndarray,
    chart: np.ndarray,
    cells: Cells,
    losses: dict[int, float],
    *,
    shrink: bool,
    training: Training,
    rng: np.random.Generator,
) -> tuple[list[np.ndarray], "Unmixing"]:
    """The most Gaussian linear charts, of this size or, with `shrink`, of the least size that explains the cells.

    Lowers `losses` where it finds better charts.
    """
    from sc_cirrl._latents._recovery._unmixing import Unmixing

    rank, size = chart.shape
    unmixing = Unmixing.of(u, cells.y, cells.env, size, rng)
    exact = polynomial_chart(u, chart, rng) if size < rank else None
    if exact is not None:
        # Noise biases the polynomial decoder's chart more than the first one, which shows as lost Gaussianity.
        of_exact, of_first = (unmixing.non_gaussianity(u @ candidate) for candidate in (exact, chart))
        if min(of_exact, of_first) < _GAUSSIAN_ENOUGH:
            return [exact if of_exact < min(1.1 * of_first, _GAUSSIAN_ENOUGH) else chart], unmixing
    charts = [chart]
    for smaller_size in range(size, 0 if shrink else size - 1, -1):
        if losses[smaller_size] > _HOPELESS:
            break
        smaller = Unmixing.of(u, cells.y, cells.env, smaller_size, rng)
        found = smaller.search(charts[0][:, :smaller_size], training, rng) if smaller_size < rank else charts
        loss = unexplained(u, found[0], rng)[-1]
        losses[smaller_size] = min(loss, losses[smaller_size])
        if loss >= _MAX_UNEXPLAINED:
            break
        charts, unmixing = found, smaller
    return charts, unmixing


def recover(cells: Cells, n_latent: int | None, training: Training, rng: np.random.Generator) -> Representation | None:
    """Find latents that explain the cells, are Gaussian in each environment and carry all that predicts the response.

    Return `None` where there are none, as in noisy counts.
    """
    cells = _sample(cells, rng)
    cells = replace(cells, y=cells.y[:, :0])
    mean = cells.x.mean(0, dtype=float)
    x = cells.x - mean
    if len(x) < _MIN_CELLS or (whitening := signal_whitening(x)) is None:
        return None
    u = x @ whitening
    if _latent_noise(x, u, n_latent or 1) > _MAX_LATENT_NOISE:
        return None
    chart, losses = _first_charts(u, n_latent, rng)
    if chart is None or _latent_noise(x, u, chart.shape[1]) > _MAX_LATENT_NOISE:
        return None
    if np.median(np.unique(cells.env, return_counts=True)[1]) < chart.shape[1] + 5:
        return None  # environments this small look Gaussian whatever they are

    charts, unmixing = _unmix(u, chart, cells, losses, shrink=n_latent is None, training=training, rng=rng)
    rank, size = (chart := charts[0]).shape
    trace = [unmixing.non_gaussianity(u @ chart)]
    encoder = RecoveredEncoder(
        mean, whitening @ chart, np.empty((len(mean), 0)), np.empty(0), np.empty((0, size)), KINK_ROUNDING
    )
    if size < rank and trace[0] > _GAUSSIAN_ENOUGH:
        bent = unmixing.best_bent(u, charts, rng)
        bends, trace = bent.bends, bent.trace
        kink_output, through_u, _ = np.split(bends.mixing @ bent.nonlinear, [len(bends.kink_bias), -1])
        linear = whitening @ (bent.linear + through_u)
        encoder = RecoveredEncoder(
            mean, linear, whitening @ bends.kink_weight, bends.kink_bias, kink_output, KINK_ROUNDING
        )
    z = encoder(cells.x, cells.depth)
    score = unmixing.non_gaussianity(z)
    logger.debug(f"{size} latents of {rank} directions have non-Gaussianity {trace[0]:.2f}, then {score:.2f}.")
    if score > _MAX_NON_GAUSSIANITY or losses[size] >= _MAX_UNEXPLAINED:
        return None
    history = pd.DataFrame({"step": np.arange(len(trace)), "loss": trace})
    elbow = pd.DataFrame({"n_latent": list(losses), "loss": np.maximum(list(losses.values()), 0)})
    return Representation("recovered", encoder, history, elbow)
