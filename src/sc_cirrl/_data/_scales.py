"""What stored values are: counts, or normalised counts that may be logged or scaled.

Counts are whole numbers, so whatever was done to them leaves a lattice: a cell's two least values stand for one count
and for two, and their ratio tells the curve. What scanpy recorded is taken unless that lattice contradicts it, since a
record outlives the matrix that it describes. Without either, a constant total tells the curve.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from sc_cirrl._data._blocks import Block, dense, evenly_spaced, stored_values

#: Fewer cells than this show no scale but that of whole numbers, and more than the second add nothing.
FEWEST_CELLS, _ENOUGH_CELLS = 5, 400
#: Values within this relative distance are the same point of a lattice.
_TIE = 2e-4
#: No logged count is as large.
_LARGEST_LOG = 25
_INFINITY = np.float32(np.inf).view(np.uint32)


@dataclass(frozen=True)
class Scale:
    """How stored values relate to linear ones, which are in proportion to a cell's counts.

    stored = floor + curve(linear) / (slope · spread), where `floor` and `spread` describe a scaling of each gene.
    """

    #: "log" for log1p and "root" for the square root. "counts", "linear" and "unknown" values have no curve.
    curve: str = "unknown"
    #: For logs, the natural logarithm of their base.
    slope: float = 1.0
    floor: np.ndarray | None = None
    spread: np.ndarray | None = None
    #: Marks the genes whose floor and spread are exact, not filled in.
    is_exact: np.ndarray | None = None

    @property
    def is_straight(self) -> bool:
        return self.curve not in ("log", "root") and self.floor is None

    def matches(self, other: "Scale") -> bool:
        return all(np.array_equal(getattr(self, field.name), getattr(other, field.name)) for field in fields(self))

    def __getitem__(self, columns: np.ndarray | slice) -> "Scale":
        if self.floor is None or self.spread is None or self.is_exact is None:
            return self
        return replace(self, floor=self.floor[columns], spread=self.spread[columns], is_exact=self.is_exact[columns])

    def __str__(self) -> str:
        name = {
            "counts": "raw counts",
            "linear": "normalised values that are not logged",
            "log": "log1p values" if self.slope == 1 else f"log values to base {np.exp(self.slope):.3g}",
            "root": "square roots",
            "unknown": "values that are not whole numbers",
        }[self.curve]
        return name if self.floor is None else f"{name}, scaled gene by gene"

    def undo(self, block: Block) -> Block:
        """Linear values from stored ones, in place where that is possible."""
        if self.floor is not None and self.spread is not None:
            block = (dense(block) - self.floor.astype(np.float32)) * self.spread.astype(np.float32)
            block[block < 1e-4] = 0  # what rounding left of a zero
        values = stored_values(block)
        with np.errstate(over="ignore"):
            if self.curve == "log":
                np.exp(values if self.slope == 1 else values * np.float32(self.slope), out=values)
                values -= 1
            elif self.curve == "root":
                np.square(values, out=values)
        return block

    def linear(self, values: np.ndarray) -> np.ndarray:
        """`undo`, leaving `values` as they are."""
        return values if self.is_straight else dense(self.undo(values.astype(np.float32)))

    def apply(self, block: Block) -> Block:
        """The inverse of `undo`."""
        values = stored_values(block)
        with np.errstate(invalid="ignore", divide="ignore"):
            if self.curve == "log":  # numpy's log and exp are several times faster than its log1p and expm1
                values += 1
                np.log(values, out=values)
            elif self.curve == "root":
                np.sqrt(values, out=values)
        if self.slope != 1:
            values /= np.float32(self.slope)
        if self.floor is None or self.spread is None:
            return block
        return (dense(block) / self.spread + self.floor).astype(np.float32)


UNKNOWN, COUNTS, LINEAR, LOG, ROOT = (Scale(curve) for curve in ("unknown", "counts", "linear", "log", "root"))
_USUAL = (LINEAR, LOG, Scale("log", float(np.log(2))), Scale("log", float(np.log(10))), ROOT)


@dataclass(frozen=True)
class Record:
    """What scanpy noted of its steps: `uns["log1p"]`, and `var["mean"]` and `var["std"]`."""

    log: Scale = UNKNOWN
    mean: np.ndarray | None = None
    std: np.ndarray | None = None

    def log_of(self, values: np.ndarray) -> Scale:
        """The recorded logarithm, if these values can be its result."""
        return self.log if values.min() >= 0 and values.max() * self.log.slope < _LARGEST_LOG else UNKNOWN


def least_positive(x: np.ndarray) -> np.ndarray:
    """Each cell's least positive value, which is what normalisation made of a single count; inf if it has none."""
    # Positive floats sort as their bits do. Less one, the bits of zero wrap round to lie above those of infinity.
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32) - np.uint32(1)
    return (bits.min(axis=1, initial=_INFINITY - 1) + np.uint32(1)).view(np.float32)


