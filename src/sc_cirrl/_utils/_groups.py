"""Sums and ranks by integer code, so that nothing is ever cells × groups."""

import numpy as np
from scipy import sparse


def group_sums(values: np.ndarray, codes: np.ndarray, n_groups: int) -> np.ndarray:
    """Add up the rows of `values` that share a code."""
    n = len(codes)
    ones = np.ones(n, np.result_type(values.dtype, np.float32))
    return sparse.csc_array((ones, codes, np.arange(n + 1)), shape=(n_groups, n)) @ values


def group_means(values: np.ndarray, codes: np.ndarray, n_groups: int) -> np.ndarray:
    """Average the rows of `values` that share a code. An empty group gets zeros."""
    sizes = np.maximum(np.bincount(codes, minlength=n_groups), 1)
    return (group_sums(values, codes, n_groups).T / sizes).T


def group_moments(columns: np.ndarray, codes: np.ndarray, n_groups: int) -> np.ndarray:
    """Each group's sum of outer products, one column at a time to keep memory at cells × columns."""
    return np.stack([group_sums(columns * column[:, None], codes, n_groups) for column in columns.T], axis=1)


def members(codes: np.ndarray, n_groups: int) -> list[np.ndarray]:
    """Each group's positions. Negative codes belong to none."""
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.searchsorted(codes[order], np.arange(n_groups)))[1:]


def random_ranks(codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Number the members of each group from 0, in random order."""
    shuffled = rng.permutation(len(codes))
    order = shuffled[np.argsort(codes[shuffled], kind="stable")]
    ranks = np.empty(len(codes), np.intp)
    ranks[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return ranks


def balanced_sample(codes: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Sorted positions of at most `size` members, taken from every group in turn so that small groups stay whole."""
    if len(codes) <= size:
        return np.arange(len(codes))
    return np.sort(np.argpartition(random_ranks(codes, rng) + rng.random(len(codes)), size)[:size])
