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


def take_columns(block: Block, columns: np.ndarray) -> Block:
    """Some distinct columns, with values that the caller may write to. Dense ones are row-major, to round alike."""
    if isinstance(block, np.ndarray):
        return block.take(columns, axis=1)
    if np.array_equal(columns, np.arange(block.shape[1])):
        return csr(block.data.copy(), block.indices, block.indptr, len(columns))
    position = np.full(block.shape[1], -1, block.indices.dtype)
    position[columns] = np.arange(len(columns))
    moved = position.take(block.indices)  # half the time of scipy's indexing
    kept = np.flatnonzero(moved >= 0)
    return csr(block.data.take(kept), moved.take(kept), np.searchsorted(kept, block.indptr), len(columns))


def dense_with_totals(
    block: sparse.csr_array, columns: np.ndarray, counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Some columns, dense, and the float32 sum of the columns `counted`, in half the time that each takes alone.

    Every other column is added to one of some spare ones, which are several so that no addition waits for the last.
    """
    n, n_spare = len(columns), 8
    position = (n + n_spare + np.arange(block.shape[1]) % n_spare).astype(block.indices.dtype)
    position[counted] -= n_spare
    position[columns] = np.arange(n)
    wide = csr(block.data, position.take(block.indices), block.indptr, n + 2 * n_spare).toarray()
    is_counted = np.zeros(n + n_spare, np.float32)
    is_counted[position[counted]] = 1
    with np.errstate(over="ignore", invalid="ignore"):
        return wide[:, :n].copy(), (wide[:, : n + n_spare] @ is_counted).astype(float)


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


def row_totals(block: Block, columns: np.ndarray) -> np.ndarray:
    """Sum some columns in float64, where the order of the terms no longer shows in a float32 result."""
    is_wanted = np.zeros(block.shape[1])
    is_wanted[columns] = 1
    with np.errstate(over="ignore", invalid="ignore"):
        totals = np.einsum("ij,j->i", block, is_wanted) if isinstance(block, np.ndarray) else block @ is_wanted
        # A NaN in a column that is not wanted spoils the quick way.
        return totals if np.isfinite(totals).all() else take_columns(block, columns).astype(float).sum(axis=1)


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
