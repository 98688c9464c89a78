from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from sc_cirrl import get
from sc_cirrl._data import Labels
from sc_cirrl._pipeline._comparing import stored_labels
from sc_cirrl._store import Result, read_result
from sc_cirrl.pl._canvas import GREY, PALETTE, Canvas, documented, short, short_labels
from sc_cirrl.pl._perturbations import named_groups

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CELLS_EACH, _N_FURTHEST = 300, 7


def _points(result: Result, components: tuple[int, int]) -> tuple[np.ndarray, list[str]]:
    """Two coordinates for each cell, and their names."""
    n_cells, n_latent = result.latents.shape
    if n_latent == 1:
        for response, observed in zip(result.model.responses, result.observed.T, strict=True):
            if not np.isnan(observed).all():
                return np.column_stack([result.latents, observed]), ["latent 1", short(response)]
        return np.column_stack([result.latents, np.arange(n_cells)]), ["latent 1", "cell number"]
    if len(components) != 2 or not all(1 <= component <= n_latent for component in components):
        raise ValueError(f"`components` must be two numbers from 1 to {n_latent}, not {components!r}.")
    return result.latents[:, np.subtract(components, 1)], [f"latent {component}" for component in components]


def _carrying(labels: Labels, name: str, *, is_target: bool) -> np.ndarray:
    """Mark the cells of a label, or those that carry a target."""
    has_it = labels.carries @ (labels.target_names == name) if is_target else labels.names == name
    return np.append(has_it, False)[labels.codes]


def _ellipse(points: np.ndarray) -> np.ndarray:
    """The outline that holds 90% of the points' Gaussian."""
    if len(points) < 3:
        return np.empty((0, 2))
    angles, (values, vectors) = np.linspace(0, 2 * np.pi, 100), np.linalg.eigh(np.cov(points.T))
    circle = np.sqrt(-2 * np.log(0.1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    return points.mean(0) + circle * np.sqrt(np.maximum(values, 0)) @ vectors.T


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

    A model with one latent shows it against a response, if one is measured.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    components
        The latents to draw, counted from 1.
    groups
        The perturbations to draw. By default, the controls and the seven furthest from them.
    key
        The model, if there are several.
    {common}
    """
    result, table = read_result(adata, key), get.perturbations(adata, key=key)
    points, (x_name, y_name) = _points(result, components)
    split, is_control = table.obs["split"], table.obs["split"] == "control"
    furthest = table.obs[~is_control].sort_values("distance", ascending=False).index[:_N_FURTHEST]
    labels = named_groups(table, groups) or [*split.index[is_control], *furthest]

    known = stored_labels(result)
    canvas, colours, handles = Canvas.open(ax, show, return_fig, (7, 4.6)), cycle(PALETTE), []
    for label in labels:
        cells = points[
            _carrying(known, label, is_target=table.uns["by"] == "target" and not is_control[label])
            & np.isfinite(points).all(1)
        ]
        colour, style = GREY if is_control[label] else next(colours), "--" if split[label] == "holdout" else "-"
        canvas.ax.plot(*cells[:: 1 + len(cells) // _CELLS_EACH].T, ".", color=colour, alpha=0.35, markersize=3)
        handles += canvas.ax.plot(*_ellipse(cells).T, color=colour, zorder=3, linestyle=style)
    canvas.legend(
        handles,
        [
            name + " (held out)" * (part == "holdout")
            for name, part in zip(short_labels(labels), split[labels], strict=True)
        ],
    )
    return canvas.close("Latents by perturbation, with 90% Gaussian ellipses", xlabel=x_name, ylabel=y_name)
