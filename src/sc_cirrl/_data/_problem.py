"""One task: which cells and columns a fit reads, cut loose from the AnnData so that it can travel to a worker."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from sc_cirrl._data._blocks import Annotations
from sc_cirrl._data._genes import Columns, Source
from sc_cirrl._data._labels import Labelling, Labels, spell_all, targeting
from sc_cirrl._data._leaks import refuse_components_of
from sc_cirrl._data._matrix import BLOCK_VALUES, HELD_BYTES, Matrix
from sc_cirrl._data._responses import Response, places, refuse_codes, require_responses, with_values
from sc_cirrl._data._screen import Screen, as_list, cell_mask, flags
from sc_cirrl._data._screening import MAX_PREDICTORS
from sc_cirrl._data._stream import annotate
from sc_cirrl._utils._cluster import n_threads
from sc_cirrl._utils._memory import require_memory
from sc_cirrl._utils._messages import listing, logger, suggestion

TransformName = Literal["auto", "none", "log1p", "log_normalize"]


@dataclass(frozen=True)
class Selection:
    """See `tl.fit`. Wherever a list is expected, one value or `None` will do."""

    env_key: str
    response: list[str] = field(default_factory=list)
    control: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    sep: str | None = None
    target_key: str | None = None
    layer: str | None = None
    obsm: str | None = None
    mask_var: Any = ...
    mask_obs: Any = None
    gene_symbols: str | None = None
    transform: TransformName = "auto"
    depth_key: str | None = None
    batch_key: str | list[str] | None = None
    min_cells: int = 10
    max_cells: int = 100_000

    def __post_init__(self) -> None:
        for name in as_list(self.response):
            if not isinstance(name, str):
                raise TypeError(f"`response` takes a name or a list of names, not {type(name).__name__}.")
        for name in ("response", "control", "ignore", "exclude"):
            object.__setattr__(self, name, spell_all(getattr(self, name)))
        if not isinstance(self.batch_key, str):
            object.__setattr__(self, "batch_key", spell_all(self.batch_key) or None)
        if self.transform not in get_args(TransformName):
            raise ValueError(f"`transform` must be one of {get_args(TransformName)}, not {self.transform!r}.")
        if self.sep == "":
            raise ValueError("`sep` cannot be empty. Leave it as None if the labels are not combinations.")
        if self.depth_key is not None and self.transform in ("none", "log1p"):
            raise ValueError(f"`depth_key` does not apply, as transform={self.transform!r} does not divide by depth.")
        if self.obsm is not None and self.mask_var is not ... and self.mask_var is not None:
            raise ValueError("`mask_var` does not apply with `obsm`. Leave out the embedding's columns with `exclude`.")
        if both := set(self.control).intersection(self.ignore):
            raise ValueError(f"{min(both)!r} is in both `control` and `ignore`.")


@dataclass(frozen=True)
class Problem:
    #: Without its masks, which `candidates` and `cells` have applied.
    selection: Selection
    labelling: Labelling
    labels: Labels
    #: See `Preprocessor`.
    responses: list[str]
    lookups: list[str]
    kinds: np.ndarray
    response_aliases: np.ndarray
    #: The matrix of predictors, and the columns of it that may be used.
    source: Source
    candidates: np.ndarray
    #: The matrix of the gene responses, if it is not that of the predictors; and their columns in either.
    response_source: Source | None
    response_columns: np.ndarray
    #: Every cell, with the responses that are not genes.
    cells: Annotations
    cell_names: pd.Index
    batch: pd.Categorical | None
    #: (labels, responses): whether the perturbation targets the response.
    targets_response: np.ndarray
    #: What one split has read of the matrix that every other can use.
    kept: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, screen: Screen, selection: Selection, client: Any = None) -> "Problem":
        labelling = Labelling(
            selection.env_key, selection.control, selection.ignore, selection.sep, selection.target_key
        ).checked(screen)
        labels, responses = labelling.read(screen), _responses(screen, selection)
        labels.log_oddities()
        is_selected = cell_mask(screen, selection.mask_obs, "mask_obs")
        cells, batch = annotate(screen, selection.depth_key, as_list(selection.batch_key), is_selected)
        genes = [response for response in responses if response.is_gene]
        if selection.obsm is None:
            source, candidates = _gene_predictors(screen, selection, genes, cells[is_selected & (labels.codes == 0)])
        else:
            source, candidates = _embedded_predictors(screen, selection, responses)
        other, response_columns = _gene_responses(screen, selection, genes, source)
        n_bytes = peak_bytes(source.matrix, len(candidates), len(responses), selection.max_cells)
        require_memory(n_bytes, "This fit", "Lower `max_cells`, or take fewer responses at a time.")

        kinds = np.array([response.kind for response in responses], dtype=object)
        cells = with_values(screen, cells, responses, kinds != "gene")
        for response, y in zip([r for r in responses if not r.is_gene], cells.values.T, strict=True):
            refuse_codes(np.where(is_selected, y, np.nan), response.name, screen.adata.obs_names)
        aliases = np.array([response.aliases for response in responses], dtype=object)
        return cls(
            selection=replace(selection, mask_var=None, mask_obs=None),
            labelling=labelling,
            labels=labels,
            responses=[response.name for response in responses],
            lookups=[response.lookup for response in responses],
            kinds=kinds,
            response_aliases=aliases,
            source=replace(source, matrix=source.matrix.on(client)),
            candidates=candidates,
            response_source=other and replace(other, matrix=other.matrix.on(client)),
            response_columns=response_columns,
            cells=cells,
            cell_names=screen.adata.obs_names,
            batch=batch,
            targets_response=(labels.carries @ targeting(labels.target_names, aliases)).toarray(),
        )

    @property
    def n_cells(self) -> np.ndarray:
        """Each label's cells within `mask_obs`. Those without counts show only once the matrix is read."""
        return self.labels.sizes(self.cells.is_selected)

    @property
    def has_many_guides(self) -> bool:
        """Whether the fit has to form its own environments and reference."""
        return not self.labelling.control or self.labels.are_too_rare(self.selection.min_cells, self.cells.is_selected)

    @property
    def own_columns(self) -> np.ndarray:
        """The responses' columns in the predictors' matrix."""
        return self.response_columns if self.response_source is None else self.response_columns[:0]

    def portable(self) -> "Problem":
        other = self.response_source and replace(self.response_source, matrix=self.response_source.matrix.portable())
        source = replace(self.source, matrix=self.source.matrix.portable())
        return replace(self, source=source, response_source=other, kept={})


