"""Refusing values that were centred or rotated on the new file's own cells, as its own PCA is."""

import numpy as np

from sc_cirrl._data._profile import Unlevelled, fingerprints
from sc_cirrl._data._stream import Chunk, Stream

_MIN_CELLS = 30


def _sums(known: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, bool]:
    return chunk.x.sum(axis=0, dtype=float), bool(np.isin(fingerprints(chunk.x), known).any())


def refuse_own_centring(stream: Stream, surveyed: np.ndarray, trained: Unlevelled, obsm: str | None) -> None:
    """Means of exactly zero do not arise by chance. They are harmless only if the file holds the training cells too."""
    n_cells, spread = len(stream.cells), surveyed.std(axis=0)
    if (
        len(surveyed) < _MIN_CELLS
        or not np.mean(np.abs(surveyed.mean(axis=0)) < 0.2 * spread) > 0.5
        or np.mean(surveyed < 0) < 0.1
    ):
        return
    sums, is_known = zip(*stream.map(lambda chunk: _sums(trained.fingerprints, chunk)), strict=True)
    # Sampling alone would leave a mean of about one standard error.
    errors = np.abs(np.sum(sums, axis=0))[spread > 0] / np.sqrt(n_cells) / spread[spread > 0]
    if any(is_known) or np.quantile(errors, 0.8) > (0.01 if len(errors) >= 3 else 1e-4):
        return
    if obsm is not None:
        raise ValueError(
            f"obsm[{obsm!r}] is centred on these cells alone, as a file's own PCA is, so its axes are not the model's. "
            "Project the cells onto the training axes, as `scanpy.tl.ingest` does, or fit on the genes."
        )
    raise ValueError(
        "These values are centred on their own cells, as z-scores are, which removes the shifts that the model reads. "
        "Scale them by the training data's means, or fit and predict on counts or log values."
    )
