"""The arrays that the stages learn from."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Folds:
    """Which training environments each cross-fitting model may not see. Environment 0 is the controls."""

    #: (folds, environments): hidden from that fold's model, as it shares a target with one that the fold scores.
    is_hidden: np.ndarray
    #: The fold that scores each environment, or −1 if none can. The controls have −1: their cells are dealt to all.
    scored_in: np.ndarray
    #: Environments with the same targets, such as the guides of one gene, share a number. The controls have −1.
    target: np.ndarray

    @property
    def n_folds(self) -> int:
        return len(self.is_hidden)


@dataclass(frozen=True)
class Cells:
    """A sample of the training cells, levelled by batch."""

    #: (cells, genes), float32.
    x: np.ndarray
    #: (cells, summaries), float32: how deeply each cell was read, its log depth first. An embedding has none.
    depth: np.ndarray
    #: (cells, responses), NaN where unmeasured. There may be no responses.
    y: np.ndarray
    env: np.ndarray
    #: The fold that scores each cell, or −1.
    fold: np.ndarray
    folds: Folds
    #: Each cell's batch as a code; 0 without batches.
    batch: np.ndarray

    @property
    def n_envs(self) -> int:
        return len(self.folds.target)

    @property
    def weights(self) -> np.ndarray:
        """Cell weights of mean 1, halfway between counting every cell and every environment equally."""
        weights = np.bincount(self.env)[self.env] ** -0.5
        return weights / weights.mean()

    def visible_to(self, fold: int) -> np.ndarray:
        """Mark the cells that a fold's model may learn from."""
        return ~self.folds.is_hidden[fold, self.env] & (self.fold != fold)

    def __getitem__(self, rows: np.ndarray) -> "Cells":
        return replace(self, **{name: values[rows] for name, values in vars(self).items() if name != "folds"})
