"""Uniform access to an AnnData, lazy or not, or to one modality of a MuData."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._data._matrix import Matrix
from sc_cirrl._utils._messages import listing, suggestion


def as_list(value: Any) -> list:
    """No value, one value or several, as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def column(frame: Any, key: str) -> pd.Series:
    """A column of a data frame or of anndata's lazy stand-in for one."""
    return frame[key] if isinstance(frame, pd.DataFrame) else frame[[key]].to_memory()[key]


def modalities(data: Any) -> Mapping[str, AnnData]:
    """The AnnData objects of a MuData, or an AnnData as the only one."""
    if isinstance(data, AnnData):
        return {"": data}
    if not isinstance(getattr(data, "mod", None), Mapping):
        raise TypeError(f"Expected an AnnData or a MuData, not {type(data).__name__}.")
    return data.mod


@dataclass(frozen=True)
class Screen:
    """The AnnData that holds the predictors, and the MuData around it if there is one."""

    adata: AnnData
    mdata: Any = None

    @classmethod
    def of(cls, data: Any, modality: str | None = None) -> "Screen":
        if isinstance(data, AnnData):
            return cls(data)
        usual = [name for name in modalities(data) if name.casefold() in ("rna", "gex") or len(data.mod) == 1]
        name = modality or next(iter(usual), None)
        if name not in data.mod:
            raise KeyError(f"Name the modality that holds the predictors with `modality=`: {listing(data.mod)}.")
        return cls(data.mod[name], data)

    @property
    def other_modalities(self) -> dict[str, AnnData]:
        return {} if self.mdata is None else {k: mod for k, mod in self.mdata.mod.items() if mod is not self.adata}

    @property
    def obs_keys(self) -> list[str]:
        return [*self.adata.obs.columns, *(() if self.mdata is None else self.mdata.obs.columns)]

    def obs(self, key: str, argument: str) -> pd.Series:
        """A column of `obs`, which the user named in `argument`."""
        if key in self.adata.obs.columns:
            return column(self.adata.obs, key)
        if key in self.obs_keys:
            return self.align(self.mdata.obs[key])
        raise KeyError(f"{argument}={key!r} is not a column of `obs`. {suggestion(key, self.obs_keys)}")

    def var(self, key: str, argument: str) -> pd.Series:
        if key not in self.adata.var.columns:
            raise KeyError(f"{argument}={key!r} is not a column of `var`. {suggestion(key, self.adata.var.columns)}")
        return column(self.adata.var, key)

    def align(self, values: pd.Series) -> pd.Series:
        """Put values from elsewhere in the MuData in this modality's cell order."""
        if values.index.equals(self.adata.obs_names):
            return values
        if not values.index.is_unique:
            raise ValueError("The modalities hold different cells under repeated names, so they cannot be matched.")
        return values.reindex(self.adata.obs_names)

    def gene_names(self, gene_symbols: str | None = None) -> np.ndarray:
        """The index of `var`, or the symbols in one of its columns, with the index where a symbol is missing."""
        names = np.asarray(self.adata.var_names, dtype=object)
        if gene_symbols is not None:
            symbols = self.var(gene_symbols, "gene_symbols")
            names = np.where(symbols.isna(), names, symbols.to_numpy(dtype=object))
        return names.astype(str).astype(object)

    def expression(self, layer: str | None) -> Matrix:
        if layer is None:
            return Matrix.of(self.adata.X, "`X`")
        if layer not in self.adata.layers:
            options = filter(None, self.adata.layers)
            raise KeyError(f"layer={layer!r} is not in `layers`; `layer=None` reads `X`. {suggestion(layer, options)}")
        return Matrix.of(self.adata.layers[layer], f"Layer {layer!r}")

    def embedding(self, key: str) -> tuple[Matrix, np.ndarray]:
        """An entry of `obsm`, and the names of its columns."""
        if key not in self.adata.obsm:
            raise KeyError(f"obsm={key!r} is not in `obsm`. {suggestion(key, self.adata.obsm)}")
        array = self.adata.obsm[key]
        if hasattr(array, "columns") and not isinstance(array, pd.DataFrame):
            array = array.to_memory()
        matrix = Matrix.of(array, f"obsm[{key!r}]")
        names = getattr(array, "columns", range(matrix.n_columns))
        return matrix, np.array([str(name) for name in names], dtype=object)


def copy_of(data: Any) -> Any:
    if data.isbacked:
        raise ValueError("A backed AnnData cannot be copied. Leave `copy=False`: the file is not changed.")
    return data.copy()
