"""The simulated responses, and each perturbation's true effect on them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sc_cirrl.sim._genes import SIZE_SD, Genes, States
from sc_cirrl.sim._perturbations import DOSE_SHAPE, Perturbations

_N_DRIVERS = 5
_N_POINTS = 512


@dataclass(frozen=True)
class Responses:
    """Each response's dependence on the cell, without its measurement noise."""

    fitness_weights: np.ndarray
    #: The genes that make up the score, and their weights.
    drivers: np.ndarray
    score_weights: np.ndarray
    #: Programs × proteins.
    protein_weights: np.ndarray

    @classmethod
    def draw(cls, n_programs: int, n_genes: int, n_proteins: int, rng: np.random.Generator) -> "Responses":
        fitness_weights = rng.normal(size=n_programs)
        drivers = rng.permutation(max(min(n_genes, _N_DRIVERS), n_genes // 5))[:_N_DRIVERS]
        score_weights = rng.choice([-1, 1], len(drivers)) * rng.uniform(0.5, 1, len(drivers))
        shape = (n_programs, n_proteins)
        return cls(fitness_weights, drivers, score_weights, rng.normal(0, 0.7, shape) * (rng.random(shape) < 0.4))

    @property
    def protein_names(self) -> list[str]:
        return [f"protein{i}" for i in range(self.protein_weights.shape[1])]

    def fitness(self, programs: np.ndarray) -> np.ndarray:
        drive = programs @ self.fitness_weights / np.linalg.norm(self.fitness_weights)
        return drive + 0.5 * np.tanh(programs[:, 0] * programs[:, -1])

    def proteins(self, programs: np.ndarray) -> np.ndarray:
        """The log of background plus signal, as an antibody measures it."""
        return np.log1p(np.exp(1 + programs.astype(np.float32) @ self.protein_weights.astype(np.float32)))

    def score(self, driver_counts: np.ndarray, depth: np.ndarray, target_sum: float) -> np.ndarray:
        return np.log1p(driver_counts * (target_sum / np.maximum(depth, 1))[:, None]) @ self.score_weights

    def expected_score(self, rates: np.ndarray, target_sum: float) -> np.ndarray:
        """The mean of `score` over Poisson counts with these rates.

        With K a driver's count and D the depth, log(1 + mK/D) = ∫ (exp(-tD) - exp(-t(D + mK))) dt/t. A Poisson count
        has E exp(-tK) = exp(rate · expm1(-t)), and the integral is a sum over whole steps of log t.
        """
        t = np.exp(np.arange(3, -12 - np.log1p(target_sum), -1, dtype=np.float32))[:, None, None]
        own = rates[:, self.drivers]
        plain = np.expm1(-t) * rates.sum(axis=1, keepdims=True)
        raised = plain + (np.expm1(-t * np.float32(1 + target_sum)) - np.expm1(-t)) * own
        return (np.exp(plain) - np.exp(raised)).sum(axis=0) @ self.score_weights


def true_effects(responses: Responses, perturbations: Perturbations, genes: Genes, target_sum: float) -> pd.DataFrame:
    """Each perturbation's expected responses less the controls', as perturbations × responses.

    Every label is integrated over the same quasi-random cells, so one that does nothing has an effect of exactly 0.
    """
    from scipy import stats

    points = stats.qmc.Sobol(4 + len(perturbations.spread), scramble=False).random(_N_POINTS) + 0.5 / _N_POINTS
    dose = stats.gamma.ppf(points[:, 0], DOSE_SHAPE) / DOSE_SHAPE
    guide = (points[:, 1] * perturbations.efficacy.shape[1]).astype(int)
    batch = (points[:, 2] * len(genes.batch_effects)).astype(int)
    log_size, noise = SIZE_SD * stats.norm.ppf(points[:, 3]), stats.norm.ppf(points[:, 4:])

    def expected(label: int) -> np.ndarray:
        labels = np.full(_N_POINTS, label)
        programs = perturbations.programs(labels, guide, dose, noise)
        rates = genes.rates(States(programs, log_size, batch, perturbations.knocked[labels]))
        fitness = responses.fitness(programs) + perturbations.direct[label]
        score = responses.expected_score(rates, target_sum)
        return np.column_stack([fitness, score, responses.proteins(programs)]).mean(axis=0)

    means = np.array([expected(label) for label in range(len(perturbations.names))])
    index = pd.Index(perturbations.names[:-1], name="perturbation")
    return pd.DataFrame(means[:-1] - means[-1], index, ["fitness", "score", *responses.protein_names])
