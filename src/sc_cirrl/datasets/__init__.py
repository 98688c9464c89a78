"""Public screens, downloaded once and cached."""

from sc_cirrl.datasets._papalexi import papalexi_2021
from sc_cirrl.datasets._replogle import replogle_rpe1

__all__ = ["papalexi_2021", "replogle_rpe1"]
