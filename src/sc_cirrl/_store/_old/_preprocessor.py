"""How a model of format 1 or 2 read its data. What they did not keep gets values under which no check fires."""

from collections.abc import Iterable
from dataclasses import fields

import numpy as np

from sc_cirrl._data._batches import Batches, Levels
from sc_cirrl._data._labels import Labelling
from sc_cirrl._data._normaliser import DepthSummary, Normaliser
from sc_cirrl._data._preprocessor import Locations, Preprocessor, Profile
from sc_cirrl._data._scales import COUNTS, LOG, UNKNOWN, Scale
from sc_cirrl._store._plain import from_plain, to_plain


def _text(values: Iterable) -> np.ndarray:
    return np.array([str(value) for value in values], dtype=object)


def _format_1_panel(features: dict, response: str | None = None) -> dict:
    """Every stored gene counted towards the depth. A response shared their transform, unless that closed a leak."""
    steps, names, symbols = features["transform"], list(features["names"]), list(features["symbols"])
    stored = LOG if steps["unlog"] else COUNTS if steps.get("expects_counts") else UNKNOWN
    output, target_sum, share = LOG if steps["log"] else stored, steps.get("target_sum"), [1 / len(names)] * len(names)
    if response is not None and not steps["applies_to_response"]:
        names, symbols, share, stored, output, target_sum = [], [], [], UNKNOWN, UNKNOWN, None
    if response is not None:
        names, symbols, share = [response, *names], [response, *symbols], [0, *share]
    transform = {"stored": to_plain(stored), "output": to_plain(output), "target_sum": target_sum}
    return {
        "names": names,
        "symbols": symbols,
        "n_read": features["n_predictors"] if response is None else 1,
        "share": np.array(share, float),
        "transform": transform | {"uses_depth_key": features["uses_depth_key"]},
        "total": None,
        "is_normalised": True,
    }


def _format_1_schema(entry: dict) -> dict:
    """As format 2 stored it. A file may drop a key whose value was `None`."""
    params, features = entry["params"], entry["features"]
    response, is_gene = str(params["response"]), bool(params["response_is_gene"])
    locations = {field.name: params.get(field.name) for field in fields(Locations)}
    genes = entry["response_features"] if is_gene and locations["obsm"] else features
    batches = None
    if locations["batch_key"]:
        batches = {
            "names": entry["batches"]["names"],
            "n_controls": np.zeros(len(entry["batches"]["names"]), int),
            "x_centre": entry["batches"]["centre"],
            "x_offset": entry["batches"]["x_offset"],
            "y_centre": np.full(1, np.nan),
            "y_offset": np.asarray(entry["batches"]["y_offset"])[:, None],
            "y_uncertainty": np.zeros(1),
        }
    return {
        "labelling": {"sep": None, "target_key": None} | entry["labelling"],
        "locations": locations | ({} if genes["uses_depth_key"] else {"depth_key": None}),
        "uses_raw": False,
        "min_cells": params["min_cells"],
        "responses": [response],
        "lookups": [response],
        "kinds": ["gene" if is_gene else "obs"],
        "predictors": _format_1_panel(features),
        "response_genes": _format_1_panel(genes, response) if is_gene else None,
        "latent_genes": np.arange(features["n_predictors"]),
        "depth_summary": None,
        "batches": batches,
        "profile": None,
    }


def _normaliser(panel: dict, *, are_responses: bool) -> Normaliser:
    transform, n_read = panel["transform"], int(panel["n_read"])
    return Normaliser(
        names=_text(panel["names"]),
        symbols=_text(panel["symbols"]),
        columns=np.arange(len(panel["names"])),
        n_read=n_read,
        stored=from_plain(Scale, transform["stored"]),
        output=from_plain(Scale, transform["output"]),
        target_depth=None if transform["target_sum"] is None else np.full(n_read, float(transform["target_sum"])),
        share=panel["share"],
        uses_depth_key=bool(transform["uses_depth_key"]),
        leaves_own_out=are_responses,
        total=None if panel["total"] is None else float(panel["total"]),
        is_normalised=bool(panel["is_normalised"]),
    )


