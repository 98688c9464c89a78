"""The columns of a matrix by name, and which of them may be predictors."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data._screen import NOT_GENES, Screen, column, flags
from sc_cirrl._data._storage._matrix import Matrix
from sc_cirrl._utils._messages import listing, logger, suggestion


def _text(names: Iterable) -> np.ndarray:
    return np.array([str(name) for name in names], dtype=object)


def has_feature_type(var: Any, pattern: str) -> np.ndarray:
    """Mark the columns whose type, as Cell Ranger records it, matches a regular expression."""
    matches = np.zeros(len(var.index), bool)
    for key in {"feature_types", "feature_type"}.intersection(var.columns):
        matches |= column(var, key).astype(str).str.contains(pattern, case=False, na=False).to_numpy(bool)
    return matches


@dataclass(frozen=True)
class Columns:
    """The names of a matrix's columns."""

    ids: np.ndarray
    #: From `gene_symbols`, or the ids again.
    symbols: np.ndarray
    #: False for guides, antibodies and the like.
    is_gene: np.ndarray

    @classmethod
    def named(cls, names: Iterable) -> "Columns":
        return cls(ids := _text(names), ids, np.ones(len(ids), bool))

    @classmethod
    def of(cls, var: Any, gene_symbols: str | None = None) -> "Columns":
        ids = symbols = _text(np.asarray(var.index))
        if gene_symbols is not None and gene_symbols in var.columns:
            given = column(var, gene_symbols)
            symbols = _text(np.where(given.isna(), ids, given.to_numpy(dtype=object)))
        is_gene = ~has_feature_type(var, NOT_GENES)
        # A matrix of antibodies alone was chosen on purpose.
        return cls(ids, symbols, is_gene if is_gene.any() else ~is_gene)

    @cached_property
    def _indexes(self) -> tuple[pd.Index, pd.Index]:
        return pd.Index(self.ids, dtype=object), pd.Index(self.symbols, dtype=object)

    def called(self, name: str) -> list[int]:
        """The columns that have this id or symbol."""
        return sorted({int(j) for index in self._indexes if name in index for j in index.get_indexer_for([name])})

    def among(self, names: Iterable[str]) -> np.ndarray:
        wanted = list(names)
        return self._indexes[0].isin(wanted) | self._indexes[1].isin(wanted)

    def lacking(self, names: Iterable[str]) -> list[str]:
        return sorted(set(names).difference(self.ids, self.symbols))


@dataclass(frozen=True)
class Source:
    """A matrix with named columns."""

    matrix: Matrix
    columns: Columns
    #: Which of the screen's matrices it is.
    name: str

    @classmethod
    def genes(cls, screen: Screen, layer: str | None, gene_symbols: str | None, *, raw: bool = False) -> "Source":
        """`X`, a layer or `raw.X`."""
        if raw:
            return cls(Matrix.of(screen.adata.raw.X, "`raw.X`"), Columns.of(screen.adata.raw.var, gene_symbols), "raw")
        return cls(screen.expression(layer), Columns.of(screen.adata.var, gene_symbols), f"layers/{layer}")

    @classmethod
    def embedding(cls, screen: Screen, key: str) -> "Source":
        matrix, names = screen.embedding(key)
        return cls(matrix, Columns.named(names), f"obsm/{key}")

    def on(self, client: Any) -> "Source":
        return replace(self, matrix=self.matrix.on(client))


def wanted_genes(screen: Screen, mask_var: Any) -> np.ndarray | list[str]:
    """Read `mask_var` as a mask over `var`, or as the names that it lists."""
    names = screen.adata.var_names
    if mask_var is ...:
        mask_var = "highly_variable" if "highly_variable" in screen.adata.var.columns else None
        if mask_var:
            logger.info("Predictors come from var['highly_variable']; `mask_var=None` allows every gene.")
    if mask_var is None:
        return np.ones(len(names), bool)
    if isinstance(mask_var, str):
        return flags(screen.var(mask_var, "mask_var").set_axis(names), names, "mask_var")
    values = mask_var if isinstance(mask_var, pd.Series) else pd.Series(list(mask_var), dtype=object)
    if pd.api.types.infer_dtype(values) != "boolean":
        return [str(name) for name in values]
    if values is not mask_var:
        if len(values) != len(names):
            raise ValueError(f"`mask_var` has {len(values)} entries for {len(names)} genes.")
        values = values.set_axis(names)
    return flags(values, names, "mask_var")


def named_columns(columns: Columns, names: list[str], argument: str) -> np.ndarray:
    if missing := columns.lacking(names):
        near = suggestion(missing[0], columns.symbols)
        raise KeyError(f"`{argument}` names genes that the data do not have: {listing(missing)}. {near}")
    return columns.among(names)


def other_genes(columns: Columns, responses: list[int]) -> np.ndarray:
    """Mark the genes that can be found again in new data, less the responses and whatever shares a name with one."""
    return columns.is_gene & ~columns.among(columns.symbols[responses]) & ~pd.Index(columns.ids).duplicated(keep=False)


def candidate_columns(columns: Columns, mask: np.ndarray, exclude: list[str], responses: list[int]) -> np.ndarray:
    """The possible predictors."""
    mask = mask & ~named_columns(columns, exclude, "exclude")
    if (repeated := mask & pd.Index(columns.ids).duplicated(keep=False)).any():
        logger.info(
            f"Left out genes whose names repeat, as new data could not be aligned: {listing(columns.ids[repeated])}."
        )
    if (not_genes := mask & ~columns.is_gene).any():
        logger.info(f"{not_genes.sum():,} columns that are not gene expression are neither predictors nor depth.")
    if not (allowed := mask & other_genes(columns, responses)).any():
        raise ValueError("No predictors are left once the response, `exclude` and `mask_var` are applied.")
    return np.flatnonzero(allowed)


def locate(ids: np.ndarray, symbols: np.ndarray, columns: Columns) -> np.ndarray:
    """Each gene's column in new data, or −1, by whichever pairing of ids and symbols finds the most."""
    attempts = [(pd.Index(a), pd.Index(b)) for a in (ids, symbols) for b in (columns.ids, columns.symbols)]
    wanted, present = max(attempts, key=lambda attempt: attempt[0].unique().isin(attempt[1]).sum())
    # A name that repeats on either side could be any of its columns, so it counts as missing.
    single = np.flatnonzero(~present.duplicated(keep=False))
    return np.where(wanted.duplicated(keep=False), -1, np.append(single, -1)[present[single].get_indexer(wanted)])
