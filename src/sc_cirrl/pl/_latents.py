from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from sc_cirrl import get
from sc_cirrl._data._labels import spell_all
from sc_cirrl._store._slots import read_result
from sc_cirrl._utils._messages import listing
from sc_cirrl.pl._canvas import GREY, PALETTE, Canvas, documented, short

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CELLS_EACH = 300


@documented
def latents(
    adata: AnnData,
    *,
    components: tuple[int, int] = (1, 2),
    groups: Sequence[str] | None = None,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """Two latents by environment, each with the 90% ellipse of its fitted Gaussian.

    A model with one latent shows it against the response.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    components
        The latents to draw, counted from 1.
    groups
        The perturbations to draw. By default, the controls and the seven most shifted.
    key
        The model, if there are several.
    {common}
    """
    result, shifts = read_result(adata, key), get.shifts(adata, key=key)
    n_latent = result.latents.shape[1]
    if n_latent == 1:
        points, names = np.column_stack([result.latents, result.observed]), ["latent 1", short(result.model.response)]
    elif len(components) != 2 or not all(1 <= component <= n_latent for component in components):
        raise ValueError(f"`components` must be two numbers from 1 to {n_latent}, not {components!r}.")
    else:
        points, names = (
            result.latents[:, np.subtract(components, 1)],
            [f"latent {component}" for component in components],
        )
    is_control = shifts["split"] == "control"
    labels = spell_all(groups) or [
        *shifts.index[is_control],
        *shifts.loc[~is_control, "covering_gamma"].nlargest(7).index,
    ]
    if missing := set(labels).difference(shifts.index):
        raise KeyError(f"`groups` names perturbations that these cells do not have: {listing(sorted(missing))}.")

    canvas, colours, handles = Canvas.open(ax, show, return_fig, (7, 4.6)), cycle(PALETTE), []
    angles = np.linspace(0, 2 * np.pi, 100)
    circle = np.sqrt(-2 * np.log(0.1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    for label in labels:
        cells = points[(result.env == label) & np.isfinite(points).all(1)]
        colour = GREY if is_control[label] else next(colours)
        canvas.ax.plot(*cells[:: 1 + len(cells) // _CELLS_EACH].T, ".", color=colour, alpha=0.35, markersize=3)
        outline = np.empty((0, 2))
        if len(cells) > 2:
            values, vectors = np.linalg.eigh(np.cov(cells.T))
            outline = cells.mean(0) + circle * np.sqrt(np.maximum(values, 0)) @ vectors.T
        handles += canvas.ax.plot(
            *outline.T, color=colour, zorder=3, linestyle="--" if shifts.loc[label, "split"] == "holdout" else "-"
        )
    canvas.legend(
        handles, [short(label) + " (held out)" * (shifts.loc[label, "split"] == "holdout") for label in labels]
    )
    return canvas.close("Latents by perturbation, with 90% Gaussian ellipses", xlabel=names[0], ylabel=names[1])
