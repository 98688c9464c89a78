"""Hits, programs and escaped cells of a perturbation screen, and predictions under unseen perturbations."""

from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sc_cirrl import datasets, get, pl, pp, sim, tl

__all__ = ["datasets", "get", "pl", "pp", "sim", "tl"]
__version__ = version("sc-cirrl")


def __getattr__(name: str) -> ModuleType:
    """Each module is imported when it is first used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
