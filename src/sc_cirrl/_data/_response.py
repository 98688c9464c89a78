"""Finding a response by name."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from sc_cirrl._data._matrix import Matrix, dense
from sc_cirrl._data._screen import Screen
from sc_cirrl._utils._messages import listing, suggestion


@dataclass(frozen=True)
class Response:
    """A gene of the screen (`column`), which is normalised with the predictors, or `values` taken as they are."""

    name: str
    #: What a perturbation that targets it would be called.
    aliases: frozenset[str]
    column: int | None = None
    values: np.ndarray | None = None
    #: The entry of `obsm` and the column that it came from.
    obsm: tuple[str, int] | None = None


def _numbers(values: pd.Series, name: str) -> np.ndarray:
    if not pd.api.types.is_numeric_dtype(values):
        raise ValueError(f"The response {name!r} holds {values.dtype} values. It must be numeric.")
    numbers = values.to_numpy(dtype=np.float64, na_value=np.nan)
    if np.isinf(numbers).any():
        raise ValueError(f"The response {name!r} is infinite in {np.isinf(numbers).sum()} cells. Set those to NaN.")
    return numbers


def _read_column(matrix: Matrix, column: int, cells: pd.Index) -> pd.Series:
    parts = matrix.map(lambda _, block: dense(block[:, [column]])[:, 0], pd.DataFrame(index=range(len(cells))))
    return pd.Series(np.concatenate(list(parts)), cells)


def _matches(screen: Screen, name: str, gene_symbols: str | None) -> Iterator[tuple[str, Callable[[], Response]]]:
    """Everything that `name` could mean, each with a spelling that means only that."""
    place, _, rest = name.partition(":")

    def positions(names: np.ndarray, prefix: str) -> np.ndarray:
        return np.flatnonzero((names == name) | ((names == rest) & (place == prefix)))

    def fixed(bare: str, read: Callable[[], pd.Series], obsm: tuple[str, int] | None = None) -> Callable[[], Response]:
        return lambda: Response(name, frozenset([bare]), values=_numbers(screen.align(read()), name), obsm=obsm)

    ids, symbols = screen.gene_names(), screen.gene_names(gene_symbols)
    for j in np.union1d(positions(ids, "var"), positions(symbols, "var")):
        yield f"var:{ids[j]}", partial(Response, name, frozenset([ids[j], symbols[j]]), int(j))
    keys = np.array(list(dict.fromkeys(screen.obs_keys)), dtype=object)
    for key in keys[positions(keys, "obs")]:
        yield f"obs:{key}", fixed(key, partial(screen.obs, key, "response"))
    for key, array in screen.adata.obsm.items():
        if isinstance(array, pd.DataFrame):
            columns = np.asarray(array.columns.astype(str), dtype=object)
            for j in positions(columns, key):
                yield f"{key}:{columns[j]}", fixed(columns[j], partial(array.take([j], axis=1).squeeze, 1), (key, j))
        elif key == place or name in getattr(array, "columns", ()):
            matrix, columns = screen.embedding(key)
            for j in positions(columns, key):
                read = partial(_read_column, matrix, j, screen.adata.obs_names)
                yield f"{key}:{columns[j]}", fixed(name if key == place else columns[j], read, (key, j))
    for key, modality in screen.other_modalities.items():
        features = Screen(modality).gene_names()
        for j in positions(features, key):
            read = partial(_read_column, Screen(modality).expression(None), j, modality.obs_names)
            yield f"{key}:{features[j]}", fixed(features[j], read)


def find_response(screen: Screen, name: str, gene_symbols: str | None) -> Response | None:
    """The one gene, `obs` column, `obsm` column or feature of another modality with this name, if there is one."""
    matches = list(_matches(screen, name, gene_symbols))
    if len(matches) > 1:
        raise ValueError(
            f"The response {name!r} is ambiguous: it matches {listing(spelling for spelling, _ in matches)}. "
            "Pass one of those, or make the names unique."
        )
    return matches[0][1]() if matches else None


def require_response(screen: Screen, name: str, gene_symbols: str | None) -> Response:
    if not isinstance(name, str):
        raise TypeError(f"`response` takes a name or a list of names, not {type(name).__name__}.")
    if (response := find_response(screen, name, gene_symbols)) is not None:
        return response
    for key in screen.adata.var.columns:
        if name in screen.gene_names(key):
            raise KeyError(f"The response {name!r} is not in `var_names`. Pass gene_symbols={key!r}, which has it.")
    options = [*screen.gene_names(gene_symbols), *screen.obs_keys]
    options += [f"{key}:{feature}" for key, mod in screen.other_modalities.items() for feature in mod.var_names]
    raise KeyError(f"The response {name!r} is not a gene or a column of `obs` or `obsm`. {suggestion(name, options)}")
