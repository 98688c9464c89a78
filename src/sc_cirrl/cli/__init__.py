"""The `sc-cirrl` command."""

from sc_cirrl.cli._commands import main

__all__ = ["main"]
