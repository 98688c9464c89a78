"""Operations on a block of rows that work alike whether it is dense or sparse."""

from typing import TypeAlias

import numpy as np
from scipy import sparse

from sc_cirrl._utils._messages import listing

Block: TypeAlias = np.ndarray | sparse.csr_array


def dense(block: Block) -> np.ndarray:
    return block if isinstance(block, np.ndarray) else block.toarray()


def stored_values(block: Block) -> np.ndarray:
    return block if isinstance(block, np.ndarray) else block.data


def take_columns(block: Block, columns: np.ndarray) -> Block:
    """A copy of some columns, in row-major order whatever the storage, so that sums round alike."""
    if isinstance(block, np.ndarray):
        return block.take(columns, axis=1)
    position = np.full(block.shape[1], -1, block.indices.dtype)
    position[columns] = np.arange(len(columns))
    if (position >= 0).sum() < len(columns):
        return block[:, columns]
    # Where no column is repeated, a lookup takes half the time of scipy's indexing.
    moved = position.take(block.indices)
    kept = np.flatnonzero(moved >= 0)
    pointers = np.searchsorted(kept, block.indptr).astype(block.indptr.dtype)
    return sparse.csr_array((block.data.take(kept), moved.take(kept), pointers), (block.shape[0], len(columns)))


def stack(blocks: list[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    if all(isinstance(block, np.ndarray) for block in blocks):
        return np.vstack(blocks)
    return sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")


def as_float32(block: Block) -> Block:
    with np.errstate(over="ignore"):  # too large for float32 becomes inf, which is refused by name
        values = stored_values(block).astype(np.float32, copy=False)
    return (
        values
        if isinstance(block, np.ndarray)
        else sparse.csr_array((values, block.indices, block.indptr), block.shape)
    )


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
