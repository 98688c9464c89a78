"""The heads of all responses, as they are stored, and the choices that left-out errors make for them."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from sc_cirrl._head._drig import GAMMAS
from sc_cirrl._head._head import Head
from sc_cirrl._head._sums import Sums
from sc_cirrl._utils._cells import Folds

#: A gain under this share of the error is no reason to prefer anything, however certain it is.
NEGLIGIBLE_GAIN = 0.005
#: Left-out scores come from one network and predictions from five, which flatters any head that leans on the latents.
_GAIN_OVER_SCORE = 0.05
#: How firmly the cautious head is held to the score, which is already a prediction.
_SHRINKAGE = 100.0
#: See `_gains`: a ratio of errors, a share of the error, and a number of standard errors.
_FAR_BETTER, _LARGE_GAIN, _CHANCE_Z = 2 / 3, 0.05, 3
#: The most error that one line for all environments may leave, over that of a line for each.
_ONE_LINE_IF_SUSPECT, _ONE_LINE_OTHERWISE = 2, 5


def clearly_best(errors: np.ndarray, least_gain: float = NEGLIGIBLE_GAIN) -> int:
    """The best row of (candidates, targets), once each is charged its margin of error against the first."""
    usable = np.isfinite(errors).all(axis=1)
    if errors.shape[1] < 3 or not usable[0]:
        return 0
    gaps = errors[usable] - errors[0]
    charged = gaps.mean(1) + stdtrit(errors.shape[1] - 1, 0.975) * gaps.std(1, ddof=1) / np.sqrt(errors.shape[1])
    is_clear = charged.min() < -least_gain * errors[0].mean()
    return int(np.flatnonzero(usable)[charged.argmin()]) if is_clear else 0


@dataclass(frozen=True)
class Heads:
    """A head is either the paper's at some γ, or cautious: at γ = 1, held to the score, and without `is_own`."""

    sums: Sums
    fitted_sums: Sums | None
    folds: Folds
    env_weights: str
    #: (responses, environments): the perturbations that target the response itself.
    is_own: np.ndarray
    #: Environments with fewer measured cells say too little about the error.
    min_cells: int
    #: For each response:
    uses_score: np.ndarray
    is_cautious: np.ndarray
    gamma: np.ndarray
    #: The penalties of the cautious head and of the other, and the input that they hold to.
    cautious_shrinkage: float = _SHRINKAGE
    shrinkage: float = 0.0
    anchor: int = -1
    #: Whether a cautious head with a score is levelled on the perturbed cells. See `Head`.
    follows_perturbed: bool = True

    @classmethod
    def of(
        cls, sums: Sums, folds: Folds, env_weights: str, is_own: np.ndarray, min_cells: int, *, has_scores: bool
    ) -> "Heads":
        """Cautious heads."""
        ones = np.ones(len(is_own))
        return cls(sums, None, folds, env_weights, is_own, min_cells, ones == has_scores, ones == 1, ones)

    def without_idle_scores(self) -> "Heads":
        """Drop a score where the latents alone do as well, on left-out perturbations and among their cells."""
        plain = replace(self, uses_score=np.zeros(len(self), bool))
        return replace(self, uses_score=np.array([_gains(self[r], plain[r]) for r in range(len(self))]))

    def __len__(self) -> int:
        return len(self.gamma)

    def __getitem__(self, response: int) -> Head:
        """The head in use."""
        return self._head(response, self.gamma[response], is_cautious=self.is_cautious[response])

    def explicit(self, response: int, gamma: float) -> Head:
        """The head that an explicit γ gives."""
        return self._head(response, gamma, is_cautious=False)

    def _head(self, response: int, gamma: float, *, is_cautious: bool) -> Head:
        sums, is_own = self.sums[response], self.is_own[response]
        if not self.uses_score[response]:
            sums[:, -2] = sums[:, :, -2] = 0
        sizes = sums[:, 0, 0]
        weights = (sizes if self.env_weights == "cells" else np.sign(sizes)) * ~(is_own & is_cautious)
        is_scored = (sizes > 0) & ~is_own & (self.folds.scored_in >= 0)
        least = min(self.min_cells, np.median(sizes[is_scored]) if is_scored.any() else 0)
        is_held = bool(is_cautious and self.uses_score[response])
        shrinkage = self.cautious_shrinkage if is_held else self.shrinkage
        fitted_sums = sums if self.fitted_sums is None else self.fitted_sums[response]
        is_typical = is_scored & (sizes >= least)
        return Head(
            sums,
            fitted_sums,
            self.folds,
            weights,
            is_typical,
            float(gamma),
            shrinkage,
            self.anchor,
            is_held and self.follows_perturbed,
        )

    def _choose(self, response: int) -> tuple[float, bool]:
        """Stay cautious unless some stable γ is clearly better."""
        free = self.explicit(response, 1)
        gammas = GAMMAS[free.problem.max_gamma >= GAMMAS]
        candidates = [self._head(response, 1, is_cautious=True), *(free.at(gamma) for gamma in gammas)]
        least_gain = _GAIN_OVER_SCORE if self.uses_score[response] else NEGLIGIBLE_GAIN
        best = clearly_best(np.array([head.target_mse for head in candidates]), least_gain)
        return candidates[best].gamma, best == 0

    def with_gamma(self, gamma: float | str, responses: list[int]) -> "Heads":
        gammas, is_cautious = self.gamma.copy(), self.is_cautious.copy()
        for response in responses:
            gammas[response], is_cautious[response] = self._choose(response) if gamma == "auto" else (gamma, False)
        return replace(self, gamma=gammas, is_cautious=is_cautious)


def _unexplained(sums: np.ndarray) -> np.ndarray:
    """The sums of products of (score, response) that are left after regressing both on the latents."""
    slopes = np.linalg.pinv(sums[..., :-2, :-2], hermitian=True) @ sums[..., :-2, -2:]
    return sums[..., -2:, -2:] - sums[..., -2:, :-2] @ slopes


def _gains(with_score: Head, without: Head) -> bool:
    """Whether the score is far better in left-out perturbations, or the response is not linear in the latents.

    A few perturbations' errors differ by a quarter by chance alone. Under the paper's model the response is linear
    within every environment, with slopes of its own. So the score adds nothing there, and one line for all
    environments fits fairly well. Slightly inexact latents let the score add a little, which alone is no curve.
    """
    log_ratios = np.log(with_score.target_mse / without.target_mse)
    is_far_better = log_ratios.sum() < np.log(_FAR_BETTER) * len(log_ratios)
    sums = with_score.sums[with_score.sizes > 2 * with_score.sums.shape[1]]
    (of_score, shared), (_, of_response) = _unexplained(sums).sum(0)
    by_chance = _CHANCE_Z**2 / max(sums[:, 0, 0].sum(), 1)
    adds_at_all, adds_much = (shared**2 > (by_chance + gain) * of_score * of_response for gain in (0, _LARGE_GAIN))
    tolerated = _ONE_LINE_IF_SUSPECT if adds_at_all else _ONE_LINE_OTHERWISE
    return is_far_better or adds_much or _unexplained(sums.sum(0))[1, 1] > tolerated * of_response
