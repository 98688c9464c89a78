"""What a model keeps for estimating effects."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class EffectsModel:
    #: (genes, read-outs): what is kept of each cell's genes.
    axes: np.ndarray
