"""How far a cell lies from all the training cells."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._utils._groups import group_means

_CENTRES_PER_FOLD, _CELLS_PER_FOLD = 32, 1000


def _squared_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.maximum((points * points).sum(1)[:, None] - 2 * points @ centres.T + (centres * centres).sum(1), 0)


@dataclass(frozen=True)
class Novelty:
    """Cluster centres for each fold of the training cells, as (folds, centres, inputs)."""

    centres: np.ndarray
    #: The median squared distance of a training cell to its nearest centre, with environments counting equally.
    typical: float

    @classmethod
    def fit(
        cls, points: np.ndarray, weights: np.ndarray, fold: np.ndarray, n_folds: int, rng: np.random.Generator
    ) -> "Novelty":
        centres, weights = [], weights.astype(float)
        for i in range(n_folds):
            own = weights * (fold == i) if (fold == i).any() else weights
            sample = points[rng.choice(len(points), _CELLS_PER_FOLD, p=own / own.sum())]
            means = sample[:_CENTRES_PER_FOLD]
            for _ in range(5):
                means = group_means(sample, _squared_distances(sample, means).argmin(1), _CENTRES_PER_FOLD)
            centres.append(means)
        unscaled = cls(np.array(centres, np.float32), 1.0)
        distances = unscaled(points[rng.choice(len(points), 4000, p=weights**2 / (weights**2).sum())])
        # Where there are about as many centres as distinct cells, the distances say nothing; the floor then rules.
        return cls(unscaled.centres, float(max(np.median(distances[-1]), 0.02 * points.var(0).sum())))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Squared distances over the typical one, as (folds + 1, cells): without each fold's centres, then with all."""
        n_folds, _, size = self.centres.shape
        by_fold = _squared_distances(points, self.centres.reshape(-1, size)).reshape(len(points), n_folds, -1).min(2)
        nearest = [np.delete(by_fold, i, axis=1).min(1) for i in range(n_folds)]
        return np.array([*nearest, by_fold.min(1)]) / self.typical
