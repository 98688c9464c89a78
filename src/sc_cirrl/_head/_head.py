"""One response's head as it is stored: its coefficients at any γ, and its errors on perturbations it had not seen."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from sc_cirrl._head._drig import GAMMAS, Drig, about

#: A gain under this share of the error is no reason to prefer anything, however certain it is.
NEGLIGIBLE_GAIN = 0.005
#: Left-out scores come from one network and predictions from five, which flatters any head that leans on the latents.
_GAIN_OVER_SCORE = 0.05
#: With too few targets to be sure, the mean counts as beaten by a gain this large.
_EVIDENT_GAIN = 0.1
#: In directions where training hardly shifted, this share of the controls' variance stands in for the shift.
_SHIFT_FLOOR = 0.1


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
class Head:
    """A regression of the response on the inputs (latents, score). Environment 0 is the controls.

    The head in use is DRIG's at `gamma`, or else the default: the score alone or, where there is none, the pooled
    regression. Arrays by fit have a row without each fold of perturbations, and a last one with all of them.
    """

    #: The controls' means of (inputs, response), and by fit DRIG's control and pooled moments about them.
    origin: np.ndarray
    moments: np.ndarray
    #: By fit, the default's coefficients, and its intercept beyond the one that centres the controls.
    default_coef: np.ndarray
    default_level: np.ndarray
    #: The values of γ at which errors are kept. Those in between are interpolated, as an environment's sums of
    #: products would take a hundred times the room.
    knots: np.ndarray
    #: At each knot, and lastly for the default: each environment's left-out MSE, and the risk of Proposition 1.
    mse_table: np.ndarray
    risk_table: np.ndarray
    #: Whether that proposition's condition holds, for DRIG and for the default.
    risk_holds: np.ndarray
    #: Axes in which the controls' inputs are white, and what the training shifts add to the variance along each.
    shift_axes: np.ndarray
    shift_growth: np.ndarray
    #: For each environment: its measured cells, the MSE of the other folds' mean, and whether it targets the response.
    n_cells: np.ndarray
    mse_of_mean: np.ndarray
    is_own: np.ndarray
    #: Guides of one target share a number. It is −1 where the errors do not stand for a new perturbation's.
    target: np.ndarray
    max_gamma: float
    uses_score: bool
    gamma: float = 1.0
    is_default: bool = True

    def at(self, gamma: float | str) -> "Head":
        """DRIG's head at this γ. With "auto" it is the default, unless some stable γ is clearly better."""
        if not isinstance(gamma, str):
            if gamma > self.max_gamma:
                raise ValueError(
                    f"gamma={gamma:g} is too large for these latents: the perturbed cells vary less than the controls "
                    "in some direction, so the loss flattens and then has no minimum. "
                    f"The largest stable value is {self.max_gamma:g}."
                )
            return replace(self, gamma=float(gamma), is_default=False)
        heads = [replace(self, gamma=1.0, is_default=True), *map(self.at, GAMMAS[self.max_gamma >= GAMMAS])]
        errors = np.array([head.target_mse for head in heads])
        return heads[clearly_best(errors, _GAIN_OVER_SCORE if self.uses_score else NEGLIGIBLE_GAIN)]

    @property
    def is_score_alone(self) -> bool:
        """Whether no γ is in use, although `gamma` is 1."""
        return self.is_default and self.uses_score

    @cached_property
    def coef_by_fit(self) -> np.ndarray:
        """(fits, inputs), with NaN where a fold's loss has no minimum."""
        if self.is_default:
            return self.default_coef
        return np.array([Drig(*moments).coef(self.gamma) for moments in self.moments])

    @property
    def centring_by_fit(self) -> np.ndarray:
        """The intercepts that leave the training controls no mean residual."""
        return self.origin[-1] - self.coef_by_fit @ self.origin[:-1]

    @property
    def intercept_by_fit(self) -> np.ndarray:
        return self.centring_by_fit + self.is_default * self.default_level

    @cached_property
    def coef(self) -> np.ndarray:
        return self.default_coef[-1] if self.is_default else Drig(*self.moments[-1]).coef(self.gamma)

    @property
    def intercept(self) -> float:
        return float(self.origin[-1] - self.coef @ self.origin[:-1] + self.is_default * self.default_level[-1])

    @property
    def is_trained(self) -> np.ndarray:
        """Mark the environments that this head learnt from."""
        return (self.n_cells > 0) & ~(self.is_own & self.is_default)

    def _in_use(self, table: np.ndarray) -> np.ndarray:
        if self.is_default:
            return table[-1].astype(float)
        upper = min(int(np.searchsorted(self.knots, self.gamma)), len(self.knots) - 1)
        if self.knots[upper] <= self.gamma:
            return table[upper].astype(float)
        share = (self.gamma - self.knots[upper - 1]) / (self.knots[upper] - self.knots[upper - 1])
        return (1 - share) * table[upper - 1].astype(float) + share * table[upper]

    @property
    def left_out_mse(self) -> np.ndarray:
        """Each environment's MSE when no stage has seen its response; NaN if that is unknown."""
        return self._in_use(self.mse_table)

    def by_target(self, values: np.ndarray) -> np.ndarray:
        """Average the environments' values over each target's cells: its guides are one perturbation."""
        return mean_by_target(values, self.target, self.n_cells)

    @property
    def target_mse(self) -> np.ndarray:
        """Each target's left-out MSE. Bounds, verdicts and the choice of γ all rest on these."""
        return self.by_target(self.left_out_mse)

    @property
    def beats_mean(self) -> bool:
        ours, of_mean = self.target_mse, self.by_target(self.mse_of_mean)
        if not ours.sum() < of_mean.sum():
            return False
        # Each error as a share of the two, so that one strong perturbation does not hide the rest.
        is_clear = clearly_best(np.array([of_mean, ours]) / (of_mean + ours)) == 1
        return bool(is_clear or ours.sum() < (1 - _EVIDENT_GAIN) * of_mean.sum())

    def worst_case(self) -> tuple[float, bool]:
        """The largest MSE over the shifts of Proposition 1, and whether its condition holds."""
        return float(self._in_use(self.risk_table)), bool(self.risk_holds[int(self.is_default)])

    def spread(self) -> tuple[float, float]:
        """The mean squares of the training cells' predictions and responses, about the controls' mean."""
        pooled = self.moments[-1, 1]
        return float(self.coef @ pooled[:-1, :-1] @ self.coef), float(pooled[-1, -1])

    def covering_gamma(self, sums: np.ndarray) -> np.ndarray:
        """For each group's sums of (1, inputs), the least γ whose set of shifts holds it, allowing for sampling."""
        is_kept = self.shift_axes.any(axis=0)
        axes, spread = self.shift_axes[:, is_kept], np.sqrt(np.maximum(self.shift_growth[is_kept], _SHIFT_FLOOR))
        by_chance = (1 + np.sqrt(len(spread) / sums[:, :1, :1])) ** 2
        excess = axes.T @ about(self.origin[:-1], sums / sums[:, :1, :1]) @ axes - by_chance * np.eye(len(spread))
        return np.linalg.eigvalsh(excess / np.outer(spread, spread)).max(1, initial=0)


def stacked_coef(heads: list[Head]) -> np.ndarray:
    """(fits, latents + 1, responses)."""
    for head in heads:
        if not np.isfinite(head.coef_by_fit).all():
            raise ValueError(
                f"γ = {head.gamma:g} is unstable once perturbations are left out. Lower it with `set_gamma`."
            )
    return np.stack([head.coef_by_fit for head in heads], axis=2)


def linear_by_fit(coef: np.ndarray, fit: np.ndarray, latents: np.ndarray, score: np.ndarray) -> np.ndarray:
    """(rows, responses): each row under its own `fit` of `stacked_coef`, without an intercept."""
    found = np.empty(score.shape)
    for number in np.unique(fit):
        rows = np.flatnonzero(fit == number)
        found[rows] = score[rows] * coef[number, -1]
        if coef[number, :-1].any():  # the default head has only the score
            found[rows] += latents[rows] @ coef[number, :-1]
    return found


def mean_by_target(values: np.ndarray, target: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    is_counted = target >= 0
    sizes = np.bincount(target[is_counted], n_cells[is_counted])
    return np.bincount(target[is_counted], n_cells[is_counted] * values[is_counted])[sizes > 0] / sizes[sizes > 0]
