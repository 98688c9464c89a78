"""One pass of a screen's cells through the latents and the predictor, which leaves all that the tables need."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._comparison import DepthCurve, n_thinned_cells
from sc_cirrl._data import Chunk, Labels, Preprocessor, Stream, joined
from sc_cirrl._effects import real_share
from sc_cirrl._latents import Decoder, Representation
from sc_cirrl._predictor import Predictor
from sc_cirrl._store import Artefacts, Encoded, Genes, Reading
from sc_cirrl._utils._arrays import members, narrow_product, some_columns
from sc_cirrl._utils._cluster import in_slices
from sc_cirrl._utils._memory import require_memory

#: What a result holds for each cell and response, with the copies made on the way; and for each cell.
_BYTES_PER_VALUE, _BYTES_PER_CELL = 64, 600
#: This many cells show what the screen is like unperturbed. They lie in a few runs, so that little of a file is read.
_REFERENCE_CELLS, _N_RUNS = 3000, 8
#: Thinning the same cells more often than this tells little more.
_MAX_THINNINGS = 8


@dataclass(frozen=True)
class Stages:
    """From the genes to the latents and the scores."""

    preprocessor: Preprocessor
    representation: Representation
    predictor: Predictor | None

    def latents(self, x: np.ndarray, depth: np.ndarray) -> np.ndarray:
        seen = some_columns(x, self.preprocessor.latent_genes)
        return self.representation.encoder(seen, depth).astype(np.float32)

    def __call__(self, x: np.ndarray, depth: np.ndarray, fold: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The latents, the scores, and the scores of the model that is blind to each cell's `fold`."""
        with np.errstate(over="ignore", invalid="ignore"):
            latents, nothing = self.latents(x, depth), np.zeros((len(x), len(self.preprocessor.responses)), np.float32)
            score, left_out_score = self.predictor(x, latents, depth, fold) if self.predictor else (nothing, nothing)
        if not (np.isfinite(latents).all() and np.isfinite(score).all()):
            raise ValueError("Some cells' values are so far outside the training range that the model overflows.")
        return latents, score, left_out_score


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
    #: It fills in those genes.
    of_perturbations: Decoder

    def __call__(self, chunk: Chunk) -> dict[str, Any]:
        """The arrays of `Encoded`, with the own transcript as the only artefact; and some to find the others by."""
        x, fold = self.stages.representation.decoder.fill(chunk.x, self.is_present), self.fold[chunk.rows]
        latents, score, left_out_score = self.stages(x, chunk.depth, fold)
        summary = narrow_product(x, self.summary_axes)
        columns = np.zeros((len(x), latents.shape[1] + 2 * score.shape[1]), np.float32)
        artefacts = Artefacts.of(columns, score.shape[1])
        is_targeted = self.targeted[self.codes[chunk.rows]]
        if len(own := np.flatnonzero(np.diff(is_targeted.indptr))):
            # A target's own transcript counts as missing, and is filled in.
            filled, places = x.take(own, axis=0), is_targeted[own].nonzero()
            residuals = self.of_perturbations.some_residuals(filled, *places).astype(np.float32)
            filled[places] -= residuals
            their_latents, _, their_score = self.stages(filled, chunk.depth[own], fold[own])
            summary[own] -= sparse.csr_array((residuals, places), filled.shape) @ self.summary_axes
            artefacts.latents[own] = latents[own] - their_latents
            artefacts.left_out_score[own] = left_out_score[own] - their_score
        if chunk.background is not None:
            artefacts.observed[:] = chunk.background
        return {
            "rows": chunk.rows,
            "is_usable": chunk.is_usable,
            "log_depth": chunk.depth[:, :1],
            "latents": latents,
            "summary": summary,
            "score": score,
            "left_out_score": left_out_score,
            "observed": chunk.y,
            "offset": chunk.y_offset.astype(np.float32),
            "added_variance": chunk.added_variance.astype(np.float32),
            "artefacts": columns,
        }


