from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl import get
from sc_cirrl._store import read_model
from sc_cirrl.pl._canvas import BLUE, INK, RED, Canvas, documented, short

if TYPE_CHECKING:
    from collections.abc import Iterable

    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@documented
def gamma_path(
    adata: AnnData,
    *,
    gammas: Iterable[float] | None = None,
    response: str | None = None,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """Error against γ: quantiles over perturbations, and their mean. It stops at the largest stable γ.

    It shows the held-out perturbations if there are any, and otherwise the training ones, each left out in turn.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    gammas
        The values to draw. By default, a grid from 0 to 50.
    response
        The response to draw, if there are several.
    key
        The model, if there are several.
    {common}
    """
    model = read_model(adata, key)
    position = model.position(response)
    response, head = model.responses[position], model.heads[position]
    path = get.gamma_path(adata, gammas=gammas, response=response, key=key)
    has_holdout = (path["split"] == "holdout").any()
    mse = path[path["split"] == ("holdout" if has_holdout else "left_out")].pivot(
        index="perturbation", columns="gamma", values="mse"
    )
    mse = mse.loc[:, np.isfinite(mse).all()]
    canvas = Canvas.open(ax, show, return_fig, (7, 4))
    ax, x = canvas.ax, mse.columns.to_numpy(float)
    if len(mse) > 1:
        for tail, alpha, name in ((0, 0.12, "least to worst"), (0.1, 0.2, "10% to 90%"), (0.25, 0.3, "25% to 75%")):
            ax.fill_between(
                x, mse.quantile(tail), mse.quantile(1 - tail), color=RED, alpha=alpha, linewidth=0, label=name
            )
        ax.plot(x, mse.median(), color=RED, label="median")
    ax.plot(x, mse.mean(), "o--", color=INK, markersize=3, label="mean")
    if head.is_score_alone:
        errors = (
            get.errors(adata, response=response, key=key)["mse"]
            if has_holdout
            else pd.Series(head.left_out_mse, model.trained)
        )
        ax.plot(1, errors[mse.index].mean(), "D", color=BLUE, label='mean with gamma="auto"')
    canvas.gamma_axis(x, head)
    canvas.error_axis(mse.to_numpy().ravel())
    canvas.own_legend()
    limit = head.max_gamma
    which = f"{len(mse):,} {'held-out' if has_holdout else 'left-out training'} perturbation{'s' * (len(mse) > 1)}"
    title = f"Error in {short(response)} against γ, {which}"
    if limit < 50:
        title += f"\n(stable up to γ = {limit:g})"
    return canvas.close(title, ylabel="MSE")
