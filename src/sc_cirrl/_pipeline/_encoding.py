"""One pass of a screen's cells through the latents and the predictor, which leaves all that the tables need."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._comparison import DepthCurve
from sc_cirrl._data import Chunk, Labels, Preprocessor, Stream
from sc_cirrl._data._labels import joined
from sc_cirrl._latents import Representation
from sc_cirrl._predictor import Predictor
from sc_cirrl._store import Encoded, Genes, Reading
from sc_cirrl._utils._groups import balanced_sample
from sc_cirrl._utils._memory import require_memory

#: What a result holds for each cell and response, with the copies made on the way; and for each cell.
_BYTES_PER_VALUE, _BYTES_PER_CELL = 64, 600
#: This many cells show what the screen is like unperturbed.
_REFERENCE_CELLS = 3000
#: They are thinned in this many runs, so that little of a file is read again; and, if few, up to this many times.
_THINNED_RUNS, _MAX_THINNINGS = 8, 3


@dataclass(frozen=True)
class Stages:
    """From the genes to the latents and the scores."""

    preprocessor: Preprocessor
    representation: Representation
    predictor: Predictor | None

    def latents(self, x: np.ndarray, depth: np.ndarray) -> np.ndarray:
        genes = self.preprocessor.latent_genes
        seen = x if len(genes) == x.shape[1] else x.take(genes, axis=1)
        return self.representation.encoder(seen, depth).astype(np.float32)

    def __call__(self, x: np.ndarray, depth: np.ndarray, fold: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The latents, the scores, and the scores of the model that is blind to each cell's `fold`."""
        with np.errstate(over="ignore", invalid="ignore"):
            latents, nothing = self.latents(x, depth), np.zeros((len(x), len(self.preprocessor.responses)), np.float32)
            score, left_out_score = self.predictor(x, latents, depth, fold) if self.predictor else (nothing, nothing)
        if not (np.isfinite(latents).all() and np.isfinite(score).all()):
            raise ValueError("Some cells' values are so far outside the training range that the model overflows.")
        return latents, score, left_out_score

    def residuals(self, x: np.ndarray) -> np.ndarray:
        """Each gene less what the decoder expects of it, given the cell's other genes."""
        decoder = self.representation.decoder
        return decoder.precision_times(x - decoder.mean) / decoder.precision_diagonal


@dataclass(frozen=True)
class Reference:
    """Some cells of each batch: its controls, or any of its cells where it has too few."""

    rows: np.ndarray
    are_controls: np.ndarray
    x: np.ndarray


def require_room_for_results(n_cells: int, n_responses: int) -> None:
    what = f"Predicting {n_responses:,} responses in {n_cells:,} cells"
    require_memory((_BYTES_PER_VALUE * n_responses + _BYTES_PER_CELL) * n_cells, what, "Take fewer at a time.")


