from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl import get
from sc_cirrl._store import read_result
from sc_cirrl.pl._canvas import BLUE, GREY, INK, ORANGE, PURPLE, RED, Canvas, documented, short, short_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STYLES = {
    "train": (BLUE, "training"),
    "seen": (BLUE, "seen in training"),
    "holdout": (ORANGE, "held out"),
    "unseen": (PURPLE, "not seen in training"),
    "unused": (GREY, "left out of the fit"),
}
_MAX_NAMED = 70


@documented
def ood_mse(
    adata: AnnData,
    *,
    response: str | None = None,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """The error in each perturbation, training beside held out, with intervals and the worst one marked.

    Hollow marks are the training perturbations' errors when they were left out, which is the fair comparison.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData, with the response.
    response
        The response to draw, if there are several.
    key
        The model, if there are several.
    {common}
    """
    result = read_result(adata, key)
    model, is_new = result.model, result.reading.is_new
    position = model.position(response)
    errors = get.errors(adata, response=model.responses[position], key=key)
    groups = {split: rows.sort_values("mse") for split in _STYLES if len(rows := errors[errors["split"] == split])}
    n = sum(map(len, groups.values()))
    is_named = n <= _MAX_NAMED
    canvas = Canvas.open(ax, show, return_fig, (float(np.clip(3.5 + 0.13 * n, 7, 12)) if is_named else 9, 4.6))
    ax, start, placed, size = canvas.ax, 0.0, [], 4.5 if is_named else 2
    for split, rows in groups.items():
        colour, name = _STYLES[split]
        step = 1 if is_named else max(1, min(n / 5 / len(rows), n / 40))  # a small group still gets room
        x = start + step * np.arange(len(rows))
        start = x[-1] + max(1.5, n / 25)
        ax.vlines(
            x,
            rows["mse_low"],
            rows["mse_high"],
            color=colour,
            alpha=0.45 if is_named else min(0.3, 80 / n),
            linewidth=1,
        )
        if split == "train":
            ax.plot(
                x,
                rows["left_out_mse"],
                "o",
                color=colour,
                markerfacecolor="none",
                markersize=size,
                alpha=0.7 if is_named else 0.3,
                label="training, when left out",
            )
        ax.plot(
            x,
            rows["mse"],
            "o",
            color=colour,
            markersize=size,
            label=f"{name} ({len(rows):,}): mean {rows['mse'].mean():.3g}",
        )
        placed.append(rows.assign(x=x))
    # The fit's own controls are drawn as left out, like the marks beside them.
    for label, mse in errors.loc[errors["split"] == "control", "mse" if is_new else "left_out_mse"].items():
        ax.axhline(
            mse,
            color=INK,
            linestyle="--",
            linewidth=0.8,
            label=f"controls ({short(label)}){', left out' * (not is_new)}",
        )
    ax.set_xticks([])
    if placed:
        table = pd.concat(placed)
        candidates = table[table["split"] == "holdout"] if "holdout" in groups else table
        worst = candidates.loc[candidates["mse"].idxmax()]
        name = f"worst{' held out' * ('holdout' in groups)}: {short(worst.name)}, {worst['mse']:.3g}"
        ax.plot(
            worst["x"],
            worst["mse"],
            "o",
            color=RED,
            markerfacecolor="none",
            markersize=11,
            markeredgewidth=1.5,
            label=name,
        )
        if is_named:
            ax.set_xticks(
                table["x"],
                short_labels(table.index),
                rotation=90,
                fontsize="x-small" if n > 30 else "small",
            )
        top = 1.5 * np.nanmax(errors[["mse", "left_out_mse"]].replace(np.inf, np.nan))
        if errors["mse_high"].max() > top > 0:  # tiny groups' intervals would flatten the rest
            ax.set_ylim(0.5 * errors["mse"].min(), top)
    canvas.error_axis(errors["mse"])
    canvas.own_legend()
    xlabel = "" if is_named else "perturbations, by error"
    return canvas.close(
        f"Error in {short(model.responses[position])} by perturbation",
        xlabel=xlabel,
        ylabel="MSE, with 95% interval",
    )
