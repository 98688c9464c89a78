from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from sc_cirrl import tl
from sc_cirrl._store._slots import read_model
from sc_cirrl.pl._canvas import GREY, INK, RED, Canvas, documented, short

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@documented
def rank_perturbations(
    adata: AnnData,
    *,
    n_perturbations: int = 25,
    fdr: float = 0.05,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """The perturbations whose response most clearly departs from what the cells' state predicts.

    Parameters
    ----------
    adata
        As in :func:`sc_cirrl.tl.rank_perturbations`.
    n_perturbations
        How many to show.
    fdr
        Colour those whose adjusted p-value is under this.
    key
        The model, if there are several.
    {common}
    """
    ranking = tl.rank_perturbations(adata, key=key)
    top = ranking.head(n_perturbations).sort_values("effect", ascending=False)
    canvas = Canvas.open(ax, show, return_fig, (7, 1.5 + 0.2 * len(top)))
    rows, is_found = np.arange(len(top)), (top["padj"] < fdr).to_numpy()
    for shown, colour, name in ((is_found, RED, f"adjusted p < {fdr:g}"), (~is_found, GREY, "not significant")):
        if shown.any():
            canvas.ax.hlines(rows[shown], top["effect_low"][shown], top["effect_high"][shown], color=colour)
            canvas.ax.plot(top["effect"][shown], rows[shown], "o", color=colour, markersize=4, label=name)
    canvas.ax.set_yticks(
        rows, [short(label) + " (own gene)" * own for label, own in top["targets_response"].items()], fontsize="small"
    )
    canvas.ax.axvline(0, color=INK, linewidth=0.8)
    canvas.own_legend()
    response, n_found = read_model(adata, key).response, (ranking["padj"] < fdr).sum()
    title = f"Unexplained change in {short(response)}: {n_found:,} of {len(ranking):,} perturbations"
    return canvas.close(title, xlabel="observed − predicted, less the controls', with 95% interval")
