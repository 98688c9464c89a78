from __future__ import annotations

from typing import TYPE_CHECKING

from anndata import AnnData

from sc_cirrl import tl
from sc_cirrl._store import read_model
from sc_cirrl.pl._canvas import Canvas, documented, short
from sc_cirrl.pl._intervals import draw_intervals, intervals_size, is_hit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@documented
def rank_perturbations(
    adata: AnnData,
    *,
    response: str | None = None,
    n_perturbations: int = 25,
    fdr: float = 0.05,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """The perturbations whose response most clearly departs from what the cells' state predicts.

    It shows residuals, not effects on the response: :func:`~sc_cirrl.pl.effects` shows those.

    Parameters
    ----------
    adata
        As in :func:`sc_cirrl.tl.rank_perturbations`.
    response
        The response, if there are several.
    n_perturbations
        How many to show.
    fdr
        Colour those whose adjusted p-value is under this.
    key
        The model, if there are several.
    {common}
    """
    model = read_model(adata, key)
    response = model.responses[model.position(response)]
    ranking = tl.rank_perturbations(adata, response=response, key=key)
    top = ranking.head(n_perturbations).sort_values("effect", ascending=False)
    canvas = Canvas.open(ax, show, return_fig, intervals_size(len(top)))
    draw_intervals(canvas, top, fdr)
    canvas.own_legend()
    n_found = is_hit(ranking, fdr).sum()
    title = f"Unexplained change in {short(response)}: {n_found:,} of {len(ranking):,} perturbations"
    return canvas.close(title, xlabel="residual (observed − predicted effect), with 95% interval")
