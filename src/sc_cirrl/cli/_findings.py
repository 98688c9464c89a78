"""Every table that a fitted or predicted screen allows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
from anndata import AnnData

from sc_cirrl import get, tl


def _perturbations(data: Any, *, key: str) -> pd.DataFrame:
    latents = get.perturbations(data, key=key)
    return latents.obs.join(latents.to_df())


#: The function behind each table, by the name of its file.
_OF_LATENTS: dict[str, Callable[..., pd.DataFrame]] = {
    "perturbations": _perturbations,
    "gene_effects": get.gene_effects,
}
_OF_RESPONSES: dict[str, Callable[..., pd.DataFrame]] = {
    "effects": tl.effects,
    "responses": get.responses,
    "errors": get.errors,
    "shifts": get.shifts,
    "ranking": tl.rank_perturbations,
}
TABLES = _OF_LATENTS | _OF_RESPONSES


def _responses(data: Any, key: str) -> list[str]:
    try:
        return list(get.predictions(data, key=key).columns)
    except ValueError:  # the model is a representation alone
        return []


def flat(table: pd.DataFrame, responses: list[str]) -> pd.DataFrame:
    """The index as columns, with `response` first also where there is only one."""
    table = table.reset_index(drop=table.index.names == [None])
    if "response" not in table and responses:
        table.insert(0, "response", responses[0])
    return table


@dataclass(frozen=True)
class Findings:
    """One model's results on one screen."""

    #: The AnnData or MuData.
    data: Any
    key: str
    responses: list[str]
    tables: dict[str, pd.DataFrame]
    #: For each table that these cells do not allow, the reason.
    missing: dict[str, str]

    @classmethod
    def of(cls, data: Any, key: str) -> "Findings":
        responses = _responses(data, key)
        tables, missing = {}, {}
        for name, table_of in (TABLES if responses else _OF_LATENTS).items():
            try:
                tables[name] = flat(table_of(data, key=key), [] if name == "perturbations" else responses)
            except ValueError as reason:  # new cells may have no labels, response or controls
                missing[name] = str(reason)
        return cls(data, key, responses, tables, missing)

    @property
    def adata(self) -> AnnData:
        """The AnnData, or the modality, that holds the results."""
        return next(part for part in getattr(self.data, "mod", {"": self.data}).values() if self.key in part.uns)
