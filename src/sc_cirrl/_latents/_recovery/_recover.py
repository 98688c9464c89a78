"""The recipe that recovers the true latents, for data that follow the paper's model.

A chart is a (directions, latents) matrix that turns the whitened cells into candidate latents.
"""

import numpy as np
import pandas as pd

from sc_cirrl._latents._recovery._charts import first_charts
from sc_cirrl._latents._recovery._surface import Surface
from sc_cirrl._latents._representation import Found
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._groups import random_ranks

_MAX_CELLS, _MIN_CELLS = 12_000, 500
#: Noise that is this share of the latents' variance or more makes them Gaussian whatever the truth.
_MAX_LATENT_NOISE = 0.02
_MAX_RESPONSES = 2


def _sample(cells: Cells, rng: np.random.Generator) -> Cells:
    """A bounded sample. Many environments are thinned, not shrunk: each must show the shape of its distribution."""
    order = np.append(0, 1 + rng.permutation(cells.n_envs - 1))
    ranks = random_ranks(cells.env, rng)
    cap = max(250, _MAX_CELLS // cells.n_envs)
    priority = np.where(ranks < cap, order[cells.env], cells.n_envs + ranks)
    return cells[np.sort(np.argsort(priority, kind="stable")[:_MAX_CELLS])]


def _complete_responses(y: np.ndarray) -> np.ndarray:
    """The first few responses that vary and are known in every cell."""
    return y[:, np.ptp(y, axis=0) > 0][:, :_MAX_RESPONSES]


def recover(cells: Cells, n_latent: int | None, rng: np.random.Generator) -> Found | None:
    """Find latents that explain the cells and are Gaussian in each environment.

    Return `None` where there are none, as in noisy counts.
    """
    cells = _sample(cells, rng)
    surface = Surface.of(cells.x) if len(cells.x) >= _MIN_CELLS else None
    if surface is None or surface.noise_per_latent * (n_latent or 1) > _MAX_LATENT_NOISE:
        return None
    chart, unexplained = first_charts(surface.u, n_latent, rng)
    if chart is None or surface.noise_per_latent * chart.shape[1] > _MAX_LATENT_NOISE:
        return None
    if np.median(np.unique(cells.env, return_counts=True)[1]) < chart.shape[1] + 5:
        return None  # environments this small look Gaussian whatever they are

    from sc_cirrl._latents._recovery._solver import Solver  # it imports torch

    solver = Solver(surface, cells.env, chart, unexplained, may_shrink=n_latent is None, rng=rng)
    # In the paper's model the response is Gaussian together with the latents, which guides the search. It may not be.
    y = _complete_responses(cells.y)
    solution = solver.by_algebra() or (solver.by_search(y) if y.size else None) or solver.by_search(y[:, :0])
    if solution is None:
        return None
    history = pd.DataFrame({"step": np.arange(len(solution.losses)), "loss": solution.losses})
    elbow = pd.Series(solution.unexplained, name="loss").clip(lower=0).rename_axis("n_latent").reset_index()
    return Found("recovered", solution.encoder, history, elbow)