def peak_bytes(matrix: Matrix, n_candidates: int, n_responses: int, max_cells: int) -> float:
    """An upper bound on what a fit adds to the process."""
    n_cells, whole = matrix.array.shape[0], 4.0 * matrix.array.shape[0] * matrix.n_columns
    libraries = 4e8
    # Each thread's block as read, converted and transformed; and what is held of a file.
    reading = 3.0 * min((n_threads() + 1) * 4 * BLOCK_VALUES, whole)
    reading += 0 if matrix.in_memory else min(1.25 * HELD_BYTES, whole)
    # The stages hold the sample, for a while most of it again, and the networks' inputs and errors.
    sample = min(n_cells, max_cells) * (8 * min(n_candidates, MAX_PREDICTORS) + 3000 + 48 * n_responses)
    screening = 100 * n_candidates * (n_responses + 100)
    results = n_cells * (1000 + 64 * n_responses)
    return libraries + reading + sample + max(screening, results)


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


def _wanted_genes(screen: Screen, mask_var: Any) -> np.ndarray | list[str]:
    """Read `mask_var` as a mask over `var`, or as the names that it lists."""
    names = screen.adata.var_names
    if mask_var is ...:
        mask_var = "highly_variable" if "highly_variable" in screen.adata.var.columns else None
        if mask_var:
            logger.info("Predictors come from var['highly_variable']; `mask_var=None` allows every gene.")
    if mask_var is None:
        return np.ones(len(names), bool)
    if isinstance(mask_var, str):
        return flags(screen.var(mask_var, "mask_var").set_axis(names), names, "mask_var")
    values = mask_var if isinstance(mask_var, pd.Series) else pd.Series(list(mask_var), dtype=object)
    if pd.api.types.infer_dtype(values) != "boolean":
        return [str(name) for name in values]
    if values is not mask_var:
        if len(values) != len(names):
            raise ValueError(f"`mask_var` has {len(values)} entries for {len(names)} genes.")
        values = values.set_axis(names)
    return flags(values, names, "mask_var")


def _named(columns: Columns, names: list[str], argument: str) -> np.ndarray:
    if missing := columns.lacking(names):
        near = suggestion(missing[0], columns.symbols)
        raise KeyError(f"`{argument}` names genes that the data do not have: {listing(missing)}. {near}")
    return columns.among(names)


