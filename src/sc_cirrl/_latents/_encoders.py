"""The stored maps from cells to latents, one for each recipe. They need only numpy."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sc_cirrl._utils._network import forward


class Encoder(Protocol):
    """Maps (cells, genes) and (cells, summaries of depth) to (cells, latents)."""

    def __call__(self, x: np.ndarray, depth: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class LinearEncoder:
    """Gene programs, less what a cell's depth adds to them."""

    #: (genes, latents).
    weight: np.ndarray
    #: (depths, latents), for the log depth, or for nothing if the cells have none.
    depth_weight: np.ndarray
    #: (2, depths): the log depth is held between these.
    depth_limits: np.ndarray
    bias: np.ndarray

    def __call__(self, x: np.ndarray, depth: np.ndarray) -> np.ndarray:
        return x @ self.weight + np.clip(depth[:, :1], *self.depth_limits) @ self.depth_weight + self.bias


@dataclass(frozen=True)
class NetworkEncoder:
    """One network on centred, scaled genes."""

    mean: np.ndarray
    scale: float
    layers: dict[str, np.ndarray]
    n_latent: int

    def __call__(self, x: np.ndarray, depth: np.ndarray) -> np.ndarray:
        return forward(self.layers, (x - self.mean) / self.scale)[0, :, : self.n_latent]


def soft_kinks(projections: np.ndarray, rounding: float) -> np.ndarray:
    """|t| with its corner rounded: smooth, and linear far from the data."""
    return np.sqrt(projections * projections + rounding)


@dataclass(frozen=True)
class RecoveredEncoder:
    """A linear map, plus soft kinks where the mixing calls for them."""

    mean: np.ndarray
    linear: np.ndarray
    kink_weight: np.ndarray
    kink_bias: np.ndarray
    kink_output: np.ndarray
    kink_rounding: float

    def __call__(self, x: np.ndarray, depth: np.ndarray) -> np.ndarray:
        centred = x - self.mean
        kinks = soft_kinks(centred @ self.kink_weight + self.kink_bias, self.kink_rounding)
        return centred @ self.linear + kinks @ self.kink_output


ENCODERS: dict[str, type] = {"autoencoder": LinearEncoder, "paper": NetworkEncoder, "recovered": RecoveredEncoder}
