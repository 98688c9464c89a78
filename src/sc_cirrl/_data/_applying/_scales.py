"""Bringing new values to the model's scale where that is certain, and refusing them where they still differ."""

from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from sc_cirrl._data._profile import Unlevelled
from sc_cirrl._data._values._reader import Panel, Reader
from sc_cirrl._data._values._survey import Survey
from sc_cirrl._data._values._transform import Scale

#: From this many cells on, the genes' means are sure enough to compare.
_CELLS_FOR_MEANS, _DETECTIONS_FOR_MEAN = 30, 20
_MIN_CELLS = 5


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


def _gene_scaling(trained: Scale, survey: Survey, used: np.ndarray) -> Scale | None:
    """For a model of values scaled gene by gene: its own scaling, or the one that the new data got on their own."""
    new = survey.scale
    assert trained.floor is not None and trained.spread is not None and trained.is_exact is not None
    # A few genes, such as the responses, may have no zeros. The predictors have been checked by then.
    has_same_zeros = len(used) < 10 or np.mean(np.abs(survey.values[:, used] - trained.floor[used]) < 1e-5) > 0.02
    if new.floor is None or new.spread is None or new.is_exact is None or new.curve != trained.curve:
        return trained if has_same_zeros and new.curve == "unknown" else None
    is_exact = trained.is_exact & new.is_exact
    if has_same_zeros and not np.mean((np.abs(new.spread / trained.spread - 1) > 1e-3)[used] & is_exact[used]) > 0.2:
        return trained
    floor, spread = np.where(is_exact, new.floor, trained.floor), np.where(is_exact, new.spread, trained.spread)
    return replace(trained, floor=floor, spread=spread)


def _stored_scale(reader: Reader, survey: Survey) -> Scale | None:
    """The scale to read new values by: the fit's, or another that they plainly have. `None` if it cannot be undone."""
    trained, new, used = reader.transform.stored, survey.scale, np.union1d(reader.columns, reader.depth_columns)
    if not survey.values[:, used].any():
        return trained
    if trained.floor is not None:
        return _gene_scaling(trained, survey, used)
    if trained.curve == "counts":  # the depth that normalising removed cannot be put back
        return trained if new.curve == "counts" or (new.curve == "unknown" and _may_be_counts(survey.values)) else None
    if trained.curve == "unknown":
        return (
            None
            if new.curve == "counts" and reader.transform.target_sum is None and survey.values.size >= 5
            else trained
        )
    if new.curve == "unknown" and np.mean(survey.values[:, used] < 0) > 0.01:
        return None
    if new.is_exact is not None:
        return new if new.is_exact[used].all() else None
    is_same = new.curve == trained.curve and abs(new.slope / trained.slope - 1) < 0.1
    return trained if is_same or new.curve == "unknown" else new


def _may_be_counts(values: np.ndarray) -> bool:
    """For too few cells to tell: corrected counts are not negative, and lie near whole numbers or above logs."""
    positive = values[values > 0]
    is_near_whole = np.mean(np.abs(positive - np.rint(positive)) < 0.1) > 0.5
    return bool(len(values) < _CELLS_FOR_MEANS and values.min() >= 0 and (is_near_whole or values.max() > 25))


def _with_training_total(panel: Panel, reader: Reader, survey: Survey, is_gene: np.ndarray) -> Match | None:
    """For a model that takes its values as they are: normalise the new cells, if they plainly differ in that."""
    if len(survey.values) < _MIN_CELLS or survey.scale.curve == "unknown":
        return None
    has_other_total = bool(panel.total and survey.total and abs(survey.total / panel.total - 1) > 0.03)
    if survey.is_normalised == panel.is_normalised and not has_other_total:
        return None
    if panel.total is None:
        refuse_scale(f"{survey.scale} that were {'' if survey.is_normalised else 'not '}divided by depth", panel)
    transform = replace(reader.transform, target_sum=panel.total)
    reader = replace(reader, transform=transform, depth_columns=np.flatnonzero(is_gene), depth_share=1.0)
    return Match(reader, is_converted=True, assumes_total=survey.total is None)


def match_scale(panel: Panel, reader: Reader, survey: Survey, is_gene: np.ndarray) -> Match:
    """Adapt the fit's reader to the surveyed values."""
    trained = reader.transform
    if (stored := _stored_scale(reader, survey)) is None:
        refuse_scale("negative values, as after scaling" if survey.values.min() < 0 else survey.scale, panel)
    is_converted, reader = (
        not stored.matches(trained.stored),
        replace(reader, transform=replace(trained, stored=stored)),
    )
    if trained.target_sum is not None or trained.stored.curve in ("counts", "unknown"):
        return Match(reader, is_converted)
    if trained.stored.floor is None and (match := _with_training_total(panel, reader, survey, is_gene)):
        return match
    is_total_known = not panel.is_normalised or bool(panel.total and survey.total)
    return Match(
        reader, is_converted, assumes_total=is_converted and not is_total_known and trained.stored.floor is None
    )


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
    # The mean of a gene that few of these cells should have is mostly chance.
    sure = trained.genes.share_detected[present] * len(linear) >= _DETECTIONS_FOR_MEAN
    if len(linear) < _CELLS_FOR_MEANS or sure.sum() < 5:
        return "on another scale, and too few to confirm a conversion" if is_strict else None
    factor, scatter = common_factor(linear.mean(axis=0, dtype=float)[sure], trained_mean[present][sure])
    # A few genes can all move together by chance or by biology; many cannot.
    if abs(factor) <= (0.15 if is_strict else max(0.3, scatter * (3 if sure.sum() >= 30 else 6))):
        return None
    return f"about {np.exp(factor):.2g} times the training values in nearly every gene, as with another total or base"


def refuse_unlike(x: np.ndarray, panel: Panel, match: Match, trained: Unlevelled, present: np.ndarray) -> None:
    """Hold the surveyed cells, as the model would see them, against the training cells."""
    share_negative = trained.genes.share_negative[present]
    if not share_negative.any():
        if np.mean(x < 0) > 0.1:
            refuse_scale("often negative, as after scaling or centring", panel)
        if not panel.is_normalised and panel.transform.target_sum is None:
            return  # whole numbers on both sides are on one scale, and any other level is their depth
        linear = panel.transform.output[present].linear(x)
        if fault := _level_fault(linear, trained, present, is_strict=match.assumes_total):
            refuse_scale(fault, panel)
    elif np.median(share_negative) > 0.25 and len(present) >= 10 and len(x) >= _CELLS_FOR_MEANS and x.min() >= 0:
        refuse_scale("never negative, while the training values were centred", panel)
