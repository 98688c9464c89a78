"""Uniform access to an AnnData, lazy or not, or to one modality of a MuData."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._data._files import in_memory
from sc_cirrl._data._matrix import Matrix
from sc_cirrl._utils._messages import listing, suggestion

#: How feature types and modalities are called.
GUIDES = "guide|crispr|grna|gdo"
NOT_GENES = GUIDES + "|antibod|multiplex|antigen|custom|peak|atac|^adt$|^hto$|^prot(?:eins?)?$"
_EXPRESSION = "rna|gex|genes?|(gene.?)?expression"

Table = TypeVar("Table", pd.Series, pd.DataFrame)


def as_list(value: Any) -> list:
    """No value, one value or several, as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def column(frame: Any, key: str) -> pd.Series:
    """A column of a data frame or of anndata's lazy stand-in for one."""
    return frame[key] if isinstance(frame, pd.DataFrame) else in_memory(frame[[key]])[key]


def modalities(data: Any) -> Mapping[str, AnnData]:
    """The AnnData objects of a MuData, or an AnnData as the only one."""
    if isinstance(data, AnnData):
        return {"": data}
    if not isinstance(getattr(data, "mod", None), Mapping):
        raise TypeError(f"Expected an AnnData or a MuData, not {type(data).__name__}.")
    return data.mod


def _expression_modality(names: list[str]) -> str | None:
    """The modality with a usual name for gene expression, or else the only one that is not plainly something else."""
    usual = [name for name in names if re.fullmatch(_EXPRESSION, name, re.IGNORECASE)]
    possible = [name for name in names if not re.search(NOT_GENES, name, re.IGNORECASE)]
    return next((found[0] for found in (usual[:1], possible, names) if len(found) == 1), None)


@dataclass(frozen=True)
class Screen:
    """The AnnData that holds the predictors, and the MuData around it if there is one."""

    adata: AnnData
    mdata: Any = None

    @classmethod
    def of(cls, data: Any, modality: str | None = None) -> "Screen":
        if isinstance(data, AnnData):
            if modality is not None:
                raise ValueError(f"modality={modality!r} would have no effect: this is an AnnData, not a MuData.")
            return cls(data)
        name = modality or _expression_modality(list(modalities(data)))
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

    def align(self, values: Table) -> Table:
        """Put values from elsewhere in the MuData in this modality's cell order."""
        if values.index.equals(self.adata.obs_names):
            return values
        if not values.index.is_unique:
            raise ValueError("The modalities hold different cells under repeated names, so they cannot be matched.")
        return values.reindex(self.adata.obs_names)

    def expression(self, layer: str | None) -> Matrix:
        if layer is None:
            return Matrix.of(self.adata.X, "`X`")
        if layer not in self.adata.layers:
            options = filter(None, self.adata.layers)
            raise KeyError(f"layer={layer!r} is not in `layers`; `layer=None` reads `X`. {suggestion(layer, options)}")
        return Matrix.of(self.adata.layers[layer], f"Layer {layer!r}")

    def raw(self) -> Matrix:
        return Matrix.of(self.adata.raw.X, "`raw.X`")

    def embedding(self, key: str) -> tuple[Matrix, np.ndarray]:
        """An entry of `obsm`, and the names of its columns."""
        if key not in self.adata.obsm:
            raise KeyError(f"obsm={key!r} is not in `obsm`. {suggestion(key, self.adata.obsm)}")
        array = self.adata.obsm[key]
        if hasattr(array, "columns"):
            array = in_memory(array)
        matrix = Matrix.of(array, f"obsm[{key!r}]")
        names = getattr(array, "columns", range(matrix.n_columns))
        return matrix, np.array([str(name) for name in names], dtype=object)


def copy_of(data: Any) -> Any:
    if data.isbacked:
        raise ValueError("A backed AnnData cannot be copied. Leave `copy=False`: the file is not changed.")
    return data.copy()


def flags(values: pd.Series, names: pd.Index, argument: str) -> np.ndarray:
    """A boolean Series in the order of `names`, matched by its index. Missing values are false."""
    if not values.index.equals(names):
        if not values.index.is_unique or not names.isin(values.index).all():
            raise ValueError(
                f"`{argument}` is matched by its index, which must have each name once, such as {listing(names, 3)}. "
                "Pass `.to_numpy()` to match by position."
            )
        values = values.reindex(names)
    if values.dtype != bool and not values.astype(object).dropna().isin([True, False]).all():
        raise ValueError(
            f"{'The values' if values.name is None else repr(values.name)} must be boolean to serve as `{argument}`."
        )
    return values.to_numpy() if values.dtype == bool else values.astype(object).isin([True]).to_numpy()


def cell_mask(screen: Screen, mask: Any, argument: str) -> np.ndarray:
    """Read a mask of cells: a column of `obs`, a boolean Series or array, or `None` for all."""
    names = screen.adata.obs_names
    if mask is None:
        return np.ones(len(names), bool)
    if isinstance(mask, str):
        mask = screen.obs(mask, argument).set_axis(names)
    if not isinstance(mask, pd.Series):
        if np.shape(mask) != (len(names),):
            raise ValueError(f"`{argument}` has shape {np.shape(mask)}, for {len(names):,} cells.")
        mask = pd.Series(np.asarray(mask), names)
    return flags(mask, names, argument)
