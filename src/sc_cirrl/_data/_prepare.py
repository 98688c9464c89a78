"""From a problem to training arrays. Every choice is made on the training cells alone."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sc_cirrl._data._batches import Batches, refuse_short_batches
from sc_cirrl._data._blocks import dense, stack
from sc_cirrl._data._genes import other_genes
from sc_cirrl._data._problem import Problem
from sc_cirrl._data._profile import Profile
from sc_cirrl._data._reader import Panel, Reader
from sc_cirrl._data._schema import Locations, Schema
from sc_cirrl._data._screening import screen_genes
from sc_cirrl._data._split import Split, draw_sample
from sc_cirrl._data._stream import Chunker, Stream, has_counts
from sc_cirrl._data._transform import LINEAR, LOG, Transform
from sc_cirrl._utils._cells import Cells


@dataclass(frozen=True)
class Prepared:
    """The training sample, and the means to read any cell in the same way."""

    sample: Cells
    split: Split
    schema: Schema
    #: (folds + 1, genes): the genes that screening chose without each fold, and lastly with all cells.
    is_allowed: np.ndarray
    stream: Stream


def _reader(source, columns, depth_columns, cells, selection):
    x = dense(stack(list(source.matrix.map(lambda _, block: block, cells.thinned(2000)))))
    some = x[:, depth_columns]
    counts = bool(some.min() >= 0 and (some == np.rint(some)).mean() > 0.95 and (some[some > 0] % 1 == 0).mean() > 0.9)
    transform = Transform(output=LOG if selection.transform == "log1p" else LINEAR)
    if selection.transform == "log_normalize" or (counts and selection.transform == "auto"):
        depth = cells.depth if selection.depth_key else some.sum(axis=1)
        transform = Transform(LINEAR, float(np.median(depth)), selection.depth_key is not None, LOG)
    reader = Reader(source.columns.ids, columns, depth_columns, transform)
    return reader, x.mean(axis=0), counts, bool(some.min() >= 0 and (some == 0).mean() > 0.1)


def prepare(problem: Problem, is_held: np.ndarray, supervised: bool, rng: int) -> Prepared:
    selection, source, cells = problem.selection, problem.source, problem.cells
    for_sample, for_folds = np.random.default_rng(rng).spawn(2)
    genes = np.flatnonzero(other_genes(source.columns, list(problem.own_columns)))[: 0 if selection.obsm else None]
    is_usable = cells.is_selected & np.concatenate(list(source.matrix.map(partial(has_counts, genes), cells)))
    split = Split.of(problem.labels, is_usable, is_held, selection.min_cells, for_folds)
    split.log(selection.min_cells)
    rows = draw_sample(split.env, cells.batch, ~np.isnan(cells.values).all(axis=1), selection.max_cells, for_sample)
    reader, abundance, counts, is_sparse = _reader(
        source, problem.candidates, problem.candidates, cells[rows], selection
    )
    if selection.obsm:
        reader, counts, is_sparse = replace(reader, transform=Transform()), False, False
    is_gene, y_reader, y_panel = problem.kinds == "gene", None, None
    is_in_block = is_gene
    if is_gene.any():
        other = problem.response_source or source
        counted = np.flatnonzero(other_genes(other.columns, list(problem.response_columns)))
        y_reader, y_abundance, _, _ = _reader(other, problem.response_columns, counted, cells[rows], selection)
        y_panel = Panel.of(y_reader, other.columns, y_abundance)
        if problem.response_source:
            values = np.empty((len(cells), len(is_gene)))
            values[:, ~is_gene], values[:, is_gene] = (
                cells.values,
                np.vstack(list(other.matrix.map(y_reader.responses, cells))),
            )
            cells, y_reader, is_in_block = replace(cells, values=values), None, np.zeros(len(is_gene), bool)
    chunker = Chunker(reader, genes, None, counts, is_in_block, y_reader)
    y = np.vstack(list(source.matrix.map(chunker.read_responses, cells[rows])))
    env, fold = split.env[rows], split.fold[rows]
    is_visible = np.array([*(~hidden[env] & (fold != i) for i, hidden in enumerate(split.folds.is_hidden)), env >= 0])
    choice = screen_genes(source.matrix, reader, cells[rows], y, env, is_visible, supervised=supervised)
    reader, has_depth = replace(reader, columns=choice.columns), counts or is_sparse
    chunker = replace(chunker, predictors=reader, depth_genes=choice.latent_genes if has_depth else None)
    chunks = list(source.matrix.map(chunker, cells[rows]))
    x, depth = np.vstack([chunk.x for chunk in chunks]), np.vstack([chunk.depth for chunk in chunks])
    batches = None
    if problem.batch_names is not None:
        batch, names = cells.batch[rows], problem.batch_names
        n_controls, n_cells = (
            np.bincount(cells.batch[mask], minlength=len(names)) for mask in (split.env == 0, split.env >= 0)
        )
        refuse_short_batches(names[(n_cells > 0) & (n_controls < selection.min_cells)], selection.min_cells)
        batches = Batches.fit(x, y, batch, env == 0, names, selection.min_cells)
        chunker = replace(chunker, levels=(levels := batches.levels(names)))
        x, y = x - levels.x[batch], y - levels.y[batch]
    schema = Schema(
        problem.labelling,
        Locations(selection.layer, selection.obsm, selection.gene_symbols, selection.depth_key, selection.batch_key),
        problem.uses_raw,
        selection.min_cells,
        problem.responses,
        problem.lookups,
        is_gene,
        np.zeros(len(is_gene), bool),
        Panel.of(reader, source.columns, abundance),
        y_panel,
        choice.latent_genes,
        counts,
        has_depth,
        batches,
        Profile.of(x),
    )
    return Prepared(
        Cells(x, depth, y, env, fold, split.folds),
        split,
        schema,
        choice.is_allowed,
        Stream(source.matrix, cells, chunker),
    )
