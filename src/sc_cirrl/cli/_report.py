"""The report, in the order in which a biologist asks: the hits, why they are alike, and how far to trust them.

The page needs no other file, and the user's text in it is escaped.
"""

import base64
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from sc_cirrl import __version__, get, pl
from sc_cirrl._utils._files import replacing
from sc_cirrl._utils._messages import logger
from sc_cirrl.cli._results import FDR, Findings, flat, reason

_MAX_ROWS, _MAX_DRAWN = 30, 50
#: Up to this many responses, each gets plots of its own.
_FEW = 3


@dataclass
class Part:
    title: str
    text: list[str] = field(default_factory=list)
    #: Functions of `pl`, each with its data.
    plots: list[partial] = field(default_factory=list)
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    facts: dict[str, str] = field(default_factory=dict)
    #: Details come last, and are folded away.
    is_detail: bool = False

    @property
    def html_table(self) -> str:
        """The first rows, without the columns that are empty in them."""
        shown = self.table.head(_MAX_ROWS).dropna(axis=1, how="all")
        return shown.to_html(index=False, border=0, float_format="{:.3g}".format, na_rep="") if len(shown) else ""


def _first_rows(table: pd.DataFrame, name: str) -> str:
    return f" The table has the {_MAX_ROWS} largest; {name}.csv has all." * (len(table) > _MAX_ROWS)


def _fold_changes(found: Findings, hits: pd.DataFrame) -> Part:
    others = hits[~hits["is_own_gene"]].sort_values("log2_fold_change", key=np.abs, ascending=False)
    text = [
        f"{others['perturbation'].nunique():,} perturbations change {others['gene'].nunique():,} genes, in "
        f"{len(others):,} hits at a false discovery rate of {FDR:.0%}. {hits['is_own_gene'].sum():,} more hits are a "
        f"perturbation's own target.{_first_rows(others, 'hits')}",
        "A log2 fold change of −1 is half the controls' expression; low and high are its 90% interval. It is shrunk "
        "towards what related genes and perturbations do, unlike observed. explained runs through the programs.",
    ]
    plots = [partial(pl.fold_changes, found.fold_changes)] * bool(len(hits))
    return Part("Which genes each perturbation changes", text, plots, others.drop(columns="is_own_gene"))


def _strongest(found: Findings) -> pd.DataFrame:
    """The perturbations that change the cells' state."""
    table = found.tables["perturbations"]
    return table[table["padj"] < FDR].sort_values("distance", ascending=False)


def _plot_of_strongest(plot: Callable, found: Findings) -> partial:
    """The other perturbations would be blank, and would crowd out the names."""
    names = list(_strongest(found)["perturbation"].head(_MAX_DRAWN)) if "perturbations" in found.tables else []
    return partial(plot, found.data, groups=names if len(names) > 1 else None, key=found.key, **found.grouping)


def _programs(found: Findings, _: pd.DataFrame) -> Part:
    text = "A program is a set of genes that rise and fall together. programs.csv has every gene's weight in each."
    return Part("Through which programs", [text], [_plot_of_strongest(pl.programs, found)])


def _escapes(found: Findings, _: pd.DataFrame) -> Part:
    table = _strongest(found) if "perturbations" in found.tables else pd.DataFrame()
    text = (
        "A cell that carries a guide may still be like the controls. The table has the share of such cells, for the "
        "perturbations that move the cells' state most. A weak perturbation's share is high even if its guide worked. "
        "escapes.csv has each cell's probability."
    )
    return Part("Which cells escaped", [text], table=table.filter(["perturbation", "n_cells", "distance", "escaped"]))


def _effects(found: Findings, effects: pd.DataFrame) -> Part:
    hits = effects[effects["padj"] < FDR].sort_values("effect", key=np.abs, ascending=False)
    is_one = len(found.responses) == 1
    extent = "" if is_one else f", on {hits['response'].nunique():,} of {len(found.responses):,} responses"
    text = [
        f"{hits['perturbation'].nunique():,} of {effects['perturbation'].nunique():,} perturbations have an effect "
        f"at a false discovery rate of {FDR:.0%}{extent}.{_first_rows(hits, 'effects')}",
        "An effect is the perturbation's mean response less the controls', with a 90% interval. Where no cell was "
        "measured (n_measured), it is predicted from the cells' genes, and the interval includes the model's error.",
    ]
    if hits["unlike_training"].any():
        text.append("unlike_training: no training perturbation moved the genes so; a prediction may be too small.")
    shown = hits.drop(columns=["pvalue", "predicted", "observed", "explained", "unexplained"])
    title = f"Which perturbations change {found.responses[0] if is_one else 'the responses'}"
    return Part(title, text, [partial(pl.effects, effects)], shown)


