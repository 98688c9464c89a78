"""Bringing new values to the model's scale where that is certain, and refusing them where they still differ."""

from dataclasses import replace
from typing import NoReturn

import numpy as np

from sc_cirrl._data._batches import CELLS_FOR_MEANS
from sc_cirrl._data._genes import Survey
from sc_cirrl._data._normaliser import Normaliser
from sc_cirrl._data._preprocessor import Profile, fingerprints
from sc_cirrl._data._scales import FEWEST_CELLS, Scale, may_be_counts
from sc_cirrl._data._stream import Chunk, Stream

#: How far from the training cells' the level of the values may be, as a log ratio: after a conversion that assumed
#: their total, and otherwise.
_CONFIRMED, _TOLERATED = 0.15, 0.3


def _refuse_scale(given: object, trained: Normaliser) -> NoReturn:
    total = "" if trained.total is None else f" with a total of {trained.total:,.0f} in each cell"
    raise ValueError(
        f"The model was fitted on {trained.stored}{total}, but these data are {given}. "
        "Prepare them as the training data were, or name a layer that has been with `layer=`."
    )


def _gene_scaling(trained: Scale, new: Scale, values: np.ndarray) -> Scale | None:
    """For a model of values scaled gene by gene: its own scaling, or the one that the new data got on their own."""
    assert trained.floor is not None and trained.spread is not None and trained.is_exact is not None
    # A few genes, such as the responses, may have no zeros. The predictors have been checked by then.
    has_same_zeros = values.shape[1] < 10 or np.mean(np.abs(values - trained.floor) < 1e-5) > 0.02
    if new.floor is None or new.spread is None or new.is_exact is None or new.curve != trained.curve:
        return trained if has_same_zeros and new.curve == "unknown" else None
    is_exact = trained.is_exact & new.is_exact
    if has_same_zeros and not np.mean((np.abs(new.spread / trained.spread - 1) > 1e-3) & is_exact) > 0.2:
        return trained
    floor, spread = np.where(is_exact, new.floor, trained.floor), np.where(is_exact, new.spread, trained.spread)
    return replace(trained, floor=floor, spread=spread)


def _stored_scale(normaliser: Normaliser, survey: Survey) -> Scale | None:
    """The scale to read new values by: the fit's, or another that they plainly have. `None` if it cannot be undone."""
    trained, new, values = normaliser.stored, survey.scale[normaliser.columns], survey.values[:, normaliser.columns]
    if not values.any():
        return trained
    if trained.floor is not None:
        return _gene_scaling(trained, new, values)
    if trained.curve == "counts":  # the depth that normalising removed cannot be put back
        is_too_few_to_tell = new.curve == "unknown" and len(values) < CELLS_FOR_MEANS and may_be_counts(survey.values)
        return trained if new.curve == "counts" or is_too_few_to_tell else None
    if trained.curve == "unknown":
        return (
            None if new.curve == "counts" and normaliser.target_depth is None and survey.values.size >= 5 else trained
        )
    if new.curve == "unknown":
        return None if np.mean(values < 0) > 0.01 else trained
    if new.is_exact is not None:
        return new if new.is_exact.all() else None
    return trained if new.curve == trained.curve and abs(new.slope / trained.slope - 1) < 0.1 else new


def converted(trained: Normaliser, survey: Survey) -> tuple[Normaliser, bool]:
    """The fit's normaliser, adapted to the surveyed values; and whether that assumes the cells' totals to be alike."""
    if (stored := _stored_scale(trained, survey)) is None:
        _refuse_scale("negative values, as after scaling" if survey.values.min() < 0 else survey.scale, trained)
    normaliser = replace(trained, stored=stored)
    if not trained.keeps_given_total or trained.stored.floor is not None:
        return normaliser, False
    has_other_total = bool(trained.total and survey.total and abs(survey.total / trained.total - 1) > 0.03)
    is_telling = len(survey.values) >= FEWEST_CELLS and survey.scale.curve != "unknown"
    if not is_telling or (survey.is_normalised == trained.is_normalised and not has_other_total):
        is_total_known = not trained.is_normalised or bool(trained.total and survey.total)
        return normaliser, not stored.matches(trained.stored) and not is_total_known
    if trained.total is None:
        _refuse_scale(f"{survey.scale} that were {'' if survey.is_normalised else 'not '}divided by depth", trained)
    dividing = normaliser.dividing(survey, np.flatnonzero(survey.columns.is_gene))
    return replace(dividing, target_depth=np.full(dividing.n_read, trained.total)), survey.total is None


