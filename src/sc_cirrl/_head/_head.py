"""The DRIG head (Shen, Bühlmann and Taeb), from each environment's second moments alone."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from sc_cirrl._utils._groups import group_moments, group_sums
from sc_cirrl._utils._linear import whitener

GAMMAS = np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 5, 7, 10, 15, 20, 30, 50])
#: A γ is stable while every direction keeps this share of the curvature that it has at γ = 1.
_MIN_CURVATURE = 0.25
_MAX_LEFT_OUT_FITS = 256
#: A gain under this share of the error is no reason to prefer anything, however certain it is.
NEGLIGIBLE_GAIN = 0.005


def moment_sums(z: np.ndarray, y: np.ndarray, env: np.ndarray, n_envs: int) -> np.ndarray:
    """Each environment's sum of outer products of (1, z, y). Sums over row blocks add up."""
    return group_moments(np.column_stack([np.ones(len(y)), z, y]), env, n_envs)


def centred(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each environment's mean and second moments of (z, y), about the controls' means."""
    raw = sums / np.maximum(sums[:, :1, :1], 1)
    shift = np.eye(sums.shape[1])
    shift[1:, 0] = -raw[0, 1:, 0]
    moments = shift @ raw @ shift.T
    return moments[:, 0, 1:], moments[:, 1:, 1:]


def check_gamma(gamma: object) -> None:
    is_number = isinstance(gamma, int | float | np.integer | np.floating) and 0 <= gamma < np.inf
    if not (is_number or (isinstance(gamma, str) and gamma == "auto")):
        raise ValueError(f"`gamma` must be 'auto' or a finite number, 0 or more, not {gamma!r}.")


@dataclass(frozen=True)
class Drig:
    """The problem min_b (−b, 1)ᵀ M (−b, 1), with M = (1 − γ) control + γ pooled."""

    control: np.ndarray
    pooled: np.ndarray
    #: A ridge penalty, relative to each latent's pooled moment, towards predicting with the first latent alone.
    shrinkage: float = 0.0

    @cached_property
    def _penalty(self) -> np.ndarray:
        return self.shrinkage * np.diag(np.diag(self.pooled)[:-1])

    @cached_property
    def _basis(self) -> tuple[np.ndarray, np.ndarray]:
        """Directions in which the curvature is 1 + (γ − 1) · growth, and their growth."""
        white = whitener(self.pooled[:-1, :-1] + self._penalty)
        growth, vectors = np.linalg.eigh(white.T @ (self.pooled - self.control)[:-1, :-1] @ white)
        return white @ vectors, growth

    @property
    def max_gamma(self) -> float:
        """The largest stable γ, rounded down to three digits."""
        least = self._basis[1].min(initial=0)
        if least > -1e-9:
            return np.inf
        exact = 1 + (1 - _MIN_CURVATURE) / -least
        unit = 10.0 ** (np.floor(np.log10(exact)) - 2)
        return float(f"{np.floor(exact / unit) * unit:.3g}")

    def moment(self, gamma: float) -> np.ndarray:
        return (1 - gamma) * self.control + gamma * self.pooled

    def coef(self, gamma: float) -> np.ndarray:
        """The minimiser, or NaN where the loss has no minimum."""
        basis, growth = self._basis
        curvature = 1 + (gamma - 1) * growth
        if gamma > 1 and curvature.min(initial=1) <= 0:
            return np.full(len(basis), np.nan)
        slope = basis.T @ (self.moment(gamma)[:-1, -1] + self._penalty[:, 0])
        return basis @ np.divide(slope, curvature, out=np.zeros_like(slope), where=curvature > 1e-9)


@dataclass(frozen=True)
class Head:
    """Everything that the head needs for any γ. Environment 0 is the controls."""

    sums: np.ndarray
    #: The same sums, with each cell's latents from an encoder that never saw its perturbation's response.
    cross_fitted: np.ndarray
    #: Environments that share a target are left out together. The controls have −1.
    group: np.ndarray
    env_weights: str
    shrinkage: float

    @property
    def sizes(self) -> np.ndarray:
        return self.sums[:, 0, 0]

    @property
    def n_groups(self) -> int:
        return len(np.unique(self.group[1:]))

    @cached_property
    def _weighted(self) -> tuple[np.ndarray, np.ndarray]:
        weights = self.sizes if self.env_weights == "cells" else np.ones(len(self.sizes))
        return weights, weights[:, None, None] * centred(self.sums)[1]

    @cached_property
    def problem(self) -> Drig:
        weights, moments = self._weighted
        return Drig(moments[0] / weights[0], moments.sum(0) / weights.sum(), self.shrinkage)

    @property
    def control_mean(self) -> np.ndarray:
        return self.sums[0, 0, 1:] / self.sizes[0]

    def solve(self, gamma: float) -> tuple[np.ndarray, float]:
        """The coefficients and the intercept."""
        if gamma > (limit := self.problem.max_gamma):
            raise ValueError(
                f"gamma={gamma:g} is too large for these latents: the perturbed cells vary less than the controls in "
                f"some direction, so the loss flattens and then has no minimum. The largest stable value is {limit:g}."
            )
        coef = self.problem.coef(gamma)
        return coef, float(self.control_mean[-1] - self.control_mean[:-1] @ coef)

    def worst_case_risk(self, gamma: float) -> float:
        """The unpenalised loss at the solution: the worst MSE over the shifts of Proposition 1."""
        residual = np.append(-self.problem.coef(gamma), 1)
        return float(residual @ self.problem.moment(gamma) @ residual)

    @property
    def worst_case_holds(self) -> bool:
        """Whether Δ = pooled − control is positive semidefinite, as Proposition 1 needs."""
        white = whitener(self.problem.pooled)
        return bool(np.linalg.eigvalsh(white.T @ (self.problem.pooled - self.problem.control) @ white)[0] > -1e-9)

    @cached_property
    def _left_out_problems(self) -> tuple[list[Drig], np.ndarray]:
        """The problem without each group, then the whole one for the controls; and each environment's problem."""
        weights, moments = self._weighted
        index = np.unique(self.group[1:], return_inverse=True)[1] % _MAX_LEFT_OUT_FITS
        n = index.max() + 1
        rest = moments.sum(0) - group_sums(moments[1:].reshape(len(index), -1), index, n).reshape(n, *moments.shape[1:])
        rest /= (weights.sum() - group_sums(weights[1:], index, n))[:, None, None]
        return [*(replace(self.problem, pooled=pooled) for pooled in rest), self.problem], np.append(n, index)

    @cached_property
    def _cross_fitted_centred(self) -> tuple[np.ndarray, np.ndarray]:
        return centred(self.cross_fitted)

    def left_out_coef(self, gamma: float) -> np.ndarray:
        """For each environment, the coefficients fitted without its group."""
        problems, index = self._left_out_problems
        return np.array([problem.coef(gamma) for problem in problems])[index]

    def left_out(self, gamma: float) -> tuple[np.ndarray, np.ndarray]:
        """Each environment's MSE and mean residual when neither the encoder nor the head has seen it."""
        means, moments = self._cross_fitted_centred
        residual = np.column_stack([-self.left_out_coef(gamma), np.ones(len(means))])
        mse = np.einsum("ei,eij,ej->e", residual, moments, residual)
        return np.where(np.isnan(mse), np.inf, mse), np.einsum("ei,ei->e", residual, means)

    def left_out_mse(self, gamma: float) -> np.ndarray:
        """Each perturbation's left-out MSE, without the controls'."""
        return self.left_out(gamma)[0][1:]

    def left_out_mse_of_mean(self) -> np.ndarray:
        """Each perturbation's MSE under the mean response of the other training environments."""
        means, moments = self._cross_fitted_centred
        others = ((means[:, -1].sum() - means[:, -1]) / (len(means) - 1))[1:]
        return moments[1:, -1, -1] - 2 * others * means[1:, -1] + others**2

    def choose_gamma(self) -> float:
        """The stable γ with the least left-out error, if it clearly beats γ = 1."""
        if self.n_groups < 3:
            return 1.0
        gammas = [1.0, *GAMMAS[(GAMMAS != 1) & (self.problem.max_gamma >= GAMMAS)]]
        return float(gammas[clearly_best(np.array([self.left_out_mse(gamma) for gamma in gammas]))])

    def first_latents(self, n_latent: int) -> "Head":
        keep = np.r_[: n_latent + 1, -1]
        return replace(self, sums=self.sums[:, keep][..., keep], cross_fitted=self.cross_fitted[:, keep][..., keep])


def clearly_best(errors: np.ndarray) -> int:
    """The best row of (candidates, perturbations), once each is charged its margin of error against the first."""
    usable = np.isfinite(errors).all(axis=1)
    if errors.shape[1] < 3 or not usable[0]:
        return 0
    gaps = errors[usable] - errors[0]
    charged = gaps.mean(1) + stdtrit(errors.shape[1] - 1, 0.975) * gaps.std(1, ddof=1) / np.sqrt(errors.shape[1])
    is_clear = charged.min() < -NEGLIGIBLE_GAIN * errors[0].mean()
    return int(np.flatnonzero(usable)[charged.argmin()]) if is_clear else 0
