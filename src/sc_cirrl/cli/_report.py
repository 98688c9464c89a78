"""One self-contained HTML page about a run."""

import base64
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any

import pandas as pd
from anndata import AnnData

from sc_cirrl import get, pl
from sc_cirrl._store._slots import read_model

_MAX_ROWS = 60


@dataclass
class Section:
    """All that is known about one response."""

    response: str
    adata: AnnData | None
    key: str | None
    tables: dict[str, pd.DataFrame]
    notes: list[str] = field(default_factory=list)


def _image(draw: Callable[..., Any]) -> str:
    import matplotlib.pyplot as plt

    figure, buffer = draw(show=False, return_fig=True), io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    plt.close(figure)
    return base64.b64encode(buffer.getvalue()).decode()


def _html(table: pd.DataFrame) -> str:
    return (
        table.head(_MAX_ROWS)
        .reset_index()
        .to_html(index=False, border=0, float_format="{:.4g}".format, na_rep="", escape=True)
    )


def _choices(adata: AnnData, key: str | None) -> dict[str, str]:
    model = read_model(adata, key)
    head, transform = model.head, model.features.transform
    scaling = f"scaled to a depth of {transform.target_sum:,.0f}" if transform.target_sum else "not rescaled"
    caveat = (
        ""
        if head.worst_case_holds
        else " (no bound here: in some direction the perturbed cells vary less than the controls)"
    )
    bound = get.risk_bound(adata, key=key)
    return {
        "Recipe": model.recipe,
        "Controls": model.labelling.control_name,
        "Predictors": f"{model.features.n_predictors:,}; {scaling}{', then log1p' * transform.log}",
        "Batches": "none" if model.batches is None else f"{len(model.batches.names):,}, each centred on its controls",
        "Latents": str(len(model.coef)),
        "γ": f"{model.gamma:g}",
        "Mean MSE on left-out perturbations": f"{head.left_out_mse(model.gamma).mean():.4g}",
        "The same for the mean response": f"{head.left_out_mse_of_mean().mean():.4g}",
        "MSE that 90% of new perturbations stay under": f"{bound:.4g}"
        if bound < float("inf")
        else "too few perturbations to say",
        "Worst-case MSE over shifts of radius γ": f"{head.worst_case_risk(model.gamma):.4g}{caveat}",
    }


def _parts(section: Section) -> Iterator[dict[str, Any]]:
    tables, adata, key = section.tables, section.adata, section.key
    if "comparison" in tables:
        rows = tables["comparison"].reset_index()
        images = [_image(partial(pl.compare, rows, paired=paired)) for paired in (False, True)]
        yield {
            "title": "Against baselines",
            "text": get.verdict(rows),
            "table": _html(tables["summary"]),
            "images": images,
        }
    if adata is None:
        return

    def plots(*functions: Callable[..., Any]) -> list[str]:
        return [_image(partial(function, adata, key=key)) for function in functions]

    used = (
        read_model(adata, key).environments.groupby("split", observed=True)["n_cells"].agg(groups="size", cells="sum")
    )
    yield {"title": "Cells in the fit", "text": f"{adata.n_obs:,} cells were predicted.", "table": _html(used)}
    yield {"title": "Choices and risks", "facts": _choices(adata, key), "images": plots(pl.elbow, pl.history)}
    if "errors" in tables:
        yield {
            "title": "Errors",
            "text": f"The worst perturbations come first; errors.csv has all {len(tables['errors']):,} rows.",
            "images": plots(pl.ood_mse, pl.gamma_path),
            "table": _html(tables["errors"].sort_values("mse", ascending=False)),
        }
    yield {"title": "Genes and latents", "images": plots(pl.gene_effects, *[pl.latents] * ("shifts" in tables))}
    if "ranking" in tables:
        text = "Where the response moves more than the cells' state explains. These are hypotheses, not causal proof."
        yield {"title": "Outlying perturbations", "text": text, "images": plots(pl.rank_perturbations)}


def render(title: str, sections: list[Section], log: list[str]) -> str:
    from jinja2 import Environment, PackageLoader

    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template("report.html")
    pages = [
        {"response": section.response, "notes": section.notes, "parts": list(_parts(section))} for section in sections
    ]
    return template.render(title=title, sections=pages, log=log, version=version("sc-cirrl"))
