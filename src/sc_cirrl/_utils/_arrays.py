"""Sums and ranks by integer code, so that nothing is ever cells × groups; and linear algebra."""

import numpy as np
from scipy import linalg, sparse

_NARROW, _FEW_ROWS = 64, 8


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


def _stable_order(codes: np.ndarray) -> np.ndarray:
    """For speed: numpy sorts 16-bit integers in linear time."""
    return np.argsort(codes.astype(np.int16) if codes.max(initial=0) < 2**15 else codes, kind="stable")


def members(codes: np.ndarray, n_groups: int) -> list[np.ndarray]:
    """Each group's positions. Negative codes belong to none."""
    order = _stable_order(codes)
    return np.split(order, np.searchsorted(codes[order], np.arange(n_groups)))[1:]


def random_ranks(codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Number the members of each group from 0, in random order."""
    shuffled = rng.permutation(len(codes))
    order = shuffled[_stable_order(codes[shuffled])]
    ranks = np.empty(len(codes), np.intp)
    ranks[order] = np.arange(len(codes)) - np.searchsorted(ordered := codes[order], ordered)
    return ranks


def balanced_sample(codes: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Sorted positions of at most `size` members, taken from every group in turn so that small groups stay whole."""
    if len(codes) <= size:
        return np.arange(len(codes))
    return np.sort(np.argpartition(random_ranks(codes, rng) + rng.random(len(codes)), size)[:size])


def narrow_product(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`x @ weights`. For few columns BLAS spends most of its time repacking `x`, unless it gets a few rows at once."""
    if weights.shape[1] > _NARROW:
        return x @ weights
    product, weights = np.empty((len(x), weights.shape[1]), np.result_type(x, weights)), np.ascontiguousarray(weights)
    n_slabs, n = len(x) // _FEW_ROWS, len(x) - len(x) % _FEW_ROWS
    slabs, out = (rows[:n].reshape(n_slabs, _FEW_ROWS, rows.shape[1]) for rows in (x, product))
    np.matmul(slabs, weights, out=out)
    product[n:] = x[n:] @ weights
    return product


def some_columns(x: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """These sorted columns, not to be written to: the first few come as a view."""
    return x[:, : len(columns)] if not len(columns) or columns[-1] == len(columns) - 1 else x.take(columns, axis=1)


def weighted_gram(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    scaled = x * np.sqrt(weights).astype(x.dtype)[:, None]
    return (scaled.T @ scaled).astype(np.float64)


def principal_axes(covariance: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The `n` largest eigenvalues and their vectors, largest first, each with its largest entry positive."""
    size = len(covariance)
    values, vectors = linalg.eigh(covariance, subset_by_index=(max(0, size - n), size - 1))
    vectors *= np.sign(vectors[np.abs(vectors).argmax(0), np.arange(len(values))])
    return np.maximum(values[::-1], 0), vectors[:, ::-1]


def whitener(moment: np.ndarray) -> np.ndarray:
    """W with WᵀMW = I, leaving out the directions in which M is zero."""
    scale = np.sqrt(np.maximum(np.diag(moment), 1e-300))
    values, vectors = np.linalg.eigh(moment / np.outer(scale, scale))
    keep = values > 1e-10 * max(values[-1], 1e-300)
    return vectors[:, keep] / np.sqrt(values[keep]) / scale[:, None]


def column_scale(variance: np.ndarray) -> np.ndarray:
    """Standard deviations, with 1 for a constant column."""
    return np.sqrt(np.where(variance > 0, variance, 1))


def linear_approximation(x: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares change in each output for one standard deviation of each column; and those deviations."""
    x = x - x.mean(0, dtype=float).astype(np.float32)
    covariance = weighted_gram(x, np.full(len(x), 1 / len(x)))
    scale = column_scale(np.diag(covariance))
    correlation = covariance / np.outer(scale, scale) + 1e-3 * np.eye(len(scale))
    cross = x.T @ (outputs - outputs.mean(0)).astype(np.float32) / len(x) / scale[:, None]
    return linalg.cho_solve(linalg.cho_factor(correlation), cross), scale
