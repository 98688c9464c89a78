"""Finding responses by name, and reading those that are not genes."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Literal

import numpy as np
import pandas as pd

from sc_cirrl._data._blocks import Annotations, dense, take_columns
from sc_cirrl._data._genes import Columns, has_feature_type
from sc_cirrl._data._matrix import Matrix
from sc_cirrl._data._scales import are_counts, near_whole
from sc_cirrl._data._screen import GUIDES, Screen
from sc_cirrl._utils._messages import listing, suggestion

#: A wider table is no panel of antibodies, and a narrower one has too few to tell how much of each sticks to a cell.
_WIDEST_PANEL, _NARROWEST_PANEL = 1000, 4
#: A code for a missing value lies this many times the range of the other values beyond them.
_FAR = 5


@dataclass(frozen=True, eq=False)
class Place:
    """Somewhere that responses can be: the genes, `raw`, `obs`, an entry of `obsm` or another modality."""

    kind: Literal["var", "raw", "obs", "obsm", "modality"]
    #: What stands before the colon in a name such as `protein:CD86`.
    prefix: str
    columns: Columns
    #: From positions among the columns to their values, a dense block of cells at a time.
    read: Callable[[np.ndarray], Iterator[np.ndarray]]
    #: The names of those cells, if they are not the screen's own.
    cell_names: pd.Index | None = None
    #: False for the columns of a plain array, which are numbers and need the prefix.
    has_names: bool = True

    @property
    def panel(self) -> np.ndarray:
        """The columns that may be antibodies."""
        if self.kind in ("var", "raw"):
            return np.flatnonzero(has_feature_type(self.columns.var, "antibod|^adt$|^prot(?:eins?)?$"))
        n_columns = len(self.columns.ids)
        return np.arange(n_columns if self.kind != "obs" and n_columns <= _WIDEST_PANEL else 0)


@dataclass(frozen=True)
class Response:
    name: str
    place: Place
    column: int
    #: A name that finds it again in other data.
    lookup: str

    @property
    def spelling(self) -> str:
        return f"{self.place.prefix}:{self.place.columns.ids[self.column]}"

    @property
    def aliases(self) -> str:
        """What a perturbation that targets it would be called, with tabs between."""
        return self.place.columns.aliases([self.column])[0] if self.place.has_names else ""

    def column_in(self, columns: Columns) -> int:
        """Its column in `X` or in `raw`, whichever it was found in; or −1."""
        name = self.place.columns.ids[self.column]
        if len(columns.ids) == len(self.place.columns.ids) and columns.ids[self.column] == name:
            return self.column
        return found[0] if len(found := columns.called(name)) == 1 else -1

    @property
    def is_gene(self) -> bool:
        """A gene is normalised by its cell's depth. Anything else has values of its own."""
        return self.place.kind in ("var", "raw") and bool(self.place.columns.is_gene[self.column])

    @property
    def kind(self) -> str:
        return "gene" if self.is_gene else "obs" if self.place.kind == "obs" else "assay"


def _numbers(table: pd.DataFrame) -> np.ndarray:
    for name, dtype in table.dtypes.items():
        if not pd.api.types.is_numeric_dtype(dtype):
            raise ValueError(f"The response {name!r} holds {dtype} values. It must be numeric.")
    return table.to_numpy(dtype=np.float64, na_value=np.nan)


def _read_obs(screen: Screen, keys: np.ndarray, columns: np.ndarray) -> Iterator[np.ndarray]:
    yield np.hstack([_numbers(screen.obs(key, "response").to_frame(key)) for key in keys[columns]])


def _read_matrix(opened: Callable[[], Matrix], columns: np.ndarray) -> Iterator[np.ndarray]:
    return (dense(take_columns(block, columns)) for block in opened().blocks())


def _read_obsm(screen: Screen, key: str, columns: np.ndarray) -> Iterator[np.ndarray]:
    if not isinstance(entry := screen.adata.obsm[key], pd.DataFrame):
        return _read_matrix(lambda: screen.embedding(key)[0], columns)
    return (_numbers(entry.iloc[start : start + 2**15, columns]) for start in range(0, len(entry), 2**15))


