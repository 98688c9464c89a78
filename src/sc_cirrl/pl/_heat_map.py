"""Heat maps that stay readable with thousands of rows."""

import numpy as np
import pandas as pd

from sc_cirrl.pl._canvas import Canvas, short_labels

_MAX_LABELS = 50
#: Turning each branch to face its nearest neighbour takes cubic time.
_MAX_TO_TURN = 300


def clustered_order(points: np.ndarray) -> np.ndarray:
    """An order of the rows in which similar ones lie together: the leaves of Ward's tree. NaN counts as 0."""
    from scipy.cluster.hierarchy import leaves_list, linkage

    if len(points) < 3:
        return np.arange(len(points))
    return leaves_list(linkage(np.nan_to_num(points), "ward", optimal_ordering=len(points) <= _MAX_TO_TURN))


def heat_map_size(n_rows: int, n_columns: int) -> tuple[float, float]:
    """A figure size that has room for the labels."""
    width, height = (0.14 * np.clip(n, 16, _MAX_LABELS) for n in (n_columns, n_rows))
    return width + 2.6, height + 1.6


def _labelled(priority: np.ndarray) -> np.ndarray:
    """The positions to label: all if they fit, or else those of highest priority that do not touch."""
    chosen: list[int] = []
    for position in np.argsort(-priority, kind="stable"):
        if all(abs(position - other) >= len(priority) / _MAX_LABELS for other in chosen):
            chosen.append(position)
    return np.sort(chosen)


def draw_heat_map(canvas: Canvas, table: pd.DataFrame, *, limit: float, legend: str) -> None:
    """Draw `table` in its own order, from blue at `-limit` to red at `limit`, with NaN in grey.

    Where there are too many rows or columns to name, those with the largest values are named.
    """
    from matplotlib import colormaps

    ax, values = canvas.ax, table.to_numpy(float)
    colours = colormaps["RdBu_r"].with_extremes(bad="0.8")
    image = ax.imshow(values, cmap=colours, vmin=-limit, vmax=limit, aspect="auto", interpolation_stage="data")
    rows, columns = (_labelled(np.nansum(values**2, axis=axis)) for axis in (1, 0))
    ax.set_yticks(rows, short_labels(table.index[rows]), fontsize="x-small")
    ax.set_xticks(columns, short_labels(table.columns[columns]), fontsize="x-small", rotation=90)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=2)
    ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0.25, 0.03, 0.5)), label=legend)
