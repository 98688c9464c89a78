"""Stage 2: a score for each response, from what the latents miss."""

from sc_cirrl._predictor._ensemble import Predictor
from sc_cirrl._predictor._fit import fit_predictor

__all__ = ["Predictor", "fit_predictor"]
