"""What a lower sequencing depth adds to the error of a prediction.

A gene's count is Poisson about its training mean. That gives the mean, the variance and the sensitivity of its
normalised value at any depth, and the model's loadings carry those to the prediction.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from sc_cirrl._data._profile import Profile
from sc_cirrl._data._schema import Schema
from sc_cirrl._data._storage._blocks import dense
from sc_cirrl._data._values._transform import Scale
from sc_cirrl._utils._messages import logger

#: Screens within this ratio of the training depth are taken to be as deep.
_AS_DEEP = 2 / 3
_N_DEPTHS, _N_COUNTS = 9, 48


@dataclass(frozen=True)
class Moments:
    """Of each gene's normalised value, given the cell's state."""

    mean: np.ndarray
    variance: np.ndarray
    #: The change in the mean for a unit change in the gene's log expression.
    slope: np.ndarray

    @classmethod
    def of(cls, linear_mean: np.ndarray, unit: float, scale: Scale) -> "Moments":
        """`unit` is the linear value of a single count."""
        rate = np.maximum(linear_mean, 1e-9) / unit
        # Counts from five standard deviations below the rate, in steps that are wider for a large one.
        step = np.ceil(np.sqrt(rate) / 4)
        counts = np.floor(np.maximum(rate - 5 * np.sqrt(rate), 0)) + np.arange(_N_COUNTS)[:, None] * step
        log_weights = counts * np.log(rate) - gammaln(counts + 1)
        weights = np.exp(log_weights - log_weights.max(axis=0))
        weights /= weights.sum(axis=0)
        values = dense(scale.apply(counts * unit))
        mean = (weights * values).sum(axis=0)
        centred = weights * (values - mean)
        return cls(mean, (centred * (values - mean)).sum(axis=0), (centred * counts).sum(axis=0))


def _added_variance(
    schema: Schema, profile: Profile, loadings: np.ndarray, unit: float, ratio: float, *, is_normalised: bool
) -> np.ndarray:
    """At `ratio` times the depth: more noise, another mean and a weaker signal. A gene response gets the first two."""

    def now_and_usually(linear_mean: np.ndarray, scale: Scale) -> tuple[Moments, Moments]:
        if is_normalised:
            return Moments.of(linear_mean, unit, scale), Moments.of(linear_mean, unit * ratio, scale)
        return Moments.of(linear_mean * ratio, 1, scale), Moments.of(linear_mean, 1, scale)

    now, usual = now_and_usually(profile.unlevelled.genes.linear_mean, schema.predictors.transform.output)
    noise, bias = (now.variance - usual.variance) @ loadings**2, (now.mean - usual.mean) @ loadings
    weakened = 1 - now.slope / np.maximum(usual.slope, 1e-12)
    lost = ((profile.factors.loadings.T @ (weakened[:, None] * loadings)) ** 2).sum(axis=0)
    if (panel := schema.response_genes) is not None:
        is_gene, scale = schema.kinds == "gene", panel.transform.output[np.arange(panel.n_read)]
        # Both depths are scaled to their medians, so that a count has about the same linear value in each.
        now, usual = now_and_usually(profile.unlevelled.responses.linear_mean[is_gene], scale)
        noise[is_gene] += np.maximum(now.variance - usual.variance, 0)
        bias[is_gene] -= now.mean - usual.mean
    return np.maximum(noise, 0) + bias**2 + lost


@dataclass(frozen=True)
class Shallowness:
    """The added variance of each response, tabulated by a cell's log depth."""

    log_depths: np.ndarray
    table: np.ndarray

    @classmethod
    def of(cls, schema: Schema, profile: Profile, loadings: np.ndarray, log_depth: np.ndarray) -> "Shallowness | None":
        """Each cell is compared with one as far up the training cells' depths as it is up these."""
        summary, transform = schema.depth_summary, schema.predictors.transform
        if summary is None or not schema.responses or transform.output.curve == "unknown":
            return None
        ratio, is_normalised = np.exp(np.median(log_depth) - profile.unlevelled.log_depth), summary.source != "total"
        # Values that are not normalised move with a greater depth too.
        if ratio > _AS_DEEP and (is_normalised or ratio < 1 / _AS_DEEP):
            return None
        if len(log_depth) >= 30:
            logger.info(f"These cells have {ratio:.0%} of the training cells' depth, so the intervals widen.")
        low, high = np.quantile(log_depth, [0.01, 0.99])
        grid = np.linspace(low - 0.1, high + 0.1, _N_DEPTHS)
        units = np.exp(-grid) * ((transform.target_sum or 1) if summary.source == "divisor" else 1)
        table = [_added_variance(schema, profile, loadings, unit, ratio, is_normalised=is_normalised) for unit in units]
        return cls(grid, np.array(table))

    def __call__(self, log_depth: np.ndarray) -> np.ndarray:
        return np.column_stack([np.interp(log_depth, self.log_depths, column) for column in self.table.T])
