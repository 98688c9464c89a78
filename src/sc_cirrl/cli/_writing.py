"""The tables and the cells' results as files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl import get
from sc_cirrl._utils._messages import logger
from sc_cirrl.cli._findings import TABLES, Findings, flat

_MAX_CSV_ROWS = 2_000_000
_RESPONSES_AT_ONCE = 32
_VALUES = ("pred", "lower", "upper", "observed")


def _as_text(value: Any) -> Any:
    """Spreadsheets run a cell that starts with one of these characters as a formula; an apostrophe stops them."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _append_table(table: pd.DataFrame, path: Path) -> None:
    text = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    table = table.assign(**{name: table[name].map(_as_text, na_action="ignore") for name in text})
    table.to_csv(path, mode="a", header=not path.exists(), index=False, float_format="%.7g")


def _per_cell(findings: Findings) -> Iterator[np.ndarray]:
    """`_VALUES` × cells × responses, for a few responses at a time: a long table of them all would not fit."""
    for start in range(0, len(findings.responses), _RESPONSES_AT_ONCE):
        chosen: dict[str, Any] = {
            "response": findings.responses[start : start + _RESPONSES_AT_ONCE],
            "key": findings.key,
        }
        observed = get.predictions(findings.data, observed=True, **chosen).to_numpy()
        intervals = get.intervals(findings.data, **chosen)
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
        obs=adata.obs[[f"{findings[0].key}_env"]].set_axis(["perturbation"], axis=1),
        var=var.astype("category").set_axis(pd.Index(names.to_numpy(object), dtype=object)),
        layers=layers,
        obsm={f"X_{one.key}": adata.obsm[f"X_{one.key}"] for one in findings},
    )


def _write_predictions(cells: AnnData, path: Path) -> None:
    if cells.n_obs * cells.n_vars > _MAX_CSV_ROWS and cells.n_vars > 1:
        logger.info(f"{path.name} would have over {_MAX_CSV_ROWS:,} rows, so the predictions are in cells.h5ad only.")
        return
    about = cells.var if cells.var["model"].nunique() > 1 else cells.var[["response"]]
    for column, names in enumerate(about.to_dict("records")):
        values = {"pred": cells.X[:, column]} | {name: cells.layers[name][:, column] for name in _VALUES[1:]}
        labels = {"cell": cells.obs_names.to_numpy(), "perturbation": cells.obs["perturbation"].array}
        _append_table(pd.DataFrame(names | labels | values), path)


def write_findings(findings: list[Findings], folder: Path) -> None:
    """A file for each table. The rows of several models are told apart by a column `model`."""
    for name in TABLES:
        if parts := {one.key: one.tables[name] for one in findings if name in one.tables}:
            table = pd.concat(parts, names=["model"]).reset_index("model", drop=len(findings) == 1)
            _append_table(table, folder / f"{name}.csv")
    cells = _cells(findings)
    cells.write_h5ad(folder / "cells.h5ad")
    _write_predictions(cells, folder / "predictions.csv")


def write_comparison(comparison: pd.DataFrame, folder: Path) -> None:
    _append_table(comparison, folder / "comparison.csv")
    _append_table(flat(get.summary(comparison), list(comparison["response"].unique())), folder / "summary.csv")
