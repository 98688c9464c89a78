"""The `sc-cirrl` command."""

import atexit
import gc

__all__ = ["main"]


def main(arguments: list[str] | None = None) -> int:
    """Run a command. A fault in the input gives one line and exit status 1; a wrong argument, status 2."""
    if arguments is None:
        # The process is ours. Searching the libraries' objects for garbage would take a tenth of a small run.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    from sc_cirrl.cli._commands import run_command

    return run_command(arguments)
