from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from sc_cirrl._store._slots import read_model
from sc_cirrl.pl._canvas import BLUE, PALETTE, RED, Canvas, documented

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ELBOW_LOSSES = {
    "paper": "L_DPA + α L_G",
    "recovered": "largest unexplained share of variance",
    "ensemble": "MSE on left-out perturbations",
}
_HISTORY_NAMES = {"loss": "training loss", "dpa": "L_DPA", "prior": "L_G", "response": "response MSE / variance"}


@documented
def elbow(
    adata: AnnData,
    *,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """The loss that chose the number of latents, by size, with the choice marked.

    Parameters
    ----------
    adata
        An AnnData with a model.
    key
        The model, if there are several.
    {common}
    """
    model, canvas = read_model(adata, key), Canvas.open(ax, show, return_fig, (5.5, 3.6))
    losses, chosen = model.elbow.set_index("n_latent")["loss"], len(model.coef)
    canvas.ax.plot(losses.index, losses, "o-", color=BLUE)
    canvas.ax.plot(chosen, losses[chosen], "o", color=RED, markerfacecolor="none", markersize=13, markeredgewidth=1.5)
    canvas.ax.set_xticks(losses.index)
    canvas.ax.margins(0.08)
    # Do not magnify differences that mean nothing.
    if np.isfinite(losses).all() and np.ptp(losses) < 0.02 * losses.min():
        canvas.ax.set_ylim(0.98 * losses.min(), 1.02 * losses.max())
    return canvas.close(
        f"Latent size: {chosen} in use ({model.recipe} recipe)",
        xlabel="number of latents",
        ylabel=_ELBOW_LOSSES[model.recipe],
    )


@documented
def history(
    adata: AnnData,
    *,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """Learning curves: each loss that was minimised, by training step.

    Parameters
    ----------
    adata
        An AnnData with a model.
    key
        The model, if there are several.
    {common}
    """
    model, canvas = read_model(adata, key), Canvas.open(ax, show, return_fig, (7, 3.6))
    curves = model.history.set_index("step").drop(columns=[] if model.recipe == "paper" else "dpa")
    names = _HISTORY_NAMES | ({"loss": "non-Gaussianity\n(1 is Gaussian)"} if model.recipe == "recovered" else {})
    for name, colour in zip(curves, PALETTE, strict=False):
        canvas.ax.plot(
            curves.index, curves[name], color=colour, marker="o" if len(curves) < 5 else None, label=names[name]
        )
    canvas.own_legend()
    return canvas.close(f"Training ({model.recipe} recipe)", xlabel="step", ylabel="loss")
