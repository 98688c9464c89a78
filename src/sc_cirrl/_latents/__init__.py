"""Stage 1: a representation of the cells, and the map of perturbations in it."""

from sc_cirrl._latents._decoder import Decoder
from sc_cirrl._latents._learn import learn_representation
from sc_cirrl._latents._representation import ENCODERS, MAX_LATENTS, Encoder, Gaussians, Representation
