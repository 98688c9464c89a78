"""Which genes vary between cells and between perturbations, whatever the response."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._storage._blocks import Block, dense
from sc_cirrl._data._training._association import column_squares
from sc_cirrl._data._training._sampling import Sample
from sc_cirrl._data._values._reader import Reader
from sc_cirrl._utils._groups import group_sums

#: Perturbations are pooled into at most this many groups, to keep groups × genes small.
_MAX_GROUPS = 256
_MAX_CELLS = 30_000
_GENES_IN_A_BIN = 50


def _block_sums(reader: Reader, n_groups: int, cells: Annotations, block: Block) -> tuple[np.ndarray, np.ndarray]:
    x = reader.predictors(cells, block)[0]
    return dense(group_sums(x, cells.batch, n_groups)), column_squares(x)


@dataclass(frozen=True)
class Variability:
    mean: np.ndarray
    variance: np.ndarray
    #: The part of the variance that lies between perturbations, less two standard errors.
    between: np.ndarray

    @classmethod
    def of(cls, sample: Sample, reader: Reader) -> "Variability":
        target = sample.split.folds.target[sample.env]
        group = np.where(target < 0, 0, 1 + target % (_MAX_GROUPS - 1))
        cells, n_groups = replace(sample.cells, batch=group).thinned(_MAX_CELLS), group.max() + 1
        sums, squares = np.zeros((n_groups, len(reader.columns))), np.zeros(len(reader.columns))
        for block_sums, block_squares in sample.matrix.map(partial(_block_sums, reader, n_groups), cells):
            sums += block_sums
            squares += block_squares
        sizes = np.bincount(cells.batch, minlength=n_groups)
        mean, freedom = sums.sum(axis=0) / len(cells), (sizes > 0).sum() - 1
        variance = np.maximum(squares / len(cells) - mean**2, 0)
        between = (1 / np.maximum(sizes, 1)) @ sums**2 / len(cells) - mean**2
        by_chance = variance * (freedom + 2 * np.sqrt(2 * freedom)) / len(cells)
        return cls(mean, variance, np.maximum(between - by_chance, 0))

    def ranking(self) -> np.ndarray:
        """The genes by their variance beyond that of genes with a like mean, with that between perturbations foremost.

        Sampling noise sets most of a gene's variance, and follows its mean. A tenth of it still counts, so that among
        genes with nothing to show the better measured come first.
        """
        usual = np.empty(len(self.mean))
        for genes in np.array_split(np.argsort(self.mean, kind="stable"), max(1, len(usual) // _GENES_IN_A_BIN)):
            usual[genes] = np.median(self.variance[genes])
        score = 10 * self.between + np.maximum(self.variance - usual, 0) + 0.1 * self.variance * (self.mean > 0)
        return np.argsort(-score, kind="stable")