def places(screen: Screen, layer: str | None, gene_symbols: str | None) -> list[Place]:
    adata, keys = screen.adata, np.array(list(dict.fromkeys(screen.obs_keys)), dtype=object)
    read = partial(_read_matrix, partial(screen.expression, layer))
    found = [
        Place("var", "var", Columns.of(adata.var, gene_symbols), read),
        Place("obs", "obs", Columns.named(keys), partial(_read_obs, screen, keys)),
    ]
    for key, entry in adata.obsm.items():
        if len(entry.shape) == 2:
            columns = Columns.named(getattr(entry, "columns", range(entry.shape[1])))
            read = partial(_read_obsm, screen, key)
            found.append(Place("obsm", key, columns, read, has_names=hasattr(entry, "columns")))
    for key, modality in screen.other_modalities.items():
        read = partial(_read_matrix, partial(Screen(modality).expression, None))
        found.append(Place("modality", key, Columns.of(modality.var), read, modality.obs_names))
    if adata.raw is not None:
        found.append(Place("raw", "var", Columns.of(adata.raw.var, gene_symbols), partial(_read_matrix, screen.raw)))
    return found


def _matches(place: Place, name: str) -> list[Response]:
    # Guides are often named for their genes, and are meant only with their prefix.
    columns = place.columns.called(name) if place.has_names and not re.search(GUIDES, place.prefix, re.I) else []
    if name.startswith(f"{place.prefix}:"):
        columns += place.columns.called(name.removeprefix(f"{place.prefix}:"))
    return [Response(name, place, column, name) for column in columns]


def find_response(among: list[Place], name: str) -> Response | None:
    """The one column with this name, if there is one. `raw` is searched last."""
    found = [response for place in among for response in _matches(place, name)]
    found = [response for response in found if response.place.kind != "raw"] or found
    if len(found) > 1:
        raise ValueError(
            f"The response {name!r} is ambiguous: it matches {listing(response.spelling for response in found)}. "
            "Pass one of those, or make the names unique."
        )
    return found[0] if found else None


def _whole(place: Place) -> list[Response]:
    """Every column of an `obsm` entry or a modality."""
    responses = [
        Response(name, place, column, f"{place.prefix}:{name}") for column, name in enumerate(place.columns.ids)
    ]
    return responses if place.has_names else [replace(response, name=response.lookup) for response in responses]


def _require(screen: Screen, among: list[Place], name: str) -> list[Response]:
    if (response := find_response(among, name)) is not None:
        return [response]
    for place in among:
        if place.prefix == name and place.kind in ("obsm", "modality"):
            return _whole(place)
    for key in screen.adata.var.columns:
        if Columns.of(screen.adata.var, key).called(name):
            raise KeyError(f"The response {name!r} is not in `var_names`. Pass gene_symbols={key!r}, which has it.")
    options = [symbol for place in among if place.has_names for symbol in place.columns.symbols]
    options += [place.prefix for place in among if place.kind in ("obsm", "modality")]
    raise KeyError(f"The response {name!r} is not a gene or a column of `obs` or `obsm`. {suggestion(name, options)}")


def require_responses(screen: Screen, among: list[Place], names: list[str]) -> list[Response]:
    """The responses that these names mean, each once and under a name of its own."""
    found: dict[tuple[Place, int], Response] = {}
    for name in names:
        for response in _require(screen, among, name):
            found.setdefault((response.place, response.column), response)
    uses = Counter(response.name for response in found.values())
    responses = [replace(r, name=r.lookup) if uses[r.name] > 1 else r for r in found.values()]
    if repeated := [name for name, n in Counter(response.name for response in responses).items() if n > 1]:
        raise ValueError(f"The names of these responses repeat: {listing(repeated)}. Make them unique.")
    return responses