def has_training_total(responses: Normaliser, predictors: Normaliser, survey: Survey, *, is_assumed: bool) -> bool:
    """Predictors that are normalised again fit at any total, but a response that is taken as it is needs the fit's.

    In the response's units, the predictors should add up to about what they did in training.
    """
    if predictors.target_depth is None or (len(survey.values) < CELLS_FOR_MEANS and not is_assumed):
        return True
    depth = predictors.depth(survey.cells, survey.values)[:, 0] / predictors.target_depth[0]
    if responses.target_depth is not None:
        depth *= responses.target_depth[0] / np.maximum(responses.depth(survey.cells, survey.values)[:, 0], 1e-12)
    return bool(abs(np.log(max(np.median(depth), 1e-12))) < (_CONFIRMED if is_assumed else _TOLERATED + _CONFIRMED))


def _level_fault(linear: np.ndarray, profile: Profile, is_present: np.ndarray, *, is_assumed: bool) -> str | None:
    """A perturbation or a replicate moves some genes. Another scale moves them all, and alike."""
    low, high = profile.total_range * profile.linear_mean[is_present].sum() / max(profile.linear_mean.sum(), 1e-12)
    with np.errstate(over="ignore"):
        total = np.median(linear.sum(axis=1, dtype=float))
    if total > 4 * high or (0 < total < low / 4 and len(linear) >= CELLS_FOR_MEANS):
        return f"{'far larger' if total > high else 'far smaller'} than any training cell's"
    # The mean of a gene that few of these cells should have is mostly chance.
    is_sure = profile.share_detected[is_present] * len(linear) >= 20
    if len(linear) < CELLS_FOR_MEANS or is_sure.sum() < 5:
        return "on another scale, and too few to confirm a conversion" if is_assumed else None
    new, trained = linear.mean(axis=0, dtype=float)[is_sure], profile.linear_mean[is_present][is_sure]
    is_better = (trained >= np.median(trained)) | (len(trained) < 40)
    floor = 1e-3 * np.median(trained[is_better]) + 1e-12
    ratios = np.log((np.maximum(new, 0) + floor) / (trained + floor))[is_better]
    factor, scatter = np.median(ratios), 1.48 * np.median(np.abs(ratios - np.median(ratios)))
    # A few genes can all move together by chance or by biology; many cannot.
    if abs(factor) <= (_CONFIRMED if is_assumed else max(_TOLERATED, scatter * (3 if len(new) >= 30 else 6))):
        return None
    return f"about {np.exp(factor):.2g} times the training values in nearly every gene, as with another total or base"


def refuse_unlike(
    x: np.ndarray, trained: Normaliser, profile: Profile, is_present: np.ndarray, *, is_assumed: bool
) -> None:
    """Hold the surveyed cells, as the model would see them, against the training cells."""
    share_negative = profile.share_negative[is_present]
    if not share_negative.any():
        if np.mean(x < 0) > 0.1:
            _refuse_scale("often negative, as after scaling or centring", trained)
        # Whole numbers on both sides are on one scale, and any other level is their depth.
        if trained.is_normalised or trained.target_depth is not None:
            linear = trained.output[np.flatnonzero(is_present)].linear(x)
            if fault := _level_fault(linear, profile, is_present, is_assumed=is_assumed):
                _refuse_scale(fault, trained)
    elif np.median(share_negative) > 0.25 and x.shape[1] >= 10 and len(x) >= CELLS_FOR_MEANS and x.min() >= 0:
        _refuse_scale("never negative, while the training values were centred", trained)


def refuse_own_centring(stream: Stream, surveyed: np.ndarray, profile: Profile, obsm: str | None) -> None:
    """Means of exactly zero do not arise by chance. They are harmless only if the file holds the training cells too."""
    spread, known = surveyed.std(axis=0), profile.fingerprints
    is_near_zero = np.mean(np.abs(surveyed.mean(axis=0)) < 0.2 * spread) > 0.5 and np.mean(surveyed < 0) >= 0.1
    if len(surveyed) < CELLS_FOR_MEANS or not is_near_zero or not len(known):
        return

    def look(chunk: Chunk) -> tuple[np.ndarray, bool]:
        return chunk.x.sum(axis=0, dtype=float), bool(np.isin(fingerprints(chunk.x), known).any())

    sums, is_known = zip(*stream.map(look), strict=True)
    # Sampling alone would leave a mean of about one standard error.
    errors = np.abs(np.sum(sums, axis=0))[spread > 0] / np.sqrt(len(stream.cells)) / spread[spread > 0]
    if any(is_known) or np.quantile(errors, 0.8) > (0.01 if len(errors) >= 3 else 1e-4):
        return
    if obsm is not None:
        raise ValueError(
            f"obsm[{obsm!r}] is centred on these cells alone, as a file's own PCA is, so its axes are not the model's. "
            "Project the cells onto the training axes, as `scanpy.tl.ingest` does, or fit on the genes."
        )
    raise ValueError(
        "These values are centred on their own cells, as z-scores are, which removes the shifts that the model reads. "
        "Scale them by the training data's means, or fit and predict on counts or log values."
    )
