"""Opening new data for a fitted model."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from sc_cirrl._data._annotations import annotate
from sc_cirrl._data._genes import Source, locate
from sc_cirrl._data._labels import Labelling, Labels, spell_all
from sc_cirrl._data._responses import find_response, places, read_values
from sc_cirrl._data._schema import Schema
from sc_cirrl._data._screen import Screen
from sc_cirrl._data._stream import Chunker, Stream
from sc_cirrl._utils._messages import listing, suggestion

#: The arguments of a fit that say where things are, and that new data may override.
LOCATIONS = ("env_key", "control", "ignore", "target_key", "layer", "obsm", "gene_symbols", "depth_key", "batch_key")


@dataclass(frozen=True)
class NewData:
    stream: Stream
    labelling: Labelling
    #: `None` if the data have no labels.
    labels: Labels | None
    locations: dict[str, Any]
    #: Each cell's batch as a code.
    batch: np.ndarray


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


def open_new(
    screen: Screen, schema: Schema, locations: dict[str, Any], loadings: np.ndarray, client: Any = None
) -> NewData:
    for name in set(locations).difference(LOCATIONS):
        raise TypeError(f"`{name}` is not an option here. {suggestion(name, LOCATIONS)}")
    where = asdict(schema.locations) | locations
    labelling = _labelling(screen, schema.labelling, locations)
    labels = labelling.read(screen) if labelling else None
    among = places(screen, where["layer"], where["gene_symbols"])
    found = [find_response(among, name) for name in schema.lookups]
    found = [r if r and r.is_gene == is_gene else None for r, is_gene in zip(found, schema.is_gene, strict=True)]
    is_in_block = np.array([r is not None and r.is_gene for r in found], bool)
    values = read_values([r for r, inside in zip(found, is_in_block, strict=True) if not inside], screen.adata.n_obs)
    cells, names = annotate(screen, where["depth_key"], where["batch_key"], values, np.ones(len(values), bool))
    source = (
        Source.embedding(screen, where["obsm"])
        if where["obsm"]
        else Source.genes(screen, where["layer"], where["gene_symbols"])
    )
    columns = locate(schema.predictors.names, schema.predictors.symbols, source.columns)
    if (columns < 0).any():
        raise KeyError(f"The data lack genes that the model needs: {listing(schema.predictors.symbols[columns < 0])}.")
    y_reader = None
    if is_in_block.any() and (panel := schema.response_genes):
        other = Source.genes(screen, where["layer"], where["gene_symbols"])
        y_reader = panel.reader(other.columns, locate(panel.names, panel.symbols, other.columns))
        y_reader = replace(y_reader, columns=np.array([r.column for r in found if r and r.is_gene]))
        if where["obsm"]:
            values = np.empty((len(cells), len(found)))
            values[:, ~is_in_block], values[:, is_in_block] = (
                cells.values,
                np.vstack(list(other.matrix.map(y_reader.responses, cells))),
            )
            cells, y_reader, is_in_block = replace(cells, values=values), None, np.zeros(len(found), bool)
    chunker = Chunker(
        schema.predictors.reader(source.columns, columns),
        columns[: 0 if where["obsm"] else None],
        schema.latent_genes if schema.has_depth else None,
        bool(schema.were_counts),
        is_in_block,
        y_reader,
        schema.batches.levels(names) if schema.batches and names is not None else None,
    )
    return NewData(
        Stream(source.matrix.on(client), cells, chunker), labelling or schema.labelling, labels, where, cells.batch
    )
