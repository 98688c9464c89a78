from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl import get
from sc_cirrl._data import spell_all
from sc_cirrl._latents._map import MAX_MAPPED, tree
from sc_cirrl._pipeline._comparing import By
from sc_cirrl._utils._messages import listing
from sc_cirrl.get._perturbations import clearest
from sc_cirrl.pl._canvas import INK, Canvas, documented
from sc_cirrl.pl._heat_map import draw_heat_map, heat_map_size

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def named_groups(table: AnnData, groups: Sequence[str] | None) -> list[str]:
    """The labels in a plot's `groups`, which must be among the perturbations of `table`."""
    if missing := set(labels := spell_all(groups)).difference(table.obs_names):
        raise KeyError(f"`groups` names perturbations that these cells do not have: {listing(sorted(missing))}.")
    return labels


def drawn_rows(table: AnnData, groups: Sequence[str] | None, limit: int) -> tuple[np.ndarray, str]:
    """The positions of the `groups` or of the clearest perturbations, with alike ones together; and what they are."""
    from scipy.cluster.hierarchy import leaves_list

    is_control = table.obs["split"] == "control"
    if is_control.all():
        raise ValueError("These cells are all controls, so there are no perturbations to compare.")
    rows = table.obs_names.get_indexer(named_groups(table, groups))
    if len(rows) > MAX_MAPPED:
        raise ValueError(f"`groups` names {len(rows):,} perturbations, and at most {MAX_MAPPED} can be drawn.")
    if len(rows):
        what = f"{len(rows):,} perturbations"
    else:
        rows, n_all = np.sort(clearest(table)[:limit]), (~is_control).sum()
        what = f"{n_all:,} perturbations" if len(rows) == n_all else f"The {limit} clearest of {n_all:,} perturbations"
    if len(rows) > 2:
        rows = rows[leaves_list(tree(table.obsm["direction"][rows]))]
    # The blocks come first, in their order, and what is no hit comes last. Within each, the tree's order stays.
    block = table.obs["block"].cat.codes.to_numpy()[rows]
    return rows[np.lexsort([block, block < 0, ~table.obsm["direction"][rows].any(axis=1)])], what


def reference_name(table: AnnData) -> str:
    if table.obs["distance"].isna().all():
        return "their average"
    return "the controls" if (table.obs["split"] == "control").any() else "the other cells"


@documented
def perturbations(
    adata: AnnData,
    *,
    groups: Sequence[str] | None = None,
    by: By = None,
    groupby: str | None = None,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """A clustered heat map of how alike the perturbations are: those that move cells the same way form a red block.

    Similarity is the cosine between two shifts from the controls in the latents. It fades to 0, also on the diagonal,
    for a shift that is no hit. :func:`~sc_cirrl.get.perturbations` has the numbers and the outlined blocks. Of many
    perturbations, the 300 clearest are drawn and only some are named: zoom in with `groups`.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    groups
        The perturbations to draw.
    by, groupby
        As in :func:`~sc_cirrl.get.perturbations`.
    key
        The model, if there are several.
    {common}
    """
    table = get.perturbations(adata, by=by, groupby=groupby, key=key)
    rows, what = drawn_rows(table, groups, MAX_MAPPED)
    directions = pd.DataFrame(table.obsm["direction"][rows], table.obs_names[rows])

    canvas = Canvas.open(ax, show, return_fig, heat_map_size(len(rows), len(rows)))
    draw_heat_map(canvas, directions @ directions.T, limit=1, legend="similarity")
    blocks = table.obs["block"].cat.codes.to_numpy()[rows]
    for first, size in zip(*np.unique(blocks[blocks >= 0], return_index=True, return_counts=True)[1:], strict=True):
        corners = first - 0.5 + size * np.array([[0, 0, 1, 1, 0], [0, 1, 1, 0, 0]])
        canvas.ax.plot(*corners, color=INK, linewidth=0.8, scalex=False, scaley=False)
    return canvas.close(f"{what},\nby their shifts from {reference_name(table)}")
