from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl import get
from sc_cirrl._store import read_model
from sc_cirrl.get._gamma_path import stable_heads
from sc_cirrl.pl._canvas import BLUE, GREY, INK, PALETTE, RED, Canvas, documented, short, short_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@documented
def gene_effects(
    adata: AnnData,
    *,
    latent: int | None = None,
    n_genes: int = 15,
    response: str | None = None,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """The genes with the largest effects on the prediction, or on one latent.

    Parameters
    ----------
    adata
        An AnnData with a model.
    latent
        Show this latent, counted from 1, instead of the prediction.
    n_genes
        How many genes to show.
    response
        The response to draw, if there are several.
    key
        The model, if there are several.
    {common}
    """
    model = read_model(adata, key)
    if latent is not None and not 1 <= latent <= model.n_latent:
        raise ValueError(f"`latent` must be from 1 to {model.n_latent}, not {latent!r}.")
    if latent is None:
        response = model.responses[model.position(response)]
        effects = get.gene_effects(adata, response=response, key=key)["effect"]
    else:
        effects = pd.Series(model.genes.on_latents[:, latent - 1], model.preprocessor.genes)
    top = effects.sort_values(key=np.abs).tail(n_genes)
    canvas = Canvas.open(ax, show, return_fig, (5.5, 1.3 + 0.22 * len(top)))
    canvas.ax.barh(range(len(top)), top, color=np.where(top > 0, RED, BLUE))
    canvas.ax.set_yticks(range(len(top)), short_labels(top.index))
    canvas.ax.axvline(0, color=INK, linewidth=0.8)
    subject = f"predicted {short(response)}" if latent is None else f"latent {latent}"
    return canvas.close(f"Genes that drive {subject}", xlabel="change for one standard deviation of the gene")


@documented
def gene_paths(
    adata: AnnData,
    *,
    n_genes: int = 8,
    response: str | None = None,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """How the leading genes' effects move as γ grows. It stops at the largest stable γ.

    Parameters
    ----------
    adata
        An AnnData with a model.
    n_genes
        How many genes to show.
    response
        The response to draw, if there are several.
    key
        The model, if there are several.
    {common}
    """
    model = read_model(adata, key)
    position = model.position(response)
    response, gammas = model.responses[position], [head.gamma for head in stable_heads(model, position, None)]
    paths = get.gene_effects(adata, gammas=gammas, response=response, key=key)[[f"gamma_{gamma:g}" for gamma in gammas]]
    top = paths.iloc[np.argsort(-paths.abs().max(axis=1).to_numpy(), kind="stable")[:n_genes]]
    canvas = Canvas.open(ax, show, return_fig, (7, 4))
    lines = [canvas.ax.plot(gammas, path, color=PALETTE[i % len(PALETTE)])[0] for i, path in enumerate(top.to_numpy())]
    canvas.gamma_axis(gammas, model.heads[position])
    canvas.legend([*lines, canvas.ax.lines[-1]], [*short_labels(top.index), str(canvas.ax.lines[-1].get_label())])
    canvas.ax.axhline(0, color=GREY, linewidth=0.6)
    return canvas.close(
        f"Gene effects on predicted {short(response)} against γ", ylabel="change for one standard deviation"
    )
