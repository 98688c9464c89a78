"""Bringing new values to the model's scale where that is certain, and refusing them where they still differ."""

from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from sc_cirrl._data._profile import Unlevelled
from sc_cirrl._data._values._reader import Panel, Reader
from sc_cirrl._data._values._survey import Survey
from sc_cirrl._data._values._transform import Scale

#: From this many cells on, the genes' means are sure enough to compare.
_CELLS_FOR_MEANS = 30


def refuse_scale(given: object, panel: Panel) -> NoReturn:
    total = "" if panel.total is None else f" with a total of {panel.total:,.0f} in each cell"
    raise ValueError(
        f"The model was fitted on {panel.transform.stored}{total}, but these data are {given}. "
        "Prepare them as the training data were, or name a layer that has been with `layer=`."
    )


@dataclass(frozen=True)
class Match:
    """A reader of the new data, and how it differs from the fit's."""

    reader: Reader
    is_converted: bool = False
    #: Whether a conversion rests on the cells' totals being the same as in training, which the values must confirm.
    assumes_total: bool = False


def _own_scaling(trained: Scale, new: Scale, values: np.ndarray) -> Scale | None:
    """How data were scaled gene by gene: as the training data were, or on their own. `None` if that does not show."""
    assert trained.floor is not None and trained.spread is not None and trained.is_exact is not None
    has_same_zeros = np.mean(np.abs(values - trained.floor) < 1e-5) > 0.02
    if new.floor is None or new.spread is None or new.is_exact is None or new.curve != trained.curve:
        return trained if has_same_zeros and new.curve == "unknown" else None
    is_exact = trained.is_exact & new.is_exact
    if has_same_zeros and np.median(np.abs(new.spread / trained.spread - 1)[is_exact]) < 1e-3:
        return trained
    return replace(
        trained,
        floor=np.where(is_exact, new.floor, trained.floor),
        spread=np.where(is_exact, new.spread, trained.spread),
    )


def _stored_scale(panel: Panel, reader: Reader, survey: Survey) -> Scale:
    """The scale to read the new values by: the fit's, unless they plainly have another that can be undone."""
    trained, new = reader.transform.stored, survey.scale
    used = np.union1d(reader.columns, reader.depth_columns)
    if not survey.values[:, used].any():
        return trained
    if trained.floor is not None:
        if _own_scaling(trained[used], new[used], survey.values[:, used]) is None:
            refuse_scale(new, panel)
        is_same = _own_scaling(trained[used], new[used], survey.values[:, used]).matches(trained[used])
        return trained if is_same else _own_scaling(trained, new, survey.values)
    if trained.curve == "counts":
        if new.curve != "counts" and not (new.curve == "unknown" and _may_be_counts(survey.values)):
            refuse_scale(new, panel)
        return trained
    if trained.curve == "unknown":
        if new.curve == "counts" and reader.transform.target_sum is None and survey.values.size >= 5:
            refuse_scale(new, panel)
        return trained
    if new.is_exact is not None and not new.is_exact[used].all():
        refuse_scale(new, panel)
    is_same = new.curve == trained.curve and abs(new.slope / trained.slope - 1) < 0.1 and new.floor is None
    return trained if is_same or new.curve == "unknown" else new


def _may_be_counts(values: np.ndarray) -> bool:
    """For corrected counts in too few cells to tell: they are not negative, and lie near whole numbers or above logs."""
    positive = values[values > 0]
    is_near_whole = np.mean(np.abs(positive - np.rint(positive)) < 0.1) > 0.5
    return bool(len(values) < _CELLS_FOR_MEANS and values.min() >= 0 and (is_near_whole or values.max() > 25))


def match_scale(panel: Panel, reader: Reader, survey: Survey, is_gene: np.ndarray) -> Match:
    """Adapt the fit's reader to the surveyed values."""
    stored, transform = _stored_scale(panel, reader, survey), reader.transform
    is_same = stored.matches(transform.stored)
    converted = replace(reader, transform=replace(transform, stored=stored))
    if transform.target_sum is not None or stored.floor is not None or transform.stored.curve in ("counts", "unknown"):
        return Match(converted, is_converted=not is_same)
    has_other_total = bool(panel.total and survey.total and abs(survey.total / panel.total - 1) > 0.03)
    if is_same and not has_other_total:
        return Match(reader)
    if panel.total is None or (survey.total and not has_other_total):
        return Match(converted, is_converted=True, assumes_total=panel.total is None)
    normalised = replace(converted.transform, target_sum=panel.total)
    reader = replace(reader, transform=normalised, depth_columns=np.flatnonzero(is_gene), depth_share=1.0)
    return Match(reader, is_converted=True, assumes_total=survey.total is None)


def common_factor(linear_mean: np.ndarray, trained_mean: np.ndarray) -> tuple[float, float]:
    """The median log ratio of the better expressed genes' means to the training cells', and the ratios' scatter."""
    genes = (trained_mean >= np.median(trained_mean)) | (len(trained_mean) < 40)
    floor = 1e-3 * np.median(trained_mean[genes]) + 1e-12
    ratios = np.log((np.maximum(linear_mean[genes], 0) + floor) / (trained_mean[genes] + floor))
    return float(np.median(ratios)), float(1.48 * np.median(np.abs(ratios - np.median(ratios))))


def _level_fault(linear: np.ndarray, trained: Unlevelled, present: np.ndarray, *, is_strict: bool) -> str | None:
    """A perturbation or a replicate moves some genes. Another scale moves them all, and alike."""
    trained_mean = trained.genes.linear_mean
    low, high = trained.total_range * trained_mean[present].sum() / max(trained_mean.sum(), 1e-12)
    with np.errstate(over="ignore"):
        total = np.median(linear.sum(axis=1, dtype=float))
    if total > 4 * high or (0 < total < low / 4 and len(linear) >= _CELLS_FOR_MEANS):
        return f"{'far larger' if total > high else 'far smaller'} than any training cell's"
    if len(linear) < _CELLS_FOR_MEANS:
        return "on a scale that so few cells cannot confirm" if is_strict else None
    factor, scatter = common_factor(linear.mean(axis=0, dtype=float), trained_mean[present])
    # A few genes can all move together by chance or by biology; many cannot.
    needed = (0.3, 3) if len(present) >= 30 else (0.3, 6)
    if abs(factor) > (0.15 if is_strict else max(needed[0], needed[1] * scatter)) and len(present) >= 5:
        return (
            f"about {np.exp(factor):.2g} times the training values in nearly every gene, as with another total or base"
        )
    return None


def refuse_unlike(x: np.ndarray, panel: Panel, match: Match, trained: Unlevelled, present: np.ndarray) -> None:
    """Hold the surveyed cells, as the model would see them, against the training cells."""
    share_negative = trained.genes.share_negative[present]
    if not share_negative.any():
        if np.mean(x < 0) > 0.1:
            refuse_scale("often negative, as after scaling or centring", panel)
        linear = panel.transform.output[present].linear(x)
        # What was divided by its own sum cannot be on another level.
        if match.reader.depth_share == 1 and panel.transform.target_sum and not panel.transform.uses_depth_key:
            return
        if fault := _level_fault(linear, trained, present, is_strict=match.assumes_total):
            refuse_scale(fault, panel)
    elif np.median(share_negative) > 0.25 and len(present) >= 10 and len(x) >= _CELLS_FOR_MEANS and x.min() >= 0:
        refuse_scale("never negative, while the training values were centred", panel)
