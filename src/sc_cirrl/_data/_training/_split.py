"""Which cells a fit may learn from."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sc_cirrl._data._labels import Labels
from sc_cirrl._data._training._folds import N_INNER_FOLDS, inner_folds
from sc_cirrl._utils._cells import Folds
from sc_cirrl._utils._messages import listing, logger


def training_labels(labels: Labels, is_usable: np.ndarray, is_held: np.ndarray, min_cells: int) -> np.ndarray:
    """Mark the controls and the perturbations to train on, or refuse if they are too few."""
    sizes = labels.sizes(is_usable)
    if sizes[0] < (needed := max(min_cells, N_INNER_FOLDS)):
        raise ValueError(f"Only {sizes[0]} control cells ({labels.names[0]!r}) can be used; a fit needs {needed}.")
    is_small = sizes < max(min_cells, 1)
    trains = ~(is_held | is_small)
    if trains.sum() < 2:
        reasons = {"held out": is_held, f"under min_cells={min_cells}": is_small}
        detail = "; ".join(f"{why}: {listing(labels.names[mask])}" for why, mask in reasons.items() if mask.any())
        raise ValueError(f"No perturbations are left to train on ({detail or 'the data hold only controls'}).")
    return trains


def environments(labels: Labels, is_usable: np.ndarray, trains: np.ndarray) -> np.ndarray:
    """Each cell's index among the training environments, or −1."""
    index = np.append(np.where(trains, np.cumsum(trains) - 1, -1), -1)
    return np.where(is_usable, index[labels.codes], -1)


@dataclass(frozen=True)
class Split:
    """The part that each label and cell plays in one fit."""

    #: A row per label: `label`, `split` (control, train, holdout or unused) and `n_cells` that are usable.
    table: pd.DataFrame
    #: Each cell's index among the training environments (0 for a control), or −1.
    env: np.ndarray
    #: The fold that scores each cell, or −1.
    fold: np.ndarray
    folds: Folds

    @classmethod
    def of(
        cls, labels: Labels, is_usable: np.ndarray, is_held: np.ndarray, min_cells: int, rng: np.random.Generator
    ) -> "Split":
        trains = training_labels(labels, is_usable, is_held, min_cells)
        part = np.select([np.arange(len(trains)) == 0, trains, is_held], ["control", "train", "holdout"], "unused")
        table = pd.DataFrame({"label": labels.names, "split": part, "n_cells": labels.sizes(is_usable)})
        env = environments(labels, is_usable, trains)
        folds = inner_folds([labels.targets[label] for label in np.flatnonzero(trains)[1:]], rng)
        fold = np.append(folds.scored_in, -1)[env]
        fold[env == 0] = np.arange((env == 0).sum()) % folds.n_folds
        return cls(table, env, fold, folds)

    def log(self, min_cells: int) -> None:
        table = self.table
        trained, held, unused = (table[table["split"] == name] for name in ("train", "holdout", "unused"))
        logger.info(
            f"Training on {table['n_cells'].iloc[0]:,} controls ({table['label'].iloc[0]!r}) and "
            f"{trained['n_cells'].sum():,} cells of {len(trained):,} perturbations; {len(held):,} are held out."
        )
        if len(small := unused["label"][unused["n_cells"] > 0]):
            logger.info(f"Left out, with under {min_cells} cells: {listing(small)}.")
