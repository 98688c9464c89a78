"""Applying the preprocessor: the steps from another screen to a stream of its cells."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data._batches import EXPECTED_DETECTIONS, Totals
from sc_cirrl._data._blocks import Annotations, Block
from sc_cirrl._data._converting import converted, has_training_total, refuse_own_centring, refuse_unlike
from sc_cirrl._data._genes import Columns, Source, Survey
from sc_cirrl._data._labels import Labelling, Labels, spell_all
from sc_cirrl._data._normaliser import Normaliser
from sc_cirrl._data._preprocessor import Locations, Preprocessor
from sc_cirrl._data._responses import Response, find_response, places, refuse_codes, with_logs, with_values
from sc_cirrl._data._scales import near_whole
from sc_cirrl._data._screen import Screen
from sc_cirrl._data._stream import Chunk, Chunker, Crowding, Stream, Thinning, annotate, read_ahead
from sc_cirrl._utils._cluster import one_blas_thread
from sc_cirrl._utils._messages import listing, logger, suggestion

#: The arguments of a fit that say where things are, and that new data may override.
_LOCATIONS = ("env_key", "control", "ignore", "target_key", "layer", "obsm", "gene_symbols", "depth_key", "batch_key")
#: The most that may be missing, of the genes or of the depth.
_MAX_MISSING = 0.5
#: Where batches are levelled by all their cells, this many will do.
_LEVELLING_CELLS = 100_000


@dataclass(frozen=True)
class NewData:
    stream: Stream
    #: The stored labelling, if the data have no labels.
    labelling: Labelling
    labels: Labels | None
    #: Arguments that open the same data again.
    locations: dict[str, Any]
    batch: pd.Categorical | None
    #: Marks the model's genes that the data have. The others are 0 in `Chunk.x`.
    is_present: np.ndarray


def _locations(screen: Screen, stored: Locations, given: dict[str, Any]) -> Locations:
    for name in set(given).difference(_LOCATIONS):
        raise TypeError(f"`{name}` is not an option here. {suggestion(name, _LOCATIONS)}")
    where = Locations(**{name: given.get(name, value) for name, value in asdict(stored).items()})
    where = replace(where, batch_key=spell_all(where.batch_key) or None)
    for name in ("obsm", "depth_key", "batch_key"):
        if (was_used := getattr(stored, name) is not None) != (getattr(where, name) is not None):
            raise ValueError(
                f"The model was fitted {'with' if was_used else 'without'} `{name}`, and new data must match."
            )
    if given.get("gene_symbols") is not None:
        screen.var(given["gene_symbols"], "gene_symbols")
    return where if where.gene_symbols in screen.adata.var.columns else replace(where, gene_symbols=None)


def _labelling(screen: Screen, stored: Labelling, given: dict[str, Any]) -> Labelling | None:
    """How to read the new labels, or `None` if the data have none. They need not include controls."""
    if "env_key" not in given and stored.env_key not in screen.obs_keys:
        return None
    labelling = replace(
        stored,
        env_key=given.get("env_key", stored.env_key),
        target_key=given.get("target_key", stored.target_key if stored.target_key in screen.obs_keys else None),
        ignore=spell_all(given.get("ignore", stored.ignore)),
    )
    if control := spell_all(given.get("control")):
        return replace(replace(labelling, control=control, ignore=[]).checked(screen), ignore=labelling.ignore)
    if not labelling.has_controls(screen) and len(usual := labelling.usual_controls(screen)) == 1:
        return replace(labelling, control=usual)
    return labelling


def _n_found(genes: Normaliser, var: Any, gene_symbols: str | None) -> int:
    return int((Columns.of(var, gene_symbols).locate(genes.names, genes.symbols) >= 0).sum())


def _gene_source(screen: Screen, genes: Normaliser, where: Locations, *, prefers_raw: bool) -> Source:
    """`X` or the layer; or `raw`, if the fit read it or if it has more of the genes."""
    adata, from_raw = screen.adata, False
    if adata.raw is not None and where.layer is None:
        in_raw, in_x = (_n_found(genes, var, where.gene_symbols) for var in (adata.raw.var, adata.var))
        from_raw = adata.X is None or in_raw + prefers_raw > in_x
    return Source.genes(screen, where.layer, where.gene_symbols, raw=from_raw)


def _require_genes(screen: Screen, genes: Normaliser, found: np.ndarray, *, needs_all: bool) -> None:
    is_missing = found < 0
    if max(is_missing[: genes.n_read].mean(), genes.share[is_missing].sum()) <= (0 if needs_all else _MAX_MISSING):
        return
    examples, n_found = listing(genes.symbols, 2), _n_found(genes, screen.adata.var, None)
    for key in () if needs_all or n_found > (~is_missing).sum() else screen.adata.var.columns:
        if _n_found(genes, screen.adata.var, key) > max(2 * n_found, len(found) / 2):
            raise KeyError(f"The model's genes, such as {examples}, are not `var_names`. Pass gene_symbols={key!r}.")
    folded = {str(name).casefold() for name in screen.adata.var_names}
    if sum(name.casefold() in folded for name in genes.symbols) > max(2 * n_found, len(found) / 2):
        raise KeyError(f"The model's genes, such as {examples}, are in another letter case here. Rename `var_names`.")
    raise ValueError(
        f"The data lack {is_missing.sum():,} of the {len(found):,} genes that the model needs, or have them only as "
        f"zeros: {listing(genes.symbols[is_missing])}. Refit with `mask_var=` set to the genes that both screens have."
    )


def _without_padding(model: Preprocessor, found: np.ndarray, survey: Survey, labels: Labels | None) -> np.ndarray:
    """Once some genes are zero beyond what a lower depth or a knockout explains, every such gene counts as missing."""
    n_detected = np.where(found >= 0, np.count_nonzero(survey.values, axis=0)[found], -1)
    read = np.flatnonzero(found[: model.predictors.n_read] >= 0)
    expected, is_zero = len(survey.values) * model.profile.share_detected[read], n_detected[read] == 0
    if not is_zero.any():
        return found
    # Another cell line silences genes too, but it leaves traces of some, and switches others on.
    n_switched_on = (n_detected[read] > 10 * expected + EXPECTED_DETECTIONS).sum()
    expected *= min(n_detected[read].sum() / max(expected[~is_zero].sum(), 1), 1)
    is_expected = expected > EXPECTED_DETECTIONS
    if labels is not None and (sizes := labels.sizes()).any():  # a knockout may be all that the data hold
        is_expected &= (sizes @ (labels.carries @ model.targeted(labels.target_names)))[read] < sizes.sum()
    n_traces = (is_expected & ~is_zero & (n_detected[read] < 0.05 * expected)).sum()
    is_padded = (n_padded := (is_zero & is_expected).sum()) and n_traces + n_switched_on < max(3, 0.1 * n_padded)
    return np.where(n_detected > 0, found, -1) if is_padded else found


def _find_responses(screen: Screen, model: Preprocessor, where: Locations) -> list[Response | None]:
    """Each response, where the data have it. A protein is not taken for the gene of the same name, nor the reverse."""
    among = places(screen, where.layer, where.gene_symbols) if model.responses else []
    genes = [place for place in among if place.kind in ("var", "raw")]
    others = [place for place in among if place.kind not in ("var", "raw")]
    found = []
    for name, kind in zip(model.lookups, model.kinds, strict=True):
        response = (kind != "gene" and find_response(others, name)) or find_response(genes, name)
        found.append(response if response and response.is_gene == (kind == "gene") else None)
    return found


def _in_training_units(screen: Screen, model: Preprocessor, cells: Annotations, is_outside: np.ndarray) -> Annotations:
    """Check the responses that came with the cells, and log those that are counts."""
    for response, y in zip(np.flatnonzero(is_outside), cells.values.T, strict=True):
        name, kind, usual = model.responses[response], model.kinds[response], model.profile.response_range[:, response]
        refuse_codes(y, name, screen.adata.obs_names, np.expm1(usual.clip(0, 50)) if kind == "counts" else usual)
        if not (known := y[~np.isnan(y)]).any():
            continue
        if kind == "counts" and near_whole(known) < 0.6:
            raise ValueError(f"The model was fitted on raw counts of {name!r}, and these are not counts.")
        if kind == "assay" and near_whole(known) >= 0.6 and known.mean() > usual[1]:
            raise ValueError(f"The model was fitted on normalised values of {name!r}, and these are raw counts.")
    return with_logs(cells, model.kinds == "counts", is_outside)


def _response_normaliser(
    trained: Normaliser, genes: list[Response | None], survey: Survey, predictors: Normaliser | None
) -> tuple[Normaliser | None, np.ndarray]:
    """A normaliser of the gene responses that can be read, and a mark on those. `predictors` share their matrix."""
    found = survey.columns.locate(trained.names, trained.symbols)
    found[: trained.n_read] = [-1 if gene is None else gene.column_in(survey.columns) for gene in genes]
    if (is_read := found[: trained.n_read] >= 0).any() and trained.share[found < 0].sum() <= _MAX_MISSING:
        normaliser, is_assumed = converted(trained.at(found), survey)
        if predictors is None or not trained.keeps_given_total:
            return normaliser, is_read
        if has_training_total(normaliser, predictors, survey, is_assumed=is_assumed):
            return normaliser, is_read
    logger.info("The gene responses cannot be normalised as they were in the fit, so they count as unmeasured.")
    return None, np.zeros_like(is_read)


def _with_responses(
    screen: Screen, model: Preprocessor, where: Locations, source: Source, survey: Survey, stream: Stream
) -> Stream:
    """The stream with those of the responses that the data have."""
    responses, is_gene = _find_responses(screen, model, where), model.kinds == "gene"
    genes = [responses[r] for r in np.flatnonzero(is_gene)]
    normaliser, holder, is_in_block = None, source, np.zeros(len(responses), bool)
    if (trained := model.response_genes) is not None and any(genes):
        if any(gene and gene.place.kind == "raw" for gene in genes):
            holder = Source.genes(screen, None, where.gene_symbols, raw=True)
        elif where.obsm is not None or model.uses_raw:
            holder = _gene_source(screen, trained, where, prefers_raw=model.uses_raw)
        predictors = stream.chunker.predictors if holder.name == source.name else None
        survey = survey if predictors else holder.survey(stream.cells)
        normaliser, is_in_block[is_gene] = _response_normaliser(trained, genes, survey, predictors)
    cells = _in_training_units(screen, model, with_values(screen, stream.cells, responses, ~is_in_block), ~is_in_block)
    if normaliser is None:
        return replace(stream, cells=cells)
    if holder.name != source.name:
        return replace(stream, cells=read_ahead(normaliser, holder.matrix, cells, is_in_block))
    others = np.setdiff1d(stream.chunker.genes, normaliser.columns[: normaliser.n_read])
    chunker = replace(stream.chunker, is_in_block=is_in_block, response_genes=normaliser, genes=others)
    return replace(stream, cells=cells, chunker=chunker)


def _totals(n_batches: int, batch: np.ndarray, chunk: Chunk) -> tuple[Totals, Totals]:
    """Of the predictors and of the responses."""
    usable = np.flatnonzero(chunk.is_usable)
    return Totals.of(chunk.x[usable], batch[usable], n_batches), Totals.of(chunk.y[usable], batch[usable], n_batches)


def _block_totals(n_batches: int, chunker: Chunker, cells: Annotations, block: Block) -> tuple[Totals, Totals]:
    return _totals(n_batches, cells.batch, chunker(cells, block))


def _levelled(model: Preprocessor, new: NewData, surveyed: Chunk) -> Chunker:
    """A chunker that knows each batch's levels, and where zeros stand for what a batch did not measure."""
    stream, genes = new.stream, np.flatnonzero(new.is_present)
    names = np.asarray([""] if new.batch is None else new.batch.categories, dtype=object)
    is_control = np.zeros(len(stream.cells), bool) if new.labels is None else new.labels.codes == 0
    is_control |= model.has_many_guides
    cells_x, cells_y = _totals(len(names), stream.cells.batch[surveyed.rows], surveyed)
    # Zeros in perturbed cells alone are biology.
    can_tell = np.isin(np.arange(len(names)), stream.cells.batch[is_control])[:, None] | (new.labels is None)
    if model.batches is None:
        return replace(stream.chunker, is_unmeasured=can_tell & cells_y.are_padding(model.profile.response_detected))
    controls = stream.cells.at_most(_LEVELLING_CELLS) if model.has_many_guides else stream.cells[is_control]
    parts = stream.matrix.map(partial(_block_totals, len(names), stream.chunker), controls)
    of_x, of_y = Totals.of(surveyed.x[:0], genes[:0], len(names)), Totals.of(surveyed.y[:0], genes[:0], len(names))
    for more_x, more_y in parts:
        of_x, of_y = of_x + more_x, of_y + more_y
    is_unmeasured = can_tell & (cells_y + of_y).are_padding(model.profile.response_detected)
    of_y = replace(of_y, n_known=of_y.n_known * ~is_unmeasured)
    levels = model.batches.new_levels(names, of_x, of_y, cells_x, genes, model.min_cells)
    # A predictor that a batch lacks is given the controls' mean.
    is_lacking = can_tell & (cells_x + of_x).are_padding(model.profile.share_detected[genes])
    x = np.where(is_lacking, -model.batches.x_centre[genes], levels.x).astype(np.float32)
    return replace(stream.chunker, is_unmeasured=is_unmeasured, levels=replace(levels, x=x))


