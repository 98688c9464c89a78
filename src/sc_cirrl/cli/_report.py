"""What a report says, in the order in which a biologist asks: the hits, the map, and how far to trust them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from sc_cirrl import get, pl
from sc_cirrl.cli._findings import Findings, flat
from sc_cirrl.cli._page import MAX_ROWS, Part, html, image

_FDR = 0.05
#: Up to this many responses, each gets plots of its own.
_FEW = 3
_HIT_COLUMNS = ["response", "perturbation", "n_cells", "n_measured", "effect", "effect_low", "effect_high", "padj"]


def _first_rows(table: pd.DataFrame, name: str) -> str:
    return f" The table has the {MAX_ROWS} largest; {name}.csv has all." * (len(table) > MAX_ROWS)


def _hits(findings: Findings) -> Part:
    title = "Which perturbations change " + (findings.responses[0] if len(findings.responses) == 1 else "the responses")
    if "effects" in findings.missing:
        return Part(title, [findings.missing["effects"]])
    effects = findings.tables["effects"]
    hits = effects[effects["padj"] < _FDR].sort_values("effect", key=np.abs, ascending=False)
    text = (
        f"{hits['perturbation'].nunique():,} of {effects['perturbation'].nunique():,} perturbations have an effect "
        f"at a false discovery rate of {_FDR:.0%}"
    )
    if len(findings.responses) > 1:
        text += f" for each response, on {hits['response'].nunique():,} of {len(findings.responses):,} responses"
    meaning = (
        "An effect is the perturbation's mean response less the controls', with a 90% interval. Where no cell was "
        "measured (n_measured), it is predicted from the cells' genes, and the interval includes the model's error."
    )
    lines = [f"{text}.{_first_rows(hits, 'effects')}", meaning]
    return Part(title, lines, images=[image(pl.effects, effects)], table=html(hits[_HIT_COLUMNS]))


def _map(findings: Findings) -> Part:
    title = "Which perturbations are alike"
    if "perturbations" in findings.missing:
        return Part(title, [findings.missing["perturbations"]])
    tested = findings.tables["perturbations"].dropna(subset="padj")
    text = (
        f"{(tested['padj'] < _FDR).sum():,} of {len(tested):,} perturbations move the cells' state away from the "
        "controls'. Those that move it in one direction form a block. perturbations.csv has each one's distance."
    )
    if len(tested) < 2:
        return Part(title, ["A map needs controls and at least two perturbations."])
    return Part(title, [text], images=[image(pl.perturbations, findings.data, key=findings.key)])


def _accuracy(findings: Findings) -> Part:
    table = findings.tables["responses"].sort_values("gain", ascending=False).replace(np.inf, np.nan)
    n_beaten = table["beats_mean"].sum()
    outcome = "beats a constant" if n_beaten else "does not beat a constant"
    extent = f" for {n_beaten:,} of {len(table):,} responses" if n_beaten and len(table) > 1 else ""
    text = [
        f"In training perturbations that it had not seen, the model {outcome}{extent}.",
        f"gain is the share of the constant's MSE that it removes.{_first_rows(table, 'responses')}",
    ]
    meanings = {
        "risk_bound": "risk_bound is the MSE that 90% of new perturbations like those stay under.",
        "worst_case_risk": "worst_case_risk is the largest MSE over shifts of radius γ, where its condition holds.",
    }
    text += [meaning for name, meaning in meanings.items() if table[name].head(MAX_ROWS).notna().any()]
    return Part("How well each cell is predicted", [" ".join(text)], table=html(table))


def _baselines(comparison: pd.DataFrame) -> Part:
    responses = list(comparison["response"].unique())
    part = Part("Against baselines", get.verdict(comparison).splitlines())
    if len(responses) > _FEW:
        return part
    images = [image(pl.compare, comparison, response=name, effects=on) for name in responses for on in (True, False)]
    summary = flat(get.summary(comparison), responses)
    return replace(part, images=images, table=html(summary.drop(columns=summary.filter(like="difference"))))


def _one_response(findings: Findings, response: str) -> Part:
    errors = findings.tables.get("errors")
    is_measured = errors is not None and response in set(errors["response"])
    plots = [pl.ood_mse, pl.gamma_path] * is_measured + [pl.gene_effects]
    images = [image(plot, findings.data, response=response, key=findings.key) for plot in plots]
    return Part(f"{response}: {'errors, γ and ' * is_measured}genes", images=images, is_detail=True)


def _choices(findings: Findings) -> Part:
    facts = get.settings(findings.data, key=findings.key).to_dict()
    facts |= {f"No {name}.csv": reason for name, reason in findings.missing.items()}
    images = [image(plot, findings.data, key=findings.key) for plot in (pl.elbow, pl.history)]
    return Part("What the fit found and chose", facts=facts, images=images, is_detail=True)


def _parts_of(findings: Findings) -> Iterator[Part]:
    if findings.responses:
        yield _hits(findings)
    yield _map(findings)
    if findings.responses:
        yield _accuracy(findings)
    if len(findings.responses) <= _FEW:
        yield from (_one_response(findings, response) for response in findings.responses)
    yield _choices(findings)


def report_parts(findings: list[Findings], comparison: pd.DataFrame | None) -> list[Part]:
    parts = [
        replace(part, title=f"{part.title} (model {one.key})") if len(findings) > 1 else part
        for one in findings
        for part in _parts_of(one)
    ]
    return parts if comparison is None else [*parts, _baselines(comparison)]
