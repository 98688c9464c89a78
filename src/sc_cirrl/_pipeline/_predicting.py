"""A fitted model applied to another screen."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data._features import read_response
from sc_cirrl._data._labels import Labelling, spell_all
from sc_cirrl._data._matrix import Matrix
from sc_cirrl._data._problem import cell_table
from sc_cirrl._data._reader import Reader
from sc_cirrl._data._response import find_response
from sc_cirrl._data._screen import Screen
from sc_cirrl._pipeline._fitting import encode
from sc_cirrl._store._slots import Model, Result, check_writable, find_all, read_model
from sc_cirrl._utils._messages import logger, suggestion

#: The arguments of a fit that say where things are, and that new data may override.
LOCATIONS = ("env_key", "control", "ignore", "target_key", "layer", "obsm", "gene_symbols", "depth_key", "batch_key")


def models_for(new: Any, reference: Any, key: str | None, modality: str | None) -> tuple[Screen, dict[str, Model]]:
    """The screen to predict, and the models to apply to it: the one named, or all of them."""
    models = {name: read_model(holder, name) for holder, name in find_all(reference, key)}
    screen = Screen.of(new, modality or next(iter(models.values())).params.get("modality"))
    check_writable(screen.adata, list(models))
    if screen.adata.n_obs == 0:
        raise ValueError("There are no cells to predict.")
    return screen, models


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


def _reader(
    screen: Screen, model: Model, where: dict[str, Any], cells: pd.DataFrame, client: Any
) -> tuple[Matrix, Reader, pd.DataFrame]:
    """The predictors' matrix and reader, and the cells with their response if the data have it."""
    names = [screen.gene_names(), screen.gene_names(where["gene_symbols"])]
    response = find_response(screen, model.response, where["gene_symbols"])
    is_gene = model.params["response_is_gene"]
    column = response.column if response and is_gene else None
    if response and response.values is not None and not is_gene:
        cells = cells.assign(y=response.values)
    if model.params.get("obsm") is None:
        return screen.expression(where["layer"]), model.features.reader(names, column), cells
    if model.response_features and column is not None:
        reader = model.response_features.reader(names, column)
        cells = read_response(screen.expression(where["layer"]), reader, cells, client)
    matrix, columns = screen.embedding(where["obsm"])
    return matrix, model.features.reader([columns]), cells


def apply_model(screen: Screen, model: Model, given: dict[str, Any], client: Any) -> Result:
    for name in set(given).difference(LOCATIONS):
        raise TypeError(f"`{name}` is not an option here. {suggestion(name, LOCATIONS)}")
    where = {name: model.params.get(name) for name in LOCATIONS} | given
    if "gene_symbols" not in given and where["gene_symbols"] not in screen.adata.var.columns:
        where["gene_symbols"] = None
    used = {
        "obsm": model.params.get("obsm") is not None,
        "depth_key": (model.response_features or model.features).uses_depth_key,
        "batch_key": model.batches is not None,
    }
    for name, is_used in used.items():
        if is_used != (given.get(name, is_used or None) is not None):
            raise ValueError(
                f"The model was fitted {'with' if is_used else 'without'} `{name}`, and new data must match."
            )
    cells, batch_names = cell_table(screen, where["depth_key"] if used["depth_key"] else None, where["batch_key"])
    labelling = _labelling(screen, model.labelling, given)
    labels = labelling.read(screen) if labelling else None
    matrix, reader, cells = _reader(screen, model, where, cells.assign(fold=-1), client)

    offset = np.zeros(len(cells))
    if model.batches is not None and batch_names is not None:
        controls = cells[labels.codes == 0] if labels else cells[:0]
        batches = model.batches.extend(
            matrix, reader, controls, batch_names, min_cells=model.params["min_cells"], client=client
        )
        reader, offset = replace(reader, batch_offset=batches.x_offset), batches.y_offset[cells["batch"]]
    z, _, y = encode(matrix, reader, model.weights, cells, client)
    logger.info(f"Predicted {model.response!r} in {len(z):,} cells.")
    env = labels.categorical() if labels else pd.Categorical.from_codes(np.full(len(z), -1), pd.Index([], dtype=object))
    model = replace(model, labelling=labelling or model.labelling, applied=True, adapted=False)
    return Result(model, z, z @ model.coef + model.intercept + offset, y, env)
