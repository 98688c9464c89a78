from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from sc_cirrl._data import as_list
from sc_cirrl._utils._messages import listing, suggestion
from sc_cirrl.pl._canvas import BLUE, INK, Canvas, documented, short
from sc_cirrl.pl._heat_map import clustered_order, draw_heat_map, heat_map_size
from sc_cirrl.pl._intervals import by_significance, draw_intervals, draw_side_by_side, intervals_size, is_hit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_KINDS = ("ranked", "scatter", "heatmap")
_N_RANKED, _N_NAMED = 25, 6


def _chosen(table: pd.DataFrame, response: str | Sequence[str] | None) -> pd.DataFrame:
    if (
        not isinstance(table, pd.DataFrame)
        or not {"response", "perturbation", "effect", "effect_low", "effect_high", "pvalue", "padj"} <= set(table)
        or table.empty
    ):
        raise ValueError("`table` must be what `sc_cirrl.tl.effects` returns, or some of its rows.")
    table = table.astype({"response": str, "perturbation": str})
    for name in (names := as_list(response)):
        if name not in (known := table["response"].unique()):
            raise KeyError(f"{name!r} is not a response in this table. {suggestion(name, known)}")
    return table[table["response"].isin(names)] if names else table


def _clearest(table: pd.DataFrame, n_perturbations: int | None) -> pd.DataFrame:
    """The rows of the perturbations with the smallest p-value for any response."""
    order = table.sort_values("pvalue", kind="stable")["perturbation"].unique()
    return table[table["perturbation"].isin(order[:n_perturbations])]


def _draw_ranked(canvas: Canvas, table: pd.DataFrame, fdr: float) -> dict[str, str]:
    order = table.groupby("perturbation")["effect"].transform("mean").to_numpy()
    table = table.set_index("perturbation").iloc[np.argsort(-order, kind="stable")]
    if "group" in table:
        draw_side_by_side(canvas, table, fdr)
    else:
        draw_intervals(canvas, table, fdr)
        if (table["n_measured"] > 0).any():
            canvas.ax.plot(table["predicted"], np.arange(len(table)), "|", color=BLUE, label="predicted from the genes")
        canvas.own_legend()
    return {"xlabel": "effect against the controls, with its interval"}


def _draw_scatter(canvas: Canvas, table: pd.DataFrame, fdr: float) -> dict[str, str]:
    ax, is_one = canvas.ax, table["response"].nunique() == 1
    for shown, colour, name in by_significance(table, fdr)[::-1]:
        size = np.clip(40 / len(table) ** 0.4, 1.5, 5)
        ax.plot(table["observed"][shown], table["predicted"][shown], "o", color=colour, markersize=size, label=name)
    ax.axline((0, 0), slope=1, color=INK, linewidth=0.8)
    ax.margins(0.12)
    points, named = table[["observed", "predicted"]].to_numpy(), np.empty((0, 2))
    for row in np.argsort(-np.abs(points).max(1))[: 4 * _N_NAMED]:
        is_crowded = (np.abs(named - points[row]) < np.ptp(points, axis=0) * [0.25, 0.05]).all(1).any()
        if len(named) < _N_NAMED and not is_crowded:
            name = short(table["perturbation"].iloc[row]) + f" → {short(table['response'].iloc[row])}" * (not is_one)
            ax.annotate(name, points[row], (3, 3), textcoords="offset points", fontsize="x-small")
            named = np.vstack([named, points[row]])
    canvas.own_legend()
    return {"xlabel": "observed effect", "ylabel": "effect predicted from the genes alone"}


def _draw_heat_map(canvas: Canvas, table: pd.DataFrame, fdr: float) -> dict[str, str]:
    table = table.assign(hit=is_hit(table, fdr) * 1.0, group=table.get("group", ""))
    effect, hit = (
        table.pivot(index="perturbation", columns=["response", "group"], values=name) for name in ("effect", "hit")
    )
    # A response's groups stay side by side.
    by_response = effect.T.groupby(level="response").mean()
    place = by_response.index[clustered_order(by_response.to_numpy())].get_indexer(effect.columns.get_level_values(0))
    rows, columns = clustered_order(effect.to_numpy()), np.lexsort((effect.columns.codes[1], place))
    effect.columns = [f"{response}, {group}" if group else response for response, group in effect.columns]
    limit = np.nanquantile(effect.abs(), 0.99) or 1
    draw_heat_map(canvas, effect.iloc[rows, columns], limit=limit, legend="effect against the controls")
    if max(effect.shape) > 60:
        return {}
    hit_rows, hit_columns = np.nonzero(hit.iloc[rows, columns].to_numpy() == 1)
    canvas.ax.plot(hit_columns, hit_rows, "o", color=INK, markeredgecolor="white", markeredgewidth=0.4, markersize=3)
    return {"xlabel": f"dots: adjusted p < {fdr:g}"}


@documented
def effects(
    table: pd.DataFrame,
    *,
    kind: Literal["ranked", "scatter", "heatmap"] | None = None,
    response: str | Sequence[str] | None = None,
    n_perturbations: int | None = None,
    fdr: float = 0.05,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure:
    """Each perturbation's effect on the responses.

    Parameters
    ----------
    table
        From :func:`sc_cirrl.tl.effects`. If that had `groupby`, the groups are drawn side by side.
    kind
        `"ranked"`, the default for one response: the effects with their intervals, and where the response was measured
        also the predicted ones. `"heatmap"`, the default for several: perturbations × responses, both clustered.
        `"scatter"`: predicted against observed effects.
    response
        The responses to show. By default, all.
    n_perturbations
        Show only this many, the clearest. By default all, or 25 when ranked.
    fdr
        Mark the effects whose adjusted p-value is under this, and whose interval excludes 0.
    {common}
    """
    table = _chosen(table, response)
    responses = table["response"].unique()
    kind = kind or ("ranked" if len(responses) == 1 else "heatmap")
    if kind not in _KINDS:
        raise ValueError(f"`kind` must be one of {listing(_KINDS)}, not {kind!r}.")
    if kind == "ranked" and len(responses) > 1:
        raise ValueError(f"A ranking shows one response. Choose it with `response=`: {listing(responses)}.")
    if kind == "scatter" and (table := table.dropna(subset="observed")).empty:
        raise ValueError("The response was not measured in both the controls and a perturbation. Use `kind='ranked'`.")
    shown = _clearest(table, n_perturbations or (_N_RANKED if kind == "ranked" else None))
    n_shown, n_groups = shown["perturbation"].nunique(), shown["group"].nunique() if "group" in shown else 1
    draw, size = {
        "ranked": (_draw_ranked, intervals_size(n_shown, n_groups)),
        "scatter": (_draw_scatter, (6.5, 4.5)),
        "heatmap": (_draw_heat_map, heat_map_size(n_shown, len(responses) * n_groups)),
    }[kind]
    canvas = Canvas.open(ax, show, return_fig, size)
    n_hits, n_all = (rows["perturbation"].nunique() for rows in (table[is_hit(table, fdr)], table))
    what = short(responses[0]) if len(responses) == 1 else f"some of {len(responses)} responses"
    return canvas.close(f"{n_hits:,} of {n_all:,} perturbations change {what}", **draw(canvas, shown, fdr))
