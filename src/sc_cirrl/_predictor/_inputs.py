"""What the ensemble's networks see of a cell, and the ridge regressions that choose it."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._utils._linear import AdaptiveRidge, column_scale, principal_axes, weighted_gram
from sc_cirrl._utils._types import Cells

N_GENE_INPUTS = 48
N_COMPONENT_INPUTS = 8


def _summaries(x: np.ndarray) -> np.ndarray:
    """Each cell's mean, share of genes detected and least positive value, which between them reveal its depth."""
    detected = x > 0
    least = np.where(detected, x, np.inf).min(axis=1)
    return np.column_stack([x.mean(axis=1), np.count_nonzero(detected, axis=1) / x.shape[1], np.minimum(least, 10)])


@dataclass(frozen=True)
class Inputs:
    """What the networks see, for each fold and lastly for all cells.

    A small panel is seen whole. Of a larger one they see the ridge's clearest genes, the ridge's prediction from
    the other genes, the leading principal components and the summaries.
    """

    mean: np.ndarray
    scale: np.ndarray
    genes: np.ndarray
    gene_is_used: np.ndarray
    other_genes_coef: np.ndarray
    components: np.ndarray
    summary_mean: np.ndarray
    summary_scale: np.ndarray

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs as (folds + 1, cells, inputs), and the principal components."""
        centred = x - self.mean
        projected = centred @ (np.hstack([self.other_genes_coef.T, self.components]) / self.scale[:, None])
        others, components = np.split(projected, [len(self.genes)], axis=1)
        inputs = [
            centred[:, genes] * (used / self.scale[genes])
            for genes, used in zip(self.genes, self.gene_is_used, strict=True)
        ]
        if x.shape[1] > N_GENE_INPUTS:
            shared = [components[:, :N_COMPONENT_INPUTS], (_summaries(x) - self.summary_mean) / self.summary_scale]
            inputs = [np.column_stack([genes, others[:, i], *shared]) for i, genes in enumerate(inputs)]
        return np.array(inputs, dtype=np.float32), components


def _fold_ridges(
    joint: np.ndarray, fold_weights: np.ndarray, fold: np.ndarray
) -> tuple[list[AdaptiveRidge], np.ndarray]:
    """A ridge without each fold and one on all cells, by subtracting Gram matrices; and the predictors' covariance."""
    grams = [weighted_gram(joint[fold == i], fold_weights[-1, fold == i]) for i in range(len(fold_weights) - 1)]
    total, ridges = np.sum(grams, axis=0), []
    for gram, weights in zip([*grams, 0], fold_weights, strict=True):
        mean = (weights.astype(np.float32) @ joint).astype(float) / weights.sum()
        moments = (total - gram) / weights.sum() - np.outer(mean, mean)
        ridges.append(AdaptiveRidge.fit(moments, weights.sum() ** 2 / (weights**2).sum()))
    return ridges, moments[:-1, :-1]


def fit_inputs(
    cells: Cells, y: np.ndarray, fold_weights: np.ndarray, n_components: int
) -> tuple[Inputs, np.ndarray, np.ndarray]:
    """The inputs, the ridge in terms of them, and the degrees of freedom that it spends on the other genes."""
    n, d = cells.x.shape
    weights = (fold_weights[-1] / n).astype(np.float32)
    mean = np.where(np.ptp(cells.x, axis=0) > 0, weights @ cells.x, cells.x[0])
    joint = np.empty((n, d + 1), np.float32)
    x = np.subtract(cells.x, mean, out=joint[:, :-1])
    variance = np.einsum("i,ij,ij->j", weights, x, x, dtype=float)
    # Halfway to unit variance, so that rarely detected genes are not blown up; but no gene is lost to its units.
    scale = np.minimum(column_scale(np.sqrt(variance * variance.mean())), 5 * column_scale(variance)).astype(np.float32)
    x /= scale
    joint[:, -1] = y
    ridges, covariance = _fold_ridges(joint, fold_weights, cells.fold)
    values, axes = principal_axes(covariance, n_components)
    coef, z, dof = (np.array([getattr(ridge, name) for ridge in ridges]) for name in ("coef", "z", "dof"))
    genes = np.argsort(-np.abs(z), axis=1, kind="stable")[:, :N_GENE_INPUTS]
    is_used = (np.abs(np.take_along_axis(z, genes, 1)) > 1.5) | (d <= N_GENE_INPUTS)
    is_other = np.ones(coef.shape, bool)
    np.put_along_axis(is_other, genes, ~is_used, 1)
    summaries = _summaries(cells.x[:: max(1, n // 10_000)])
    spread = summaries.std(0)
    inputs = Inputs(
        mean,
        scale,
        genes,
        is_used,
        (coef * is_other).astype(np.float32),
        (axes / np.sqrt(np.maximum(values, 1e-6 * values[0] + 1e-12))).astype(np.float32),
        summaries.mean(0),
        np.where(spread > 1e-4 * np.abs(summaries).mean(0), spread, np.inf),
    )
    ridge = np.zeros((len(coef), inputs(cells.x[:1])[0].shape[2], 1), np.float32)
    ridge[:, : genes.shape[1], 0] = np.take_along_axis(coef, genes, 1)
    ridge[:, N_GENE_INPUTS : N_GENE_INPUTS + 1] = 1
    return inputs, ridge, (dof * is_other).sum(1)
