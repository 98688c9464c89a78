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
_DIRECT_CHANCES = np.array([0.015, 0.015, 0.004, 0.001])
#: What was assumed or learnt before counts as much as this many perturbations.
_PRIOR_COUNT = 10
_N_EM_STEPS = 4


def _chances_by_scale() -> np.ndarray:
    """Each row's chance among the ordinary variances, if the column's is the typical one."""
    typical = np.arange(len(_ORDINARY))
    chances = np.zeros((len(typical), len(typical)))
    for step, chance in _STEP_CHANCES.items():
        chances[np.clip(typical + step, 0, typical[-1]), typical] += chance
    return chances


_CHANCES_BY_SCALE = _chances_by_scale()


@dataclass(frozen=True)
class ModelError:
    cell_variance: float
    #: The log evidence that each ordinary variance is the typical one.
    evidence: np.ndarray
    direct_chances: np.ndarray
    #: The number of targets that these rest on.
    n_seen: float

    @classmethod
    def unknown(cls, cell_variance: float) -> "ModelError":
        """Before any perturbation is seen, every order of magnitude up to one cell's error is as likely."""
        return cls(cell_variance, -np.log(np.maximum(_ORDINARY, 1)), _DIRECT_CHANCES, 0)

    def learn(self, errors: np.ndarray, difficulty: np.ndarray, noise: np.ndarray, shares: np.ndarray) -> "ModelError":
        """Update by out-of-sample errors, which also have a known variance `noise`. Each target's `shares` add to 1.

        The scale of the ordinary errors gets its posterior, and the chances of direct effects are fitted by EM.
        """
        likelihoods = self.of(difficulty).plus(noise).likelihoods(errors)
        if_ordinary, if_direct = likelihoods[:, IS_ORDINARY] @ _CHANCES_BY_SCALE, likelihoods[:, ~IS_ORDINARY]
        before, direct = self.evidence * _PRIOR_COUNT / max(self.n_seen, _PRIOR_COUNT), self.direct_chances
        for _ in range(_N_EM_STEPS):
            by_scale = (1 - direct.sum()) * if_ordinary + (if_direct @ direct)[:, None]
            evidence = before + shares @ np.log(by_scale)
            counts = direct * ((shares * ((1 / by_scale) @ softmax(evidence))) @ if_direct)
            direct = (counts + _PRIOR_COUNT * self.direct_chances) / (shares.sum() + _PRIOR_COUNT)
        return ModelError(self.cell_variance, evidence, direct, min(self.n_seen, _PRIOR_COUNT) + shares.sum())

    @property
    def typical(self) -> float:
        """The variance of an ordinary error, at difficulty 1."""
        return float(self.cell_variance * np.exp(softmax(self.evidence) @ np.log(_ORDINARY)))

    def of(self, difficulty: np.ndarray) -> Mixture:
        variances = np.where(IS_ORDINARY, difficulty[:, None], 1) * (self.cell_variance * np.append(_ORDINARY, _DIRECT))
        ordinary = (1 - self.direct_chances.sum()) * _CHANCES_BY_SCALE @ softmax(self.evidence)
        chances = np.tile(np.append(ordinary, self.direct_chances), (len(difficulty), 1))
        return Mixture(variances, chances)
