"""Simulated data with known truth."""

from sc_cirrl.sim._scm import scm
from sc_cirrl.sim._screen import screen

__all__ = ["scm", "screen"]