def median_of_others(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """For each of these columns, each row's median over all the other columns."""
    ordered, own, n_others = np.sort(values, axis=1), values[:, columns], values.shape[1] - 1
    low, high = (
        np.where(own <= ordered[:, [k]], ordered[:, [k + 1]], ordered[:, [k]])
        for k in ((n_others - 1) // 2, n_others // 2)
    )
    return (low + high) / 2


def _read_place(screen: Screen, place: Place, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some columns' values and backgrounds. Both rest on a whole panel of counts, whichever of it are asked for."""
    panel = place.panel if np.isin(columns, place.panel).any() else columns[:0]
    if place.kind == "obsm" and isinstance(entry := screen.adata.obsm[place.prefix], pd.DataFrame):
        panel = panel[[pd.api.types.is_numeric_dtype(dtype) for dtype in entry.dtypes.iloc[panel]]]
    blocks = place.read(needed := np.union1d(columns, panel))
    read = [first := next(blocks)]
    while not np.nan_to_num(first).any() and (block := next(blocks, None)) is not None:  # a lane may lack the panel
        read.append(first := block)
    counted = np.array([j for j in np.searchsorted(needed, panel) if are_counts(first[:, j])], np.intp)
    wanted = np.searchsorted(needed, columns)
    own = np.flatnonzero(np.isin(wanted, counted))
    # No counts at all are a measurement only in a panel so shallow that other cells come close to it.
    totals = np.nansum(first[:, counted], axis=1)
    is_deep = len(counted) > 1 and np.quantile(totals[totals > 0], 0.1) >= 10
    values, background = [], []
    for block in chain(read, blocks):
        counts = np.fmax(block[:, counted], 0).astype(np.float32)
        values.append(block[:, wanted].astype(float))
        values[-1][np.ix_(is_deep & ~block[:, counted].any(axis=1), own)] = np.nan
        background.append(np.zeros(values[-1].shape, np.float32))
        if len(counted) >= _NARROWEST_PANEL and len(own):
            background[-1][:, own] = median_of_others(np.log1p(counts), np.searchsorted(counted, wanted[own]))
    if place.cell_names is None:
        return np.vstack(values), np.vstack(background)
    rows = screen.align(pd.Series(np.arange(len(place.cell_names)), place.cell_names)).fillna(-1).to_numpy(int)
    return np.where(rows[:, None] < 0, np.nan, np.vstack(values)[rows]), np.vstack(background)[rows]


def with_values(
    screen: Screen, cells: Annotations, responses: Sequence[Response | None], is_outside: np.ndarray
) -> Annotations:
    """The cells with the responses that `is_outside` marks. One that was not found, or is a gene, is NaN."""
    values, position = np.full((len(cells), is_outside.sum()), np.nan), np.cumsum(is_outside) - 1
    background = np.zeros((len(cells), len(responses)), np.float32)
    found = {i: response for i, response in enumerate(responses) if response and not response.is_gene}
    for place in dict.fromkeys(response.place for response in found.values()):
        here = [i for i, response in found.items() if response.place is place]
        columns = np.array([found[i].column for i in here])
        values[:, position[here]], background[:, here] = _read_place(screen, place, columns)
    for i, response in found.items():
        if n_infinite := np.isinf(values[:, position[i]]).sum():
            raise ValueError(f"The response {response.name!r} is infinite in {n_infinite} cells. Set those to NaN.")
    return replace(cells, values=values, background=background if background.any() else None)


def with_logs(cells: Annotations, is_count: np.ndarray, is_outside: np.ndarray) -> Annotations:
    """The cells with log1p of the responses that are raw counts. Only those keep their background."""
    if not is_count.any():
        return replace(cells, background=None)
    values = cells.values.copy()
    for j in np.flatnonzero(is_count[is_outside]):
        values[:, j] = np.log1p(np.where(values[:, j] < 0, np.nan, values[:, j]))
    return replace(cells, values=values, background=None if cells.background is None else cells.background * is_count)


def _is_a_code(value: float, n_cells: int, rest: np.ndarray) -> bool:
    low, high, is_whole = rest.min(), rest.max(), value == np.rint(value)
    if value == 0 or low == high:
        return False
    if is_whole and value <= -9 and low >= 0:
        return True
    if (distance := max(low - value, value - high) / (high - low)) <= _FAR:
        return False
    # A long tail can leave one value far out, and so can a few levels, as of a dose. They need to be further.
    stands_out = (n_cells > 1 or (is_whole and near_whole(rest) < 0.5)) and len(np.unique(rest)) > 10
    return bool(stands_out or distance > 20 * _FAR)


def refuse_codes(y: np.ndarray, response: str, cell_names: pd.Index, usual: np.ndarray | None = None) -> None:
    """Refuse a code for a missing value: one value, in any number of cells, that is far from all the others.

    `usual` is the range of the training cells, which count among the others.
    """
    known = y[~np.isnan(y)]
    beside = np.linspace(usual[0], usual[1], 50) if usual is not None and np.isfinite(usual).all() else known[:0]
    for value in (known.min(), known.max()) if len(known) else ():
        rest = np.append(known[known != value], beside)
        if len(rest) >= 50 and _is_a_code(value, len(known) + len(beside) - len(rest), rest):
            raise ValueError(
                f"The response {response!r} is {value:g} in the cells {listing(cell_names[y == value], 5)}, which is "
                "far from all its other values. Set it to NaN there, or correct it."
            )
