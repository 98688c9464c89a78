from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl import get
from sc_cirrl._pipeline._comparing import By
from sc_cirrl.pl._canvas import Canvas, documented, short_labels
from sc_cirrl.pl._heat_map import draw_heat_map, heat_map_size
from sc_cirrl.pl._perturbations import drawn_rows, reference_name

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PERTURBATIONS, _MAX_PROGRAMS = 50, 16


def _leading_genes(program: pd.Series, n_genes: int) -> str:
    """Its strongest genes and which way they go, without those that move by under a quarter of the first."""
    leading = program.iloc[np.argsort(-program.abs().to_numpy(), kind="stable")[:n_genes]]
    leading = leading[leading.abs() >= abs(leading.iloc[0]) / 4]
    return " ".join(
        f"{gene}{'↓' if change < 0 else '↑'}" for gene, change in zip(short_labels(leading.index), leading, strict=True)
    )


@documented
def programs(
    adata: AnnData,
    *,
    groups: Sequence[str] | None = None,
    n_genes: int = 4,
    by: By = None,
    groupby: str | None = None,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """Why perturbations are alike: a heat map of how far each moves each program, with its leading genes named.

    Red means that the genes move as their arrows show, and blue the other way. Alike perturbations lie side by side. Of
    many, the 50 clearest are drawn, with the 16 programs that they move most. :func:`~sc_cirrl.get.programs` has all
    the genes.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    groups
        The perturbations to draw.
    n_genes
        The most genes to name for each program.
    by, groupby
        As in :func:`~sc_cirrl.get.perturbations`.
    key
        The model, if there are several.
    {common}
    """
    if n_genes < 1:
        raise ValueError(f"`n_genes` must be 1 or more, not {n_genes!r}.")
    genes, table = get.programs(adata, key=key), get.perturbations(adata, by=by, groupby=groupby, key=key)
    rows, what = drawn_rows(table, groups, _MAX_PERTURBATIONS)
    variances = np.nan_to_num(np.diagonal(table.obsm["covariance"], axis1=1, axis2=2))
    sd = np.sqrt(np.average(variances, axis=0, weights=table.obs["n_cells"]))
    # A program's sign is arbitrary, so each is turned to make its first gene rise.
    signs = np.where(genes.max() >= -genes.min(), 1, -1)
    shifts = (table.obsm["shift"][rows] * signs / np.where(sd > 0, sd, 1)).T
    drawn = np.sort(np.argsort(-(shifts**2).sum(axis=1), kind="stable")[:_MAX_PROGRAMS])
    names = [f"{_leading_genes(genes.iloc[:, i] * signs[i], n_genes)}  ({i + 1})" for i in drawn]

    width, height = heat_map_size(len(drawn), len(rows))
    canvas = Canvas.open(ax, show, return_fig, (width + 0.065 * max(map(len, names)), height + 0.8))
    values = pd.DataFrame(shifts[drawn], drawn, table.obs_names[rows])
    limit = np.quantile(np.abs(shifts[drawn]), 0.99) or 1
    draw_heat_map(canvas, values, limit=limit, legend="shift, in cells' s.d.")
    canvas.ax.set_yticks(range(len(names)), names, fontsize="x-small")
    of_all = f"{len(drawn)} of " * (len(drawn) < table.n_vars)
    title = f"{what},\nagainst {reference_name(table)}, in {of_all}{table.n_vars} programs"
    return canvas.close(title, ylabel="leading genes (latent)")
