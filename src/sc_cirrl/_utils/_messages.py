"""The package's logger, and the phrases that its messages share."""

import difflib
import logging
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

logger = logging.getLogger("sc_cirrl")


class _StderrUnlessConfigured(logging.Handler):
    """Show what a fit chose, but leave it to the application's own handlers once it has any."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logging.lastResort:
            logging.lastResort.emit(record)


logger.setLevel(logger.level or logging.INFO)
logger.addHandler(_StderrUnlessConfigured())


def is_verbose() -> bool:
    return logger.isEnabledFor(logging.INFO)


def progress_bar(items: Iterable[Item], doing: str, total: int | None = None) -> Iterable[Item]:
    """Show a bar once a job proves slow, and erase it at the end. A log file gets none, as it could not be erased."""
    can_erase = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(items, doing, total, leave=False, delay=2, mininterval=0.5, disable=not (can_erase and is_verbose()))


def listing(names: Iterable[object], limit: int = 10) -> str:
    """Quote the first few names, and count the rest."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - limit:,} more" if len(quoted) > limit else ""
    return (", ".join(quoted[:limit]) or "none") + rest


def suggestion(name: object, options: Iterable[object]) -> str:
    """A sentence that offers the options nearest to `name`, or the first few if none is near."""
    spelt = {str(option).casefold(): str(option) for option in options}
    near = [spelt[match] for match in difflib.get_close_matches(str(name).casefold(), spelt)]
    return f"Did you mean {listing(near)}?" if near else f"Available: {listing(spelt.values())}."
