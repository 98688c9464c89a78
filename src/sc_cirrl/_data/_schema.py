"""What a fitted model keeps about its data, in order to read new data in the same way."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sc_cirrl._data._batches import Batches
from sc_cirrl._data._labels import Labelling, targeting
from sc_cirrl._data._profile import Profile
from sc_cirrl._data._reader import Panel


@dataclass(frozen=True)
class Locations:
    """Where a fit found things, by the names of its arguments."""

    layer: str | None
    obsm: str | None
    gene_symbols: str | None
    depth_key: str | None
    batch_key: str | None


@dataclass(frozen=True)
class Schema:
    labelling: Labelling
    locations: Locations
    uses_raw: bool
    min_cells: int
    responses: list[str]
    #: For each response: a name that finds it, whether it is a gene, and whether it is a count that gets log1p.
    lookups: list[str]
    is_gene: np.ndarray
    is_logged: np.ndarray
    predictors: Panel
    #: How the gene responses are normalised.
    response_genes: Panel | None
    #: The sorted columns of x that the representation is learnt from.
    latent_genes: np.ndarray
    #: Whether the training values were counts, which new data must match; `None` if either will do.
    were_counts: bool | None
    #: Whether the values tell how deeply each cell was read.
    has_depth: bool
    batches: Batches | None
    #: What the training cells looked like. A model of format 1 has no record of that.
    profile: Profile | None

    @property
    def genes(self) -> np.ndarray:
        """The names of the columns of x."""
        return self.predictors.symbols[: self.predictors.n_read]

    @property
    def has_batches(self) -> bool:
        return self.batches is not None

    def targeted(self, targets: Sequence[Iterable[str]]) -> np.ndarray:
        """(labels, genes): whether a label with these targets knocks down the gene."""
        return targeting(targets, list(zip(self.predictors.names, self.genes, strict=False)))

    def describe(self) -> str:
        """How the data are read, in a few sentences."""
        where = self.locations
        source = f"obsm[{where.obsm!r}]" if where.obsm else f"layer {where.layer!r}" if where.layer else "X"
        source = "raw" if self.uses_raw and source == "X" else source
        lines = [f"Predictors: {len(self.genes):,} columns of {source}; {self.predictors.transform}."]
        if self.response_genes is not None:
            lines.append(f"Gene responses: {self.response_genes.transform}.")
        if self.is_logged.any():
            lines.append(f"{self.is_logged.sum():,} responses are counts, and are predicted as their log1p.")
        if self.batches is not None:
            lines.append(f"{len(self.batches.names):,} batches of {where.batch_key!r} are levelled by their controls.")
        return " ".join(lines)
