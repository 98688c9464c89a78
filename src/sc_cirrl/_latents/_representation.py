"""What every recipe returns."""

from dataclasses import dataclass

import pandas as pd

from sc_cirrl._latents._decoder import Decoder
from sc_cirrl._latents._encoders import Encoder

MAX_LATENTS = 32


@dataclass(frozen=True)
class Found:
    """An encoder, with the record of how it was found."""

    recipe: str
    encoder: Encoder
    history: pd.DataFrame
    elbow: pd.DataFrame


@dataclass(frozen=True)
class Representation:
    """The autoencoder, with the record of how it was found."""

    #: The encoder's key in `ENCODERS`.
    recipe: str
    #: It reads the latent genes only.
    encoder: Encoder
    #: It describes all the predictors.
    decoder: Decoder
    #: `step`, and each loss that was measured in training.
    history: pd.DataFrame
    #: `n_latent`, and the `loss` that chose among the sizes.
    elbow: pd.DataFrame
