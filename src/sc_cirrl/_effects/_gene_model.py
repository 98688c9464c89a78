"""How genes and responses move together, between cells and between perturbations."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._utils._cells import Cells


@dataclass(frozen=True)
class GeneModel:
    """The training perturbations' mean shifts from the controls, in every gene that they do not target."""

    shifts: np.ndarray

    @classmethod
    def fit(cls, cells: Cells, gene_means: np.ndarray, n_cells: np.ndarray, targeted: np.ndarray) -> "GeneModel":
        return cls(np.where(targeted, 0, gene_means - gene_means[0]).astype(np.float32))
