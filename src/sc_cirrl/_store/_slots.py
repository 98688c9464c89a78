"""Finding, reading and writing a model's slots in an AnnData."""

from collections.abc import Sequence
from threading import Lock
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._data import as_list, column, in_memory, modalities
from sc_cirrl._store._entry import from_entry, is_model, to_entry
from sc_cirrl._store._model import Model
from sc_cirrl._store._plain import categorical
from sc_cirrl._store._result import Result
from sc_cirrl._utils._messages import listing

DEFAULT_KEY = "cirrl"
#: The (cells, responses) fields of a `Result`, by the suffix of their slot.
_SLOTS = {
    "pred": "predicted",
    "observed": "observed",
    "score": "score",
    "left_out_score": "left_out_score",
    "added_variance": "added",
}
#: With one response, these are columns of `obs`. The rest are always in `obsm`.
_IN_OBS = ("pred", "observed")
_writing = Lock()


def model_keys(data: Any) -> list[str]:
    """The keys of every model in an AnnData or in a MuData's modalities."""
    return [key for adata in modalities(data).values() for key, value in list(adata.uns.items()) if is_model(value)]


def find(data: Any, key: str | None) -> tuple[AnnData, str]:
    """The AnnData that holds the model `key`; with no key, the default model or the only one."""
    keys = model_keys(data)
    if not keys:
        raise KeyError("There is no model here. Run `sc_cirrl.tl.fit` or `sc_cirrl.tl.predict` first.")
    key = key or (keys[0] if len(keys) == 1 else DEFAULT_KEY)
    if key not in keys:
        raise KeyError(f"Choose a model with `key=`: {listing(keys)}.")
    return next(adata for adata in modalities(data).values() if key in model_keys(adata)), key


def find_all(data: Any, keys: str | Sequence[str] | None) -> list[tuple[AnnData, str]]:
    """The models named, or with no name every model."""
    return [find(data, key) for key in as_list(keys) or model_keys(data)] or [find(data, None)]


def _has_slot(model: Model, suffix: str) -> bool:
    """A model without responses has none of these slots, and one without stage 2 has no scores."""
    return model.predictor is not None if suffix.endswith("score") else bool(model.responses)


def read_model(data: Any, key: str | None) -> Model:
    adata, key = find(data, key)
    return from_entry(adata.uns[key], key)


def read_result(data: Any, key: str | None) -> Result:
    adata, key = find(data, key)
    model = read_model(adata, key)
    shape = (adata.n_obs, len(model.responses))

    def read(suffix: str) -> Any:
        if suffix in _IN_OBS and shape[1] == 1:
            return column(adata.obs, f"{key}_{suffix}").to_numpy(float)[:, None]
        return np.asarray(adata.obsm[f"{key}_{suffix}"]) if _has_slot(model, suffix) else np.zeros(shape, np.float32)

    try:
        arrays = {field: read(suffix) for suffix, field in _SLOTS.items() if field != "added" or model.added_risk.any()}
        return Result(
            model, pd.Categorical(column(adata.obs, f"{key}_env")), np.asarray(adata.obsm[f"X_{key}"]), **arrays
        )
    except KeyError as error:
        raise KeyError(
            f"These cells have no predictions from the model {key!r}, as {error} is missing. "
            "Run `sc_cirrl.tl.predict` on them."
        ) from error


def check_writable(adata: AnnData, keys: list[str]) -> None:
    """Refuse, before any work, what `write` could not do or should not overwrite."""
    if adata.isbacked and adata.is_view:
        raise ValueError(
            "A view of a backed AnnData cannot be written to. Use the whole of it with `mask_obs=`, or `.to_memory()`."
        )
    if any(not key or "/" in key for key in keys):
        raise ValueError(f"A key cannot be empty or contain '/', unlike {listing(keys)}.")
    if taken := [key for key in keys if key in adata.uns and key not in model_keys(adata)]:
        raise ValueError(f"`uns` already has {listing(taken)}, and it is not a model. Choose another `key_added`.")


def _write_cells(adata: AnnData, key: str, result: Result) -> None:
    adata.obsm[f"X_{key}"] = result.latents
    n_responses = result.predicted.shape[1]
    for suffix, field in _SLOTS.items():
        name, values = f"{key}_{suffix}", getattr(result, field)
        adata.obsm.pop(name, None)
        if suffix in _IN_OBS and n_responses == 1:
            adata.obs[name] = values[:, 0].astype(float)
            continue
        if suffix in _IN_OBS and name in adata.obs:
            del adata.obs[name]
        if values is not None and _has_slot(result.model, suffix):
            adata.obsm[name] = values
    adata.obs[f"{key}_env"] = categorical(result.env)


def write(adata: AnnData, results: dict[str, Result]) -> None:
    """Replace every slot of these keys. Assigning `uns` first turns a view into a copy, which spares its parent."""
    entries = {key: to_entry(result.model) for key, result in results.items()}
    with _writing:  # threads may be fitting the same AnnData under other keys
        adata.uns = dict(adata.uns) | entries
        if not isinstance(adata.obs, pd.DataFrame):
            adata.obs = in_memory(adata.obs)
        for key, result in results.items():
            _write_cells(adata, key, result)


def write_model(adata: AnnData, key: str, model: Model) -> None:
    """Replace the model of an AnnData that has no cells."""
    entry = to_entry(model)
    with _writing:
        adata.uns = dict(adata.uns) | {key: entry}
