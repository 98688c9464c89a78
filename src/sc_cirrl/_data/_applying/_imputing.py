"""Predictors that new data lack, or have only as zeros."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._data._profile import Factors, Profile
from sc_cirrl._data._values._reader import Panel
from sc_cirrl._utils._messages import listing, logger

#: A gene is taken for padding if it is zero in all cells, although this many should have had it.
_EXPECTED_DETECTIONS = 40
#: The most that may be missing: of the genes or the depth, and of the variance of a prediction.
_MAX_MISSING, _MAX_LOST = 0.5, 0.2


def is_padding(values: np.ndarray, share_detected: np.ndarray, is_targeted: np.ndarray) -> np.ndarray:
    """Mark the columns that are zero in every surveyed cell, beyond what a lower depth or a knockdown explains."""
    n_detected = np.count_nonzero(values, axis=0)
    is_zero = n_detected == 0
    expected = len(values) * share_detected
    relative_depth = min(n_detected.sum() / max(expected[~is_zero].sum(), 1), 1)
    is_expected = ~is_targeted & (expected * relative_depth > _EXPECTED_DETECTIONS)
    # Another cell line silences genes too, but it leaves traces of some, and switches others on.
    n_switched_on = (n_detected > 10 * expected + _EXPECTED_DETECTIONS).sum()
    n_nearly_zero = (is_expected & ~is_zero & (n_detected < 0.05 * expected * relative_depth)).sum()
    return is_zero & is_expected & (n_nearly_zero + n_switched_on < max(3, 0.1 * (is_zero & is_expected).sum()))


@dataclass(frozen=True)
class Imputer:
    """Fills in missing predictors with their expected values, given the others."""

    present: np.ndarray
    missing: np.ndarray
    factors: Factors
    #: From the present genes to the factors.
    weights: np.ndarray
    #: What the filling adds to the squared error of each output.
    added_variance: np.ndarray

    @classmethod
    def of(cls, factors: Factors, is_present: np.ndarray, loadings: np.ndarray) -> "Imputer":
        present, missing = np.flatnonzero(is_present), np.flatnonzero(~is_present)
        weights, covariance = factors[present].posterior()
        on_factors = factors.loadings[missing].T @ loadings[missing]
        added = np.einsum("ko,kl,lo->o", on_factors, covariance, on_factors)
        return cls(present, missing, factors, weights, added + factors.own_variance[missing] @ loadings[missing] ** 2)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """All the predictors, from the levelled ones that are present."""
        mean, whole = self.factors.mean, np.empty((len(x), len(self.factors.mean)), np.float32)
        whole[:, self.present] = x
        expected = (x - mean[self.present]) @ self.weights @ self.factors.loadings[self.missing].T
        whole[:, self.missing] = mean[self.missing] + expected
        return whole


def _missing_genes_error(panel: Panel, lacking: np.ndarray, why: str = "") -> ValueError:
    return ValueError(
        f"The data lack {len(lacking):,} of the {len(panel.names):,} genes that the model needs, or have them only as "
        f"zeros{why}: {listing(panel.symbols[lacking])}. "
        "Refit with `mask_var=` set to the genes that both screens have."
    )


def require_enough_genes(panel: Panel, found: np.ndarray, *, can_impute: bool) -> None:
    is_missing = found < 0
    is_too_many = max(is_missing[: panel.n_read].mean(), panel.share[is_missing].sum()) > _MAX_MISSING
    if is_too_many or (is_missing.any() and not can_impute):
        raise _missing_genes_error(panel, np.flatnonzero(is_missing))


def imputer_for(panel: Panel, found: np.ndarray, profile: Profile, loadings: np.ndarray) -> Imputer | None:
    """Refuses if the missing genes carry much of a prediction that the others cannot replace."""
    if (is_present := found[: panel.n_read] >= 0).all():
        return None
    imputer, response_variance = (
        Imputer.of(profile.factors, is_present, loadings),
        profile.unlevelled.responses.variance,
    )
    lost, whole = imputer.added_variance, profile.factors.variance_of(loadings)
    if len(response_variance):  # a response that is hardly predicted has little to lose
        shares = lost / np.maximum(whole, 0.1 * response_variance)
    else:
        shares = lost.sum(keepdims=True) / whole.sum()
    weight = profile.factors.own_variance[imputer.missing] * loadings[imputer.missing, shares.argmax()] ** 2
    by_weight = imputer.missing[np.argsort(-weight, kind="stable")]
    if shares.max() > _MAX_LOST:
        raise _missing_genes_error(panel, by_weight, f", and they carry {shares.max():.0%} of a prediction")
    logger.info(
        f"Imputed {len(by_weight):,} predictors that are missing or all zero: {listing(panel.symbols[by_weight])}."
    )
    return imputer
