"""The parts of a report as HTML. The page needs no other file, and the user's text in it is escaped."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from sc_cirrl import __version__
from sc_cirrl._utils._messages import logger

MAX_ROWS = 30


@dataclass(frozen=True)
class Part:
    title: str
    text: list[str] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    #: From `image` and `html`.
    images: list[str] = field(default_factory=list)
    table: str = ""
    #: Details come last, and are folded away.
    is_detail: bool = False


def image(plot: Callable[..., Any], data: Any, **arguments: Any) -> str:
    """What a function of `pl` draws, as a base64 PNG. A plot that these cells do not allow must not lose the fit."""
    import matplotlib.pyplot as plt

    try:
        figure, buffer = plot(data, **arguments, show=False, return_fig=True), io.BytesIO()
    except ValueError as reason:
        logger.warning(f"The report has no {plot.__name__} plot: {reason}")
        return ""
    figure.savefig(buffer, format="png", dpi=110)
    plt.close(figure)
    return base64.b64encode(buffer.getvalue()).decode()


def html(table: pd.DataFrame) -> str:
    """The first rows of a table, without the columns that are empty in them."""
    shown = table.head(MAX_ROWS).dropna(axis=1, how="all")
    return shown.to_html(index=False, border=0, float_format="{:.3g}".format, na_rep="", escape=True) * bool(len(shown))


def page(title: str, parts: list[Part], files: list[str], log: list[str]) -> str:
    from jinja2 import Environment, PackageLoader

    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template("report.html")
    return template.render(title=title, parts=parts, files=files, log=log, version=__version__)
