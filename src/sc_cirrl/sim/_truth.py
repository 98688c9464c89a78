"""A simulated screen's truth: how a state gives counts and responses, and what the perturbations do to the state."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import brentq

from sc_cirrl.sim._scm import random_dag

SIZE_SD = 0.35
#: A cell's dose of its guide is gamma-distributed, with mean 1 and this shape.
DOSE_SHAPE = 4
_KNOCKDOWN = 0.15
_N_DRIVERS = 5
_BLOCK_VALUES, _N_POINTS = 2**22, 512


@dataclass(frozen=True)
class States:
    """All that decides each cell's expected counts."""

    programs: np.ndarray
    log_size: np.ndarray
    batch: np.ndarray
    #: The gene that is knocked down, or -1.
    knocked: np.ndarray

    def take(self, rows: slice) -> "States":
        return States(self.programs[rows], self.log_size[rows], self.batch[rows], self.knocked[rows])


@dataclass(frozen=True)
class Transcripts:
    """Each gene's log rate is `base` + programs @ `loadings` + its batch's effect + the cell's log size."""

    base: np.ndarray
    loadings: np.ndarray
    batch_effects: np.ndarray

    @classmethod
    def draw(
        cls, n_genes: int, n_programs: int, n_batches: int, density: float, rng: np.random.Generator
    ) -> "Transcripts":
        loadings = rng.normal(0, 0.35, (n_programs, n_genes)) * (rng.random((n_programs, n_genes)) < 0.25)
        base = np.sort(rng.normal(0, 1.5, n_genes))[::-1]
        typical = base + rng.normal(size=(200, n_programs)) @ loadings + rng.normal(0, SIZE_SD, (200, 1))
        level = brentq(lambda level: -np.expm1(-np.exp(typical + level)).mean() - density, -30, 15)
        effects = rng.normal(0, 0.15, (n_batches, n_genes)) * (n_batches > 1)
        return cls(*(part.astype(np.float32) for part in (base + level, loadings, effects)))

    def rates(self, states: States) -> np.ndarray:
        """The expected counts, cells × genes."""
        rate = states.programs.astype(np.float32) @ self.loadings
        rate += (self.base + self.batch_effects)[states.batch]
        rate += states.log_size[:, None].astype(np.float32)
        np.exp(np.minimum(rate, 12, out=rate), out=rate)
        hit = np.flatnonzero(states.knocked >= 0)
        rate[hit, states.knocked[hit]] *= _KNOCKDOWN
        return rate

    def counts(self, states: States, rng: np.random.Generator) -> Iterator[sparse.csr_matrix]:
        """Poisson counts, in blocks of cells."""
        n_genes = len(self.base)
        for start in range(0, len(states.batch), step := max(1, _BLOCK_VALUES // n_genes)):
            rate = self.rates(states.take(slice(start, start + step)))
            # A Poisson count is 0 unless its first arrival comes in time, so only the non-zero ones need a full draw.
            rate -= rng.standard_exponential(rate.shape, np.float32)
            flat = np.flatnonzero(rate > 0)
            data = (1 + rng.poisson(rate.ravel()[flat])).astype(np.float32)
            pointers = np.searchsorted(flat, np.arange(len(rate) + 1) * n_genes)
            yield sparse.csr_matrix((data, flat % n_genes, pointers), shape=rate.shape)


@dataclass(frozen=True)
class Perturbations:
    """A row for each label: the real targets, then those that do nothing, and lastly the controls."""

    names: list[str]
    #: How the drive of one program spreads to the others, programs × programs.
    spread: np.ndarray
    #: The push on each program's drive, labels × programs.
    shifts: np.ndarray
    #: The push on fitness that does not pass through the programs.
    direct: np.ndarray
    #: Labels × guides.
    efficacy: np.ndarray
    #: The gene that is knocked down, or -1.
    knocked: np.ndarray

    @classmethod
    def draw(
        cls, n_targets: int, n_null: int, n_guides: int, n_programs: int, n_genes: int, rng: np.random.Generator
    ) -> "Perturbations":
        spread = np.linalg.inv(np.eye(n_programs) - 0.3 * random_dag(n_programs, rng))
        spread /= np.linalg.norm(spread, axis=1, keepdims=True)
        number, shape = np.arange(n_targets + 1), (n_targets + 1, n_programs)
        shifts = rng.normal(size=shape) * (rng.random(shape) < 0.3)
        direct = rng.choice([-1.0, 1.0], n_targets + 1) * (number % 10 == 4)
        efficacy = rng.uniform(0.6, 1.4, (n_targets + 1, n_guides))
        knocked = np.where(number < n_genes, number, -1)
        shifts[-1], direct[-1], knocked[-1] = 0, 0, -1
        rows = np.append(number, np.full(n_null, n_targets))  # the null labels copy the controls' row
        names = [*(f"gene{i}" for i in range(n_targets)), *(f"null{i}" for i in range(n_null)), "non-targeting"]
        return cls(names, spread, shifts[rows], direct[rows], efficacy[rows], knocked[rows])

    def programs(self, label: np.ndarray, guide: np.ndarray, dose: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The programs of cells with these labels, guides, doses and standard normal drives of their own."""
        return (noise + self.shifts[label] * (self.efficacy[label, guide] * dose)[:, None]) @ self.spread.T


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


def true_effects(
    responses: Responses, perturbations: Perturbations, genes: Transcripts, target_sum: float
) -> pd.DataFrame:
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
