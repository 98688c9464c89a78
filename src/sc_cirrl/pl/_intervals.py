"""Estimates with their intervals, one row each."""

import numpy as np
import pandas as pd

from sc_cirrl.pl._canvas import GREY, INK, PALETTE, RED, Canvas, short_labels


def intervals_size(n_rows: int, n_groups: int = 1) -> tuple[float, float]:
    return 7, 1.5 + (0.1 + 0.1 * n_groups) * n_rows


def is_hit(table: pd.DataFrame, fdr: float) -> np.ndarray:
    """An interval that includes 0 is never drawn as a hit. That matters only where its level is above 1 − 2 `fdr`."""
    return ((table["padj"] < fdr) & ((table["effect_low"] > 0) | (table["effect_high"] < 0))).to_numpy()


def by_significance(table: pd.DataFrame, fdr: float) -> list[tuple[np.ndarray, str, str]]:
    """The rows that are hits and those that are not, each with a colour and a name, unless there are none."""
    hits = is_hit(table, fdr)
    kinds = [(hits, RED, f"hit (adjusted p < {fdr:g})"), (~hits, GREY, "no hit")]
    return [kind for kind in kinds if kind[0].any()]


def _name_rows(canvas: Canvas, table: pd.DataFrame) -> None:
    notes = {"targets_response": " (own gene)", "unlike_training": " (unlike training)"}
    is_blind = table.get("n_measured", table["n_cells"]) < table["n_cells"]
    marks = table.reindex(columns=list(notes), fill_value=False)
    marks = marks.assign(unlike_training=marks["unlike_training"] & is_blind).groupby(level=0, sort=False).any()
    names = [
        name + "".join(notes[column] for column in marks.columns[row])
        for name, row in zip(short_labels(marks.index), marks.to_numpy(), strict=True)
    ]
    canvas.ax.set_yticks(np.arange(len(names)), names, fontsize="small")
    canvas.ax.set_ylim(-0.8, len(names) - 0.2)
    canvas.ax.axvline(0, color=INK, linewidth=0.8)


def draw_intervals(canvas: Canvas, table: pd.DataFrame, fdr: float) -> None:
    """Draw `effect` for each perturbation in the index, from the bottom up."""
    rows = np.arange(len(table))
    for shown, colour, name in by_significance(table, fdr):
        canvas.ax.hlines(rows[shown], table["effect_low"][shown], table["effect_high"][shown], color=colour)
        canvas.ax.plot(table["effect"][shown], rows[shown], "o", color=colour, markersize=4, label=name)
    _name_rows(canvas, table)


def draw_side_by_side(canvas: Canvas, table: pd.DataFrame, fdr: float) -> None:
    """The same with a colour for each `group`, and a full dot for a hit."""
    ax, rows, hits = canvas.ax, pd.factorize(table.index)[0], is_hit(table, fdr)
    codes, groups = pd.factorize(table["group"], sort=True)
    rows, handles = rows - (codes - (len(groups) - 1) / 2) * 0.7 / len(groups), []
    for code in range(len(groups)):
        own, colour = codes == code, PALETTE[code % len(PALETTE)]
        handles.append(ax.hlines(rows[own], table["effect_low"][own], table["effect_high"][own], color=colour))
        for shown, face in ((own & hits, colour), (own & ~hits, "white")):
            ax.plot(table["effect"][shown], rows[shown], "o", color=colour, markerfacecolor=face, markersize=4)
    dots = [ax.plot([], [], "o", color=INK, markerfacecolor=face, markersize=4)[0] for face in (INK, "white")]
    canvas.legend([*handles, *dots], [*short_labels(groups), f"hit (adjusted p < {fdr:g})", "no hit"])
    _name_rows(canvas, table)