def _usable_genes(chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
    return chunk.rows[chunk.is_usable], chunk.x[chunk.is_usable]


def _categorical(codes: np.ndarray, names: Any) -> pd.Categorical:
    position, distinct = pd.factorize(np.asarray(names, dtype=object))
    found = pd.Categorical.from_codes(np.append(position, -1)[codes], pd.Index(distinct, dtype=object))
    return found.remove_unused_categories()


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

    def _reference(self, stages: Stages) -> Reference:
        batch = np.zeros(len(self.fold), int) if self.batch is None else self.batch.codes.astype(int) + 1
        is_control = self.may_refer & (self.labels.codes == 0)
        has_controls = np.bincount(batch, is_control) >= max(stages.preprocessor.min_cells, 1)
        has_controls &= not self.labels.are_too_rare(stages.preprocessor.min_cells)  # then they are a chance few
        candidates = np.where(np.where(has_controls[batch], is_control, self.may_refer), batch, -1)
        batches = [rows for rows in members(candidates, batch.max() + 1) if len(rows)]
        runs = [run for rows in batches for run in np.array_split(rows, max(1, _N_RUNS // len(batches)))]
        rows = np.sort(np.concatenate([run[: -(-_REFERENCE_CELLS // len(runs))] for run in runs]))
        rows, x = (np.concatenate(part) for part in zip(*self.stream.map(_usable_genes, rows), strict=True))
        return Reference(rows, self.labels.codes[rows] == 0, stages.representation.decoder.fill(x, self.is_present))

    def _remove_depth(self, arrays: dict[str, np.ndarray], encoder: _Encoder, rows: np.ndarray) -> None:
        """Count what depth alone does among the artefacts, as thinning these cells shows it."""
        if not (arrays["log_depth"].size and len(rows)):
            return
        is_counted = self.may_refer & arrays["is_usable"]
        n_wanted = n_thinned_cells(arrays["log_depth"][is_counted, 0], self.labels.codes[is_counted] + 1)
        rows = rows[np.linspace(0, len(rows) - 1, min(n_wanted, len(rows))).astype(int)]
        streams = map(self.stream.thinned, range(min(round(n_wanted / len(rows)), _MAX_THINNINGS)))
        parts = [part for stream in streams if stream is not None for part in stream.map(encoder, rows)]
        if not any(part["is_usable"].any() for part in parts):
            return
        thinned = {name: np.concatenate([part[name][part["is_usable"]] for part in parts]) for name in parts[0]}
        rows, depth = thinned["rows"], arrays["log_depth"][:, 0]

        def curve(name: str, among: np.ndarray | slice = slice(None)) -> DepthCurve:
            change = (thinned[name] - arrays[name][rows])[among]
            return DepthCurve.of(depth[rows][among], thinned["log_depth"][among, 0], change).centred(depth[rows])

        of_summary, of_latents, of_observed, of_score = map(curve, ("summary", "latents", "observed", "score"))
        # Each fold's networks answer to depth in their own way.
        of_fold = {fold: curve("left_out_score", self.fold[rows] == fold) for fold in set(self.fold[rows]) - {-1}}
        artefacts = Artefacts.of(arrays["artefacts"], arrays["score"].shape[1])

        def remove(cells: slice) -> None:
            arrays["summary"][cells] -= of_summary(depth[cells])
            artefacts.latents[cells] += of_latents(depth[cells])
            artefacts.observed[cells] += of_observed(depth[cells])
            for fold in np.unique(self.fold[cells]):
                own = cells.start + np.flatnonzero(self.fold[cells] == fold)
                artefacts.left_out_score[own] += of_fold.get(fold, of_score)(depth[own])

        list(in_slices(remove, len(depth), 16_384))

    def encode(self, stages: Stages, summary_axes: np.ndarray, genes: Genes) -> tuple[Encoded, Reference]:
        labels, labelling, reference = self.labels, self.reading.labelling, self._reference(stages)
        targeted = sparse.csr_array(labels.carries @ stages.preprocessor.targeted(labels.target_names))
        targeted.resize(len(labels.names) + 1, len(self.is_present))
        controls = reference.x[reference.are_controls]
        # A perturbation's mean lacks the counting noise, which would shrink what is filled in.
        decoder, usual = stages.representation.decoder, controls.mean(axis=0) if len(controls) else genes.control_mean
        decoder = Decoder(usual, decoder.loadings, decoder.own_variance * real_share(len(usual)))
        encoder = _Encoder(
            stages, summary_axes, self.is_present, labels.codes.astype(np.int32), self.fold, targeted, decoder
        )

        arrays: dict[str, np.ndarray] = {}
        for parts in self.stream.map(encoder):
            arrays = arrays or {name: np.zeros((len(self.fold), *p.shape[1:]), p.dtype) for name, p in parts.items()}
            rows = slice(parts["rows"][0], parts["rows"][-1] + 1)
            for name, part in parts.items():
                if part[0].any() or part.any():  # zeros that are never written take no memory
                    arrays[name][rows] = part
        self._remove_depth(arrays, encoder, reference.rows)

        codes = np.where(arrays.pop("is_usable"), labels.codes, -1)
        targets = joined(labels.carries, labels.target_names, labelling.sep or "+") if labelling.target_key else None
        del arrays["rows"], arrays["log_depth"]
        target = _categorical(codes, [labelling.control_name, *targets[1:]]) if targets else None
        return Encoded(
            self.reading, _categorical(codes, labels.names), target, self.batch, self.fold, **arrays
        ), reference
