"""What the training cells looked like."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Profile:
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> "Profile":
        return cls(x.mean(axis=0, dtype=float), x.var(axis=0, dtype=float))
