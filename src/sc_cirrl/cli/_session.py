"""What surrounds every command: the draft folder, the cluster and the log."""

import logging
import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sc_cirrl._utils._messages import logger
from sc_cirrl.cli._arguments import Run
from sc_cirrl.cli._destination import destination
from sc_cirrl.cli._findings import TABLES, Findings
from sc_cirrl.cli._page import page
from sc_cirrl.cli._report import report_parts
from sc_cirrl.cli._writing import write_comparison, write_findings

CELL_FILES = {"report.html", "cells.h5ad", "predictions.csv", *(f"{name}.csv" for name in TABLES)}
COMPARISON_FILES = {"report.html", "comparison.csv", "summary.csv"}
FIT_FILES = CELL_FILES | COMPARISON_FILES | {"model.h5ad"}


@dataclass(frozen=True)
class Session:
    #: Files written here are moved to `--out` when the command succeeds.
    folder: Path
    client: Any
    log: list[str]

    def write(self, title: str, findings: list[Findings], comparison: pd.DataFrame | None = None) -> None:
        """Write the tables and the report."""
        if findings:
            write_findings(findings, self.folder)
        if comparison is not None:
            write_comparison(comparison, self.folder)
        files = sorted(path.name for path in self.folder.iterdir())
        report = page(title, report_parts(findings, comparison), files, self.log)
        (self.folder / "report.html").write_text(report, encoding="utf-8")


@contextmanager
def _collected_log(quiet: bool) -> Iterator[list[str]]:
    lines: list[str] = []

    def remember(record: logging.LogRecord) -> bool:
        lines.append(record.getMessage())
        return not quiet

    logger.addFilter(remember)
    try:
        yield lines
    finally:
        logger.removeFilter(remember)


def _client(scheduler: str | None) -> AbstractContextManager:
    if scheduler is None:
        return nullcontext()
    from distributed import Client

    return closing(Client(scheduler, set_as_default=False))


@contextmanager
def session(run: Run, names: Collection[str], inputs: Collection[Path], *, quiet: bool = False) -> Iterator[Session]:
    """Start a command that can write the files `names`. With `quiet`, the log goes to the report alone."""
    with (
        destination(run.out, names, inputs, run.overwrite) as folder,
        _client(run.scheduler) as client,
        _collected_log(quiet) as log,
    ):
        yield Session(folder, client, log)
    print(f"Wrote {run.out / 'report.html'} and its tables", file=sys.stderr)
