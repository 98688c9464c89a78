"""Telling a damaged matrix from a sound one. zarr reads a lost chunk as zeros, and raises nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy import sparse


@contextmanager
def naming_damage() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"The matrix cannot be read; its file may be truncated, damaged or closed: {error}") from error


def refuse_lost_chunks(group: Any) -> None:
    """Zarr leaves out a chunk of zeros, but none of a sparse matrix's three arrays has one."""
    for name in ("data", "indices", "indptr"):
        part = group[name]
        if not hasattr(part, "nchunks") or group["data"].size <= 1:
            continue
        # Some versions of zarr count a sharded array's files, and others the chunks within them.
        n_files = -(-part.size // (getattr(part, "shards", None) or part.chunks)[0])
        if n_files != part.nchunks_initialized < part.nchunks:
            raise ValueError(f"Chunks of {part.path} are missing from the zarr store. Copy or write it again.")


def check_pointers(indptr: np.ndarray, n_values: int) -> None:
    if (np.diff(indptr) < 0).any() or indptr[-1] > n_values:
        raise ValueError("its `indptr` is out of order, as when a chunk of it is lost")


def canonical(block: sparse.csr_array) -> sparse.csr_array:
    """The block with sorted columns and one entry for each value, as the transforms act on each entry."""
    check_pointers(block.indptr, len(block.indices))
    if block.nnz and not 0 <= block.indices.min() <= block.indices.max() < block.shape[1]:
        raise ValueError("its `indices` are out of range")
    if block.has_canonical_format:
        return block
    merged = block.copy()
    merged.sum_duplicates()
    # Repeated entries are legal, but not in the patterns that a lost chunk leaves.
    in_first_column = (block.indices == 0).sum() - (merged.indices == 0).sum()
    if in_first_column > max(8, 0.9 * (block.nnz - merged.nnz)) and block.shape[1] > 1:
        raise ValueError("its `indices` have a run of zeros, as when a chunk of them is lost")
    if np.diff(block.indptr).max() > 16 * max(np.diff(merged.indptr).max(), 1):
        raise ValueError("its `indptr` gives one cell the values of many, as when a chunk of it is lost")
    return merged
