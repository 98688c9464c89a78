import os
from os import PathLike
from pathlib import Path

CACHE_VARIABLE = "SC_CIRRL_DATA"


def fetch(url: str, known_hash: str, path: str | PathLike | None) -> Path:
    """The user's own copy if there is one, or else the cached download, checked against its hash."""
    if path is not None:
        if not Path(path).is_file():
            raise FileNotFoundError(f"There is no file at {path}.")
        return Path(path)
    import pooch

    cache, name = Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("sc_cirrl")), url.rpartition("/")[2]
    try:
        return Path(pooch.retrieve(url, known_hash, fname=name, path=cache, progressbar=True))
    except OSError as error:
        raise OSError(
            f"Could not download {url} ({type(error).__name__}). Fetch it elsewhere and save it as {cache / name}, "
            f"or pass `path=`. The variable {CACHE_VARIABLE} moves the cache."
        ) from error
