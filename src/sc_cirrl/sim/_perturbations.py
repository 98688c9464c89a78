"""What the simulated perturbations do to a cell's state."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl.sim._scm import random_dag

#: A cell's dose of its guide is gamma-distributed, with mean 1 and this shape.
DOSE_SHAPE = 4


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
