"""Map a perturbation screen, and predict responses and effects under perturbations never seen."""

from importlib.metadata import version

from sc_cirrl import datasets, get, pl, pp, sim, tl

__all__ = ["datasets", "get", "pl", "pp", "sim", "tl"]
__version__ = version("sc-cirrl")
