"""The folder that a command writes."""

from pathlib import Path
from typing import Any

import pandas as pd

from sc_cirrl import get, tl
from sc_cirrl._store._slots import find_all, read_result
from sc_cirrl._utils._files import replacing
from sc_cirrl.cli._report import Section, render

_OUR_FILES = {
    "report.html",
    "model.h5ad",
    "predictions.csv",
    "errors.csv",
    "shifts.csv",
    "gene_effects.csv",
    "ranking.csv",
    "comparison.csv",
    "summary.csv",
    "ood_mse.png",
}


def check_destination(out: Path, inputs: list[Path], overwrite: bool) -> None:
    """Refuse, before any work, a destination whose use would change an input or lose other files."""
    for path in inputs:
        if path.resolve().is_relative_to(out.resolve()) or out.resolve().is_relative_to(path.resolve()):
            raise ValueError(f"The output {out} would change the input {path}. Choose another folder.")
    if out.exists() and (not out.is_dir() or any(entry.name not in _OUR_FILES for entry in out.iterdir())):
        raise ValueError(f"{out} exists and holds something other than sc-cirrl's results. Choose another folder.")
    if out.exists() and any(out.iterdir()) and not overwrite:
        raise ValueError(f"{out} already has results. Pass --overwrite to replace them.")


def _as_text(value: Any) -> Any:
    """Spreadsheets run a cell that starts with one of these characters as a formula; an apostrophe stops them."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def write_table(table: pd.DataFrame, path: Path) -> None:
    text = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    table.assign(**{name: table[name].map(_as_text) for name in text}).to_csv(path, index=False, float_format="%.7g")


def describe_models(data: Any, keys: list[str]) -> list[Section]:
    """For each of these models, the tables that its cells allow."""
    sections = []
    for adata, key in find_all(data, keys):
        result = read_result(adata, key)
        cells = get.intervals(adata, key=key).rename_axis("cell").assign(observed=result.observed)
        cells.insert(0, "perturbation", result.env)
        section = Section(
            result.model.response, adata, key, {"predictions": cells, "gene_effects": get.gene_effects(adata, key=key)}
        )
        for name, table_of in (("shifts", get.shifts), ("errors", get.errors), ("ranking", tl.rank_perturbations)):
            try:
                section.tables[name] = table_of(adata, key=key)
            except ValueError as reason:  # new cells may have no labels, response or controls
                section.notes.append(f"No {name}: {reason}")
        sections.append(section)
    return sections


def add_comparison(sections: list[Section], table: pd.DataFrame) -> list[Section]:
    by_response = {section.response: section for section in sections}
    for response, rows in table.groupby("response", sort=False):
        section = by_response.setdefault(str(response), Section(str(response), None, None, {}))
        section.tables |= {"comparison": rows.set_index("perturbation"), "summary": get.summary(rows)}
    return list(by_response.values())


def write_results(out: Path, title: str, sections: list[Section], log: list[str], files: dict[str, Any]) -> None:
    """Write the tables, the report and `files` (a function that writes each): all of them, or nothing."""
    with replacing(out) as folder:
        folder.mkdir()
        for name in dict.fromkeys(name for section in sections for name in section.tables):
            parts = {
                s.response: s.tables[name].drop(columns="response", errors="ignore")
                for s in sections
                if name in s.tables
            }
            write_table(pd.concat(parts, names=["response"]).reset_index(), folder / f"{name}.csv")
        (folder / "report.html").write_text(render(title, sections, log), encoding="utf-8")
        for name, write in files.items():
            write(folder / name)
