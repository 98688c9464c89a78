"""Every table that a fitted or predicted screen allows, and the files that hold them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl import get, tl
from sc_cirrl._utils._messages import logger

FDR = 0.05
_TABLES = ["hits", "fold_changes", "programs", "escapes", "perturbations", "gene_effects", "effects", "ranking"]
_TABLES += ["responses", "errors", "shifts", "predictions"]
#: What a model and its comparison with baselines are saved as, and then all that any command can write.
MODEL_FILES = {"model.h5ad", "comparison.csv", "summary.csv"}
FILES = MODEL_FILES | {"report.html", "cells.h5ad", "fold_changes.h5ad", *(f"{name}.csv" for name in _TABLES)}
_MAX_CSV_ROWS = 2_000_000
_RESPONSES_AT_ONCE = 32
_VALUES = ("pred", "lower", "upper", "observed")


def reason(error: Exception) -> str:
    """An error as one line."""
    message = error.args[0] if isinstance(error, KeyError) and error.args else error
    return " ".join(line.strip() for line in str(message).splitlines()) or type(error).__name__


def flat(table: pd.DataFrame, responses: list[str]) -> pd.DataFrame:
    """The index as columns, with `response` first also where there is only one."""
    table = table.reset_index(drop=table.index.names == [None])
    if "response" not in table and responses:
        table.insert(0, "response", responses[0])
    return table


@dataclass
class Findings:
    """One model's results on one screen."""

    #: The AnnData or MuData.
    data: Any
    key: str
    responses: list[str]
    #: Those of `by` and `groupby` that the user gave.
    grouping: dict[str, Any]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    #: For each table that these cells do not allow, the reason.
    missing: dict[str, str] = field(default_factory=dict)
    fold_changes: AnnData | None = None

    @classmethod
    def of(cls, data: Any, key: str, contrasts: dict[str, Any], client: Any = None) -> "Findings":
        """With responses, the effects on them and the model's errors; without, the effects on every gene."""
        try:
            responses = list(get.predictions(data, key=key).columns)
        except ValueError:
            responses = []
        found = cls(data, key, responses, {name: contrasts[name] for name in contrasts.keys() - {"replicate_key"}})
        if found.responses:
            found._add("effects", partial(tl.effects, **contrasts), is_expected=True)
            found._add("ranking", partial(tl.rank_perturbations, **contrasts))
            for name in ("responses", "errors", "shifts"):
                found._add(name, getattr(get, name))
        else:
            found._add("hits", partial(found._hits, **contrasts, client=client), is_expected=True)
            found._add("programs", get.programs)
            found._add("escapes", found._escapes)
        found._add("perturbations", partial(_perturbations, **contrasts))
        found._add("gene_effects", get.gene_effects)
        return found

    def _add(self, name: str, table_of: Callable[..., pd.DataFrame], *, is_expected: bool = False) -> None:
        try:
            self.tables[name] = flat(table_of(self.data, key=self.key), self.responses * (name != "perturbations"))
        except Exception as error:  # no table is worth the model and the other tables
            self.missing[name] = reason(error)
            if is_expected or not isinstance(error, ValueError):  # new cells may well have no response or labels
                logger.warning(f"No {name}.csv: {reason(error)}")

    def _hits(self, data: Any, **arguments: Any) -> pd.DataFrame:
        self.fold_changes = result = tl.fold_changes(data, **arguments)
        if _fits_in_csv("fold_changes", result):
            self.tables["fold_changes"] = get.fold_changes(result)
        return get.fold_changes(result, fdr=FDR)

    def _escapes(self, data: Any, *, key: str) -> pd.DataFrame:
        tl.escapes(data, key=key, **self.grouping)
        return self.cells[["perturbation", "escape"]].dropna().rename_axis("cell")

    @property
    def adata(self) -> AnnData:
        """The AnnData, or the modality, that holds the results."""
        return next(part for part in getattr(self.data, "mod", {"": self.data}).values() if self.key in part.uns)

    @property
    def cells(self) -> pd.DataFrame:
        names = {f"{self.key}_env": "perturbation", f"{self.key}_escape": "escape"}
        return self.adata.obs.filter(names).rename(columns=names)


