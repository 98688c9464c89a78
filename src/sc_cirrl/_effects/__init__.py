"""Stage 4: from a perturbation's cells as a group to its effect on a response."""

from sc_cirrl._effects._errors import Estimate, Forecast
from sc_cirrl._effects._measured import Misses, Posterior, best_estimate, own_slopes, unexplained
from sc_cirrl._effects._process import Process, Shifts
from sc_cirrl._effects._readouts import Readouts, choose_axes, real_share
from sc_cirrl._effects._stage import EffectsModel, Trained
