"""Fitting a head from each environment's sums of products, which is all that it needs of the cells."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sc_cirrl._head._drig import GAMMAS, Drig, about
from sc_cirrl._head._head import Head, mean_by_target
from sc_cirrl._utils._arrays import group_moments, members, whitener
from sc_cirrl._utils._cells import Folds

#: Beyond the usual grid, the head changes ever more slowly.
_KNOTS = np.append(GAMMAS, [100, 1000, 1e6])
_RESPONSES_AT_ONCE = 32
#: See `needs_score`: a ratio of errors, a share of the error, and a number of standard errors.
_FAR_BETTER, _LARGE_GAIN, _CHANCE_Z = 2 / 3, 0.05, 3
#: The most error that one line for all environments may leave, over that of a line for each.
_ONE_LINE_IF_SUSPECT, _ONE_LINE_OTHERWISE = 2, 5


def environment_sums(
    latents: np.ndarray, score: np.ndarray, y: np.ndarray, env: np.ndarray, n_envs: int
) -> Iterator[np.ndarray]:
    """For each response, every environment's sums of products of (1, latents, score, response) where it is known."""

    def design(rows: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(rows)), latents.take(rows, axis=0)])

    groups, size = members(env, n_envs), 1 + latents.shape[1]
    of_all = np.empty((n_envs, size, size))
    for start in range(0, y.shape[1], _RESPONSES_AT_ONCE):
        some = slice(start, start + _RESPONSES_AT_ONCE)
        is_known = ~np.isnan(y[:, some].T)
        last_rows = np.zeros((len(is_known), n_envs, 2, size + 2))
        for i, rows in enumerate(groups):
            pair = np.stack([score[rows, some].T, y[rows, some].T], axis=1, dtype=float)
            pair, own = np.where(is_known[:, None, rows], pair, 0), design(rows)
            last_rows[:, i] = np.concatenate([pair @ own, pair @ pair.mT], axis=2)
            if start == 0:  # all responses share these
                of_all[i] = own.T @ own
        for known, last in zip(is_known, last_rows, strict=True):
            # The latents' own products are summed over the known cells or the missing ones, whichever are fewer.
            is_mostly_known = 2 * known.sum() > len(known)
            fewer = np.flatnonzero((known != is_mostly_known) & (env >= 0))
            of_fewer = group_moments(design(fewer), env[fewer], n_envs) if len(fewer) else np.zeros((1, 1, 1))
            sums = np.empty((n_envs, size + 2, size + 2))
            sums[:, :size, :size] = of_all - of_fewer if is_mostly_known else of_fewer
            sums[:, size:], sums[:, :size, size:] = last, last[..., :size].mT
            yield sums


def _unexplained(sums: np.ndarray) -> np.ndarray:
    """The sums of products of (score, response) that are left after regressing both on the latents."""
    slopes = np.linalg.pinv(sums[..., :-2, :-2], hermitian=True) @ sums[..., :-2, -2:]
    return sums[..., -2:, -2:] - sums[..., -2:, :-2] @ slopes


