"""Where the labels, genes and responses are in new data."""

from dataclasses import asdict, replace
from typing import Any

from sc_cirrl._data._genes import Columns, Source, locate
from sc_cirrl._data._labels import Labelling, spell_all
from sc_cirrl._data._responses import Response, find_response, places
from sc_cirrl._data._schema import Locations, Schema
from sc_cirrl._data._screen import Screen
from sc_cirrl._data._values._reader import Panel
from sc_cirrl._utils._messages import suggestion

#: The arguments of a fit that say where things are, and that new data may override.
LOCATIONS = ("env_key", "control", "ignore", "target_key", "layer", "obsm", "gene_symbols", "depth_key", "batch_key")


def resolve_locations(screen: Screen, stored: Locations, given: dict[str, Any]) -> Locations:
    for name in set(given).difference(LOCATIONS):
        raise TypeError(f"`{name}` is not an option here. {suggestion(name, LOCATIONS)}")
    where = Locations(**{name: given.get(name, value) for name, value in asdict(stored).items()})
    for name in ("obsm", "depth_key", "batch_key"):
        if (was_used := getattr(stored, name) is not None) != (getattr(where, name) is not None):
            raise ValueError(
                f"The model was fitted {'with' if was_used else 'without'} `{name}`, and new data must match."
            )
    if given.get("gene_symbols") is not None:
        screen.var(given["gene_symbols"], "gene_symbols")
    return where if where.gene_symbols in screen.adata.var.columns else replace(where, gene_symbols=None)


def new_labelling(screen: Screen, stored: Labelling, given: dict[str, Any]) -> Labelling | None:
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


def _n_found(panel: Panel, columns: Columns) -> int:
    return int((locate(panel.names, panel.symbols, columns) >= 0).sum())


def gene_source(screen: Screen, panel: Panel, where: Locations, *, prefers_raw: bool) -> Source:
    """`X` or the layer; or `raw`, if the fit read it or if it has more of the panel's genes."""
    adata, from_raw = screen.adata, False
    if adata.raw is not None and where.layer is None:
        in_raw, in_x = (_n_found(panel, Columns.of(var, where.gene_symbols)) for var in (adata.raw.var, adata.var))
        from_raw = adata.X is None or in_raw + prefers_raw > in_x
    return Source.genes(screen, where.layer, where.gene_symbols, raw=from_raw)


def better_symbols(screen: Screen, panel: Panel, n_found: int) -> str | None:
    """The column of `var` that names most of the panel's genes, if it names far more of them than were found."""
    counts = {key: _n_found(panel, Columns.of(screen.adata.var, key)) for key in screen.adata.var.columns}
    return next((key for key in sorted(counts, key=lambda key: -counts[key]) if counts[key] > 2 * n_found), None)


def find_responses(screen: Screen, schema: Schema, where: Locations) -> list[Response | None]:
    """Each response, where the data have it. A protein is not taken for the gene of the same name, nor the reverse."""
    among = places(screen, where.layer, where.gene_symbols)
    genes = [place for place in among if place.kind in ("var", "raw")]
    others = [place for place in among if place.kind not in ("var", "raw")]
    found = []
    for name, kind in zip(schema.lookups, schema.kinds, strict=True):
        response = (kind != "gene" and find_response(others, name)) or find_response(genes, name)
        found.append(response if response and response.is_gene == (kind == "gene") else None)
    return found
