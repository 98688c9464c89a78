"""One task, cut loose from its AnnData so that it can travel to a worker."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data._annotations import Annotations, annotate
from sc_cirrl._data._genes import Columns, Source, candidate_columns, named_columns, other_genes, wanted_genes
from sc_cirrl._data._labels import Labelling, Labels, targeting
from sc_cirrl._data._responses import Response, places, read_values, require_responses
from sc_cirrl._data._screen import Screen, cell_mask
from sc_cirrl._data._selection import Selection
from sc_cirrl._utils._messages import listing


@dataclass(frozen=True)
class Problem:
    selection: Selection
    responses: list[str]
    #: For each response: a name that finds it in new data, and where it was ("gene", "obs" or "assay").
    lookups: list[str]
    kinds: np.ndarray
    #: The matrix of predictors, and the columns of it that may be used.
    source: Source
    candidates: np.ndarray
    #: The matrix of the gene responses, if it is not that of the predictors; and their columns in either.
    response_source: Source | None
    response_columns: np.ndarray
    uses_raw: bool
    #: Every cell, with the responses that are not genes.
    cells: Annotations
    batch_names: np.ndarray | None
    labelling: Labelling
    labels: Labels
    #: (labels, responses): whether the perturbation targets the response.
    targets_response: np.ndarray
    cell_names: pd.Index
    #: What one split has read of the matrix that every other can use.
    kept: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, screen: Screen, selection: Selection, client: Any = None) -> "Problem":
        labelling = Labelling(
            selection.env_key, selection.control, selection.ignore, selection.sep, selection.target_key
        )
        labelling = labelling.checked(screen)
        labels = labelling.read(screen)
        labels.log_oddities()
        if selection.gene_symbols is not None:
            screen.var(selection.gene_symbols, "gene_symbols")
        responses = require_responses(
            screen, places(screen, selection.layer, selection.gene_symbols), selection.response
        )
        genes = [response for response in responses if response.is_gene]
        _refuse_unused_settings(selection, responses)

        wanted = None if selection.obsm else wanted_genes(screen, selection.mask_var)
        uses_raw = _needs_raw(screen, selection, genes, wanted)
        expression = None
        if genes or not selection.obsm:
            expression = Source.genes(screen, selection.layer, selection.gene_symbols, raw=uses_raw)
        response_columns = _gene_columns(expression, genes)
        source, candidates = _predictors(
            screen, selection, responses, wanted, None if uses_raw and selection.layer else expression
        )

        values = read_values([response for response in responses if not response.is_gene], screen.adata.n_obs)
        is_selected = cell_mask(screen, selection.mask_obs, "mask_obs")
        cells, batch_names = annotate(screen, selection.depth_key, selection.batch_key, values, is_selected)
        return cls(
            selection=replace(selection, mask_var=None, mask_obs=None),
            responses=[response.name for response in responses],
            lookups=[response.lookup for response in responses],
            kinds=np.array([_kind(response) for response in responses], dtype=object),
            source=source.on(client),
            candidates=candidates,
            response_source=expression.on(client) if expression and genes and source is not expression else None,
            response_columns=response_columns,
            uses_raw=uses_raw,
            cells=cells,
            batch_names=batch_names,
            labelling=labelling,
            labels=labels,
            cell_names=screen.adata.obs_names,
            targets_response=targeting(labels.targets, [response.aliases for response in responses]),
        )

    @property
    def n_cells(self) -> np.ndarray:
        """Each label's cells within `mask_obs`. Those without counts show only once the matrix is read."""
        return self.labels.sizes(self.cells.is_selected)

    @property
    def own_columns(self) -> np.ndarray:
        """The responses' columns in the predictors' matrix."""
        return self.response_columns if self.response_source is None else self.response_columns[:0]

    @property
    def genes(self) -> np.ndarray:
        """The columns of the predictors' matrix that are genes and not responses. An embedding has none."""
        genes = np.flatnonzero(other_genes(self.source.columns, list(self.own_columns)))
        return genes if self.selection.obsm is None else genes[:0]

    def portable(self) -> "Problem":
        source, other = (s and replace(s, matrix=s.matrix.portable()) for s in (self.source, self.response_source))
        return replace(self, source=source, response_source=other, kept={})


def _kind(response: Response) -> str:
    return "gene" if response.is_gene else "obs" if response.place.kind == "obs" else "assay"


def _refuse_unused_settings(selection: Selection, responses: list[Response]) -> None:
    if selection.obsm is None or any(response.place.kind in ("var", "raw") for response in responses):
        return
    unused = [name for name in ("layer", "depth_key") if getattr(selection, name) is not None]
    if selection.transform != "auto" and all(response.place.kind == "obs" for response in responses):
        unused.append("transform")
    if unused:
        raise ValueError(f"{listing(unused)} would do nothing: with `obsm` and no gene as a response, no gene is read.")


def _needs_raw(screen: Screen, selection: Selection, genes: list[Response], wanted: Any) -> bool:
    """As with scanpy's `use_raw`, every gene comes from `raw` once one is found only there."""
    if screen.adata.raw is None:
        return False
    if any(response.place.kind == "raw" for response in genes):
        return True
    if selection.layer is not None or selection.obsm is not None:
        return False
    return screen.adata.X is None or (
        isinstance(wanted, list) and bool(Columns.of(screen.adata.var, selection.gene_symbols).lacking(wanted))
    )


def _gene_columns(source: Source | None, genes: list[Response]) -> np.ndarray:
    columns = [] if source is None else [gene.column_in(source.columns) for gene in genes]
    if lost := [gene.name for gene, column in zip(genes, columns, strict=True) if column < 0]:
        raise KeyError(f"The genes are read from `raw`, which must have each of these once: {listing(lost)}.")
    return np.array(columns, np.intp)


def _predictors(
    screen: Screen, selection: Selection, responses: list[Response], wanted: Any, expression: Source | None
) -> tuple[Source, np.ndarray]:
    """The matrix of predictors and its usable columns. No response is one, as new data may have none of them."""
    if selection.obsm is not None:
        source = Source.embedding(screen, selection.obsm)
        own = [r.column for r in responses if r.place.kind == "obsm" and r.place.prefix == selection.obsm]
        return source, candidate_columns(source.columns, source.columns.is_gene, selection.exclude, own)
    source = expression or Source.genes(screen, selection.layer, selection.gene_symbols)
    if isinstance(wanted, list):
        wanted = named_columns(source.columns, wanted, "mask_var")
    elif not np.array_equal(source.columns.ids, names := np.asarray(screen.adata.var_names, dtype=object)):
        wanted = source.columns.among(names[wanted])
    own = np.flatnonzero(source.columns.among(name for r in responses if r.is_gene for name in r.aliases))
    return source, candidate_columns(source.columns, wanted, selection.exclude, list(own))
