"""One task, cut loose from its AnnData so that it can travel to a worker."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data._annotations import Annotations, annotate, batch_categorical
from sc_cirrl._data._labels import Labelling, Labels, targeting
from sc_cirrl._data._layout import Layout
from sc_cirrl._data._responses import Response, places, read_background, read_values, require_responses
from sc_cirrl._data._screen import Screen, cell_mask
from sc_cirrl._data._selection import Selection
from sc_cirrl._data._storage._matrix import Matrix
from sc_cirrl._utils._messages import listing


@dataclass(frozen=True)
class Problem:
    #: Without its masks, which `layout` and `cells` have applied.
    selection: Selection
    responses: list[str]
    #: See `Schema`.
    lookups: list[str]
    kinds: np.ndarray
    layout: Layout
    #: Every cell, with the responses that are not genes.
    cells: Annotations
    cell_names: pd.Index
    batch_names: np.ndarray | None
    labelling: Labelling
    labels: Labels
    #: (labels, responses): whether the perturbation targets the response.
    targets_response: np.ndarray
    #: What one split has read of the matrix that every other can use.
    kept: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, screen: Screen, selection: Selection, client: Any = None) -> "Problem":
        labelling = _labelling(screen, selection)
        labels, responses = labelling.read(screen), _responses(screen, selection)
        labels.log_oddities()
        layout = Layout.of(screen, selection, responses)
        values = read_values([response for response in responses if not response.is_gene], screen.adata.n_obs)
        is_selected = cell_mask(screen, selection.mask_obs, "mask_obs")
        cells, batch_names = annotate(screen, selection.depth_key, selection.batch_key, values, is_selected)
        cells = replace(cells, background=read_background(responses, screen.adata.n_obs))
        aliases = [response.aliases for response in responses]
        return cls(
            selection=replace(selection, mask_var=None, mask_obs=None),
            responses=[response.name for response in responses],
            lookups=[response.lookup for response in responses],
            kinds=np.array([response.kind for response in responses], dtype=object),
            layout=layout.with_matrices(lambda matrix: matrix.on(client)),
            cells=cells,
            cell_names=screen.adata.obs_names,
            batch_names=batch_names,
            labelling=labelling,
            labels=labels,
            targets_response=(labels.carries @ targeting(labels.target_names, aliases)).toarray(),
        )

    @property
    def n_cells(self) -> np.ndarray:
        """Each label's cells within `mask_obs`. Those without counts show only once the matrix is read."""
        return self.labels.sizes(self.cells.is_selected)

    @property
    def batch(self) -> pd.Categorical | None:
        return batch_categorical(self.cells.batch, self.batch_names)

    def portable(self) -> "Problem":
        return replace(self, layout=self.layout.with_matrices(Matrix.portable), kept={})


def _labelling(screen: Screen, given: Selection) -> Labelling:
    return Labelling(given.env_key, given.control, given.ignore, given.sep, given.target_key).checked(screen)


def _responses(screen: Screen, selection: Selection) -> list[Response]:
    """Also refuses the settings that these responses leave without a use."""
    if selection.gene_symbols is not None:
        screen.var(selection.gene_symbols, "gene_symbols")
    responses = require_responses(screen, places(screen, selection.layer, selection.gene_symbols), selection.response)
    if selection.obsm is None or any(response.place.kind in ("var", "raw") for response in responses):
        return responses
    unused = [name for name in ("layer", "depth_key") if getattr(selection, name) is not None]
    if selection.transform not in ("auto", "none") and all(response.kind == "obs" for response in responses):
        unused.append("transform")
    if unused:
        raise ValueError(f"{listing(unused)} would do nothing: with `obsm` and no gene as a response, no gene is read.")
    return responses
