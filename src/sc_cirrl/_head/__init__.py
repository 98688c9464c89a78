"""Stage 3: DRIG on the latents and the score, and its errors on left-out perturbations."""

from sc_cirrl._head._calibration import Calibration, check_level, conformal_bound, excess_error, stand_in_ratio
from sc_cirrl._head._drig import GAMMAS, Drig, check_gamma
from sc_cirrl._head._head import NEGLIGIBLE_GAIN, Head, clearly_best, linear_by_fit, stacked_coef
from sc_cirrl._head._regression import Regression, environment_sums
