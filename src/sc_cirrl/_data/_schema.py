"""What a fitted model keeps about its data, in order to read new data in the same way."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from sc_cirrl._data._batches import Batches
from sc_cirrl._data._labels import Labelling, sharing, targeting
from sc_cirrl._data._profile import Profile
from sc_cirrl._data._values._depth import DepthSummary
from sc_cirrl._data._values._reader import Panel


@dataclass(frozen=True)
class Locations:
    """Where a fit found things, by the names of its arguments. `depth_key` is `None` unless it was used."""

    layer: str | None
    obsm: str | None
    gene_symbols: str | None
    depth_key: str | None
    batch_key: str | None


@dataclass(frozen=True)
class Preprocessor:
    labelling: Labelling
    locations: Locations
    uses_raw: bool
    min_cells: int
    responses: list[str]
    #: For each response, a name that finds it, and its kind: a "gene", a column of "obs", or an "assay" such as a
    #: protein. An assay of raw counts has the kind "counts", and is predicted as its log1p.
    lookups: list[str]
    kinds: np.ndarray
    predictors: Panel
    #: How the gene responses are normalised.
    response_genes: Panel | None
    #: The sorted columns of x that the representation is learnt from.
    latent_genes: np.ndarray
    depth_summary: DepthSummary | None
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

    def targeted(self, target_names: Any) -> Any:
        """(targets, genes), sparse: whether the target is the gene, under any guide name, prefix or gene id."""
        aliases = list(zip(self.predictors.names, self.genes, strict=False))
        if isinstance(target_names, list) and all(isinstance(each, frozenset) for each in target_names):
            names = sorted(frozenset().union(*target_names))
            return sharing(target_names, [[name] for name in names]) @ targeting(names, aliases).toarray()
        return targeting(target_names, aliases)

    def targets_response(self, target_names: Iterable[str]) -> sparse.csr_array:
        """(targets, responses): likewise."""
        aliases = [[name, lookup.partition(":")[2]] for name, lookup in zip(self.responses, self.lookups, strict=True)]
        if (panel := self.response_genes) is not None:
            for gene, response in enumerate(np.flatnonzero(self.kinds == "gene")):
                aliases[response] += [panel.names[gene], panel.symbols[gene]]
        return targeting(target_names, aliases)

    def describe(self) -> str:
        """How the data are read, in a few sentences."""
        where, matrix = self.locations, "raw" if self.uses_raw else "X"
        source = f"obsm[{where.obsm!r}]" if where.obsm else f"layer {where.layer!r}" if where.layer else matrix
        lines = [f"{len(self.genes):,} predictors from {source}: {self.predictors.transform}."]
        if self.response_genes is not None:
            same = str(self.response_genes.transform) == str(self.predictors.transform)
            lines.append(f"Gene responses: {'likewise' if same else self.response_genes.transform}.")
        if n_counts := (self.kinds == "counts").sum():
            lines.append(f"Responses of raw counts ({n_counts:,}) are predicted as their log1p.")
        if self.batches is not None:
            lines.append(f"{len(self.batches.names):,} batches of {where.batch_key!r} are levelled by their controls.")
        return " ".join(lines)


Schema = Preprocessor
