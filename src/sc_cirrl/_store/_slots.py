"""Finding, reading and writing a model and its results in an AnnData."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from threading import Lock
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._data import Screen, as_list, column, computed, in_memory, modalities
from sc_cirrl._latents import ENCODERS
from sc_cirrl._store._model import Model, Reading, Result
from sc_cirrl._store._old import OLD_ENCODERS, migrated_model, migrated_result, stored_predictor
from sc_cirrl._store._plain import categorical, checked, from_plain, list_contents, to_plain
from sc_cirrl._utils._messages import listing

DEFAULT_KEY = "cirrl"
FORMAT_VERSION = 3
#: The fields of a `Result` that are columns of `obs`, and those that are entries of `obsm`, by their slot's name.
_LABELS = {"{}_env": "env", "{}_target": "target", "{}_batch": "batch"}
_ARRAYS = {
    "X_{}": "latents",
    "{}_pred": "predicted",
    "{}_observed": "observed",
    "{}_score": "score",
    "{}_left_out_score": "left_out_score",
    "{}_added_variance": "added_variance",
    "{}_offset": "offset",
    "{}_summary": "summary",
    "{}_artefacts": "artefacts",
    "{}_fold": "fold",
}
#: With one response, these are columns of `obs` too.
_ONE_IN_OBS = ("predicted", "observed")
#: What `tl.escapes` adds. It holds only for the latents that it was made from.
_ESCAPE = "{}_escape"
_HALLMARKS = {"format_version", "params", "recipe", "history", "elbow", "environments"}
_writing = Lock()


def model_keys(data: Any) -> list[str]:
    """The keys of every model in an AnnData or a MuData. A damaged one counts, so that it is refused by name."""
    entries = [item for adata in modalities(data).values() for item in list(adata.uns.items())]
    return [key for key, entry in entries if isinstance(entry, dict) and len(_HALLMARKS & entry.keys()) > 3]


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


def has_cells(data: Any, key: str | None) -> bool:
    """Whether the model has results beside it."""
    adata, key = find(data, key)
    return adata.n_obs > 0 and f"{key}_env" in adata.obs.columns


def _figures(model: Model) -> dict[str, Any]:
    """What users may read, and nothing here does. The heads' are plain numbers for one response, and rows for more."""
    found = model.representation
    figures = {"responses": model.responses, "recipe": found.recipe, "history": found.history, "elbow": found.elbow}
    if not model.heads:
        return to_plain(figures)
    rows = [(head.gamma, head.max_gamma, *head.worst_case()) for head in model.heads]
    names = ("coef", "score_coef", "intercept", "gamma", "max_gamma", "worst_case_risk", "worst_case_holds")
    for name, values in zip(names, [*model.linear, *map(np.array, zip(*rows, strict=True))], strict=True):
        figures[name] = values if len(values) > 1 else values[0] if values.ndim > 1 else values.item()
    return to_plain(figures)


def _with_contents(entry: dict[str, Any]) -> dict[str, Any]:
    return entry | {"contents": list_contents(entry)}


def to_entry(model: Model) -> dict[str, Any]:
    return _with_contents(to_plain(model) | _figures(model)) | {"format_version": FORMAT_VERSION}


def _loaded(value: Any) -> Any:
    """`read_lazy` leaves even the arrays of `uns` on disk."""
    if isinstance(value, dict):
        return {name: _loaded(item) for name, item in value.items()}
    return in_memory(value) if hasattr(value, "to_memory") else computed(value)


@contextmanager
def _naming_damage(key: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError) as error:
        fault = f"it lacks `{error.args[0]}`" if isinstance(error, KeyError) else error
        raise ValueError(f"The model {key!r} is damaged: {fault}. Read it from its file again, or refit.") from error


def _from_entry(entry: dict[str, Any], key: str) -> Model:
    """Check a stored model of any format, and bring it to the present one."""
    if (version := entry.get("format_version", 0)) > FORMAT_VERSION:
        raise ValueError(f"The model {key!r} has format {version}, from a newer sc_cirrl. Upgrade to read it.")
    with _naming_damage(key):
        if entry["format_version"] < FORMAT_VERSION:
            return migrated_model(entry)
        parts = checked(entry, entry["contents"])
        model = replace(from_plain(Model, parts | {"predictor": None}), predictor=stored_predictor(parts["predictor"]))
        stored = model.representation
        encoder = from_plain((ENCODERS | OLD_ENCODERS)[stored.recipe], stored.encoder, "representation/encoder/")
        return replace(model, representation=replace(stored, encoder=encoder))


def read_model(data: Any, key: str | None) -> Model:
    adata, key = find(data, key)
    return _from_entry(_loaded(adata.uns[key]), key)


