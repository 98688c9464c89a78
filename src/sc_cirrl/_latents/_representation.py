"""What the first stage stores: an encoder for each recipe, the decoder, and each perturbation's Gaussian."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from sc_cirrl._latents._decoder import Decoder, some_cells
from sc_cirrl._utils._arrays import group_means, group_sums, linear_approximation, narrow_product, some_columns
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._networks import forward

MAX_LATENTS = 32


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
        of_depth = np.clip(depth[:, :1], *self.depth_limits).dot(self.depth_weight)
        return narrow_product(x, self.weight) + (of_depth + self.bias)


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


@dataclass(frozen=True)
class Gaussians:
    """Equation 4's prior: a Gaussian in the latents for each training environment, the controls first."""

    #: Both are (environments, latents).
    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def of(cls, z: np.ndarray, env: np.ndarray, n_envs: int) -> "Gaussians":
        """By moments. The pooled variance counts as one more cell of each environment."""
        mean, sizes = group_means(z, env, n_envs), np.bincount(env, minlength=n_envs).clip(min=1)
        squares = (z - mean[env]) ** 2
        return cls(mean, np.sqrt((group_sums(squares, env, n_envs) + squares.mean(0)) / sizes[:, None]))


@dataclass(frozen=True)
class Representation:
    """The autoencoder, with the record of how it was found."""

    #: The encoder's key in `ENCODERS`.
    recipe: str
    #: It reads the latent genes only.
    encoder: Encoder
    #: It describes all the predictors.
    decoder: Decoder
    #: (predictors, latents): how the decoder moves each gene for one unit of each latent.
    programs: np.ndarray
    gaussians: Gaussians
    #: `step`, and each loss that was measured in training.
    history: pd.DataFrame
    #: `n_latent`, and the `loss` that chose among the sizes.
    elbow: pd.DataFrame


@dataclass(frozen=True)
class Found:
    """The encoder of a recipe whose own decoder is not linear, with the record of how it was found."""

    recipe: str
    encoder: Encoder
    history: pd.DataFrame
    elbow: pd.DataFrame

    def described(self, cells: Cells, latent_genes: np.ndarray, rng: np.random.Generator) -> Representation:
        """Add a decoder and the Gaussians in closed form, around the encoder's linear approximation."""
        x, rows = some_columns(cells.x, latent_genes), some_cells(len(cells.x), rng)
        z, mean = self.encoder(x, cells.depth), cells.x.mean(0, dtype=float)
        slopes, scale = linear_approximation(x[rows], z[rows])
        weights = np.zeros((len(mean), z.shape[1]))
        weights[latent_genes] = slopes / scale[:, None]
        decoder = Decoder.fit(cells.x[rows] - mean.astype(np.float32), mean)
        gaussians = Gaussians.of(z, cells.env, cells.n_envs)
        return Representation(
            self.recipe, self.encoder, decoder, decoder.programs(weights), gaussians, self.history, self.elbow
        )
