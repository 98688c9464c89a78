"""Recognising the scale of stored values.

Counts are whole numbers, so whatever was done to them leaves a lattice: a cell's two least values stand for one
count and for two, and their ratio tells the curve. Where counts are too high for that, a constant total does.
"""

import numpy as np

from sc_cirrl._data._values._depth import least_positive
from sc_cirrl._data._values._transform import COUNTS, LINEAR, LOG, ROOT, UNKNOWN, Scale

_USUAL_SCALES = (LINEAR, LOG, Scale("log", float(np.log(2))), Scale("log", float(np.log(10))), ROOT)
_MIN_CELLS = 5
_MIN_SPARSE_GENES, _MAX_SEED_GENES = 6, 64
#: Values within this relative distance are taken for the same point of a lattice.
_TIE = 2e-4


def are_counts(values: np.ndarray) -> bool:
    """Whether values are not negative, and mostly whole numbers."""
    positive = values[values > 0]
    return bool(values.min(initial=0) >= 0 and np.count_nonzero(positive == np.rint(positive)) >= 0.6 * len(positive))


def constant_total(linear: np.ndarray) -> float | None:
    """The total that nearly all cells have, within what rounding or dropping rare genes would change."""
    with np.errstate(over="ignore", invalid="ignore"):
        totals = linear.sum(axis=1, dtype=float)
    if len(totals) < _MIN_CELLS or not 0 < (typical := np.median(totals)) < np.inf:
        return None
    return float(np.float32(typical)) if np.mean(np.abs(totals / typical - 1) < 0.01) > 0.9 else None


def _lattice_scale(values: np.ndarray) -> Scale | None:
    """The curve that puts the two least positive values of most cells at one count and at two."""
    one = least_positive(values)
    two = least_positive(np.where(values > 1.01 * one[:, None], values, 0))
    one, two = one[np.isfinite(two)].astype(float), two[np.isfinite(two)].astype(float)
    if len(one) < _MIN_CELLS:
        return None
    for scale, ratio in ((LINEAR, 2), (ROOT, np.sqrt(2))):
        if np.mean(np.abs(two / one / ratio - 1) < 2e-3) > 0.5:
            return scale
    # In natural logs, two = log1p(2 expm1(one)), and two / one falls from 2 to 1 as one grows.
    natural = np.geomspace(30, 1e-2, 4000)
    slopes = np.interp(two / one, np.log1p(2 * np.expm1(natural)) / natural, natural, left=np.nan, right=np.nan) / one
    slope, support = _commonest(np.log(slopes), 0.01)
    return Scale("log", float(np.exp(slope))) if support >= max(0.4 * len(one), _MIN_CELLS) else None