def _candidates(columns: Columns, mask: np.ndarray, exclude: list[str], is_response: np.ndarray) -> np.ndarray:
    """The possible predictors. No response is one, as new data may have none of them."""
    mask = mask & ~_named(columns, exclude, "exclude")
    if len(repeated := columns.ids[mask & columns.is_repeated]):
        logger.info(f"Left out genes whose names repeat, as new data could not be aligned: {listing(repeated)}.")
    if n_others := (mask & ~columns.is_gene).sum():
        logger.info(f"{n_others:,} columns that are not gene expression are neither predictors nor depth.")
    if not (allowed := mask & columns.is_gene & ~columns.is_repeated & ~is_response).any():
        raise ValueError("No predictors are left once the response, `exclude` and `mask_var` are applied.")
    return np.flatnonzero(allowed)


def _with_twins(columns: Columns, genes: list[Response]) -> np.ndarray:
    """Mark these genes, and those that `var_names_make_unique` told apart from them by a number."""
    names = {name[gene.column] for gene in genes for name in (gene.place.columns.ids, gene.place.columns.symbols)}
    stems = {re.sub(r"-\d+$", "", name) for name in names}
    twins = [name for name in columns.symbols if "-" in name and re.sub(r"-\d+$", "", name) in stems]
    # NKX2-1 and NKX2-5 are no twins, since no gene is called NKX2.
    stems = stems.difference(columns.lacking(stems))
    return columns.among([*names, *stems, *(name for name in twins if name.rpartition("-")[0] in stems)])


def _is_better_in_raw(screen: Screen, selection: Selection, controls: Annotations) -> bool:
    """Whether `X` went through a step that cannot be undone, such as `regress_out`, and `raw` did not."""
    if selection.transform != "auto" or not len(controls):
        return False
    now, before = (Source.genes(screen, None, selection.gene_symbols, raw=raw) for raw in (False, True))
    if before.columns.lacking(now.columns.ids) or now.survey(controls).scale.curve != "unknown":
        return False
    return before.survey(controls).scale.curve != "unknown"


def _gene_predictors(
    screen: Screen, selection: Selection, genes: list[Response], controls: Annotations
) -> tuple[Source, np.ndarray]:
    adata, wanted, in_raw = screen.adata, _wanted_genes(screen, selection.mask_var), False
    if adata.raw is not None and selection.layer is None:
        in_raw = adata.X is None or any(gene.place.kind == "raw" for gene in genes)
        in_raw |= isinstance(wanted, list) and bool(Columns.of(adata.var, selection.gene_symbols).lacking(wanted))
        in_raw = in_raw or (bool(genes) and _is_better_in_raw(screen, selection, controls))
    source = Source.genes(screen, selection.layer, selection.gene_symbols, raw=in_raw)
    if isinstance(wanted, list):
        mask = _named(source.columns, wanted, "mask_var")
    else:
        mask = source.columns.among(adata.var_names[wanted]) if in_raw else wanted
    return source, _candidates(source.columns, mask, selection.exclude, _with_twins(source.columns, genes))


def _embedded_predictors(screen: Screen, selection: Selection, responses: list[Response]) -> tuple[Source, np.ndarray]:
    source = Source.embedding(screen, key := str(selection.obsm))
    refuse_components_of(screen, key, {r.name: r.column for r in responses if r.place.kind == "var"})
    own = [response.column for response in responses if (response.place.kind, response.place.prefix) == ("obsm", key)]
    is_response = source.columns.among(source.columns.ids[own])
    return source, _candidates(source.columns, source.columns.is_gene, selection.exclude, is_response)


def _gene_responses(
    screen: Screen, selection: Selection, genes: list[Response], source: Source
) -> tuple[Source | None, np.ndarray]:
    # As with scanpy's `use_raw`, genes come from `raw` once one of them is found only there.
    in_raw, other = any(gene.place.kind == "raw" for gene in genes), None
    if genes and (selection.obsm is not None or (in_raw and source.name != "raw")):
        other = Source.genes(screen, selection.layer, selection.gene_symbols, raw=in_raw)
    columns = np.array([gene.column_in((other or source).columns) for gene in genes], np.intp)
    if lost := [gene.name for gene, column in zip(genes, columns, strict=True) if column < 0]:
        raise KeyError(f"The genes are read from `raw`, which must have each of these once: {listing(lost)}.")
    return other, columns
