"""Finding a screen's guide calls: in a modality, in `obsm`, among the columns of `X`, or in Cell Ranger's table."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._data import GUIDES, Matrix, Screen, column, has_feature_type, incidence, modalities, spell
from sc_cirrl._utils._messages import listing, suggestion


@dataclass(frozen=True)
class Guides:
    """Which guides each cell carries."""

    cell_names: pd.Index
    names: pd.Index
    #: (cells, guides), boolean.
    calls: sparse.csr_array
    #: A table that may have the guides' targets, and each guide's row in it or −1.
    var: Any
    rows: np.ndarray

    @classmethod
    def in_matrix(cls, cell_names: pd.Index, matrix: Matrix, var: Any, columns: np.ndarray) -> "Guides":
        blocks = []
        for block in matrix.blocks():
            calls = sparse.csr_array(block if len(columns) == block.shape[1] else block[:, columns])
            if len(others := calls.data[(calls.data != 0) & (calls.data != 1)]):
                raise ValueError(
                    f"The guide matrix holds values such as {others[0]:g}, where calls are 0 or 1. Name the calls with "
                    "`layer=`. Cell Ranger's guide columns are UMI counts, and its calls are in a table: pass "
                    "guides='crispr_analysis/protospacer_calls_per_cell.csv'. Or use `pertpy.pp.GuideAssignment`."
                )
            blocks.append(calls != 0)
        return cls(cell_names, pd.Index(np.asarray(var.index)[columns]), sparse.vstack(blocks, "csr"), var, columns)

    @classmethod
    def in_table(cls, data: Any, path: Path) -> "Guides":
        """Cell Ranger's `protospacer_calls_per_cell.csv`, whose guides are columns of the matrix too."""
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        if lacking := sorted({"cell_barcode", "feature_call"}.difference(table.columns)):
            raise ValueError(f"{path} lacks the columns {listing(lacking)} of a protospacer_calls_per_cell.csv.")
        table = table[~table["feature_call"].isin(["", "None"])]
        called = table.set_index("cell_barcode")["feature_call"].str.split("|").explode()
        cells = data.obs_names.get_indexer(called.index) if data.obs_names.is_unique else np.full(len(called), -1)
        if not (cells >= 0).any():
            raise ValueError(
                f"The barcodes in {path}, such as {listing(called.index, 2)}, must each be one of `obs_names`, such "
                f"as {listing(data.obs_names, 2)}. Label each run before joining them."
            )
        codes, names = pd.factorize(called[cells >= 0])
        calls = incidence(cells[cells >= 0], codes, (data.n_obs, len(names)))
        var = max((adata.var for adata in modalities(data).values()), key=lambda var: names.isin(var.index).sum())
        row = dict(zip(np.asarray(var.index), range(len(var.index)), strict=True))
        return cls(data.obs_names, names, calls, var, np.array([row.get(name, -1) for name in names]))

    def targets(self, target_key: Any) -> pd.DataFrame:
        """A row for each `guide` and each of its targets, with the guide's `position`. Without any, it has "nan"."""
        table = pd.DataFrame({"guide": self.names.astype(object), "position": np.arange(len(self.names))})
        if target_key is None:
            table["target"] = table["guide"]
        elif not isinstance(target_key, str):
            given = pd.Series(target_key, dtype=object).explode()
            table = table.join(given.set_axis(given.index.astype(object)).rename("target"), on="guide")
        elif target_key in self.var.columns:
            table["target"] = np.append(column(self.var, target_key).to_numpy(object), np.nan)[self.rows]
        else:
            raise KeyError(
                f"target_key={target_key!r} is not a column of the guides' `var`; a dict from guides to targets also "
                f"serves. {suggestion(target_key, self.var.columns)}"
            )
        return table.assign(target=table["target"].map(spell).astype(object))


def find_guides(data: Any, name: str | Path | None, layer: str | None) -> Guides:
    """The calls in the modality, `obsm` entry or file of this name. Without a name, in what is marked as guides."""
    parts = modalities(data)
    holder = next((holder for holder in (*parts.values(), data) if name in holder.obsm), None)
    is_file = isinstance(name, Path) or str(name).endswith((".csv", ".csv.gz"))
    named = [key for key in parts if key == name or (name is None and re.search(GUIDES, key, re.IGNORECASE))]
    if len(named) > 1:
        raise ValueError(f"Several modalities could hold the guides: {listing(named)}. Name one with `guides=`.")
    if layer is not None and not named and (is_file or holder is not None):
        raise ValueError(f"{str(name)!r} has no layers. Leave out `layer=`.")
    if is_file:
        return Guides.in_table(data, Path(str(name)))
    if holder is not None and not named:
        matrix, names = Screen(holder).embedding(str(name))
        return Guides.in_matrix(holder.obs_names, matrix, pd.DataFrame(index=names), np.arange(len(names)))
    for adata in [parts[named[0]]] if named else parts.values():
        is_guide = has_feature_type(adata.var, GUIDES if name is None else f"^{re.escape(str(name))}$") | bool(named)
        if is_guide.any():
            return Guides.in_matrix(
                adata.obs_names, Screen(adata).expression(layer), adata.var, np.flatnonzero(is_guide)
            )
    options = [*filter(None, parts), *(key for holder in (*parts.values(), data) for key in holder.obsm)]
    raise KeyError(
        f"No guides were found for guides={name!r}. Name a modality, an entry of `obsm`, a value of "
        f"`var['feature_types']` or Cell Ranger's protospacer_calls_per_cell.csv. {suggestion(name, options)}"
    )
