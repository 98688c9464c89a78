"""How a model of format 1 or 2 read its data."""

from dataclasses import fields

import numpy as np

from sc_cirrl._data._batches import Batches
from sc_cirrl._data._labels import Labelling
from sc_cirrl._data._schema import Locations, Preprocessor
from sc_cirrl._data._values._reader import Panel
from sc_cirrl._data._values._transform import COUNTS, LOG, UNKNOWN, Transform
from sc_cirrl._store._plain import from_plain


def _text(values: np.ndarray) -> np.ndarray:
    return np.array([str(value) for value in values], dtype=object)


def _optional_text(entry: dict, name: str) -> str | None:
    """A file may drop a key whose value was `None`."""
    return None if entry.get(name) is None else str(entry[name])


def _transform(features: dict) -> Transform:
    steps = features["transform"]
    stored = LOG if steps["unlog"] else COUNTS if steps.get("expects_counts") else UNKNOWN
    return Transform(
        stored=stored,
        output=LOG if steps["log"] else stored,
        target_sum=None if steps.get("target_sum") is None else float(steps["target_sum"]),
        uses_depth_key=bool(features["uses_depth_key"]),
    )


def _predictors(features: dict) -> Panel:
    """Every gene that was stored counted towards the depth. Their shares of it were not kept."""
    names, symbols = _text(features["names"]), _text(features["symbols"])
    return Panel(
        names, symbols, int(features["n_predictors"]), np.full(len(names), 1 / len(names)), _transform(features)
    )


def _response_gene(response: str, features: dict) -> Panel:
    """A gene response shared the predictors' depth and transform, unless that transform only closed a leak."""
    name = np.array([response], dtype=object)
    if not features["transform"]["applies_to_response"]:
        return Panel(name, name, 1, np.zeros(1), Transform())
    others = _predictors(features)
    return Panel(
        np.append(name, others.names), np.append(name, others.symbols), 1, np.append(0, others.share), others.transform
    )


def _batches(batches: dict) -> Batches:
    """The controls' number and their mean response were not kept."""
    return Batches(
        names=_text(batches["names"]),
        n_controls=np.zeros(len(batches["names"]), int),
        x_centre=np.asarray(batches["centre"]),
        x_offset=np.asarray(batches["x_offset"]),
        y_centre=np.full(1, np.nan),
        y_offset=np.asarray(batches["y_offset"])[:, None],
        y_uncertainty=np.zeros(1),
    )


def _from_format_1(entry: dict) -> Preprocessor:
    """The schema of a format-1 entry of `uns`. A part that is missing raises a `KeyError`."""
    params, labels, features = entry["params"], entry["labelling"], entry["features"]
    response, is_gene = str(params["response"]), bool(params["response_is_gene"])
    locations = {field.name: _optional_text(params, field.name) for field in fields(Locations)}
    genes = entry["response_features"] if is_gene and locations["obsm"] else features
    if not genes["uses_depth_key"]:
        locations["depth_key"] = None
    return Preprocessor(
        labelling=Labelling(
            str(labels["env_key"]),
            list(_text(labels["control"])),
            list(_text(labels["ignore"])),
            _optional_text(labels, "sep"),
            _optional_text(labels, "target_key"),
        ),
        locations=Locations(**locations),
        uses_raw=False,
        min_cells=int(params["min_cells"]),
        responses=[response],
        lookups=[response],
        kinds=np.array(["gene" if is_gene else "obs"], dtype=object),
        predictors=_predictors(features),
        response_genes=_response_gene(response, genes) if is_gene else None,
        latent_genes=np.arange(features["n_predictors"]),
        depth_summary=None,
        batches=_batches(entry["batches"]) if locations["batch_key"] else None,
        profile=None,
    )


def migrated_preprocessor(entry: dict) -> Preprocessor:
    """A format 2 entry may itself hold a model of format 1, and then has no profile."""
    if entry["format_version"] == 1:
        return _from_format_1(entry)
    return from_plain(Preprocessor, entry["schema"], "schema/")
