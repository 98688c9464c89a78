"""The terms of the regression that corrects a perturbation's mean prediction, and the priors of their coefficients."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._effects._gene_model import GeneModel, Shifts

#: The prior mean and standard deviation of the coefficient of: the mean prediction, whose predictor is regularised;
_PREDICTION = 0.1, 0.1
#: the shrinkage that the cells' noise causes, by `Programs.gain`;
_SHRINKAGE = 1.0, 0.45
#: a targeted gene's share of the prediction, which is real only if that gene acts on the response;
_TARGETED = 0.7, 0.4
#: and each program's share, as it may act otherwise between perturbations than between cells.
_PROGRAM = 0.0, 0.2
#: The prior variance of a pattern's coefficient, per square root of the number of genes, over the typical error's.
_PATTERN_VARIANCE = 0.1
_FLOOR, _POWER, _DENOISE, _OUT, _MW = 0.15, 1, 1, 1, 0


@dataclass(frozen=True)
class Design:
    """A row for each perturbation, for one response. Terms are scaled so that their coefficients' priors are alike."""

    #: The correction before any training perturbation is seen.
    prior: np.ndarray
    #: Terms whose coefficients have a standard normal prior.
    slopes: np.ndarray
    #: Terms whose coefficients have the prior variance of the model's typical error: 1, and the patterns.
    patterns: np.ndarray
    #: The model's error variance here, relative to a typical training perturbation's.
    difficulty: np.ndarray
    #: The sampling variance that the correction adds to the mean prediction's.
    amplified: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Design":
        return Design(*(part[rows] for part in vars(self).values()))

    @classmethod
    def of_predictions(cls, averaged: np.ndarray, unit: float) -> "Design":
        """Without a model of the genes. `unit` is the training perturbations' mean squared mean prediction."""
        mean, sd = _PREDICTION
        ones = np.ones((len(averaged), 1))
        return cls(mean * averaged, sd * averaged[:, None], ones, _difficulty(averaged**2 / unit), 0 * averaged)

    @classmethod
    def of_shifts(cls, averaged: np.ndarray, shifts: Shifts, genes: GeneModel, response: int) -> "Design":
        basis, unit = genes.basis, genes.training.size[1:].mean()
        slopes, n_genes = basis.program_slopes[:, response], len(basis.patterns)
        by_program = shifts.scores * slopes
        terms = [
            (averaged[:, None], _PREDICTION),
            ((by_program * shifts.gain).sum(1, keepdims=True), _SHRINKAGE),
            (shifts.untargeted[:, [response]], _TARGETED),
            (by_program * (1 + shifts.gain), _PROGRAM),
        ]
        weight = _PATTERN_VARIANCE * np.sqrt(n_genes) / unit
        unmatched = np.maximum(shifts.size - (shifts.patterns**2).sum(1), 0)
        return cls(
            prior=sum(mean * term.sum(1) for term, (mean, _) in terms),
            slopes=np.hstack([sd * term for term, (_, sd) in terms]),
            patterns=np.column_stack([np.ones(len(averaged)), np.sqrt(weight) * shifts.patterns]),
            difficulty=_difficulty(np.maximum(shifts.size - _DENOISE * shifts.sampled_size, 0) / unit)
            + _OUT * weight * unmatched,
            amplified=shifts.sampling * (((1 + shifts.gain) ** 2 - 1) @ (slopes**2 * (basis.programs.signal + 1))),
        )


def _difficulty(relative_size: np.ndarray) -> np.ndarray:
    return _FLOOR + relative_size**_POWER
