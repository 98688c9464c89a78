from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from sc_cirrl._pipeline._scoring import NOISE_FLOOR, OURS, OURS_POOLED
from sc_cirrl.get._summary import errors_by_method, one_response
from sc_cirrl.pl._canvas import BLUE, GREEN, GREY, INK, PALETTE, RED, Canvas, documented, short, short_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def _box(
    ax: Axes,
    values: np.ndarray,
    position: float,
    width: float,
    colour: str,
    orientation: Literal["vertical", "horizontal"],
) -> Any:
    """A box plot with its mean as a diamond and its worst value as a triangle."""
    lines = {"color": colour}
    box = ax.boxplot(
        values,
        positions=[position],
        widths=width,
        orientation=orientation,
        whis=(0, 100),
        showcaps=False,
        patch_artist=True,
        manage_ticks=False,
        boxprops={"facecolor": (colour, 0.3), "edgecolor": colour},
        medianprops=lines,
        whiskerprops=lines,
    )["boxes"][0]
    order = 1 if orientation == "vertical" else -1
    marks = [
        ax.plot(*(position, value)[::order], marker, color=shade, markersize=4, zorder=3)[0]
        for value, marker, shade in ((values.mean(), "D", INK), (values.max(), "^" if order == 1 else ">", RED))
    ]
    return box, marks


def _by_method(canvas: Canvas, mse: pd.DataFrame, paired: bool) -> None:
    methods = sorted(mse, key=lambda method: (method == NOISE_FLOOR, mse[method].mean()), reverse=True)
    values = (
        mse[methods].sub(mse[OURS], axis=0).drop(columns=[OURS, NOISE_FLOOR], errors="ignore")
        if paired
        else mse[methods]
    )
    for row, method in enumerate(values):
        colour = {OURS: BLUE, NOISE_FLOOR: GREEN}.get(method, GREY)
        marks = _box(canvas.ax, values[method].dropna().to_numpy(), row, 0.55, colour, "horizontal")[1]
        worst = values[method].idxmax()
        canvas.ax.annotate(
            short(worst),
            (values[method][worst], row),
            (5, 0),
            textcoords="offset points",
            fontsize="x-small",
            va="center",
        )
    canvas.ax.set_yticks(range(values.shape[1]), short_labels(values))
    if paired:
        canvas.ax.axvline(0, color=BLUE, linewidth=1)
    else:
        canvas.error_axis(values.to_numpy().ravel(), "x")
    canvas.ax.margins(x=0.16)
    canvas.legend(marks, ["mean", "worst"])


def _by_gamma(canvas: Canvas, rows: pd.DataFrame, fixed: pd.DataFrame, paired: bool) -> None:
    varying = rows.dropna(subset="gamma")
    gammas = np.unique(varying.loc[varying["method"] == OURS, "gamma"])
    fixed = fixed.drop(columns=[*varying["method"].unique(), OURS_POOLED, NOISE_FLOOR], errors="ignore")
    methods = [method for method in (*varying["method"].unique(), *fixed) if not (paired and method == OURS)]
    colours = dict(zip([OURS, *(m for m in methods if m != OURS)], cycle(PALETTE), strict=False))
    width = 0.8 / max(1, len(methods))
    boxes, drawn = {}, []
    for group, gamma in enumerate(gammas):
        mse = errors_by_method(rows, gamma).join(fixed)
        values = mse.sub(mse[OURS], axis=0) if paired else mse
        for i, method in enumerate(methods):
            if method in values and len(column := values[method].dropna().to_numpy()):
                boxes[method], marks = _box(
                    canvas.ax, column, group + (i + 0.5) * width - 0.4, 0.8 * width, colours[method], "vertical"
                )
                drawn.append(column)
    canvas.ax.set_xticks(range(len(gammas)), [f"{gamma:g}" for gamma in gammas])
    if paired:
        canvas.ax.axhline(0, color=BLUE, linewidth=1)
    else:
        canvas.error_axis(np.concatenate(drawn))
    canvas.legend([*boxes.values(), *marks], [*short_labels(boxes), "mean", "worst"])


@documented
def compare(
    table: pd.DataFrame,
    *,
    paired: bool = False,
    effects: bool = False,
    response: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """Methods side by side: their errors over perturbations, with the mean and the worst marked.

    If the table was made with `gammas`, the methods are grouped by γ.

    Parameters
    ----------
    table
        From :func:`sc_cirrl.tl.cross_validate` or :func:`sc_cirrl.tl.compare`.
    paired
        Draw each method's MSE less ours, perturbation by perturbation. Above zero, ours is better.
    effects
        Draw the squared error of each perturbation's estimated effect, instead of its cells' MSE.
    response
        The response to draw, if there are several.
    {common}
    """
    rows = one_response(table, response)
    mse = errors_by_method(rows, of_effects=effects).dropna(axis=1, how="all")
    response, which = short(rows["response"].iloc[0]), f"{len(mse):,} unseen perturbation{'s' * (len(mse) > 1)}"
    title = f"Error in the effects on {response} of {which}" if effects else f"Error in {response} in cells of {which}"
    measure = ("squared error of the effect" if effects else "MSE") + ", less cirrl's" * paired
    has_gammas = (rows["gamma"].notna() & (rows["method"] == OURS)).any()
    if has_gammas and not effects and not (paired and mse.shape[1] <= 3):
        _by_gamma(canvas := Canvas.open(ax, show, return_fig, (9, 4.2)), rows, mse, paired)
        return canvas.close(title, xlabel="γ", ylabel=measure)
    _by_method(canvas := Canvas.open(ax, show, return_fig, (7.5, 1.3 + 0.36 * mse.shape[1])), mse, paired)
    return canvas.close(title, xlabel=measure)
