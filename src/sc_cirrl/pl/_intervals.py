"""Estimates with their intervals, one row each."""

import numpy as np
import pandas as pd

from sc_cirrl.pl._canvas import GREY, INK, RED, Canvas, short


def intervals_size(n_rows: int) -> tuple[float, float]:
    return 7, 1.5 + 0.2 * n_rows


def by_significance(table: pd.DataFrame, fdr: float) -> list[tuple[np.ndarray, str, str]]:
    """The rows that are hits and those that are not, each with a colour and a name, unless there are none."""
    is_hit = (table["padj"] < fdr).to_numpy()
    kinds = [(is_hit, RED, f"adjusted p < {fdr:g}"), (~is_hit, GREY, "not significant")]
    return [kind for kind in kinds if kind[0].any()]


def draw_intervals(canvas: Canvas, table: pd.DataFrame, fdr: float) -> None:
    """Draw `effect` for each perturbation in the index, from the bottom up."""
    rows = np.arange(len(table))
    for shown, colour, name in by_significance(table, fdr):
        canvas.ax.hlines(rows[shown], table["effect_low"][shown], table["effect_high"][shown], color=colour)
        canvas.ax.plot(table["effect"][shown], rows[shown], "o", color=colour, markersize=4, label=name)
    labels = [short(label) + " (own gene)" * own for label, own in table["targets_response"].items()]
    canvas.ax.set_yticks(rows, labels, fontsize="small")
    canvas.ax.set_ylim(-0.8, len(table) - 0.2)
    canvas.ax.axvline(0, color=INK, linewidth=0.8)