def _perturbations(data: Any, **arguments: Any) -> pd.DataFrame:
    latents = get.perturbations(data, **arguments)
    return latents.obs.join(latents.to_df())


def _fits_in_csv(name: str, values: AnnData) -> bool:
    if is_long := values.n_obs * values.n_vars > _MAX_CSV_ROWS and values.n_vars > 1:
        logger.info(f"{name}.csv would have over {_MAX_CSV_ROWS:,} rows, so these are in an h5ad file only.")
    return not is_long


def _as_text(value: Any) -> Any:
    """Spreadsheets run a cell that starts with one of these characters as a formula; an apostrophe stops them."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def append_table(table: pd.DataFrame, path: Path) -> None:
    text = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    table = table.assign(**{name: table[name].map(_as_text, na_action="ignore") for name in text})
    table.to_csv(path, mode="a", header=not path.exists(), index=False, float_format="%.7g")


def _per_cell(found: Findings) -> Iterator[np.ndarray]:
    """`_VALUES` × cells × responses, for a few responses at a time: a long table of them all would not fit."""
    for start in range(0, len(found.responses), _RESPONSES_AT_ONCE):
        chosen: dict[str, Any] = {"response": found.responses[start : start + _RESPONSES_AT_ONCE], "key": found.key}
        observed = get.predictions(found.data, observed=True, **chosen).to_numpy()
        intervals = get.intervals(found.data, **chosen)
        by_cell = [intervals[name].to_numpy().reshape(-1, len(observed)).T for name in _VALUES[:-1]]
        yield np.stack([*by_cell, observed], dtype=np.float32)


def _cells(findings: list[Findings]) -> AnnData:
    """Cells × responses, over all the models. Each model's latents are in `obsm`, under its own key."""
    adata = findings[0].adata
    var = pd.DataFrame([(one.key, name) for one in findings for name in one.responses], columns=["model", "response"])
    names = var["response"] if var["response"].is_unique else var["model"] + ":" + var["response"]
    blocks = [block for one in findings for block in _per_cell(one)] or [np.empty((len(_VALUES), adata.n_obs, 0))]
    layers = dict(zip(_VALUES, np.concatenate(blocks, axis=2), strict=True))
    return AnnData(
        layers.pop("pred"),
        obs=findings[0].cells,
        var=var.astype("category").set_axis(pd.Index(names.to_numpy(object), dtype=object)),
        layers=layers,
        obsm={f"X_{one.key}": adata.obsm[f"X_{one.key}"] for one in findings},
    )


def write_findings(findings: list[Findings], folder: Path) -> None:
    """A file for each table. The rows of several models are told apart by a column `model`."""
    for name in _TABLES:
        if parts := {one.key: one.tables[name] for one in findings if name in one.tables}:
            table = pd.concat(parts, names=["model"]).reset_index("model", drop=len(findings) == 1)
            append_table(table, folder / f"{name}.csv")
    if changes := [one.fold_changes for one in findings if one.fold_changes is not None]:
        changes[0].write_h5ad(folder / "fold_changes.h5ad")
    cells = _cells(findings)
    cells.write_h5ad(folder / "cells.h5ad")
    about = cells.var if cells.var["model"].nunique() > 1 else cells.var[["response"]]
    for column, names in enumerate(about.to_dict("records") if _fits_in_csv("predictions", cells) else []):
        values = {"pred": cells.X[:, column]} | {name: cells.layers[name][:, column] for name in _VALUES[1:]}
        labels = {"cell": cells.obs_names.to_numpy(), "perturbation": cells.obs["perturbation"].array}
        append_table(pd.DataFrame(names | labels | values), folder / "predictions.csv")
