"""Between dataclasses and the plain values that h5ad and zarr both keep."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
import pandas as pd

_field_types = cache(get_type_hints)


def categorical(labels: Any) -> pd.Categorical:
    """Text in the one form that every supported version of anndata and pandas can write."""
    values = pd.Categorical(labels)
    return values.rename_categories(values.categories.astype(object))


def to_plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {name: to_plain(item) for name, item in value.items()}
    if isinstance(value, pd.DataFrame):
        text = [name for name in value if not pd.api.types.is_numeric_dtype(value[name])]
        return value.assign(**{name: categorical(value[name]) for name in text})
    return np.array(value, dtype=object) if isinstance(value, list) else value


def from_plain(kind: Any, value: Any, path: str = "") -> Any:
    """The inverse of `to_plain`, also after a round trip through a file."""
    if get_origin(kind) in (UnionType, Union):
        return None if value is None and NoneType in get_args(kind) else from_plain(get_args(kind)[0], value, path)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = _field_types(kind)
        for name in hints.keys() - (value.keys() if isinstance(value, dict) else ()):
            raise ValueError(f"it lacks `{path}{name}`")
        return kind(**{name: from_plain(hint, value[name], f"{path}{name}/") for name, hint in hints.items()})
    if get_origin(kind) is list:
        return [str(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "TU":
        return value.astype(object)
    if get_origin(kind) is Literal:
        return str(value)
    return kind(value) if kind in (int, float, bool, str, dict) else value


def _shapes(entry: dict[str, Any], path: str = "") -> Iterator[tuple[str, str]]:
    for name, value in entry.items():
        if isinstance(value, dict):
            yield from _shapes(value, f"{path}{name}/")
        else:
            yield f"{path}{name}", "None" if value is None else str(np.shape(value))


def list_contents(entry: dict[str, Any]) -> np.ndarray:
    """The path and shape of every value in a nested dict."""
    return np.array(list(_shapes(entry)), dtype=object)


def check_contents(entry: dict[str, Any], contents: np.ndarray) -> None:
    found = dict(_shapes(entry))
    for path, shape in contents:
        if path not in found:
            raise ValueError(f"it lacks `{path}`")
        if found[path] != shape:
            raise ValueError(f"`{path}` has shape {found[path]}, and was saved as {shape}")