@dataclass(frozen=True)
class Regression:
    """The training cells of one response."""

    #: From `environment_sums`, with the score of a model that was blind to the cell's perturbation.
    sums: np.ndarray
    folds: Folds
    #: The environments that target the response itself, which the other genes cannot explain.
    is_own: np.ndarray
    env_weights: str
    #: Environments with fewer measured cells say too little about the error.
    min_cells: int

    @cached_property
    def n_cells(self) -> np.ndarray:
        return np.rint(self.sums[:, 0, 0])

    @cached_property
    def means(self) -> np.ndarray:
        """Each environment's, of (latents, score, response)."""
        return self.sums[:, 0, 1:] / np.maximum(self.n_cells, 1)[:, None]

    @cached_property
    def target(self) -> np.ndarray:
        """See `Head`."""
        is_scored = (self.n_cells > 0) & ~self.is_own & (self.folds.scored_in >= 0)
        least = min(self.min_cells, np.median(self.n_cells[is_scored]) if is_scored.any() else 0)
        return np.where(is_scored & (self.n_cells >= least), self.folds.target, -1)

    @cached_property
    def _is_seen(self) -> np.ndarray:
        """(fits, environments)."""
        return np.vstack([~self.folds.is_hidden, np.ones(len(self.sums), bool)])

    def moments(self, *, with_own: bool) -> np.ndarray:
        """By fit, DRIG's control and pooled moments."""
        weights = self.n_cells if self.env_weights == "cells" else np.sign(self.n_cells)
        weights = weights * (with_own | ~self.is_own) * self._is_seen
        shares = weights / weights.sum(1, keepdims=True) / np.maximum(self.n_cells, 1)
        pooled = about(self.means[0], np.tensordot(shares, self.sums, 1))
        return np.stack(np.broadcast_arrays(about(self.means[0], self.sums[0] / self.n_cells[0]), pooled), axis=1)

    def shared_levels(self, coef_by_fit: np.ndarray) -> np.ndarray:
        """By fit, the targets' mean residual less the controls', shrunk to 0 within two standard errors.

        The controls may be few, or differ from all perturbed cells in a way that the genes do not show.
        """
        shifts, levels = self.means - self.means[0], np.zeros(len(coef_by_fit))
        for fit, (coef, is_seen) in enumerate(zip(coef_by_fit, self._is_seen, strict=True)):
            own = mean_by_target(shifts @ np.append(-coef, 1), np.where(is_seen, self.target, -1), self.n_cells)
            if len(own) >= 3 and own.mean():
                levels[fit] = own.mean() * max(0, 1 - 4 * own.var(ddof=1) / len(own) / own.mean() ** 2)
        return levels

    def _left_out_mse(self, coef: np.ndarray, level: np.ndarray) -> np.ndarray:
        """(heads, environments), from coefficients as (fits, heads, inputs) and levels as (fits, heads)."""
        intercept = self.means[0, -1] - coef @ self.means[0, :-1] + level
        residual = np.concatenate([-intercept[..., None], -coef, np.ones_like(intercept)[..., None]], axis=2)
        mse = np.empty((coef.shape[1], len(self.sums)))
        for fit in np.unique(self.folds.scored_in):
            envs = self.folds.scored_in == fit
            mse[:, envs] = np.einsum("eih,hi->he", self.sums[envs] @ residual[fit].T, residual[fit])
        is_scored = (self.n_cells > 0) & np.append(True, self.folds.scored_in[1:] >= 0)
        return np.where(is_scored, np.where(np.isnan(mse), np.inf, mse) / np.maximum(self.n_cells, 1), np.nan)

    def _mse_of_mean(self) -> np.ndarray:
        """Each environment's MSE in predicting the mean response of the environments in the other folds."""
        mean, square = self.means[:, -1], self.sums[:, -1, -1] / np.maximum(self.n_cells, 1)
        is_seen = ((self.target >= 0) | (np.arange(len(mean)) == 0)) & self._is_seen
        others = (is_seen @ mean / is_seen.sum(1))[self.folds.scored_in]
        return square - 2 * others * mean + others**2

    def head_of(self, moments: np.ndarray, default_coef: np.ndarray, default_level: np.ndarray, gamma: float) -> Head:
        """Keep what a head needs, with `gamma` among the knots. It starts as the default."""
        problems = [Drig(*own) for own in moments]
        knots = np.sort(np.minimum(np.append(_KNOTS, gamma), problems[-1].max_gamma))
        coef = np.concatenate([[problem.path(knots) for problem in problems], default_coef[:, None]], axis=1)
        level = np.column_stack([np.zeros((len(moments), len(knots))), default_level])

        whole = Drig(*self.moments(with_own=True)[-1])
        usual = Drig(*self.moments(with_own=False)[-1]) if self.is_own.any() else whole
        residual = np.column_stack([-coef[-1], np.ones(len(knots) + 1)])
        risk = np.einsum("hi,hij,hj->h", residual, [*map(whole.moment, knots), usual.pooled], residual)

        white = whitener(usual.control[:-1, :-1])
        growth, axes = np.linalg.eigh(white.T @ (usual.pooled - usual.control)[:-1, :-1] @ white)
        padding = (0, len(white) - len(growth))  # all responses' arrays are stored as one
        return Head(
            origin=self.means[0],
            moments=moments,
            default_coef=default_coef,
            default_level=default_level,
            knots=knots,
            mse_table=self._left_out_mse(coef, level).astype(np.float32),
            risk_table=risk,
            risk_holds=np.array([whole.has_worst_case, usual.has_worst_case and not default_level[-1]]),
            shift_axes=np.pad(white @ axes, ((0, 0), padding)),
            shift_growth=np.pad(growth, padding),
            n_cells=self.n_cells.astype(np.int32),
            mse_of_mean=self._mse_of_mean().astype(np.float32),
            is_own=self.is_own,
            target=self.target.astype(np.int32),
            max_gamma=problems[-1].max_gamma,
            uses_score=bool(self.sums[:, -2, -2].any()),
        )

    def head(self, gamma: float | str = "auto") -> Head:
        moments = self.moments(with_own=True)
        if self.sums[:, -2, -2].any():
            coef = np.tile(np.eye(moments.shape[-1] - 1)[-1], (len(moments), 1))
            level = self.shared_levels(coef)
        else:
            coef = np.array([Drig(*own).coef(1) for own in self.moments(with_own=False)])
            level = np.zeros(len(moments))
        return self.head_of(moments, coef, level, 1.0 if isinstance(gamma, str) else gamma).at(gamma)

    def without_score(self) -> "Regression":
        sums = self.sums.copy()
        sums[:, -2] = sums[:, :, -2] = 0
        return replace(self, sums=sums)

    def needs_score(self) -> bool:
        """Whether the score is far better in left-out perturbations, or the response is not linear in the latents.

        A few perturbations' errors differ by a quarter by chance alone. Under the paper's model the response is linear
        within every environment, with slopes of its own. So the score adds nothing there, and one line for all
        environments fits fairly well. Slightly inexact latents let the score add a little, which alone is no curve.
        """
        heads = self.head(), self.without_score().head()
        with_score, without = (head.by_target(head.mse_table[-1]) for head in heads)
        is_far_better = np.log(with_score / without).sum() < np.log(_FAR_BETTER) * len(without)
        sums = self.sums[self.n_cells > 2 * self.sums.shape[1]]
        (of_score, shared), (_, of_response) = _unexplained(sums).sum(0)
        by_chance = _CHANCE_Z**2 / max(sums[:, 0, 0].sum(), 1)
        adds_at_all, adds_much = (shared**2 > (by_chance + gain) * of_score * of_response for gain in (0, _LARGE_GAIN))
        tolerated = _ONE_LINE_IF_SUSPECT if adds_at_all else _ONE_LINE_OTHERWISE
        return is_far_better or adds_much or _unexplained(sums.sum(0))[1, 1] > tolerated * of_response
