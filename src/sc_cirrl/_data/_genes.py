"""A matrix with named columns, and a first look at its values."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data._blocks import Annotations, Block, dense, evenly_spaced
from sc_cirrl._data._files import in_memory
from sc_cirrl._data._matrix import Matrix
from sc_cirrl._data._scales import UNKNOWN, Record, Scale, constant_total, identify, near_whole
from sc_cirrl._data._screen import NOT_GENES, Screen, column

#: The columns of `var` that may hold other names of a gene.
_NAMING = re.compile(r"(^|[_. ])(ids?|names?|symbols?)$|ensembl|^genes?$", re.IGNORECASE)
#: A gene with more of the counts than this would move every other gene's rate, if it counted towards the depth.
_ABUNDANT = 0.05
#: A file is surveyed in this many runs of cells, so that little of it is read.
_N_RUNS = 16


def _text(names: Iterable) -> np.ndarray:
    return np.array([str(name) for name in np.asarray(names, dtype=object)], dtype=object)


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
    var: pd.DataFrame

    @classmethod
    def named(cls, names: Iterable) -> "Columns":
        return cls.of(pd.DataFrame(index=pd.Index(list(names), dtype=object)))

    @classmethod
    def of(cls, var: Any, gene_symbols: str | None = None) -> "Columns":
        var = in_memory(var)
        ids = symbols = _text(var.index)
        if gene_symbols is not None and gene_symbols in var.columns:
            given = var[gene_symbols]
            symbols = _text(np.where(given.isna(), ids, given.to_numpy(dtype=object)))
        is_gene = ~has_feature_type(var, NOT_GENES)
        # A matrix of antibodies alone was chosen on purpose.
        return cls(ids, symbols, is_gene if is_gene.any() else ~is_gene, var)

    @cached_property
    def _indexes(self) -> tuple[pd.Index, pd.Index]:
        return pd.Index(self.ids, dtype=object), pd.Index(self.symbols, dtype=object)

    @cached_property
    def _all_names(self) -> np.ndarray:
        named = (self.var[key] for key in self.var.columns if _NAMING.search(str(key)))
        others = [names for names in named if 2 * names.nunique() > len(names)]
        return np.column_stack([self.ids, self.symbols, *(_text(names.astype(object).fillna("")) for names in others)])

    def aliases(self, columns: Iterable[int]) -> np.ndarray:
        """Every name that `var` has for each of these columns, with tabs between."""
        return np.array(["\t".join(dict.fromkeys(self._all_names[j])) for j in columns], dtype=object)

    @cached_property
    def is_repeated(self) -> np.ndarray:
        """Marks the columns that could not be found again in new data."""
        return self._indexes[0].duplicated(keep=False)

    def called(self, name: str) -> list[int]:
        """The columns that have this id or symbol."""
        places = (index.get_loc(name) for index in self._indexes if name in index)
        return sorted({int(j) for place in places for j in np.atleast_1d(np.arange(len(self.ids))[place])})

    def among(self, names: Iterable[str]) -> np.ndarray:
        wanted = list(names)
        return self._indexes[0].isin(wanted) | self._indexes[1].isin(wanted)

    def lacking(self, names: Iterable[str]) -> list[str]:
        return sorted(set(names).difference(self.ids, self.symbols))

    def locate(self, ids: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        """Each gene's column, or −1, by whichever pairing of ids and symbols finds the most."""
        attempts = [(pd.Index(names, dtype=object), index) for names in (ids, symbols) for index in self._indexes]
        wanted, present = max(attempts, key=lambda attempt: attempt[0].unique().isin(attempt[1]).sum())
        # A name that repeats on either side could be any of its columns, so it counts as missing.
        single = np.flatnonzero(~present.duplicated(keep=False))
        return np.where(wanted.duplicated(keep=False), -1, np.append(single, -1)[present[single].get_indexer(wanted)])


def _record(uns: Mapping, var: pd.DataFrame, genes: np.ndarray) -> Record:
    log = UNKNOWN
    if isinstance(entry := uns.get("log1p"), Mapping):
        log = Scale("log", 1.0 if entry.get("base") is None else float(np.log(entry["base"])))
    if not {"mean", "std"}.issubset(var.columns):
        return Record(log)
    mean, std = (pd.to_numeric(var[key], errors="coerce").to_numpy(float)[genes] for key in ("mean", "std"))
    return Record(log, mean, np.where(std > 0, std, 1))


