"""A block of rows, dense or sparse, and what is known of its cells without reading it."""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
from scipy import sparse

from sc_cirrl._utils._messages import listing

Block: TypeAlias = np.ndarray | sparse.csr_array


def evenly_spaced(n: int, size: int) -> np.ndarray:
    """At most `size` of the positions below `n`."""
    return np.arange(min(n, size)) * n // max(min(n, size), 1)


@dataclass(frozen=True)
class Annotations:
    """Arrays with an entry for each of some cells. A slice of them travels with each block of the matrix."""

    #: The cells' positions in the screen, sorted.
    rows: np.ndarray
    #: From `depth_key`, or NaN.
    depth: np.ndarray
    batch: np.ndarray
    is_selected: np.ndarray
    #: (cells, responses): those responses that are not read from the block.
    values: np.ndarray
    #: (cells, responses): see `Chunk`.
    background: np.ndarray | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, some: np.ndarray | slice) -> Self:
        return replace(self, **{name: values[some] for name, values in vars(self).items() if values is not None})

    def at_most(self, size: int) -> Self:
        return self if len(self) <= size else self[evenly_spaced(len(self), size)]


def csr(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, n_columns: int) -> sparse.csr_array:
    """A block on these very arrays. scipy's constructor would copy a slice of a larger one."""
    index_type = np.int64 if indices.itemsize > 4 or len(indices) >= 2**31 else np.int32
    block = sparse.csr_array((len(indptr) - 1, n_columns), dtype=data.dtype)
    block.data, block.indices = data, indices.astype(index_type, copy=False)
    block.indptr = indptr.astype(index_type, copy=False)
    return block


def dense(block: Block) -> np.ndarray:
    return block if isinstance(block, np.ndarray) else block.toarray()


def stored_values(block: Block) -> np.ndarray:
    return block if isinstance(block, np.ndarray) else block.data


def as_float32(block: Block) -> Block:
    if block.dtype == np.float32:
        return block
    with np.errstate(over="ignore"):  # too large for float32 becomes inf, which is refused by name
        values = stored_values(block).astype(np.float32)
    return values if isinstance(block, np.ndarray) else csr(values, block.indices, block.indptr, block.shape[1])


def take_columns(block: Block, columns: np.ndarray, *, may_pad: bool = False) -> Block:
    """Some distinct columns, with values that the caller may write to. Dense ones are row-major, to round alike.

    With `may_pad`, a sparse result may have zeros in place of the other entries, which is quicker than dropping a few.
    """
    if isinstance(block, np.ndarray):
        return block.take(columns, axis=1)
    if np.array_equal(columns, np.arange(block.shape[1])):
        return csr(block.data.copy(), block.indices, block.indptr, len(columns))
    position = (-1 - np.arange(block.shape[1]) % max(len(columns), 1)).astype(block.indices.dtype)
    position[columns] = np.arange(len(columns))
    moved = position.take(block.indices)  # half the time of scipy's indexing
    is_kept = moved >= 0
    if may_pad and 3 * np.count_nonzero(is_kept) > len(moved):
        data = (block.data.view(np.uint32) * is_kept).view(np.float32)  # as bits, so that a NaN becomes 0 too
        return csr(data, np.maximum(moved, ~moved, out=moved), block.indptr.copy(), len(columns))
    kept = np.flatnonzero(is_kept)
    return csr(block.data.take(kept), moved.take(kept), np.searchsorted(kept, block.indptr), len(columns))


def stack(blocks: list[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    if all(isinstance(block, np.ndarray) for block in blocks):
        return np.vstack(blocks)
    return sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")


def scale_rows(block: Block, factor: np.ndarray) -> None:
    """Multiply each row by its factor, in place."""
    values, factor = stored_values(block), factor.astype(block.dtype)
    values *= factor[:, None] if isinstance(block, np.ndarray) else np.repeat(factor, np.diff(block.indptr))


def row_totals(block: Block, columns: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """Sum some columns. In float64, the order of the terms no longer shows in a float32 result."""
    is_wanted: np.ndarray = np.zeros(block.shape[1], dtype)
    is_wanted[columns] = 1
    with np.errstate(over="ignore", invalid="ignore"):
        if isinstance(block, np.ndarray):
            totals = np.einsum("ij,j->i", block, is_wanted)
        else:
            totals = block.sum(axis=1) if is_wanted.all() and block.dtype == dtype else block @ is_wanted
        if not np.isfinite(totals).all():  # perhaps from a NaN in a column that is not wanted
            return take_columns(block, columns) @ np.ones(len(columns))
    return totals.astype(float)


def column_squares(block: Block) -> np.ndarray:
    if isinstance(block, np.ndarray):
        return np.einsum("ij,ij->j", block, block).astype(float)
    squares = csr(np.square(block.data), block.indices, block.indptr, block.shape[1])
    return (np.ones(block.shape[0], np.float32) @ squares).astype(float)


def refuse_values(block: Block, names: np.ndarray, *, negative: bool = False) -> None:
    """Refuse NaN and infinite values, and negative ones if asked, naming the columns."""
    values = stored_values(block)
    low, high = values.min(initial=0), values.max(initial=0)
    if not (np.isfinite(low) and np.isfinite(high)):
        fault, is_bad = "NaN or infinite values", ~np.isfinite(values)
    elif negative and low < 0:
        fault, is_bad = "negative values, which cannot be logged", values < 0
    else:
        return
    columns = np.flatnonzero(is_bad.any(0)) if isinstance(block, np.ndarray) else np.unique(block.indices[is_bad])
    raise ValueError(f"The genes {listing(names[columns])} have {fault}. Mend them, or `exclude=` them.")
