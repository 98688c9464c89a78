"""What every plot shares: its axes, its colours, and how it ends."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from sc_cirrl._head import Head

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PURPLE, SKY, GOLD = "#CC79A7", "#56B4E9", "#8C6D1F"
GREY, INK = "#8A8A8A", "#222222"
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GOLD, INK)
_MAX_LABEL = 28
Plot = TypeVar("Plot")

_PARAMETERS = """ax
        Axes to draw on. By default, a new figure.
    show
        Show the figure. By default, only if it is new and the backend has windows.
    return_fig
        Return the figure instead of the axes.

    Returns
    -------
    The axes, or the figure."""


def documented(function: Plot) -> Plot:
    """Fill in the part of the docstring that all plots share."""
    function.__doc__ = (function.__doc__ or "").replace("{common}", _PARAMETERS)
    return function


def _cut(text: str, start: int) -> str:
    """The beginning of `text`, and as much from `start` on as fits."""
    head = _MAX_LABEL // 2
    start, size = max(start, head), _MAX_LABEL - head - 1
    return text[:head] + "…" * (start > head) + text[start : start + size] + "…" * (start + size < len(text))


def short(label: object) -> str:
    """A label that stands alone, without its middle if it is long."""
    text = str(label)
    return text if len(text) <= _MAX_LABEL else _cut(text, len(text) - _MAX_LABEL // 2 + 1)


def short_labels(labels: Iterable[object]) -> list[str]:
    """Labels that are drawn together. Those that would look alike show where they differ, or else are left whole."""
    texts = [str(label) for label in labels]
    alike = defaultdict(set)
    for text in texts:
        alike[short(text)].add(text)
    shown: dict[str, str] = {}
    for cut, group in alike.items():
        start = len(commonprefix(list(group))) - _MAX_LABEL // 4  # noqa: RUF071 - these are no paths
        shown |= {text: cut if len(group) == 1 else _cut(text, start) for text in group}
    uses = Counter(shown.values())
    return [shown[text] if uses[shown[text]] == 1 else text for text in texts]


@dataclass(frozen=True)
class Canvas:
    ax: Axes
    show: bool
    return_fig: bool

    @classmethod
    def open(cls, ax: Axes | None, show: bool | None, return_fig: bool, size: tuple[float, float]) -> Canvas:
        if ax is None:
            import matplotlib.pyplot as plt

            ax = plt.subplots(figsize=size, layout="constrained")[1]
            if show is None:
                show = not return_fig and ax.figure.canvas.required_interactive_framework is not None
        ax.spines[["top", "right"]].set_visible(False)
        return cls(ax, bool(show), return_fig)

    def legend(self, handles: Sequence[Any], labels: Iterable[str]) -> None:
        """Put a legend beside the axes. Labels are set afterwards, as matplotlib drops those that start with "_"."""
        legend = self.ax.legend(
            handles,
            ["x"] * len(handles),
            frameon=False,
            fontsize="small",
            loc="upper left",
            bbox_to_anchor=(1, 1),
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)

    def own_legend(self) -> None:
        self.legend(*self.ax.get_legend_handles_labels())

    def error_axis(self, values: Any, axis: str = "y") -> None:
        """Use a log scale where a few errors would otherwise flatten the rest."""
        finite = np.asarray(values, float)[np.isfinite(values)]
        if len(finite) and finite.min() > 0 and finite.max() > 8 * np.median(finite):
            self.log_axis(axis)

    def log_axis(self, axis: str) -> None:
        from matplotlib.ticker import LogLocator

        self.ax.set(**{f"{axis}scale": "log"})
        ticks = getattr(self.ax, f"{axis}axis")
        low, high = ticks.get_view_interval()
        ticks.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 500 * low else (1,)))
        ticks.set_major_formatter("{x:g}")
        ticks.set_minor_formatter("")

    def gamma_axis(self, gammas: Any, head: Head) -> None:
        """Spread out the small γ, and mark the one in use, if any is."""
        label = "γ = 1 (no γ is in use)" if head.is_score_alone else f"γ in use ({head.gamma:g})"
        self.ax.axvline(head.gamma, color=GREY, linestyle=":", label=label)
        self.ax.set_xscale("function", functions=(np.arcsinh, np.sinh))
        ticks = [gamma for gamma in (0, 0.5, 1, 2, 5, 10, 20, 50, 100) if min(gammas) <= gamma <= max(gammas)]
        self.ax.set_xticks(ticks, [f"{gamma:g}" for gamma in ticks])
        self.ax.set(xlabel="γ", xlim=np.sinh(np.arcsinh([min(gammas), max(gammas)]) + np.array([-0.1, 0.1])))

    def close(self, title: str, **labels: str) -> Axes | Figure:
        """Add the titles, keep users' labels from being read as mathematics, and show."""
        from matplotlib.text import Text

        self.ax.set(**labels)
        self.ax.set_title(title, fontsize="medium")
        for text in self.ax.findobj(Text):
            if "mathdefault" not in text.get_text():
                text.set(parse_math=False, usetex=False)
        if self.show:
            import matplotlib.pyplot as plt

            plt.show()
        return self.ax.get_figure(root=True) or self.ax if self.return_fig else self.ax
