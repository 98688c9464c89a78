"""The entry point: which commands there are, and how a fault becomes an exit status."""

import signal
import sys

from cyclopts import App, CycloptsError, Parameter

from sc_cirrl import __version__
from sc_cirrl.cli._commands import cross_validate, fit, predict
from sc_cirrl.cli._demo import demo

app = App(
    name="sc-cirrl",
    help="Learn a representation of a perturbation screen, and find which perturbations change a response.",
    version=__version__,
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)
for command in (fit, predict, cross_validate, demo):
    app.command(command)


def main(arguments: list[str] | None = None) -> int:
    """Run a command. A fault in the input gives one line and exit status 1; a wrong argument, status 2."""
    import matplotlib

    matplotlib.use("agg")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that drafts are removed
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except KeyboardInterrupt:
        print("sc-cirrl: stopped", file=sys.stderr)
        return 130
    except (CycloptsError, ValueError, KeyError, OSError, MemoryError, ImportError) as error:
        message = error.args[0] if isinstance(error, KeyError) else error
        print("sc-cirrl: error:", " ".join(str(message).split()) or type(error).__name__, file=sys.stderr)
        return 2 if isinstance(error, CycloptsError) else 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
