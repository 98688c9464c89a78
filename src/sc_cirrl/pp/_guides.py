"""Finding a screen's guide calls: in a modality, in `obsm`, or among the columns of `X`."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from sc_cirrl._data import GUIDES, Matrix, Screen, column, has_feature_type, modalities
from sc_cirrl._utils._messages import listing, suggestion


@dataclass(frozen=True)
class Guides:
    """Which guides each cell carries."""

    #: The AnnData or MuData whose cells are the rows of `matrix`.
    holder: Any
    matrix: Matrix
    #: The guides' names, and their columns in `matrix`.
    names: pd.Index
    columns: np.ndarray
    #: A row for each column of `matrix`.
    var: Any

    @classmethod
    def in_columns(cls, adata: AnnData, columns: np.ndarray, layer: str | None) -> "Guides":
        return cls(adata, Screen(adata).expression(layer), adata.var_names[columns], columns, adata.var)

    @classmethod
    def in_obsm(cls, holder: Any, key: str, layer: str | None) -> "Guides":
        if layer is not None:
            raise ValueError(f"{key!r} is an entry of `obsm`, which has no layers. Leave out `layer=`.")
        matrix, names = Screen(holder).embedding(key)
        return cls(holder, matrix, pd.Index(names), np.arange(len(names)), pd.DataFrame(index=names))

    def calls(self) -> sparse.csr_array:
        """Cells × guides, as 0 and 1."""
        calls = sparse.vstack([sparse.csr_array(block[:, self.columns]) for block in self.matrix.blocks()], "csr")
        if len(others := np.setdiff1d(calls.data, (0, 1))):
            raise ValueError(
                f"The guide matrix holds values such as {others[0]:g}, where calls are 0 or 1. Name the calls with "
                "`layer=`, or first call guides from their counts, as `pertpy.pp.GuideAssignment` does."
            )
        return calls

    def targets(self, target_key: Any) -> pd.Series:
        """Each guide's target, from a column of `var`, a mapping, or the guide's own name."""
        if target_key is None:
            return self.names.to_series()
        if not isinstance(target_key, str):
            return pd.Series(target_key, dtype=object).reindex(self.names)
        if target_key not in self.var.columns:
            raise KeyError(
                f"target_key={target_key!r} is not a column of the guides' `var`; a dict from guides to targets also "
                f"serves. {suggestion(target_key, self.var.columns)}"
            )
        return column(self.var, target_key).iloc[self.columns]


def find_guides(data: Any, name: str | None, layer: str | None) -> Guides:
    """The calls in the modality or `obsm` entry of this name. Without a name, in what is marked as guides."""
    parts = modalities(data)
    named = [key for key in parts if key == name or (name is None and re.search(GUIDES, key, re.IGNORECASE))]
    if len(named) > 1:
        raise ValueError(f"Several modalities could hold the guides: {listing(named)}. Name one with `guides=`.")
    if named:
        return Guides.in_columns(parts[named[0]], np.arange(parts[named[0]].n_vars), layer)
    holders = [*parts.values(), data]
    for holder in holders:
        if name in holder.obsm:
            return Guides.in_obsm(holder, str(name), layer)
    for adata in parts.values():
        is_guide = has_feature_type(adata.var, GUIDES if name is None else f"^{re.escape(name)}$")
        if is_guide.any():
            return Guides.in_columns(adata, np.flatnonzero(is_guide), layer)
    options = [*filter(None, parts), *(key for holder in holders for key in holder.obsm)]
    raise KeyError(
        f"No guides were found for guides={name!r}. Name a modality, an entry of `obsm`, or a value of "
        f"`var['feature_types']`. {suggestion(name, options)}"
    )
