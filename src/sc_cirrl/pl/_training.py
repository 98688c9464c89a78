from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._store import Model, read_model
from sc_cirrl.pl._canvas import BLUE, PALETTE, RED, Canvas, documented

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ELBOW_LOSSES = {
    "autoencoder": "share of the signal left out",
    "paper": "L_DPA + α L_G",
    "recovered": "largest unexplained share of variance",
    "ensemble": "MSE on left-out perturbations",
}
_HISTORY_NAMES = {
    "loss": "loss of the latents",
    "dpa": "L_DPA",
    "prior": "L_G",
    "response": "response MSE / variance",
}


def _curves(model: Model) -> dict[str, pd.Series]:
    """Each loss that was followed through training. Format 1 also has a `dpa` that was only taken at the end."""
    tables = [
        table.set_index("step")
        for table in (model.representation.history, model.predictor_history)
        if table is not None
    ]
    return {_HISTORY_NAMES[name]: table[name] for table in tables for name in table if table[name].notna().all()}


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
    losses, chosen = model.representation.elbow.set_index("n_latent")["loss"], model.n_latent
    canvas.ax.plot(losses.index, losses, "o-", color=BLUE)
    canvas.ax.plot(chosen, losses[chosen], "o", color=RED, markerfacecolor="none", markersize=13, markeredgewidth=1.5)
    canvas.ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    canvas.ax.margins(0.08)
    # Do not magnify differences that mean nothing.
    if np.isfinite(losses).all() and np.ptp(losses) < 0.02 * losses.min():
        canvas.ax.set_ylim(0.98 * losses.min(), 1.02 * losses.max())
    return canvas.close(
        f"Latent size: {chosen} in use ({model.representation.recipe} recipe)",
        xlabel="number of latents",
        ylabel=_ELBOW_LOSSES[model.representation.recipe],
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
    """Learning curves: each loss of the latents and of the predictor, over its first value, by training step.

    Parameters
    ----------
    adata
        An AnnData with a model.
    key
        The model, if there are several.
    {common}
    """
    model, canvas = read_model(adata, key), Canvas.open(ax, show, return_fig, (7, 3.6))
    curves = _curves(model)
    for (name, curve), colour in zip(curves.items(), PALETTE, strict=False):
        label = f"{name}\n{curve.iloc[0]:.3g} → {curve.iloc[-1]:.3g}"
        canvas.ax.plot(curve.index, curve / curve.iloc[0], color=colour, marker=".", markersize=4, label=label)
    canvas.own_legend()
    canvas.ax.locator_params(axis="x", integer=True)
    # The two stages may differ a hundredfold in their number of steps.
    if model.predictor_history is not None:
        canvas.ax.set_xscale("symlog", linthresh=10)
        canvas.ax.xaxis.set_major_formatter("{x:g}")
        canvas.ax.set_xlim(left=0)
    return canvas.close(
        f"Training ({model.representation.recipe} recipe)", xlabel="step", ylabel="loss over its first value"
    )
