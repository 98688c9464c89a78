"""One prediction task, cut loose from its AnnData so that it can travel to a worker."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sc_cirrl._data._batches import read_batches
from sc_cirrl._data._genes import candidate_columns, gene_mask
from sc_cirrl._data._labels import Labelling, Labels
from sc_cirrl._data._matrix import Matrix
from sc_cirrl._data._reader import Reader
from sc_cirrl._data._response import Response, require_response
from sc_cirrl._data._screen import Screen
from sc_cirrl._utils._messages import logger

if TYPE_CHECKING:
    from sc_cirrl._pipeline._options import Options


def cell_table(screen: Screen, depth_key: str | None, batch_key: str | None) -> tuple[pd.DataFrame, np.ndarray | None]:
    """What a `Reader` needs from `obs`, by position and as yet with no response; and the batches' names."""
    cells, batch_names = pd.DataFrame({"y": np.full(screen.adata.n_obs, np.nan)}), None
    if depth_key is not None:
        depth = pd.to_numeric(screen.obs(depth_key, "depth_key"), errors="coerce").to_numpy(float, na_value=np.nan)
        if (n_bad := (~((depth >= 0) & (depth < np.inf))).sum()) > 0:
            raise ValueError(f"depth_key={depth_key!r} is missing, negative or not a number in {n_bad:,} cells.")
        cells["depth"] = depth
    if batch_key is not None:
        cells["batch"], batch_names = read_batches(screen, batch_key)
    return cells, batch_names


@dataclass(frozen=True)
class Source:
    """A matrix, and which of its columns to read."""

    matrix: Matrix
    reader: Reader
    symbols: np.ndarray


@dataclass(frozen=True)
class Problem:
    response: str
    #: `X` or a layer: the predictors unless there is an embedding, and the response if it is a gene.
    genes: Source | None
    embedding: Source | None
    cells: pd.DataFrame
    batch_names: np.ndarray | None
    labelling: Labelling
    labels: Labels
    #: The environments that target the response.
    is_own: np.ndarray

    @property
    def response_is_gene(self) -> bool:
        return self.genes is not None and self.genes.reader.response_column is not None

    def may_have_response(self) -> np.ndarray:
        """The cells not known to lack the response. A gene's missing values show only once it is read."""
        return self.cells["y"].notna().to_numpy() | self.response_is_gene

    def portable(self) -> "Problem":
        genes, embedding = (s and replace(s, matrix=s.matrix.portable()) for s in (self.genes, self.embedding))
        return replace(self, genes=genes, embedding=embedding)


def _genes(screen: Screen, options: "Options", responses: list[Response]) -> Source | None:
    own = [response.column for response in responses if response.column is not None]
    if options.obsm is not None and not own:
        return None
    ids, symbols = screen.gene_names(), screen.gene_names(options.gene_symbols)
    if options.obsm is None:
        mask, exclude = gene_mask(screen, options.mask_var, options.gene_symbols), options.exclude
    else:
        mask, exclude = np.ones(len(ids), bool), []
        logger.warning(
            f"If obsm[{options.obsm!r}] was computed with the response among its genes, errors will look too good."
        )
    columns = candidate_columns(ids, symbols, mask, exclude=exclude, responses=own)
    return Source(screen.expression(options.layer), Reader(ids, columns, columns), symbols)


def _embedding(screen: Screen, options: "Options", responses: list[Response]) -> Source | None:
    if options.obsm is None:
        return None
    matrix, names = screen.embedding(options.obsm)
    own = [response.obsm[1] for response in responses if response.obsm and response.obsm[0] == options.obsm]
    columns = candidate_columns(names, names, np.ones(len(names), bool), exclude=options.exclude, responses=own)
    return Source(matrix, Reader(names, columns, columns), names)


def pose(screen: Screen, options: "Options") -> list[Problem]:
    """A problem for each response. No response is a predictor for another, as new data may have none of them."""
    labelling = Labelling(options.env_key, options.control, options.ignore, options.sep, options.target_key)
    labelling = labelling.checked(screen)
    labels = labelling.read(screen)
    responses = [require_response(screen, name, options.gene_symbols) for name in options.response]
    cells, batch_names = cell_table(screen, options.depth_key, options.batch_key)
    genes, embedding = _genes(screen, options, responses), _embedding(screen, options, responses)
    problems = []
    for response in responses:
        own_genes = genes and replace(genes, reader=replace(genes.reader, response_column=response.column))
        problems.append(
            Problem(
                response.name,
                None if embedding and response.column is None else own_genes,
                embedding,
                cells if response.values is None else cells.assign(y=response.values),
                batch_names,
                labelling,
                labels,
                np.array([not response.aliases.isdisjoint(targets) for targets in labels.targets]),
            )
        )
    return problems