def _profile(profile: dict | None, n_genes: int, n_responses: int) -> Profile:
    if profile is None:
        return Profile(
            linear_mean=np.ones(n_genes),
            share_detected=np.zeros(n_genes),
            share_negative=np.full(n_genes, 0.1),
            total_range=np.array([0, np.inf]),
            fingerprints=np.empty(0, np.int64),
            response_range=np.array([[-np.inf], [np.inf]]).repeat(n_responses, axis=1),
            response_detected=np.zeros(n_responses),
        )
    genes, responses = profile["unlevelled"]["genes"], profile["unlevelled"]["responses"]
    return Profile(
        **{name: genes[name] for name in ("linear_mean", "share_detected", "share_negative")},
        **{name: profile["unlevelled"][name] for name in ("total_range", "fingerprints")},
        response_range=responses["mean"] + np.array([[-3], [3]]) * np.sqrt(responses["variance"]),
        response_detected=responses["share_detected"],
    )


def _batches(batches: dict, profile: dict | None) -> Batches:
    x_variance, y_variance = np.full(len(batches["x_centre"]), np.inf), np.zeros(len(batches["y_centre"]))
    squared_correlation = 1.0
    if profile is not None:
        x_variance, y_variance = (profile["unlevelled"][part]["variance"] for part in ("genes", "responses"))
        x_variance = np.maximum(x_variance, max(0.2 * np.median(x_variance), 1e-12))
        loadings = profile["factors"]["loadings"] / np.sqrt(x_variance)[:, None]
        squared_correlation = (((loadings.T @ loadings) ** 2).sum() + len(loadings)) / len(loadings) ** 2
    y, uncertainty = batches["y_offset"], batches["y_uncertainty"]
    return Batches(
        names=_text(batches["names"]),
        n_controls=batches["n_controls"],
        levels=Levels(batches["x_offset"], np.nan_to_num(y), np.isnan(y) * uncertainty),
        x_centre=batches["x_centre"],
        x_variance=x_variance,
        y_centre=batches["y_centre"],
        y_variance=y_variance,
        y_uncertainty=uncertainty,
        chance_distance=float(1.3 + 5 * np.sqrt(2 * squared_correlation)),
    )


def migrated_preprocessor(entry: dict) -> Preprocessor:
    """A format 2 entry may itself hold a model of format 1, and then has no profile."""
    schema = _format_1_schema(entry) if entry["format_version"] == 1 else entry["schema"]
    predictors, kinds = _normaliser(schema["predictors"], are_responses=False), _text(schema["kinds"])
    genes = schema["response_genes"] and _normaliser(schema["response_genes"], are_responses=True)
    aliases = _text(schema["responses"]) + "\t" + _text([name.partition(":")[2] for name in _text(schema["lookups"])])
    if genes is not None:
        aliases[kinds == "gene"] += ("\t" + genes.names + "\t" + genes.symbols)[: genes.n_read]
    batch_key, summary = schema["locations"]["batch_key"], schema["depth_summary"]
    is_divided = predictors.target_depth is not None or predictors.is_normalised
    return Preprocessor(
        labelling=from_plain(Labelling, schema["labelling"]),
        locations=from_plain(Locations, schema["locations"] | {"batch_key": batch_key and [batch_key]}),
        uses_raw=bool(schema["uses_raw"]),
        min_cells=int(schema["min_cells"]),
        has_many_guides=False,
        responses=list(_text(schema["responses"])),
        lookups=list(_text(schema["lookups"])),
        kinds=kinds,
        predictors=predictors,
        response_genes=genes,
        gene_aliases=(predictors.names + "\t" + predictors.symbols)[: predictors.n_read],
        response_aliases=aliases,
        latent_genes=schema["latent_genes"],
        depth_summary=summary and from_plain(DepthSummary, summary),
        drops_empty_cells=schema["profile"] is not None,
        may_thin=is_divided and entry["params"].get("transform") != "none",
        batches=schema["batches"] and _batches(schema["batches"], schema["profile"]),
        profile=_profile(schema["profile"], predictors.n_read, len(kinds)),
    )
