from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl.get._fold_changes import fold_changes as long_table
from sc_cirrl.get._fold_changes import select
from sc_cirrl.pl._canvas import BLUE, GREY, INK, RED, Canvas, documented, short, short_labels
from sc_cirrl.pl._heat_map import clustered_order, draw_heat_map, heat_map_size

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: Smaller p-values are drawn at this one.
_MIN_PADJ = 1e-30
_MAX_NAMED, _MAX_SHOWN = 12, 50


def _name_points(ax: Axes, points: np.ndarray, names: list[str]) -> None:
    """Name the first points that have room, each on the side that faces the middle."""
    corner, size = np.array([(low, high - low) for low, high in (ax.get_xlim(), ax.get_ylim())]).T
    taken: list[tuple[float, float, float]] = []
    for point, name in zip(points, names, strict=True):
        (x, y), width, side = (point - corner) / size, 0.018 * (len(name) + 1), 1 if point[0] < 0 else -1
        middle = x + side * width / 2
        if len(taken) < _MAX_NAMED and all(abs(y - b) > 0.04 or abs(middle - a) > (width + w) / 2 for a, b, w in taken):
            taken.append((middle, y, width))
            anchor = "left" if side > 0 else "right"
            ax.annotate(
                name, point, (5 * side, 0), textcoords="offset points", fontsize="x-small", ha=anchor, va="center"
            )


def _volcano(canvas: Canvas, result: AnnData, fdr: float) -> Axes | Figure:
    ax, table = canvas.ax, long_table(result)
    change, is_hit, is_own = table["log2_fold_change"], table["padj"] < fdr, table["is_own_gene"]
    points = np.column_stack([change, -np.log10(table["padj"].fillna(1).clip(lower=_MIN_PADJ))])
    kinds = {"no hit": (~is_hit, GREY), "down": (is_hit & (change < 0), BLUE), "up": (is_hit & (change > 0), RED)}
    for kind, (is_kind, colour) in kinds.items():
        x, y = points[is_kind & ~is_own].T
        ax.scatter(x, y, s=12, c=colour, linewidths=0, label=f"{kind} ({len(x):,})", rasterized=True)
    if is_own.any():
        ax.scatter(points[is_own, 0], points[is_own, 1], s=30, marker="D", c=INK, label="its own gene")
    ax.axhline(-np.log10(fdr), color=GREY, linestyle=":", linewidth=1)
    limit = 1.1 * max(change.abs().max(), 0.5)
    ax.set(xlim=(-limit, limit), ylim=(0, 1.06 * max(points[:, 1].max(), 1 - np.log10(fdr))))
    named = np.append(np.flatnonzero(is_own), np.flatnonzero(is_hit & ~is_own)[: 10 * _MAX_NAMED])
    _name_points(ax, points[named], short_labels(table.get("symbol", table["gene"]).iloc[named]))
    canvas.own_legend()
    title = f"{short(result.obs_names[0])}: {result.obs['n_cells'].iloc[0]:,} cells"
    return canvas.close(title, xlabel="log2 fold change", ylabel="−log10 adjusted p-value")


def _hits(result: AnnData, fdr: float, all_rows: bool, all_genes: bool) -> tuple[pd.DataFrame, np.ndarray, str]:
    """The clustered part with the largest hits, which of its pairs are hits, and a title that says what is left out."""
    values, own = np.asarray(result.X), result.layers["is_own_gene"].toarray()
    is_hit = (np.asarray(result.layers["padj"]) < fdr) & ~own
    sizes = np.where(is_hit, values, 0) ** 2

    def largest(totals: np.ndarray, keep_all: bool) -> np.ndarray:
        return np.argsort(-totals, kind="stable")[: None if keep_all else min(np.count_nonzero(totals), _MAX_SHOWN)]

    rows = largest(sizes.sum(axis=1), all_rows)
    genes = largest(sizes[rows].sum(axis=0), all_genes)
    others = np.where(own, 0, values)[np.ix_(rows, genes)] if len(genes) else np.zeros((len(rows), 1))
    rows, genes = rows[clustered_order(others)], genes[clustered_order(others.T)[: len(genes)]]
    table = pd.DataFrame(
        np.where(own, np.nan, values)[np.ix_(rows, genes)], result.obs_names[rows], result.var["symbol"].iloc[genes]
    )
    n_shown = is_hit[np.ix_(rows, genes)].sum()
    share = "" if n_shown == is_hit.sum() else f"{n_shown:,} of "
    return table, is_hit[np.ix_(rows, genes)], f"{share}{is_hit.sum():,} hits (dots); a target's own gene is grey"


@documented
def fold_changes(
    result: AnnData,
    *,
    groups: str | Sequence[str] | None = None,
    genes: str | Sequence[str] | None = None,
    fdr: float = 0.05,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """One perturbation's volcano, or a clustered heat map of several perturbations' hits.

    Unless they are named, the heat map has the 50 perturbations and the 50 genes with the largest hits.

    Parameters
    ----------
    result
        From :func:`~sc_cirrl.tl.fold_changes`.
    groups
        The perturbations to draw, by row name, label or target. One row gives a volcano.
    genes
        The genes to draw, by name or symbol.
    fdr
        A hit's `padj` is below this.
    {common}
    """
    if not 0 < fdr <= 1:
        raise ValueError(f"`fdr` must be above 0 and at most 1, not {fdr!r}.")
    result = select(result, groups, genes)
    if result.n_obs == 1 and result.n_vars:
        return _volcano(Canvas.open(ax, show, return_fig, (6, 4)), result, fdr)
    table, is_hit, title = _hits(result, fdr, groups is not None, genes is not None)
    canvas = Canvas.open(ax, show, return_fig, heat_map_size(*table.shape))
    if table.empty:
        canvas.ax.set_axis_off()
        return canvas.close(f"No hits at padj < {fdr:g}, besides the targets' own genes")
    sizes = np.abs(table.to_numpy()[is_hit])
    draw_heat_map(canvas, table, limit=max(np.quantile(np.append(sizes, 0), 0.95), 0.25), legend="log2 fold change")
    rows, columns = np.nonzero(is_hit)
    canvas.ax.scatter(columns, rows, s=6, c=INK, edgecolors="white", linewidths=0.4)
    return canvas.close(title)