@dataclass(frozen=True)
class Source:
    """One of a screen's matrices."""

    name: str
    matrix: Matrix
    columns: Columns
    #: An embedding has none, since its columns are not genes.
    record: Record | None

    @classmethod
    def genes(cls, screen: Screen, layer: str | None, gene_symbols: str | None, *, raw: bool = False) -> "Source":
        """`X`, a layer or `raw.X`."""
        name, matrix = ("raw", screen.raw()) if raw else (f"layers/{layer}", screen.expression(layer))
        columns = Columns.of(screen.adata.raw.var if raw else screen.adata.var, gene_symbols)
        return cls(name, matrix, columns, _record(screen.adata.uns, columns.var, columns.is_gene))

    @classmethod
    def embedding(cls, screen: Screen, key: str) -> "Source":
        matrix, names = screen.embedding(key)
        return cls(f"obsm/{key}", matrix, Columns.named(names), None)

    @property
    def survey_size(self) -> int:
        return int(np.clip(2**23 // self.matrix.n_columns, 400, 2000))

    def genes_but(self, responses: np.ndarray) -> np.ndarray:
        """The columns that are genes, have a name of their own and are not responses."""
        is_gene = self.columns.is_gene & ~self.columns.is_repeated & (self.record is not None)
        return np.flatnonzero(is_gene & ~self.columns.among(self.columns.symbols[responses]))

    def survey(self, cells: Annotations) -> "Survey":
        """Look at a few of these cells, spread over them all."""
        size = self.survey_size
        if self.matrix.in_memory or len(cells) <= 4 * size:
            return Survey.of(self, cells.at_most(size), cells.depth)
        starts = np.linspace(0, len(cells) - size // _N_RUNS, _N_RUNS).astype(int)
        return Survey.of(self, cells[np.unique(starts[:, None] + np.arange(size // _N_RUNS))], cells.depth)


@dataclass(frozen=True)
class Survey:
    """A few cells with all their columns, and what those tell of the values."""

    columns: Columns
    cells: Annotations
    block: Block
    #: The block, dense and with zeros for what is not finite; and the same with its scale undone.
    values: np.ndarray
    linear: np.ndarray
    #: It has an entry for every column.
    scale: Scale
    #: `depth_key` in all the cells that these stand for.
    given_depth: np.ndarray

    @classmethod
    def of(cls, source: Source, cells: Annotations, given_depth: np.ndarray) -> "Survey":
        block, is_gene, scale = source.matrix.read(cells), source.columns.is_gene, UNKNOWN
        values = dense(block)
        values = values if np.isfinite(values.sum()) else np.nan_to_num(values, posinf=0, neginf=0)
        if source.record is not None:
            scale = identify(values if is_gene.all() else values[:, is_gene], source.record)
            scale = scale[np.maximum(np.cumsum(is_gene) - 1, 0)]
        return cls(source.columns, cells, block, values, scale.linear(values), scale, given_depth)

    @cached_property
    def _genes(self) -> np.ndarray:
        return self.linear[evenly_spaced(len(self.linear), 400)][:, self.columns.is_gene]

    @cached_property
    def mean(self) -> np.ndarray:
        return self.linear.mean(axis=0, dtype=float)

    @cached_property
    def total(self) -> float | None:
        """The sum of a cell's genes, if all cells were normalised to one."""
        return None if self.scale.curve in ("counts", "unknown") else constant_total(self._genes)

    @cached_property
    def is_normalised(self) -> bool:
        """Whether cells were divided by their depth, so that the linear values are no longer whole numbers."""
        if self.scale.curve == "counts" or not len(positive := self._genes[self._genes > 0]):
            return False
        return near_whole(positive[positive <= max(np.median(positive), 10)], 0.03) < 0.7

    @cached_property
    def is_sequencing(self) -> bool:
        """Whether the values come from counts low enough for their sampling to show."""
        return bool(np.mean(self._genes == 0) > 0.1 and self._genes.min() >= 0)

    @property
    def has_depth(self) -> bool:
        """False for a few markers that are hardly ever zero, as in flow cytometry: their sum is no cell's depth."""
        return bool(self.columns.is_gene.sum() >= 50 or np.mean(self._genes == 0) > 0.05)

    def without_abundant(self, genes: np.ndarray) -> np.ndarray:
        """Those of the genes that make up the depth. A narrow panel keeps at least its lower half."""
        mean = self.mean[genes]
        return genes[mean <= max(_ABUNDANT * mean.sum(), np.quantile(mean, 0.5, method="higher"))]
