"""The `sc-cirrl` command."""

from sc_cirrl.cli._main import main

__all__ = ["main"]