def _commonest(values: np.ndarray, width: float) -> tuple[float, int]:
    """The middle of the narrow interval that holds the most values, and their number."""
    values = np.sort(values[np.isfinite(values)])
    if not len(values):
        return np.nan, 0
    counts = np.searchsorted(values, values + width) - np.arange(len(values))
    return values[counts.argmax() + counts.max() // 2], int(counts.max())


def _highest_tie(values: np.ndarray) -> float:
    """The largest value that recurs far more often than its neighbours would make it, or NaN."""
    values = np.sort(values[np.isfinite(values)])
    counts = np.searchsorted(values, values + _TIE) - np.arange(len(values))
    above = len(values) - np.arange(len(values)) - counts
    ties = np.flatnonzero((counts >= 3) & (counts >= above))
    return values[ties[counts[ties].argmax()]] if len(ties) else np.nan


def _gene_spreads(heights: np.ndarray) -> np.ndarray:
    """Each gene's factor that makes a single count the same value in all of a cell's genes; NaN where none shows."""
    with np.errstate(divide="ignore"):
        logs = np.where(heights > 0, np.log(heights), np.nan).T
    n_detected = (heights > 0).sum(axis=0)
    # The seeds are detected often, but mostly as single counts. A cell's unit is the least of its seeds.
    sparse_genes = np.flatnonzero((n_detected >= 10) & (n_detected < 0.9 * len(heights)))
    seeds = sparse_genes[np.argsort(np.abs(n_detected[sparse_genes] / len(heights) - 0.3))[:_MAX_SEED_GENES]]
    if len(seeds) < _MIN_SPARSE_GENES:
        return np.full(len(logs), np.nan)
    unit = logs[seeds[0]]
    for _ in range(2):
        shifts = np.array([_commonest(unit - logs[gene], _TIE)[0] for gene in seeds])
        unit = np.fmin.reduce(logs[seeds] + shifts[:, None], axis=0)
    return np.exp([_highest_tie(unit - gene) for gene in logs])


def _filled_in(spread: np.ndarray, share_detected: np.ndarray) -> np.ndarray:
    """Give a gene whose spread the lattice did not show that of the solved genes that are detected as often.

    It is too rare to matter, or never down to one count. A rough scale will do then: its logs are only stretched a
    little, and a cell's depth is still a sum that leaves the response out.
    """
    is_solved = np.isfinite(spread)
    order = np.flatnonzero(is_solved)[np.argsort(share_detected[is_solved], kind="stable")]
    nearest = np.searchsorted(share_detected[order], share_detected)[:, None] + np.arange(-3, 2)
    return np.where(is_solved, spread, np.median(spread[order[np.clip(nearest, 0, len(order) - 1)]], axis=1))


def _scaled_by_gene(values: np.ndarray) -> Scale | None:
    """Undo a scaling such as `sc.pp.scale`: a gene's least value is its zero, and the lattice gives its spread."""
    floor = values.min(axis=0)
    share_detected = (values > floor).mean(axis=0)
    if np.mean(share_detected < 0.9) < 0.2:
        return None
    spread = _gene_spreads(values - floor)
    if (is_solved := np.isfinite(spread)).sum() < max(_MIN_SPARSE_GENES, 0.3 * (share_detected > 0.02).sum()):
        return None
    if (scale := _lattice_scale(((values - floor) * spread)[:, is_solved])) is None:
        return None
    if scale.curve != "log":  # only logs fix the size of a count
        spread /= np.median(least_positive(((values - floor) * spread)[:, is_solved]))
    spread = _filled_in(spread * scale.slope, share_detected)
    return Scale(scale.curve, 1.0, floor.astype(float), spread, is_solved | (share_detected < 0.02))


def _usual(scale: Scale, n_cells: int) -> Scale:
    """Round a scale to a usual one. A few cells can agree on an unusual one by chance."""
    near = [
        usual for usual in _USUAL_SCALES if usual.curve == scale.curve and abs(scale.slope / usual.slope - 1) < 0.03
    ]
    return near[0] if near else scale if n_cells >= 100 else UNKNOWN


def _has_unit_counts(values: np.ndarray) -> bool:
    """Whether a single count has about the value 1 in every cell, as it would not after dividing by depth."""
    low, high = np.quantile(np.minimum(least_positive(values), 1e30), [0.2, 0.7])
    return bool(low > 0.5 and high < min(1.05, 1.1 * low))


def _are_corrected_counts(values: np.ndarray) -> bool:
    """Without a lattice, counts still lie near whole numbers, or have many zeros and a tail too long for logs."""
    positive = values[values > 0]
    if len(positive) < 100 or len(positive) > 0.9 * values.size:
        return bool(np.mean(positive == np.rint(positive)) > 0.95)
    is_near_whole = np.mean(np.abs(positive - np.rint(positive)) < 0.1) > 0.5 and positive.max() > 5
    has_long_tail = values.shape[1] >= 30 and positive.max() > 25 and 0.1 < np.quantile(positive, 0.2) < 2.5
    return bool(are_counts(values) or is_near_whole or has_long_tail)


def identify(values: np.ndarray) -> Scale:
    """The scale of dense, finite values."""
    if values.min() < 0:
        return _scaled_by_gene(values) or UNKNOWN
    if np.count_nonzero(values != np.rint(values)) <= 0.002 * np.count_nonzero(values):
        return COUNTS
    scale = _lattice_scale(values)
    if scale is LINEAR and (are_counts(values) or _has_unit_counts(values)):
        return COUNTS
    if scale is not None:
        return _usual(scale, len(values))
    for scale in _USUAL_SCALES:
        if (
            values.shape[1] > 2
            and constant_total(scale.linear(values))
            and values.std(axis=0).max() > 0.05 * values.mean()
        ):
            return scale
    if len(values) < _MIN_CELLS:
        return UNKNOWN
    return _scaled_by_gene(values) or (COUNTS if _are_corrected_counts(values) else UNKNOWN)
