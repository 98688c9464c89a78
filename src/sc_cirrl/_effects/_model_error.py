"""How wrong the model is about a whole perturbation: a mixture on a grid of variances, as in Stephens (2017).

An ordinary error grows with the perturbation's difficulty. A direct effect, which reaches the response by a route that
the genes do not show, can be large in any perturbation.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from sc_cirrl._effects._mixture import Mixture

#: The variances of the two kinds, as multiples of one cell's residual variance.
_ORDINARY, _DIRECT = 4.0 ** np.arange(-8, 3), 6.0 ** np.arange(-1, 3)
IS_ORDINARY = np.arange(len(_ORDINARY) + len(_DIRECT)) < len(_ORDINARY)
#: Most ordinary errors have about the typical variance, and a few far more: steps along the grid, and their chances.
_STEP_CHANCES = {-1: 0.25, 0: 0.5, 1: 0.22, 2: 0.03}
_DIRECT_CHANCES = np.array([0.01, 0.01, 0.003, 0.001])
#: What was assumed or learnt before counts as much as this many perturbations.
_PRIOR_COUNT = 10
_N_EM_STEPS = 10


def _chances_by_scale() -> np.ndarray:
    """(components, ordinary components): the chance of each row's variance, if the column's is the typical one."""
    typical = np.arange(len(_ORDINARY))
    chances = np.zeros((len(typical), len(typical)))
    for step, chance in _STEP_CHANCES.items():
        chances[np.clip(typical + step, 0, typical[-1]), typical] += chance
    return np.vstack([chances * (1 - _DIRECT_CHANCES.sum()), np.tile(_DIRECT_CHANCES[:, None], len(typical))])


_CHANCES_BY_SCALE = _chances_by_scale()


@dataclass(frozen=True)
class ModelError:
    cell_variance: float
    chances: np.ndarray
    #: The log evidence that each ordinary variance is the typical one, and the number of targets that it rests on.
    evidence: np.ndarray
    n_seen: float

    @classmethod
    def unknown(cls, cell_variance: float) -> "ModelError":
        """Before any perturbation is seen, every order of magnitude up to one cell's error is as likely."""
        evidence = -np.log(np.maximum(_ORDINARY, 1))
        return cls(cell_variance, _CHANCES_BY_SCALE @ softmax(evidence), evidence, 0)

    def learn(self, errors: np.ndarray, difficulty: np.ndarray, noise: np.ndarray, shares: np.ndarray) -> "ModelError":
        """Update by out-of-sample errors, which also have a known variance `noise`. Each target's `shares` add to 1.

        A few errors set only the scale. Many also set the shape, by EM.
        """
        likelihoods, n_before = self.of(difficulty).plus(noise).likelihoods(errors), min(self.n_seen, _PRIOR_COUNT)
        evidence = self.evidence * _PRIOR_COUNT / max(self.n_seen, _PRIOR_COUNT)
        evidence += shares @ np.log(likelihoods @ _CHANCES_BY_SCALE)
        chances = prior = _CHANCES_BY_SCALE @ softmax(evidence)
        for _ in range(_N_EM_STEPS):
            counts = chances * ((shares / (likelihoods @ chances)) @ likelihoods)
            chances = (counts + _PRIOR_COUNT * prior) / (shares.sum() + _PRIOR_COUNT)
        return ModelError(self.cell_variance, chances, evidence, n_before + shares.sum())

    @property
    def typical(self) -> float:
        """The variance of an ordinary error, at difficulty 1."""
        return float(self.cell_variance * np.exp(softmax(self.evidence) @ np.log(_ORDINARY)))

    def of(self, difficulty: np.ndarray) -> Mixture:
        ordinary = np.outer(difficulty, _ORDINARY)
        variances = np.hstack([ordinary, _DIRECT + difficulty[:, None] * self.typical / self.cell_variance])
        return Mixture(self.cell_variance * variances, np.tile(self.chances, (len(difficulty), 1)))
