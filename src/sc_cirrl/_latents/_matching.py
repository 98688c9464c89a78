"""Setting each group of cells against the controls of its own batches."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from sc_cirrl._utils._groups import group_means


@dataclass(frozen=True)
class Matching:
    """A stratum is a batch. Those without controls count as one more, which is set against all the controls."""

    group: np.ndarray
    control: int
    stratum: np.ndarray
    #: (groups, strata): how each group's cells are spread.
    shares: sparse.csr_array
    #: The controls in each batch.
    n_controls: np.ndarray

    @classmethod
    def of(cls, group: np.ndarray, control: int, batch: np.ndarray) -> "Matching":
        sizes, n_controls = np.bincount(group), np.bincount(batch[group == control], minlength=batch.max() + 1)
        stratum = np.where(n_controls[batch] > 0, batch, len(n_controls))
        shares = sparse.csr_array((1 / sizes[group], (group, stratum)), shape=(len(sizes), len(n_controls) + 1))
        return cls(group, control, stratum, shares, n_controls)

    @property
    def is_control(self) -> np.ndarray:
        return self.group == self.control

    @property
    def noise(self) -> np.ndarray:
        """The sampling variance of each group's mean shift from its controls, as a multiple of one cell's."""
        n_controls = np.append(self.n_controls, self.n_controls.sum())
        return 1 / np.bincount(self.group).clip(min=1) + self.shares.power(2) @ (1 / n_controls.clip(min=1))

    def control_means(self, values: np.ndarray) -> np.ndarray:
        """(strata, columns)."""
        controls = values[self.is_control]
        return np.vstack([group_means(controls, self.stratum[self.is_control], len(self.n_controls)), controls.mean(0)])