def near_whole(values: np.ndarray, tolerance: float = 0) -> float:
    """The share of the non-zero values that lie this near to a positive whole number."""
    values = values[values != 0]
    return np.count_nonzero(np.abs(values - np.maximum(np.rint(values), 1)) <= tolerance) / max(len(values), 1)


def are_counts(values: np.ndarray) -> bool:
    """Whether one column's known values are mostly whole numbers, and are more than a yes or no."""
    values = values[~np.isnan(values)]
    return bool(values.max(initial=0) > 1 and near_whole(values) >= 0.6)


def constant_total(linear: np.ndarray) -> float | None:
    """The total that nearly all cells have, within what rounding or dropping rare genes would change."""
    with np.errstate(over="ignore", invalid="ignore"):
        totals = linear.sum(axis=1, dtype=float)
    if len(totals) < FEWEST_CELLS or not 0 < (typical := np.median(totals)) < np.inf:
        return None
    return float(np.float32(typical)) if np.mean(np.abs(totals / typical - 1) < 0.01) > 0.9 else None


def _commonest(values: np.ndarray, width: float) -> tuple[float, int]:
    """The middle of the narrow interval that holds the most values, and their number."""
    values = np.sort(values[np.isfinite(values)])
    if not len(values):
        return np.nan, 0
    counts = np.searchsorted(values, values + width) - np.arange(len(values))
    return values[counts.argmax() + counts.max() // 2], int(counts.max())


def _by_lattice(values: np.ndarray) -> Scale | None:
    """The curve that puts the two least positive values of most cells at one count and at two."""
    one = least_positive(values)
    two = least_positive(np.where(values > 1.01 * one[:, None], values, 0))
    one, two = one[np.isfinite(two)].astype(float), two[np.isfinite(two)].astype(float)
    if len(one) < FEWEST_CELLS:
        return None
    for scale, ratio in ((LINEAR, 2), (ROOT, np.sqrt(2))):
        if np.mean(np.abs(two / one / ratio - 1) < 2e-3) > 0.5:
            return scale
    # In natural logs, two = log1p(2 expm1(one)), and two / one falls from 2 to 1 as one grows.
    natural = np.geomspace(30, 1e-2, 4000)
    slopes = np.interp(two / one, np.log1p(2 * np.expm1(natural)) / natural, natural, left=np.nan, right=np.nan) / one
    slope, support = _commonest(np.log(slopes), 0.01)
    return Scale("log", float(np.exp(slope))) if support >= max(0.4 * len(one), FEWEST_CELLS) else None


def _unscaled(values: np.ndarray, record: Record) -> Scale | None:
    """The scale of values that are not negative, if no gene was scaled on its own."""
    values = values[evenly_spaced(len(values), _ENOUGH_CELLS)]
    scale = _by_lattice(values)
    if scale is LINEAR:
        # Corrected counts have a single count at about 1 in every cell, which dividing by depth would spoil.
        low, high = np.quantile(np.minimum(least_positive(values), 1e30), [0.2, 0.7])
        return COUNTS if near_whole(values) >= 0.6 or (low > 0.5 and high < min(1.05, 1.1 * low)) else LINEAR
    if scale is not None:
        near = (usual for usual in _USUAL if usual.curve == scale.curve and abs(scale.slope / usual.slope - 1) < 0.03)
        # A few cells can agree on an unusual base by chance.
        return next(near, scale if len(values) >= 100 else record.log_of(values))
    if values.shape[1] > 2 and values.std(axis=0).max() > 0.05 * values.mean():
        return next((usual for usual in _USUAL if constant_total(usual.linear(values))), None)
    return None


def _by_recorded_scaling(values: np.ndarray, record: Record) -> Scale | None:
    """Undo `sc.pp.scale` by its own means and deviations, if that puts the genes' zeros at zero."""
    if record.mean is None or record.std is None:
        return None
    floor = -record.mean / record.std if values.min() < 0 else np.zeros(len(record.std))
    heights = ((values - floor) * record.std).astype(np.float32)
    if not heights.min() > -1e-4:
        return None
    heights[heights < 1e-4] = 0
    scale = _unscaled(heights, record) or (record.log_of(heights) if not heights.all() else UNKNOWN)
    if scale.curve == "unknown":
        return None
    return Scale(scale.curve, 1.0, floor, record.std * scale.slope, np.ones(len(floor), bool))


def _highest_tie(values: np.ndarray) -> float:
    """The largest value that recurs far more often than its neighbours would make it, or NaN."""
    values = np.sort(values[np.isfinite(values)])
    counts = np.searchsorted(values, values + _TIE) - np.arange(len(values))
    above = len(values) - np.arange(len(values)) - counts
    ties = np.flatnonzero((counts >= 3) & (counts >= above))
    return values[ties[counts[ties].argmax()]] if len(ties) else np.nan


def _by_deduced_scaling(values: np.ndarray) -> Scale | None:
    """Undo a scaling without a record. A gene's least value is its zero, and a single count is alike in all genes."""
    floor = values.min(axis=0)
    heights = values - floor
    n_detected = np.count_nonzero(heights, axis=0)
    detected = n_detected / len(values)
    # The seeds are detected often, but mostly as single counts. A cell's single count is the least of its seeds.
    seeds = np.flatnonzero((n_detected >= 10) & (detected < 0.9))
    if len(seeds := seeds[np.argsort(np.abs(detected[seeds] - 0.3))[:64]]) < 6:
        return None
    logs = np.log(np.where(heights > 0, heights, np.nan)).T
    unit = logs[seeds[0]]
    for _ in range(2):
        shifts = np.array([_commonest(unit - logs[gene], _TIE)[0] for gene in seeds])
        unit = np.fmin.reduce(logs[seeds] + shifts[:, None], axis=0)
    spread = np.exp([_highest_tie(unit - gene) for gene in logs])
    solved = np.flatnonzero(is_solved := np.isfinite(spread))
    if len(solved) < max(6, 0.3 * (detected > 0.02).sum()):
        return None
    if (scale := _by_lattice(aligned := heights[:, solved] * spread[solved])) is None:
        return None
    spread *= scale.slope if scale.curve == "log" else 1 / np.median(least_positive(aligned))
    # Any other gene is too rare to matter, or never down to one count. The spread of genes like it will do.
    solved = solved[np.argsort(detected[solved], kind="stable")]
    nearest = np.clip(np.searchsorted(detected[solved], detected)[:, None] + np.arange(-3, 2), 0, len(solved) - 1)
    spread = np.where(is_solved, spread, np.median(spread[solved[nearest]], axis=1))
    return Scale(scale.curve, 1.0, floor.astype(float), spread, is_solved | (detected < 0.02))


def by_whole_multiples(values: np.ndarray) -> Scale:
    """For counts too high to be down to one: the scale on which a cell's values are multiples of their least gap."""
    for scale in _USUAL if values.shape[1] >= 5 and values.min() >= 0 and values.max() < _LARGEST_LOG else ():
        linear = np.sort(scale.linear(values[:_ENOUGH_CELLS]).astype(float), axis=1)
        gaps = np.diff(linear, axis=1)
        with np.errstate(invalid="ignore"):
            counts = linear / np.where(gaps > 1e-3 * linear[:, 1:], gaps, np.inf).min(axis=1, keepdims=True)
            is_whole = (np.abs(counts - np.rint(counts)) < 0.02).all(axis=1) & (counts[:, -1] > 3)
        if is_whole.mean() > 0.5:
            return scale
    return UNKNOWN


def may_be_counts(values: np.ndarray) -> bool:
    """Counts that ambient correction has left off their lattice still lie near whole numbers, or above any log."""
    return bool(values.min() >= 0 and (near_whole(values, 0.1) > 0.5 or values.max() > _LARGEST_LOG))


def identify(values: np.ndarray, record: Record) -> Scale:
    """The scale of dense, finite values."""
    if values.min() < 0:
        return _by_recorded_scaling(values, record) or _by_deduced_scaling(values) or UNKNOWN
    if np.count_nonzero(values != np.rint(values)) <= 0.002 * np.count_nonzero(values):
        return COUNTS
    if scale := _unscaled(values, record) or _by_recorded_scaling(values, record) or _by_deduced_scaling(values):
        return scale
    # Without many zeros, these need not come from sequencing, and neither a record nor a long tail says that they do.
    positive = values[values > 0]
    if len(positive) > 0.9 * values.size or len(positive) < 100:
        return COUNTS if len(values) >= FEWEST_CELLS and near_whole(positive) > 0.95 else UNKNOWN
    if may_be_counts(values) and values.shape[1] >= 30 and positive.max() > 5 and np.quantile(positive, 0.2) < 2.5:
        return COUNTS
    return COUNTS if near_whole(positive) >= 0.6 else record.log_of(values)
