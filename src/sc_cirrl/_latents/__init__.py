"""Stage 1: a representation of the cells."""

from sc_cirrl._latents._decoder import Decoder
from sc_cirrl._latents._distances import Contrast, Gaussians
from sc_cirrl._latents._encoders import ENCODERS, Encoder
from sc_cirrl._latents._learn import learn_latents, learn_representation
from sc_cirrl._latents._representation import MAX_LATENTS, Representation

__all__ = [
    "ENCODERS",
    "MAX_LATENTS",
    "Contrast",
    "Decoder",
    "Encoder",
    "Gaussians",
    "Representation",
    "learn_latents",
    "learn_representation",
]
