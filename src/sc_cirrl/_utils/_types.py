from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
import pandas as pd

Objective = Literal["auto", "paper"]
EnvWeights = Literal["cells", "uniform"]
MAX_LATENTS = 32


@dataclass(frozen=True)
class Cells:
    """Training cells. Environment 0 is the controls."""

    x: np.ndarray
    y: np.ndarray
    env: np.ndarray
    #: The cross-fitting fold of each cell: whole targets, and a share of the controls.
    fold: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        """Cell weights of mean 1, halfway between counting every cell and every environment equally."""
        weights = np.bincount(self.env)[self.env] ** -0.5
        return weights / weights.mean()

    def __getitem__(self, rows: np.ndarray) -> "Cells":
        return Cells(self.x[rows], self.y[rows], self.env[rows], self.fold[rows])


class Encoder(Protocol):
    """A trained map from predictors to latents. Implementations are dataclasses of plain arrays."""

    def __call__(self, x: np.ndarray) -> np.ndarray: ...

    def cross_fitted(self, x: np.ndarray, fold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The latents, and those of an encoder that was trained without each cell's fold."""
        ...


@dataclass(frozen=True)
class Representation:
    """An encoder, with the record of how it was found."""

    recipe: str
    encoder: Encoder
    history: pd.DataFrame
    #: The loss that chose the latent size, by size.
    elbow: pd.DataFrame = field(default_factory=lambda: pd.DataFrame({"n_latent": [], "loss": []}))
