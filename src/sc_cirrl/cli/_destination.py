"""The folder `--out`, which may hold other files and be shared with other runs. A run deletes only what it replaces."""

import os
import secrets
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sc_cirrl._utils._messages import listing, logger

_LOCK = ".sc-cirrl-lock"

#: The identity, size and time of each result file that is present, by which a change is noticed.
Versions = dict[str, tuple[int, int, int]]


def _versions(out: Path, names: Collection[str]) -> Versions:
    found = {name: (out / name).lstat() for name in sorted(names) if os.path.lexists(out / name)}
    return {name: (status.st_ino, status.st_size, status.st_mtime_ns) for name, status in found.items()}


def _refuse_losses(out: Path, earlier: Versions, inputs: Collection[Path], overwrite: bool) -> None:
    for path in inputs:
        is_replaced = any((out / name).exists() and (out / name).samefile(path) for name in earlier if path.exists())
        if is_replaced or out.resolve().is_relative_to(path.resolve()):
            raise ValueError(f"The output {out} would change the input {path}. Choose another folder.")
    if folders := [name for name in earlier if (out / name).is_dir()]:
        raise ValueError(f"{out} has folders named {listing(folders)}, as results are. Choose another folder.")
    if (out / _LOCK).exists():
        raise ValueError(f"Another run is moving results into {out}, or was killed then. If so, remove {out / _LOCK}.")
    if earlier and not overwrite:
        raise ValueError(f"{out} already has {listing(earlier)}. Pass --overwrite to replace them.")


@contextmanager
def _draft_in(out: Path) -> Iterator[Path]:
    """A hidden folder inside `out`: making it proves that `out` is writable, and moves from it cross no mount."""
    draft = out / f".run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    try:
        try:
            draft.mkdir(parents=True)
        except OSError as error:
            raise ValueError(f"Cannot write in {out}: {error.strerror}. Choose another folder.") from error
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        for folder in created:
            with suppress(OSError):  # it is removed only if it is still empty
                folder.rmdir()


def _replace(earlier: Collection[str], out: Path, draft: Path) -> None:
    """All earlier results leave before any new one comes, so that even a failure here cannot mix two runs."""
    aside = out / draft.name.replace(".run", "before", 1)
    aside.mkdir()
    for name in earlier:
        (out / name).rename(aside / name)
    for path in sorted(draft.iterdir()):
        path.rename(out / path.name)
        (aside / path.name).unlink(missing_ok=True)
    if stale := sorted(path.name for path in aside.iterdir()):
        logger.warning(f"This run has no {listing(stale)}; the earlier ones are now in {aside}.")
    else:
        aside.rmdir()


def _move_in(draft: Path, out: Path, names: Collection[str], earlier: Versions) -> None:
    (out / _LOCK).mkdir()
    try:
        if _versions(out, names) != earlier:
            raise FileExistsError(f"files named as results were saved in {out} meanwhile, perhaps by another run")
        _replace(earlier, out, draft)
    finally:
        (out / _LOCK).rmdir()


@contextmanager
def destination(out: Path, names: Collection[str], inputs: Collection[Path], overwrite: bool) -> Iterator[Path]:
    """Yield a draft folder, and once the block succeeds, move its files into `out`.

    `names` are the files that the command can write. Afterwards each of them is either this run's or absent.
    """
    earlier = _versions(out, names)
    _refuse_losses(out, earlier, inputs, overwrite)
    with _draft_in(out) as draft:
        yield draft
        try:
            _move_in(draft, out, names, earlier)
        except (OSError, KeyboardInterrupt) as error:  # finished results are worth more than a tidy folder
            kept = draft.rename(out / draft.name.removeprefix("."))
            raise ValueError(
                f"Results could not be moved in ({str(error) or 'stopped'}). They are in {kept}."
            ) from error
