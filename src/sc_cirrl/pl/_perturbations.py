from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl import get
from sc_cirrl._data import spell_all
from sc_cirrl._utils._messages import listing
from sc_cirrl.pl._canvas import Canvas, documented
from sc_cirrl.pl._heat_map import clustered_order, draw_heat_map, heat_map_size

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: A shift of this many standard errors is drawn at half strength.
_HALF_STRENGTH = 2


def named_groups(table: AnnData, groups: Sequence[str] | None) -> list[str]:
    """The labels in a plot's `groups`, which must be among the perturbations of `table`."""
    if missing := set(labels := spell_all(groups)).difference(table.obs_names):
        raise KeyError(f"`groups` names perturbations that these cells do not have: {listing(sorted(missing))}.")
    return labels


def _directions(table: AnnData, origin: np.ndarray) -> pd.DataFrame:
    """Each shift as a vector of length up to 1, which is short where its direction is mostly sampling noise."""
    spread = np.nan_to_num(np.trace(table.obsm["covariance"], axis1=1, axis2=2))
    shifts, sizes = table.to_df() - origin, table.obs["n_cells"].to_numpy()
    noise = np.average(spread, weights=sizes) / sizes
    return shifts.div(np.sqrt((shifts**2).sum(axis=1) + _HALF_STRENGTH**2 * noise), axis=0)


@documented
def perturbations(
    adata: AnnData,
    *,
    groups: Sequence[str] | None = None,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """A clustered heat map of how alike the perturbations are: those that move cells the same way form a red block.

    Similarity is the cosine between two shifts from the controls in the latents. It fades to 0, also on the diagonal,
    for a shift that is within its sampling noise. Of many perturbations, only some are named: zoom in with `groups`.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    groups
        The perturbations to draw. By default, all.
    key
        The model, if there are several.
    {common}
    """
    table = get.perturbations(adata, key=key)
    is_control = (table.obs["split"] == "control").to_numpy()
    if not (labels := named_groups(table, groups) or list(table.obs_names[~is_control])):
        raise ValueError("These cells are all controls, so there are no perturbations to compare.")
    origin, origin_name = (is_control, "the controls") if is_control.any() else (~is_control, "their average")
    directions = _directions(table, table.to_df()[origin].mean().to_numpy()).loc[labels]
    directions = directions.iloc[clustered_order(directions.to_numpy())]

    canvas = Canvas.open(ax, show, return_fig, heat_map_size(len(labels), len(labels)))
    draw_heat_map(canvas, directions @ directions.T, limit=1, legend="similarity")
    return canvas.close(f"{len(labels):,} perturbations, by their shifts from {origin_name}")