def _map(found: Findings, perturbations: pd.DataFrame) -> Part:
    title, padj = "Which perturbations are alike", perturbations["padj"].dropna()
    if len(padj) < 2:
        return Part(title, ["A map needs controls and at least two perturbations."])
    text = (
        f"{(padj < FDR).sum():,} of {len(padj):,} perturbations move the cells' state away from the controls'. "
        f"Up to {_MAX_DRAWN} of them are drawn, and those that move it alike form a block. perturbations.csv has all."
    )
    return Part(title, [text], [_plot_of_strongest(pl.perturbations, found)])


def _accuracy(_: Findings, responses: pd.DataFrame) -> Part:
    table = responses.sort_values("gain", ascending=False).replace(np.inf, np.nan)
    n_beaten = table["beats_mean"].sum()
    extent = f" for {n_beaten:,} of {len(table):,} responses" if n_beaten and len(table) > 1 else ""
    text = [
        f"In perturbations that it was not shown, the model {'beats' if n_beaten else 'does not beat'} guessing the "
        f"mean{extent}.{_first_rows(table, 'responses')}",
        "left_out_mse is its mean squared error there, and gain the share of the guess's error that it removes."
        + " 90% of new perturbations like those stay under risk_bound." * bool(table["risk_bound"].notna().any()),
    ]
    shown = table.filter(["response", "n_targets", "left_out_mse", "mse_of_mean", "gain", "beats_mean", "risk_bound"])
    return Part("How well each cell is predicted", text, table=shown)


def _one_response(found: Findings, response: str) -> Part:
    part = Part(f"{response}: the genes that predict it", is_detail=True)
    functions: list[Callable] = [pl.gene_effects]
    if (errors := found.tables.get("errors")) is not None and len(errors := errors[errors["response"] == response]):
        part.title += ", and the error in each perturbation"
        part.table = errors.sort_values("mse", ascending=False).drop(columns="response")
        if not errors["split"].isin(["control", "train"]).all():  # the plot sets new cells beside the training ones
            functions.append(pl.ood_mse)
    part.plots = [partial(function, found.data, response=response, key=found.key) for function in functions]
    return part


def _baselines(comparison: pd.DataFrame) -> Part:
    responses = list(comparison["response"].unique())
    part = Part("Against baselines", get.verdict(comparison).splitlines())
    if len(responses) <= _FEW:
        part.plots = [
            partial(pl.compare, comparison, response=r, effects=on) for r in responses for on in (True, False)
        ]
        summary = flat(get.summary(comparison), responses)
        part.table = summary.drop(columns=summary.filter(like="difference"))
    return part


#: Each part of the report, by the table that it tells of.
_PARTS: dict[str, Callable[[Findings, pd.DataFrame], Part]] = {
    "hits": _fold_changes,
    "programs": _programs,
    "effects": _effects,
    "perturbations": _map,
    "escapes": _escapes,
    "responses": _accuracy,
}


def _parts_of(found: Findings) -> Iterator[Part]:
    for name, part_of in _PARTS.items():
        if name in found.tables:
            yield part_of(found, found.tables[name])
        elif name in found.missing:
            yield Part(f"No {name}", [found.missing[name]])
    if len(found.responses) <= _FEW:
        yield from (_one_response(found, response) for response in found.responses)
    facts = get.settings(found.data, key=found.key).to_dict()
    facts |= {f"No {name}.csv": why for name, why in found.missing.items() if name not in _PARTS}
    yield Part("What the fit found and chose", facts=facts, is_detail=True)


def _image(plot: partial) -> str:
    """What a function of `pl` draws, as a base64 PNG; or nothing if it fails."""
    import matplotlib.pyplot as plt

    buffer = io.BytesIO()
    try:
        with plt.rc_context({"figure.dpi": 110}):
            plot(show=False, return_fig=True).canvas.print_png(buffer)  # `savefig` would lay it out twice
    except Exception as error:
        logger.warning(f"The report has no {plot.func.__name__} plot: {reason(error)}")
        return ""
    finally:
        plt.close("all")
    return base64.b64encode(buffer.getvalue()).decode()


@dataclass
class Report:
    """It is written first as text and tables, and again with its plots. Whatever fails in it is only logged."""

    title: str
    findings: list[Findings]
    comparison: pd.DataFrame | None
    files: list[str]
    log: list[str]
    _written: str | None = None

    @cached_property
    def parts(self) -> list[Part]:
        parts = []
        for found in self.findings:
            for part in _parts_of(found):
                part.title += f" (model {found.key})" * (len(self.findings) > 1)
                parts.append(part)
        return parts if self.comparison is None else [*parts, _baselines(self.comparison)]

    def write(self, path: Path, image: Callable[[partial], str] | None = None) -> None:
        from jinja2 import Environment, PackageLoader

        try:
            template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template("report.html")
            page = template.render(report=self, parts=self.parts, image=image, version=__version__)
            # While the plots were drawn, another run may have put its own results here.
            if self._written is None or path.read_bytes() == self._written.encode():
                with replacing(path) as draft:
                    draft.write_bytes(page.encode())
                self._written = page
        except Exception as error:
            logger.warning(f"The report could not be written: {reason(error)}")

    def add_plots(self, path: Path) -> None:
        if self._written is not None:
            self.write(path, _image)