def _stored_fields(adata: AnnData, key: str) -> dict[str, Any]:
    """The fields of a `Result` that the AnnData has slots for."""
    found: dict[str, Any] = {}
    for slot, field in (_LABELS | _ARRAYS).items():
        if (name := slot.format(key)) in adata.obsm:
            found[field] = np.asarray(_loaded(adata.obsm[name]))
        elif name in adata.obs.columns and field in _ONE_IN_OBS:
            found[field] = column(adata.obs, name).to_numpy(float)[:, None]
        elif name in adata.obs.columns and slot in _LABELS:
            found[field] = pd.Categorical(column(adata.obs, name))
    return found


def read_result(data: Any, key: str | None) -> Result:
    """The model with its results in the cells that are present. It never reads the matrix."""
    adata, key = find(data, key)
    entry = _loaded(adata.uns[key])
    model, found = _from_entry(entry, key), _stored_fields(adata, key)
    nothing = np.zeros((adata.n_obs, len(model.responses)), np.float32)
    found = dict.fromkeys(_fields_without_slots(model), nothing) | found
    try:
        if entry["format_version"] < FORMAT_VERSION:
            return migrated_result(entry, model, found, Screen(adata, None if adata is data else data))
        arrays = {field: found[field] for field in ("env", *_ARRAYS.values())} | {"fold": found["fold"][:, 0]}
        reading = from_plain(Reading, checked(entry["reading"], entry["reading"]["contents"]))
    except KeyError as error:
        raise KeyError(
            f"These cells have no predictions from the model {key!r}, as {error} is missing. "
            "Run `sc_cirrl.tl.predict` on them."
        ) from error
    # Joining screens may reorder the categories, and the tables' rows follow them.
    control = reading.labelling.control_name
    arrays["env"] = arrays["env"].reorder_categories(sorted(found["env"].categories, key=lambda n: (n != control, n)))
    return Result(model=model, reading=reading, target=found.get("target"), batch=found.get("batch"), **arrays)


def _fields_without_slots(model: Model) -> list[str]:
    """Those that would be empty or all zeros."""
    if not model.responses:
        return [field for field in _ARRAYS.values() if field not in ("latents", "artefacts", "fold")]
    return [] if model.predictor is not None else ["score", "left_out_score"]


def _slots_of(key: str) -> list[str]:
    return [slot.format(key) for slot in (*_LABELS, *_ARRAYS, _ESCAPE)]


def check_writable(adata: AnnData, keys: list[str]) -> None:
    """Refuse, before any work, what `write` could not do or should not overwrite."""
    if adata.isbacked and adata.is_view:
        raise ValueError(
            "A view of a backed AnnData cannot be written to. Use the whole of it with `mask_obs=`, or `.to_memory()`."
        )
    for key in keys:
        if not key or "/" in key:
            raise ValueError(f"A key cannot be empty or contain '/', unlike {key!r}.")
        is_model = key in model_keys(adata)
        if key in adata.uns and not is_model:
            raise ValueError(f"`uns` already has {key!r}, and it is not a model. Choose another `key_added`.")
        # Joining screens drops `uns` and keeps the slots.
        is_ours = is_model or key == DEFAULT_KEY or (f"{key}_env" in adata.obs.columns and f"X_{key}" in adata.obsm)
        if not is_ours and (taken := [s for s in _slots_of(key) if s in adata.obsm or s in adata.obs.columns]):
            raise ValueError(f"The key {key!r} would overwrite {listing(taken)}. Choose another `key_added`.")


def _drop_column(adata: AnnData, name: str) -> None:
    if name in adata.obs.columns:
        del adata.obs[name]


def _write_cells(adata: AnnData, key: str, result: Result) -> None:
    omitted, has_one = _fields_without_slots(result.model), len(result.model.responses) == 1
    for slot, field in (_LABELS | _ARRAYS).items():
        name, values = slot.format(key), getattr(result, field)
        adata.obsm.pop(name, None)
        if slot in _LABELS and values is not None:
            adata.obs[name] = categorical(values)
        elif has_one and field in _ONE_IN_OBS:
            adata.obs[name] = values[:, 0].astype(float)
        else:
            _drop_column(adata, name)
            if slot in _ARRAYS and field not in omitted:
                adata.obsm[name] = values.reshape(len(values), -1)


def write(adata: AnnData, results: Mapping[str, Result | Model], *, has_new_latents: bool = True) -> None:
    """Replace every slot of these keys. Assigning `uns` first turns a view into a copy, which spares its parent."""
    entries = {
        key: to_entry(item.model) | {"reading": _with_contents(to_plain(item.reading))}
        if isinstance(item, Result)
        else to_entry(item)
        for key, item in results.items()
    }
    with _writing:  # threads may be fitting the same AnnData under other keys
        adata.uns = dict(adata.uns) | entries
        if not isinstance(adata.obs, pd.DataFrame):
            adata.obs = in_memory(adata.obs)
        for key, item in results.items():
            if has_new_latents:
                _drop_column(adata, _ESCAPE.format(key))
            if isinstance(item, Result):
                _write_cells(adata, key, item)
