"""The terms of the regression that corrects a perturbation's mean prediction, and the priors of their coefficients."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._effects._gene_model import GeneModel, Shifts

# Each is the prior mean and standard deviation of a coefficient.
#: Of the mean prediction itself, as the predictor is regularised.
_PREDICTION = 0.1, 0.1
#: Of the shrinkage that the cells' noise causes, by `Programs.gain`.
_SHRINKAGE = 1.2, 0.45
#: Of the targeted gene's misleading share of the programs.
_TARGETED = 1.0, 0.4
#: Of each program's share of the prediction, as it may act otherwise between perturbations than between cells.
_PROGRAM = 0.0, 0.2
#: The prior variance of a pattern's coefficient over the typical error's, per square root of the number of genes.
_PATTERN_VARIANCE = 0.07
#: The difficulty of a perturbation that shifts nothing. The training perturbations' is about 1.
_LEAST_DIFFICULTY = 0.15


@dataclass(frozen=True)
class Design:
    """A row for each perturbation, for one response. Terms are scaled so that their coefficients' priors are alike."""

    #: The correction before any training perturbation is seen.
    prior: np.ndarray
    #: Terms whose coefficients have a standard normal prior.
    slopes: np.ndarray
    #: Terms whose coefficients have the prior variance of the model's typical error: 1, and the patterns.
    patterns: np.ndarray
    #: The variance of the model's error, relative to that in a typical training perturbation.
    difficulty: np.ndarray
    #: The sampling variance that the correction adds to the mean prediction's.
    amplified: np.ndarray
    #: How far the programs are shifted, in standard deviations of a cell.
    distance: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Design":
        return Design(*(part[rows] for part in vars(self).values()))

    @classmethod
    def of_predictions(cls, averaged: np.ndarray, mean_square: float) -> "Design":
        """Without a model of the genes. `mean_square` is that of the training perturbations' `averaged`."""
        (mean, sd), ones = _PREDICTION, np.ones((len(averaged), 1))
        difficulty = _LEAST_DIFFICULTY + averaged**2 / mean_square
        return cls(mean * averaged, sd * averaged[:, None], ones, difficulty, *np.zeros((2, len(averaged))))

    @classmethod
    def of_shifts(cls, averaged: np.ndarray, shifts: Shifts, genes: GeneModel, response: int) -> "Design":
        """`averaged` is each perturbation's mean prediction, less the controls'."""
        basis, slopes = genes.basis, genes.basis.program_slopes[:, response]
        by_program = shifts.scores * slopes
        terms = [
            (averaged[:, None], _PREDICTION),
            ((by_program * shifts.gain).sum(1, keepdims=True), _SHRINKAGE),
            (shifts.untargeted @ slopes[:, None], _TARGETED),
            (by_program * (1 + shifts.gain), _PROGRAM),
        ]
        size, program_size = (part[1:].mean() + 1e-12 for part in (genes.training.size, genes.training.program_size))
        weight = _PATTERN_VARIANCE * np.sqrt(len(basis.patterns)) / size
        beyond_sampling = np.maximum(shifts.size - shifts.sampled_size, 0)
        return cls(
            prior=np.sum([mean * term.sum(1) for term, (mean, _) in terms], axis=0),
            slopes=np.hstack([sd * term for term, (_, sd) in terms]),
            patterns=np.column_stack([np.ones(len(averaged)), np.sqrt(weight) * shifts.patterns]),
            difficulty=_LEAST_DIFFICULTY + (beyond_sampling / size + shifts.program_size / program_size) / 2,
            amplified=shifts.sampling * (((1 + shifts.gain) ** 2 - 1) @ (slopes**2 * (basis.programs.signal + 1))),
            distance=np.sqrt(shifts.program_size),
        )
