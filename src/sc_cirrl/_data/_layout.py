"""Which matrices a fit reads, and which of their columns are predictors and responses."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from sc_cirrl._data._genes import Columns, Source, candidate_columns, named_columns, other_genes, wanted_genes
from sc_cirrl._data._responses import Response
from sc_cirrl._data._screen import Screen
from sc_cirrl._data._selection import Selection
from sc_cirrl._data._storage._matrix import Matrix
from sc_cirrl._utils._messages import listing


@dataclass(frozen=True)
class Layout:
    #: The matrix of predictors, and the columns of it that may be used.
    source: Source
    candidates: np.ndarray
    #: The matrix of the gene responses, if it is not that of the predictors; and their columns in either.
    response_source: Source | None
    response_columns: np.ndarray

    @classmethod
    def of(cls, screen: Screen, selection: Selection, responses: list[Response]) -> "Layout":
        """No response is a predictor, as new data may have none of them."""
        genes = [response for response in responses if response.is_gene]
        if selection.obsm is None:
            source, candidates = _gene_predictors(screen, selection, genes)
        else:
            source, candidates = _embedded_predictors(screen, selection, responses)
        # As with scanpy's `use_raw`, genes come from `raw` once one of them is found only there.
        in_raw, other = any(gene.place.kind == "raw" for gene in genes), None
        if genes and (selection.obsm is not None or (in_raw and source.name != "raw")):
            other = Source.genes(screen, selection.layer, selection.gene_symbols, raw=in_raw)
        columns = np.array([gene.column_in((other or source).columns) for gene in genes], np.intp)
        if lost := [gene.name for gene, column in zip(genes, columns, strict=True) if column < 0]:
            raise KeyError(f"The genes are read from `raw`, which must have each of these once: {listing(lost)}.")
        return cls(source, candidates, other, columns)

    @property
    def uses_raw(self) -> bool:
        return (self.response_source or self.source).name == "raw"

    @property
    def own_columns(self) -> np.ndarray:
        """The responses' columns in the predictors' matrix."""
        return self.response_columns if self.response_source is None else self.response_columns[:0]

    @property
    def genes(self) -> np.ndarray:
        """The columns of the predictors' matrix that are genes and not responses. An embedding has none."""
        genes = np.flatnonzero(other_genes(self.source.columns, list(self.own_columns)))
        return genes[:0] if self.source.name.startswith("obsm") else genes

    def with_matrices(self, change: Callable[[Matrix], Matrix]) -> "Layout":
        other = self.response_source and replace(self.response_source, matrix=change(self.response_source.matrix))
        return replace(self, source=replace(self.source, matrix=change(self.source.matrix)), response_source=other)


def _refuse_components_of_responses(screen: Screen, key: str, responses: list[Response]) -> None:
    """Scanpy keeps the loadings of its PCA, which say for certain what went into it."""
    if (loadings := screen.adata.varm.get("PCs" if key == "X_pca" else key)) is None:
        return
    is_used = np.count_nonzero(np.asarray(loadings), axis=1) > 0
    if used := [response.name for response in responses if response.place.kind == "var" and is_used[response.column]]:
        raise embedded_response_error(key, used)


def embedded_response_error(key: str, responses: Iterable[str]) -> ValueError:
    return ValueError(
        f"obsm[{key!r}] was computed with {listing(responses)} among its genes, and gives the response away. "
        "Compute it without, or leave `obsm` out to predict from the genes."
    )


def _embedded_predictors(screen: Screen, selection: Selection, responses: list[Response]) -> tuple[Source, np.ndarray]:
    source = Source.embedding(screen, key := str(selection.obsm))
    _refuse_components_of_responses(screen, key, responses)
    own = [response.column for response in responses if (response.place.kind, response.place.prefix) == ("obsm", key)]
    return source, candidate_columns(source.columns, source.columns.is_gene, selection.exclude, own)


def _gene_predictors(screen: Screen, selection: Selection, genes: list[Response]) -> tuple[Source, np.ndarray]:
    adata, wanted = screen.adata, wanted_genes(screen, selection.mask_var)
    lacks_some = isinstance(wanted, list) and bool(Columns.of(adata.var, selection.gene_symbols).lacking(wanted))
    needs_raw = adata.X is None or lacks_some or any(gene.place.kind == "raw" for gene in genes)
    in_raw = needs_raw and adata.raw is not None and selection.layer is None
    source = Source.genes(screen, selection.layer, selection.gene_symbols, raw=in_raw)
    if isinstance(wanted, list):
        mask = named_columns(source.columns, wanted, "mask_var")
    else:
        mask = source.columns.among(adata.var_names[wanted]) if in_raw else wanted
    own = np.flatnonzero(source.columns.among(name for gene in genes for name in gene.aliases))
    return source, candidate_columns(source.columns, mask, selection.exclude, list(own))
