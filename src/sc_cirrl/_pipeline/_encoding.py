"""One pass of a screen's cells through stages 1 and 2."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data import Chunk, Labels, Schema, Stream
from sc_cirrl._predictor import Predictor
from sc_cirrl._store import GeneMeans, Model, Result
from sc_cirrl._utils._groups import group_sums
from sc_cirrl._utils._memory import require_memory

#: What a result holds for each cell and response, with the copies made on the way.
_BYTES_PER_VALUE = 48


@dataclass(frozen=True)
class Stages:
    """From the genes to the latents and the scores."""

    latent_genes: np.ndarray
    encoder: Any
    predictor: Predictor | None
    n_responses: int

    def __call__(self, x: np.ndarray, depth: np.ndarray, fold: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The latents, the scores, and the scores of the model that is blind to each cell's `fold`."""
        with np.errstate(over="ignore", invalid="ignore"):
            seen = x if len(self.latent_genes) == x.shape[1] else x.take(self.latent_genes, axis=1)
            latents = self.encoder(seen, depth).astype(np.float32)
            nothing = np.zeros((len(x), self.n_responses), np.float32)
            score, left_out_score = self.predictor(x, latents, depth, fold) if self.predictor else (nothing, nothing)
        if not (np.isfinite(latents).all() and np.isfinite(score).all()):
            raise ValueError("Some cells' values are so far outside the training range that the model overflows.")
        return latents, score, left_out_score


@dataclass(frozen=True)
class Encoded:
    """Every cell of a screen. Arrays from `score` on are (cells, responses)."""

    env: pd.Categorical
    gene_means: GeneMeans
    latents: np.ndarray
    score: np.ndarray
    left_out_score: np.ndarray
    observed: np.ndarray
    #: The level of the cell's batch.
    offset: np.ndarray
    added_variance: np.ndarray

    def result(self, model: Model) -> Result:
        predicted = model.predict(self.latents, self.score) + self.offset
        return Result(model, self.env, self.latents, self.score, self.left_out_score, predicted, self.observed)


@dataclass(frozen=True)
class LabelSums:
    """The sums of the genes over a chunk's cells, for the labels that occur in it."""

    labels: np.ndarray
    sums: np.ndarray

    @classmethod
    def of(cls, codes: np.ndarray, chunk: Chunk) -> "LabelSums":
        labels, position = np.unique(np.where(chunk.is_usable, codes[chunk.rows], -1), return_inverse=True)
        labelled = slice(np.searchsorted(labels, 0), None)
        return cls(labels[labelled], group_sums(chunk.x, position, len(labels))[labelled])


def _encode_chunk(
    stages: Stages, codes: np.ndarray, fold: np.ndarray, chunk: Chunk
) -> tuple[np.ndarray, LabelSums, dict[str, Any]]:
    arrays = dict(
        zip(("latents", "score", "left_out_score"), stages(chunk.x, chunk.depth, fold[chunk.rows]), strict=True)
    )
    arrays |= {"observed": chunk.y, "offset": chunk.y_offset, "is_usable": chunk.is_usable}
    if chunk.added_variance is not None:
        arrays["added_variance"] = chunk.added_variance.astype(np.float32)
    return chunk.rows, LabelSums.of(codes, chunk), arrays


def require_room_for_results(n_cells: int, n_responses: int) -> None:
    what = f"Predicting {n_responses:,} responses in {n_cells:,} cells"
    require_memory(_BYTES_PER_VALUE * n_cells * n_responses, what, "Take fewer at a time.")


def encode(stream: Stream, stages: Stages, schema: Schema, labels: Labels, fold: np.ndarray) -> Encoded:
    """Read every cell once. `fold` names the model that is blind to each, or is −1."""
    n_cells, sums = len(fold), np.zeros((len(labels.names), len(schema.genes)))
    arrays = {"added_variance": np.zeros((n_cells, stages.n_responses), np.float32)}
    for rows, label_sums, parts in stream.map(
        partial(_encode_chunk, stages, labels.codes.astype(np.int32), fold.astype(np.int8))
    ):
        for label, own in zip(label_sums.labels, label_sums.sums, strict=True):
            sums[label] += own  # in place, where indexing by all labels would copy twice
        for name, part in parts.items():
            if name not in arrays:
                arrays[name] = np.zeros((n_cells, *part.shape[1:]), part.dtype)
            arrays[name][rows] = part
    codes = np.where(arrays.pop("is_usable"), labels.codes, -1)
    sizes = np.bincount(codes[codes >= 0], minlength=len(sums))
    occurs = sizes > 0
    means, targeted = (sums[occurs] / sizes[occurs, None]).astype(np.float32), schema.targeted(labels.targets)[occurs]
    env = pd.Categorical.from_codes(codes, pd.Index(labels.names, dtype=object)).remove_unused_categories()
    return Encoded(env, GeneMeans(labels.names[occurs], sizes[occurs], means, np.argwhere(targeted)), **arrays)
