"""Between dataclasses and the plain values that h5ad and zarr both keep."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
import pandas as pd

_field_types = cache(get_type_hints)
#: Values that `anndata.concat` or a file may drop, by what `list_contents` records for them.
_DROPPED: dict[str, Any] = {"None": None, "{}": {}, "nan": np.nan}


def categorical(labels: Any) -> pd.Categorical:
    """Text in the one form that every supported version of anndata and pandas can write."""
    values = pd.Categorical(labels)
    return values.rename_categories(values.categories.astype(object))


def to_plain(value: Any) -> Any:
    """A list of dataclasses becomes one dict of stacked arrays, since a file is slow for each array that it holds."""
    if is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {name: to_plain(item) for name, item in value.items()}
    if isinstance(value, pd.DataFrame):
        text = [name for name in value if not pd.api.types.is_numeric_dtype(value[name])]
        return value.assign(**{name: categorical(value[name]) for name in text})
    if isinstance(value, list) and value and is_dataclass(value[0]):
        return {field.name: np.array([getattr(item, field.name) for item in value]) for field in fields(value[0])}
    return np.array(value, dtype=object) if isinstance(value, list | tuple) else value


def from_plain(kind: Any, value: Any, path: str = "") -> Any:
    """The inverse of `to_plain`, also after a round trip through a file. A part that is missing is a `KeyError`."""
    if get_origin(kind) in (UnionType, Union):
        return None if value is None and NoneType in get_args(kind) else from_plain(get_args(kind)[0], value, path)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = _field_types(kind)
        for name in hints.keys() - (value.keys() if isinstance(value, dict) else ()):
            raise KeyError(f"{path}{name}")
        return kind(**{name: from_plain(hint, value[name], f"{path}{name}/") for name, hint in hints.items()})
    if get_origin(kind) is list and isinstance(value, dict):
        rows = zip(*value.values(), strict=True)
        return [from_plain(get_args(kind)[0], dict(zip(value, row, strict=True)), path) for row in rows]
    if get_origin(kind) is list:
        return [str(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "TU":
        return value.astype(object)
    if get_origin(kind) is Literal:
        return str(value)
    return kind(value) if kind in (int, float, bool, str, dict) else value


def _shapes(entry: dict[str, Any], path: str = "") -> Iterator[tuple[str, str]]:
    for name, value in entry.items():
        if isinstance(value, dict) and value:
            yield from _shapes(value, f"{path}{name}/")
        else:
            may_be_dropped = value is None or isinstance(value, dict) or (isinstance(value, float) and np.isnan(value))
            yield f"{path}{name}", str(value) if may_be_dropped else str(np.shape(value))


def list_contents(entry: dict[str, Any]) -> np.ndarray:
    """The path and shape of every value in a nested dict."""
    return np.array(list(_shapes(entry)), dtype=object)


def checked(entry: dict[str, Any], contents: np.ndarray) -> dict[str, Any]:
    """The parts that `contents` lists, each of the shape that it was saved with."""
    parts: dict[str, Any] = {}
    for path, shape in contents:
        *parents, name = path.split("/")
        stored, holder = entry, parts
        for parent in parents:
            stored, holder = stored.get(parent, {}), holder.setdefault(parent, {})
        if shape in _DROPPED:
            holder[name] = _DROPPED[shape]
            continue
        if name not in stored:
            raise KeyError(path)
        if (found := str(np.shape(stored[name]))) != shape:
            raise ValueError(f"`{path}` has shape {found}, and was saved as {shape}")
        holder[name] = stored[name]
    return parts
