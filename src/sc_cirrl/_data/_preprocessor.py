"""What a fitted model keeps about its data, in order to read any cells in the same way."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from sc_cirrl._data._batches import Batches
from sc_cirrl._data._blocks import evenly_spaced
from sc_cirrl._data._labels import Labelling, targeting
from sc_cirrl._data._normaliser import DepthSummary, Normaliser
from sc_cirrl._utils._messages import listing

_PROFILED_CELLS = 3000


@dataclass(frozen=True)
class Locations:
    """Where a fit found things, by the names of its arguments. `depth_key` is `None` unless it was used."""

    layer: str | None
    obsm: str | None
    gene_symbols: str | None
    depth_key: str | None
    batch_key: list[str] | None


def fingerprints(x: np.ndarray) -> np.ndarray:
    """A checksum of each row, by which a cell is known again although its values are not stored."""
    return np.ascontiguousarray(x, np.float32).view(np.uint32) @ np.arange(1, 2 * x.shape[1], 2, dtype=np.int64)


@dataclass(frozen=True)
class Profile:
    """What the training cells looked like before batches were levelled, for new data to be held against."""

    #: For each predictor: its mean with the model's scale undone, and the shares of cells where it is not 0, or below.
    linear_mean: np.ndarray
    share_detected: np.ndarray
    share_negative: np.ndarray
    #: The least and the greatest sum of a cell's linear values, but for a few cells.
    total_range: np.ndarray
    fingerprints: np.ndarray
    #: For each response: its least and greatest value, and the share of cells where it is not 0.
    response_range: np.ndarray
    response_detected: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, predictors: Normaliser) -> "Profile":
        x = x[evenly_spaced(len(x), _PROFILED_CELLS)]
        linear, is_known = predictors.linear(x), ~np.isnan(y)
        return cls(
            linear_mean=linear.mean(axis=0, dtype=float),
            share_detected=np.count_nonzero(x, axis=0) / len(x),
            share_negative=np.count_nonzero(x < 0, axis=0) / len(x),
            total_range=np.quantile(linear.sum(axis=1, dtype=float), [0.002, 0.998]),
            fingerprints=fingerprints(x[evenly_spaced(len(x), 32)]),
            response_range=np.array([np.fmin.reduce(y), np.fmax.reduce(y)]),
            response_detected=(is_known & (y != 0)).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1),
        )


@dataclass(frozen=True)
class Preprocessor:
    labelling: Labelling
    locations: Locations
    uses_raw: bool
    min_cells: int
    #: Whether the labels were too rare to be groups. Batches are then levelled by all their cells.
    has_many_guides: bool
    responses: list[str]
    #: For each response, a name that finds it, and its kind: a "gene", a column of "obs", or an "assay" such as a
    #: protein. An assay of raw counts has the kind "counts", and is predicted as its log1p.
    lookups: list[str]
    kinds: np.ndarray
    predictors: Normaliser
    response_genes: Normaliser | None
    #: All the names of each predictor and of each response, with tabs between.
    gene_aliases: np.ndarray
    response_aliases: np.ndarray
    #: The sorted columns of x that the representation is learnt from.
    latent_genes: np.ndarray
    depth_summary: DepthSummary | None
    drops_empty_cells: bool
    #: Whether the values stand for rates, so that what thinning does to them is an artefact of depth.
    may_thin: bool
    batches: Batches | None
    profile: Profile

    @property
    def genes(self) -> np.ndarray:
        """The names of the columns of x."""
        return self.predictors.symbols[: self.predictors.n_read]

    def targeted(self, target_names: Iterable[str]) -> sparse.csr_array:
        """(targets, genes): whether the target is the gene, under any guide name, prefix or gene id."""
        return targeting(target_names, self.gene_aliases)

    def targets_response(self, target_names: Iterable[str]) -> sparse.csr_array:
        """(targets, responses): likewise."""
        return targeting(target_names, self.response_aliases)

    def describe(self) -> str:
        """How the data are read, in a few sentences."""
        where, matrix = self.locations, "raw" if self.uses_raw else "X"
        source = f"obsm[{where.obsm!r}]" if where.obsm else f"layer {where.layer!r}" if where.layer else matrix
        lines = [f"{len(self.genes):,} predictors from {source}: {self.predictors}."]
        if self.response_genes is not None:
            same = str(self.response_genes) == str(self.predictors)
            lines.append(f"Responses that are genes: {'read the same way' if same else self.response_genes}.")
        if n_counts := (self.kinds == "counts").sum():
            lines.append(f"Responses of raw counts ({n_counts:,}) are predicted as their log1p.")
        if self.batches is not None:
            keys, cells = listing(where.batch_key or []), "cells" if self.has_many_guides else "controls"
            lines.append(f"{len(self.batches.names):,} batches of {keys} are levelled by their {cells}.")
        return " ".join(lines)
