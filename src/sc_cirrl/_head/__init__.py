"""Stage 3: DRIG on the latents and the score, and its errors on left-out perturbations."""

from sc_cirrl._head._calibration import Calibration, check_level, conformal_bound, excess_error
from sc_cirrl._head._drig import GAMMAS, Drig, check_gamma
from sc_cirrl._head._head import Head
from sc_cirrl._head._heads import NEGLIGIBLE_GAIN, Heads, clearly_best
from sc_cirrl._head._shifts import covering_gamma
from sc_cirrl._head._sums import Sums

__all__ = [
    "GAMMAS",
    "NEGLIGIBLE_GAIN",
    "Calibration",
    "Drig",
    "Head",
    "Heads",
    "Sums",
    "check_gamma",
    "check_level",
    "clearly_best",
    "conformal_bound",
    "covering_gamma",
    "excess_error",
]
