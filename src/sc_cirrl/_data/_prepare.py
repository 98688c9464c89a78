"""From a problem to training arrays. Every choice is made on the training cells alone."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sc_cirrl._data._batches import Batches, require_controls
from sc_cirrl._data._features import Features, read_response, without_predictors
from sc_cirrl._data._matrix import Matrix
from sc_cirrl._data._problem import Problem
from sc_cirrl._data._reader import Reader
from sc_cirrl._data._screening import MAX_PREDICTORS, screen_genes
from sc_cirrl._data._split import Split
from sc_cirrl._data._survey import choose_transform, survey
from sc_cirrl._utils._memory import require_memory
from sc_cirrl._utils._messages import listing, logger
from sc_cirrl._utils._types import Cells

if TYPE_CHECKING:
    from sc_cirrl._pipeline._options import Options


@dataclass(frozen=True)
class Prepared:
    """The training sample, and the means to read any cell in the same way."""

    sample: Cells
    split: Split
    matrix: Matrix
    reader: Reader
    #: Every cell, with its `fold` and its batch's `offset` of the response.
    cells: pd.DataFrame
    features: Features
    #: How a gene response is normalised when the predictors are an embedding.
    response_features: Features | None
    batches: Batches | None


def _log_split(problem: Problem, split: Split, options: "Options") -> None:
    table = split.table
    trained, held, unused = (table[table["split"] == name] for name in ("train", "holdout", "unused"))
    logger.info(
        f"Predicting {problem.response!r}. Training on {table['n_cells'].iloc[0]:,} controls "
        f"({table['label'].iloc[0]!r}) and {trained['n_cells'].sum():,} cells of {len(trained):,} perturbations; "
        f"{len(held):,} are held out."
    )
    is_small = unused["n_cells"] < options.min_cells
    if is_small.any():
        logger.info(f"Left out, with under {options.min_cells} cells: {listing(unused['label'][is_small])}.")
    if not is_small.all():
        logger.info(f"Left out, as they target the response: {listing(unused['label'][~is_small])}.")
    if n_unassigned := (problem.labels.codes < 0).sum():
        logger.info(f"Left out {n_unassigned:,} unassigned or ignored cells.")
    if n_missing := (problem.labels.codes >= 0).sum() - table["n_cells"].sum():
        logger.info(f"Left out {n_missing:,} cells with no response.")


def _load(matrix: Matrix, reader: Reader, cells: pd.DataFrame, client: Any) -> tuple[np.ndarray, np.ndarray]:
    x, y, start = np.empty((len(cells), len(reader.columns)), np.float32), np.empty(len(cells)), 0
    for block_x, block_y in matrix.map(reader, cells, client):
        x[start : start + len(block_y)], y[start : start + len(block_y)] = block_x, block_y
        start += len(block_y)
    return x, y


def _check_sample(x: np.ndarray, y: np.ndarray, response: str) -> None:
    if np.isnan(y).any():
        raise ValueError(f"The response {response!r} has negative values, which cannot be logged. Check `transform`.")
    if np.ptp(y) <= 1e-12 * np.abs(y).max():
        raise ValueError(
            f"The response {response!r} is constant in the training cells, so there is nothing to predict."
        )
    if not np.ptp(x, axis=0).any():
        raise ValueError("Every predictor is constant in the training cells.")


def _split(problem: Problem, usable: np.ndarray, is_held: np.ndarray, options: "Options") -> tuple[Split, np.ndarray]:
    """The split, and the positions of the training sample."""
    split = Split.of(
        problem.labels,
        usable=usable,
        is_held=is_held,
        is_own=problem.is_own,
        train_own=options.objective == "paper",
        min_cells=options.min_cells,
    )
    if problem.batch_names is not None:
        require_controls(problem.cells[split.env == 0], problem.batch_names, True, options.min_cells)
    return split, split.sample(options.max_cells, np.random.default_rng(options.rng).spawn(2)[0])


def prepare(problem: Problem, is_held: np.ndarray, options: "Options", client: Any) -> Prepared:
    source = problem.embedding or problem.genes
    assert source is not None
    cells, genes, reader = problem.cells, problem.genes, source.reader
    n_values = min(len(cells), options.max_cells) * (3 * min(len(reader.columns), MAX_PREDICTORS) + 1000)
    require_memory(4 * n_values + 400 * len(cells), "This fit", "Lower `max_cells`.")

    usable = problem.may_have_response()
    split, rows = _split(problem, usable, is_held, options)
    cached = (genes or source).matrix.cache(cells.iloc[rows], client)
    if genes is not None:
        facts = survey(cached, genes.reader, cells.iloc[rows], client)
        if not facts["has_response"].all():
            facts = survey(genes.matrix, genes.reader, cells[split.env >= 0], client)
            usable[facts.index] = facts["has_response"]
            split, rows = _split(problem, usable, is_held, options)
            facts, cached = facts.loc[rows], genes.matrix
    _log_split(problem, split, options)

    response_features = None
    if genes is not None:
        reader = choose_transform(genes.reader, facts, options.transform)
        if problem.embedding is not None:
            response_features = Features.of(without_predictors(reader), genes.symbols)
            cells = read_response(genes.matrix, without_predictors(reader), cells, client)
            reader, cached = source.reader, source.matrix

    supervised = options.objective != "paper"
    reader = replace(
        reader, columns=screen_genes(cached, reader, cells.iloc[rows], supervised=supervised, client=client)
    )
    logger.info(
        f"Using {len(reader.columns):,} of {len(source.reader.columns):,} possible predictors, in {len(rows):,} cells."
    )
    batches, cells = None, cells.assign(fold=split.folds(np.random.default_rng(options.rng).spawn(2)[1]), offset=0.0)
    if problem.batch_names is not None:
        batches = Batches.fit(source.matrix, reader, cells[split.env == 0], problem.batch_names, client)
        reader, cells["offset"] = replace(reader, batch_offset=batches.x_offset), batches.y_offset[cells["batch"]]

    chosen = cells.iloc[rows]
    x, y = _load(cached, reader, chosen, client)
    _check_sample(x, y, problem.response)
    sample = Cells(x, y - chosen["offset"].to_numpy(), split.env[rows], chosen["fold"].to_numpy())
    return Prepared(
        sample, split, source.matrix, reader, cells, Features.of(reader, source.symbols), response_features, batches
    )