def _refuse_codes_in_genes(screen: Screen, genes: Normaliser, survey: Survey) -> None:
    """Before the scale is judged, which a code for a missing response would hide."""
    names, cell_names = genes.symbols[: genes.n_read], screen.adata.obs_names[survey.cells.rows]
    for name, column in zip(names, survey.columns.locate(genes.names[: genes.n_read], names), strict=True):
        if column >= 0:
            refuse_codes(survey.values[:, column], name, cell_names)


@one_blas_thread()
def open_screen(screen: Screen, model: Preprocessor, locations: dict[str, Any], client: Any = None) -> NewData:
    """Read new data as the training data were read, or refuse them. `locations` overrides where things are."""
    where, labelling = _locations(screen, model.locations, locations), _labelling(screen, model.labelling, locations)
    labels, trained = labelling.read(screen) if labelling else None, model.predictors
    cells, batch = annotate(screen, where.depth_key, where.batch_key)
    if where.obsm is None:
        source = _gene_source(screen, trained, where, prefers_raw=model.uses_raw)
    else:
        source = Source.embedding(screen, where.obsm)
    survey = source.survey(cells)
    if model.response_genes is not None:
        _refuse_codes_in_genes(screen, model.response_genes, survey)
    found = source.columns.locate(trained.names, trained.symbols)
    found = found if where.obsm else _without_padding(model, found, survey, labels)
    _require_genes(screen, trained, found, needs_all=bool(where.obsm))  # a column less makes it another embedding
    (predictors, is_assumed), is_present = converted(trained.at(found), survey), found[: trained.n_read] >= 0

    summary = model.depth_summary and model.depth_summary.among(is_present)
    genes = source.genes_but(found[:0]) if model.drops_empty_cells else found[:0]
    chunker = Chunker(predictors, np.zeros(len(model.responses), bool), None, genes, summary)
    chunker = replace(chunker, crowding=Crowding.of(survey) if model.may_thin else None)
    stream = Stream(source.matrix.on(client), cells, chunker, Thinning.of(survey) if model.may_thin else None)
    stream = _with_responses(screen, model, where, source, survey, stream)
    new = NewData(stream, labelling or model.labelling, labels, asdict(where), batch, is_present)
    surveyed = stream.chunker(stream.cells[survey.cells.rows], survey.block)
    if len(x := surveyed.x[surveyed.is_usable]):
        refuse_unlike(x, trained, model.profile, is_present, is_assumed=is_assumed)
        refuse_own_centring(stream, x, model.profile, where.obsm)
    if str(predictors) != str(trained.at(found)):
        logger.info(f"These data are {survey.scale}. Converted them to the scale of the training data.")
    chunker = replace(_levelled(model, new, surveyed), is_present=None if is_present.all() else is_present)
    return replace(new, stream=replace(stream, chunker=chunker))
