"""Finding responses by name."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd

from sc_cirrl._data._genes import Columns
from sc_cirrl._data._screen import Screen
from sc_cirrl._data._values._identify import are_counts
from sc_cirrl._utils._messages import listing, suggestion


@dataclass(frozen=True, eq=False)
class Place:
    """Somewhere that responses can be: the genes, `raw`, `obs`, an entry of `obsm` or another modality."""

    kind: Literal["var", "raw", "obs", "obsm", "modality"]
    #: What stands before the colon in a name such as `protein:CD86`.
    prefix: str
    columns: Columns
    #: From positions among the columns to every cell's values.
    read: Callable[[np.ndarray], np.ndarray]
    #: False for the columns of a plain array, which are numbers and need the prefix.
    has_names: bool = True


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
    def aliases(self) -> frozenset[str]:
        """What a perturbation that targets it would be called."""
        columns = self.place.columns
        return frozenset([columns.ids[self.column], columns.symbols[self.column]] if self.place.has_names else [])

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


def _read_obs(screen: Screen, keys: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.hstack([_numbers(screen.obs(key, "response").to_frame(key)) for key in keys[columns]])


def _read_obsm(screen: Screen, key: str, columns: np.ndarray) -> np.ndarray:
    if isinstance(entry := screen.adata.obsm[key], pd.DataFrame):
        return _numbers(entry.take(columns, axis=1))
    return screen.embedding(key)[0].columns(columns)


def _read_features(screen: Screen, holder: Screen, layer: str | None, columns: np.ndarray) -> np.ndarray:
    values = pd.DataFrame(holder.expression(layer).columns(columns), holder.adata.obs_names)
    return screen.align(values).to_numpy()


def places(screen: Screen, layer: str | None, gene_symbols: str | None) -> list[Place]:
    adata, keys = screen.adata, np.array(list(dict.fromkeys(screen.obs_keys)), dtype=object)
    found = [
        Place("var", "var", Columns.of(adata.var, gene_symbols), partial(_read_features, screen, screen, layer)),
        Place("obs", "obs", Columns.named(keys), partial(_read_obs, screen, keys)),
    ]
    for key, entry in adata.obsm.items():
        if len(entry.shape) == 2:
            columns = Columns.named(getattr(entry, "columns", range(entry.shape[1])))
            found.append(Place("obsm", key, columns, partial(_read_obsm, screen, key), hasattr(entry, "columns")))
    for key, modality in screen.other_modalities.items():
        read = partial(_read_features, screen, Screen(modality), None)
        found.append(Place("modality", key, Columns.of(modality.var), read))
    if adata.raw is not None:
        found.append(Place("raw", "var", Columns.of(adata.raw.var, gene_symbols), screen.raw_columns))
    return found


def _matches(place: Place, name: str) -> list[Response]:
    columns = place.columns.called(name) if place.has_names else []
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


def read_values(responses: list[Response | None], n_cells: int) -> np.ndarray:
    """(cells, responses), with each place read once. A response that was not found is NaN."""
    values = np.full((n_cells, len(responses)), np.nan)
    found = {i: response for i, response in enumerate(responses) if response is not None}
    for place in dict.fromkeys(response.place for response in found.values()):
        here = [i for i, response in found.items() if response.place is place]
        values[:, here] = place.read(np.array([found[i].column for i in here]))
    for i in np.flatnonzero(n_infinite := np.isinf(values).sum(axis=0)).tolist():
        raise ValueError(f"The response {found[i].name!r} is infinite in {n_infinite[i]} cells. Set those to NaN.")
    return values


def median_of_others(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """For each of these columns, each row's median over all the other columns."""
    ordered, own, n_others = np.sort(values, axis=1), values[:, columns], values.shape[1] - 1
    middle = [
        np.where(own <= ordered[:, [k]], ordered[:, [k + 1]], ordered[:, [k]])
        for k in ((n_others - 1) // 2, n_others // 2)
    ]
    return (middle[0] + middle[1]) / 2


def read_background(responses: Sequence[Response | None], n_cells: int) -> np.ndarray | None:
    """(cells, responses): for an antibody, the median log count of its panel's others; 0 for any other response."""
    background = np.zeros((n_cells, len(responses)), np.float32)
    found = {i: r for i, r in enumerate(responses) if r is not None and r.kind == "assay"}
    for place in dict.fromkeys(response.place for response in found.values()):
        panel = np.flatnonzero(~place.columns.is_gene | (place.kind not in ("var", "raw")))
        with suppress(ValueError):
            values = np.nan_to_num(place.read(panel))
            is_count = np.array([are_counts(column) and column.max() > 1 for column in values.T])
            here = [i for i, r in found.items() if r.place is place and r.column in panel[is_count]]
            if is_count.sum() > 3:
                columns = np.searchsorted(panel[is_count], [found[i].column for i in here])
                background[:, here] = median_of_others(np.log1p(values[:, is_count]), columns)
    return background if background.any() else None
