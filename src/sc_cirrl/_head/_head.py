"""One response's head: its coefficients at any γ, and its errors on the perturbations that it has not seen."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sc_cirrl._head._drig import Drig
from sc_cirrl._head._sums import about
from sc_cirrl._utils._cells import Folds


@dataclass(frozen=True)
class Head:
    """A regression of the response on (latents, score). Environment 0 is the controls."""

    #: Each environment's sums of products of (1, latents, score, response), with the score of a model blind to it.
    sums: np.ndarray
    #: The sums that the coefficients are fitted to. They differ only in a model of format 1.
    fitted_sums: np.ndarray
    folds: Folds
    #: Each environment's weight in the fit; 0 for one that takes no part.
    weights: np.ndarray
    #: The environments whose errors stand for those of a new perturbation.
    is_typical: np.ndarray
    gamma: float = 1.0
    #: See `Drig`.
    shrinkage: float = 0.0
    anchor: int = -1
    #: Whether the intercept allows for a residual that the perturbations share. Otherwise it centres the controls.
    follows_perturbed: bool = False

    @property
    def sizes(self) -> np.ndarray:
        return self.sums[:, 0, 0]

    @property
    def control_mean(self) -> np.ndarray:
        """Of (latents, score, response)."""
        return self.fitted_sums[0, 0, 1:] / self.sizes[0]

    def _problems(self, sums: np.ndarray, weights: np.ndarray) -> list[Drig]:
        """DRIG's problem for each row of environment weights."""
        shares = weights / weights.sum(1, keepdims=True) / np.maximum(self.sizes, 1)
        origin = sums[0, 0, 1:] / self.sizes[0]
        control = about(origin, sums[0] / self.sizes[0])
        return [
            Drig(control, pooled, self.shrinkage, self.anchor)
            for pooled in about(origin, np.tensordot(shares, sums, 1))
        ]

    @cached_property
    def problem(self) -> Drig:
        return self._problems(self.fitted_sums, self.weights[None])[0]

    @cached_property
    def _fold_problems(self) -> list[Drig]:
        return self._problems(self.fitted_sums, self.weights * ~self.folds.is_hidden)

    def at(self, gamma: float) -> "Head":
        """The same head at another γ. It shares the factorisations, which do not depend on γ."""
        head = replace(self, gamma=float(gamma))
        vars(head).update(problem=self.problem, _fold_problems=self._fold_problems)
        return head

    def require_stable(self) -> None:
        if self.gamma > (limit := self.problem.max_gamma):
            raise ValueError(
                f"gamma={self.gamma:g} is too large for these latents: the perturbed cells vary less than the controls "
                "in some direction, so the loss flattens and then has no minimum. "
                f"The largest stable value is {limit:g}."
            )

    @cached_property
    def coef(self) -> np.ndarray:
        """On (latents, score)."""
        self.require_stable()
        return self.problem.coef(self.gamma)

    @property
    def intercept(self) -> float:
        return float(
            self.control_mean[-1] - self.control_mean[:-1] @ self.coef + self._level(self.coef, self.is_typical)
        )

    def _level(self, coef: np.ndarray, is_seen: np.ndarray) -> float:
        """The targets' mean residual less the controls', shrunk to 0 within two standard errors.

        The controls may be few, or differ from all perturbed cells in a way that the genes do not show.
        """
        if not self.follows_perturbed:
            return 0.0
        residuals = self.sums[:, 0, 1:] @ np.append(-coef, 1) / np.maximum(self.sizes, 1)
        shifts = replace(self, is_typical=is_seen).by_target(residuals - residuals[0])
        if len(shifts) < 3 or not shifts.mean():
            return 0.0
        return shifts.mean() * max(0, 1 - 4 * shifts.var(ddof=1) / len(shifts) / shifts.mean() ** 2)

    @cached_property
    def _fold_coef(self) -> np.ndarray:
        """The coefficients without each fold, and lastly with all. NaN where that loss has no minimum."""
        return np.array([problem.coef(self.gamma) for problem in [*self._fold_problems, self.problem]])

    @property
    def left_out_coef(self) -> np.ndarray:
        """For each environment, the coefficients fitted without its fold."""
        return self._fold_coef[self.folds.scored_in]

    @cached_property
    def left_out_intercept(self) -> np.ndarray:
        mean, is_seen = (
            self.sums[0, 0, 1:] / self.sizes[0],
            [*(self.is_typical & ~self.folds.is_hidden), self.is_typical],
        )
        levels = [self._level(coef, own) for coef, own in zip(self._fold_coef, is_seen, strict=True)]
        return (mean[-1] - self._fold_coef @ mean[:-1] + levels)[self.folds.scored_in]

    @cached_property
    def left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Each environment's MSE and mean residual when no stage has seen its response; NaN if that is unknown."""
        residual = np.column_stack([-self.left_out_intercept, -self.left_out_coef, np.ones(len(self.sums))])
        is_scored = (self.sizes > 0) & np.append(True, self.folds.scored_in[1:] >= 0)
        products = (self.sums @ residual[..., None])[..., 0] / np.maximum(self.sizes, 1)[:, None]
        mse = np.nan_to_num((products * residual).sum(1), nan=np.inf, posinf=np.inf)
        return np.where(is_scored, mse, np.nan), np.where(is_scored, products[:, 0], np.nan)

    def by_target(self, values: np.ndarray) -> np.ndarray:
        """Average the typical environments' values over each target's cells: its guides are one perturbation."""
        targets, sizes = self.folds.target[self.is_typical], self.sizes[self.is_typical]
        n_cells = np.bincount(targets, sizes)
        return np.bincount(targets, sizes * values[self.is_typical])[n_cells > 0] / n_cells[n_cells > 0]

    @property
    def target_mse(self) -> np.ndarray:
        """Each target's left-out MSE. Bounds, verdicts and the choice of γ all rest on these."""
        return self.by_target(self.left_out[0])

    @property
    def target_mse_of_mean(self) -> np.ndarray:
        """The same for predicting the mean response of the environments in the other folds."""
        mean, square = (self.sums[:, row, -1] / np.maximum(self.sizes, 1) for row in (0, -1))
        is_seen = (self.is_typical | (np.arange(len(mean)) == 0)) & ~self.folds.is_hidden
        others = (is_seen @ mean / is_seen.sum(1))[self.folds.scored_in]
        return self.by_target(square - 2 * others * mean + others**2)

    def worst_case(self) -> tuple[float, bool]:
        """The largest MSE over the shifts of Proposition 1, and whether its condition holds."""
        problem, residual = self._problems(self.sums, self.weights[None])[0], np.append(-self.coef, 1)
        is_centred = not self._level(self.coef, self.is_typical)
        return float(residual @ problem.moment(self.gamma) @ residual), is_centred and problem.has_worst_case
