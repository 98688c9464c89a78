"""A Bayesian regression of the left-out perturbations' mean residuals, which corrects a new one's mean prediction."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from sc_cirrl._effects._design import Design
from sc_cirrl._effects._mixture import Mixture
from sc_cirrl._effects._model_error import ModelError
from sc_cirrl._utils._groups import group_sums

_N_ROUNDS = 3


@dataclass(frozen=True)
class LeftOut:
    """One response in the training perturbations, each predicted by a model that never saw it."""

    design: Design
    #: Each one's mean response and mean residual, less the controls'.
    effect: np.ndarray
    residual: np.ndarray
    n_cells: np.ndarray
    #: The variance of its cells' residuals.
    variance: np.ndarray
    target: np.ndarray
    #: Those whose errors stand for a new perturbation's.
    is_typical: np.ndarray
    n_controls: float
    #: The residual variance of a typical cell.
    cell_variance: float

    def by_target(self, is_used: np.ndarray) -> "LeftOut":
        """Merge the guides of each target, which share the model's error, and drop the perturbations not used."""
        targets, codes = np.unique(self.target[is_used], return_inverse=True)
        n_cells = np.bincount(codes, self.n_cells[is_used], len(targets))
        shares = self.n_cells[is_used] / n_cells[codes]

        def mean(values: np.ndarray) -> np.ndarray:
            return group_sums((values[is_used].T * shares).T, codes, len(targets))

        design = Design(*map(mean, vars(self.design).values()))
        return LeftOut(
            design,
            mean(self.effect),
            mean(self.residual),
            n_cells,
            mean(self.variance),
            targets,
            n_cells > 0,
            self.n_controls,
            self.cell_variance,
        )


@dataclass(frozen=True)
class Corrected:
    """What to add to each perturbation's mean prediction."""

    value: np.ndarray
    #: The sampling variance that this adds.
    amplified: np.ndarray
    #: The design's, raised by the coefficients' uncertainty.
    difficulty: np.ndarray
    #: The size of the largest effect that the correction was learnt from.
    largest_seen: np.ndarray
    #: By how much the design's `distance` exceeds that of every perturbation learnt from.
    beyond_seen: np.ndarray
    #: The model's error in each one, and what all the training perturbations say of such errors.
    error: Mixture
    model_error: ModelError


@dataclass(frozen=True)
class Correction:
    """The posterior of the coefficients of a `Design`, and the error that remains."""

    coef: np.ndarray
    #: A root of the coefficients' covariance, over the variance of the typical error.
    spread: np.ndarray
    error: ModelError
    largest_seen: float
    farthest_seen: float

    @classmethod
    def fit(cls, rows: LeftOut) -> "Correction":
        """Alternate between the regression and its leave-one-out errors, so that a direct effect counts for little."""
        design, ones = rows.design, np.ones(len(rows.residual))
        noise = np.maximum(rows.variance, rows.cell_variance / 2) / rows.n_cells
        # The last term is the controls' sampling error: common to these rows, and absent from a new one's effect.
        terms, residual = np.column_stack([design.slopes, design.patterns, ones]), rows.residual - design.prior
        n_terms = [design.slopes.shape[1], design.patterns.shape[1], 1]
        unknown, misses, difficulty = ModelError.unknown(rows.cell_variance), residual, design.difficulty
        error = unknown.learn(misses, difficulty, noise, ones)
        for _ in range(_N_ROUNDS):
            typical, chances = error.typical, error.of(difficulty).given(misses, noise).chances
            weights = Mixture(error.of(design.difficulty).variances, chances).plus(noise).precision
            prior_sd = np.repeat(np.sqrt([1, typical, rows.cell_variance / rows.n_controls]), n_terms)
            coef, spread = _posterior(terms, residual, weights, prior_sd)
            leverage = np.minimum(weights * ((terms @ spread) ** 2).sum(1), 1 - 1e-9)
            misses = (residual - terms @ coef) / (1 - leverage)
            difficulty = design.difficulty + leverage / (1 - leverage) / weights / typical
            error = unknown.learn(misses, difficulty, noise, ones)
        return cls(
            coef[:-1],
            spread[:-1] / np.sqrt(typical),
            error,
            np.abs(rows.effect).max(initial=0),
            design.distance.max(initial=0),
        )

    def __call__(self, design: Design) -> Corrected:
        terms = np.hstack([design.slopes, design.patterns])
        value, difficulty = design.prior + terms @ self.coef, design.difficulty + ((terms @ self.spread) ** 2).sum(1)
        largest_seen = np.full(len(value), self.largest_seen, float)
        beyond_seen = np.maximum(design.distance - self.farthest_seen, 0)
        return Corrected(
            value, design.amplified, difficulty, largest_seen, beyond_seen, self.error.of(difficulty), self.error
        )


def correct(left_out: LeftOut, design: Design, fold: np.ndarray, is_hidden: np.ndarray) -> Corrected:
    """Correct each row by a regression that saw nothing hidden from its `fold`. With −1, that is all of `left_out`."""
    whole = Correction.fit(left_out.by_target(left_out.is_typical))(design)
    for number in np.unique(fold[fold >= 0]):
        rows = fold == number
        part = Correction.fit(left_out.by_target(left_out.is_typical & ~is_hidden[number]))(design[rows])
        whole.value[rows], whole.largest_seen[rows] = part.value, part.largest_seen
        whole.beyond_seen[rows] = part.beyond_seen
        whole.difficulty[rows] = part.difficulty * part.model_error.typical / whole.model_error.typical
        whole.error.variances[rows], whole.error.chances[rows] = part.error.variances, part.error.chances
    return whole


def _posterior(
    terms: np.ndarray, values: np.ndarray, weights: np.ndarray, prior_sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients' mean and a root of their covariance, for independent centred Gaussian priors."""
    scaled = terms * prior_sd * np.sqrt(weights)[:, None]
    root = linalg.cholesky(scaled.T @ scaled + np.eye(len(prior_sd)), check_finite=False)
    spread = prior_sd[:, None] * linalg.lapack.dtrtri(root)[0]
    return spread @ (spread.T @ (terms.T @ (weights * values))), spread