@dataclass(frozen=True)
class _Encoder:
    """Encodes a chunk, here or on a worker."""

    stages: Stages
    #: (genes, read-outs).
    summary_axes: np.ndarray
    is_present: np.ndarray
    #: Of every cell of the screen.
    codes: np.ndarray
    fold: np.ndarray
    #: (labels + 1, genes): the genes that each label targets. The last row serves the cells without a label.
    targeted: sparse.csr_array

    def outputs(self, chunk: Chunk) -> tuple[np.ndarray, dict[str, Any]]:
        """The predictors with the missing ones filled in, and the arrays of `Encoded` that follow from them."""
        x = self.stages.representation.decoder.fill(chunk.x, self.is_present)
        names = ("latents", "score", "left_out_score")
        arrays = dict(zip(names, self.stages(x, chunk.depth, self.fold[chunk.rows]), strict=True))
        return x, arrays | {"summary": x @ self.summary_axes, "observed": chunk.y, "log_depth": chunk.depth[:, :1]}

    def own_residuals(self, x: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The cell, the gene and the residual of every transcript that is its cell's own target."""
        cell, gene = self.targeted[self.codes[rows]].nonzero()
        genes, position = np.unique(gene, return_inverse=True)
        decoder = self.stages.representation.decoder
        weights = decoder.precision_times(genes[:, None] == np.arange(x.shape[1]))
        weights /= decoder.precision_diagonal[genes, None]
        residual = np.einsum(
            "ij,ij->i", x[cell] - decoder.mean.astype(np.float32), weights.astype(np.float32)[position]
        )
        return rows[cell], gene, residual

    def __call__(self, reference: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, dict[str, Any], tuple, np.ndarray]:
        x, arrays = self.outputs(chunk)
        arrays |= {"offset": chunk.y_offset, "is_usable": chunk.is_usable}
        arrays |= {"added_variance": chunk.added_variance, "background": chunk.background}
        is_reference = np.isin(chunk.rows, reference) & chunk.is_usable
        return chunk.rows, arrays, self.own_residuals(x, chunk.rows), x[is_reference]


def _thinned_outputs(encoder: _Encoder, chunk: Chunk) -> dict[str, np.ndarray]:
    return encoder.outputs(chunk)[1] | {"is_usable": chunk.is_usable}


@dataclass(frozen=True)
class Pass:
    """A screen, ready to be encoded."""

    stream: Stream
    reading: Reading
    labels: Labels
    batch: pd.Categorical | None
    fold: np.ndarray
    #: Marks the model's genes that the screen has, and the cells that may serve as its reference.
    is_present: np.ndarray
    may_refer: np.ndarray

    @cached_property
    def _batch_codes(self) -> np.ndarray:
        return np.zeros(len(self.fold), int) if self.batch is None else self.batch.codes.astype(int) + 1

    def _reference_rows(self, min_cells: int) -> np.ndarray:
        batch, is_control = self._batch_codes, self.may_refer & (self.labels.codes == 0)
        has_controls = np.bincount(batch, is_control) >= max(min_cells, 1)
        rows = np.flatnonzero(np.where(has_controls[batch], is_control, self.may_refer))
        return rows[balanced_sample(batch[rows], _REFERENCE_CELLS, np.random.default_rng(0))]

    def _depth_curve(self, encoder: _Encoder, arrays: dict[str, np.ndarray], names: list[str]) -> DepthCurve | None:
        """How depth alone moves these arrays, in the controls if there are any."""
        rows = np.flatnonzero(self.may_refer & arrays["is_usable"])
        rows = controls if len(controls := rows[self.labels.codes[rows] == 0]) else rows
        rows = np.concatenate([run[: _REFERENCE_CELLS // _THINNED_RUNS] for run in np.array_split(rows, _THINNED_RUNS)])
        seeds = range(min(_REFERENCE_CELLS // max(len(rows), 1), _MAX_THINNINGS))
        streams = [stream for seed in seeds if (stream := self.stream.thinned(seed)) is not None]
        if not (streams and len(rows) and arrays["log_depth"].size):
            return None
        parts = [part for stream in streams for part in stream.map(partial(_thinned_outputs, encoder), rows)]
        is_usable = np.concatenate([part["is_usable"] for part in parts])
        rows = np.tile(rows, len(streams))[is_usable]
        change = np.vstack([np.hstack([part[name] for name in ("log_depth", *names)]) for part in parts])[is_usable]
        change -= np.hstack([arrays[name][rows] for name in ("log_depth", *names)])
        before = arrays["log_depth"][rows, 0].astype(float)
        return DepthCurve.of(before, before + change[:, 0], change[:, 1:]) if len(rows) else None

    def _read(self, encoder: _Encoder, reference: np.ndarray) -> tuple[dict[str, Any], list[np.ndarray], np.ndarray]:
        """Every cell's arrays, the own transcripts' residuals, and the predictors of the usable reference cells."""
        arrays: dict[str, np.ndarray] = {}
        own, kept = [], []
        for rows, parts, residuals, x in self.stream.map(partial(encoder, reference)):
            own.append(residuals)
            kept.append(x)
            for name, part in parts.items():
                if part is not None and name not in arrays:
                    dtype = part.dtype if name in ("observed", "is_usable") else np.float32
                    arrays[name] = np.zeros((len(self.fold), *part.shape[1:]), dtype)
                if part is not None:
                    arrays[name][rows] = part
        return arrays, [np.concatenate(part) for part in zip(*own, strict=True)], np.vstack(kept)

    def _categorical(self, codes: np.ndarray, names: Any) -> pd.Categorical:
        position, distinct = pd.factorize(np.asarray(names, dtype=object))
        found = pd.Categorical.from_codes(np.append(position, -1)[codes], pd.Index(distinct, dtype=object))
        return found.remove_unused_categories()

    def encode(self, stages: Stages, summary_axes: np.ndarray, genes: Genes) -> tuple[Encoded, Reference]:
        labels, preprocessor = self.labels, stages.preprocessor
        targeted = sparse.csr_array(labels.carries @ preprocessor.targeted(labels.target_names))
        targeted.resize(len(labels.names) + 1, len(self.is_present))
        encoder = _Encoder(stages, summary_axes, self.is_present, labels.codes.astype(np.int32), self.fold, targeted)
        rows = self._reference_rows(preprocessor.min_cells)
        arrays, (cell, gene, residual), x = self._read(encoder, rows)
        rows = rows[arrays["is_usable"][rows]]
        reference = Reference(rows, labels.codes[rows] == 0, x)

        # A target's own transcript counts as missing: all that it adds beyond the other genes is an artefact.
        usual = x[reference.are_controls].mean(axis=0) if reference.are_controls.any() else genes.control_mean
        own = sparse.csr_array(
            (residual - stages.residuals(usual[None])[0, gene], (cell, gene)), (len(self.fold), len(usual))
        )
        slopes = np.hstack([genes.on_latents, genes.on_scores, 0 * genes.on_scores]) / genes.sd[:, None]
        artefacts = own.astype(np.float32) @ slopes.astype(np.float32)
        arrays["summary"] -= own.astype(np.float32) @ summary_axes
        if curve := self._depth_curve(encoder, arrays, ["latents", "left_out_score", "observed", "summary"]):
            artefacts += curve(arrays["log_depth"][:, 0], slice(slopes.shape[1]))
            arrays["summary"] -= curve(arrays["log_depth"][:, 0], slice(slopes.shape[1], None))
        if "background" in arrays:
            artefacts[:, -len(preprocessor.responses) :] += arrays["background"]

        codes, labelling = np.where(arrays["is_usable"], labels.codes, -1), self.reading.labelling
        targets = joined(labels.carries, labels.target_names, labelling.sep or "+") if labelling.target_key else None
        encoded = Encoded(
            reading=self.reading,
            env=self._categorical(codes, labels.names),
            target=self._categorical(codes, [labelling.control_name, *targets[1:]]) if targets else None,
            batch=self.batch,
            fold=self.fold,
            added_variance=arrays.get("added_variance", np.zeros_like(arrays["offset"])),
            artefacts=artefacts,
            **{name: arrays[name] for name in ("latents", "summary", "score", "left_out_score", "observed", "offset")},
        )
        return encoded, reference
