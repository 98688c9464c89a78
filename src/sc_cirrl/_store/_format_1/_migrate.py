"""From a stored model of format 1 to a `Model` that predicts the same."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sc_cirrl._data import Labelling
from sc_cirrl._head import Calibration, Heads, Sums
from sc_cirrl._latents import ENCODERS
from sc_cirrl._store._format_1._ensemble import CONSTANTS, EnsembleEncoder
from sc_cirrl._store._format_1._schema import schema_from_format_1
from sc_cirrl._store._model import Loadings, Model
from sc_cirrl._store._plain import from_plain
from sc_cirrl._utils._cells import Folds

_MAX_LEFT_OUT_FITS = 256


@dataclass(frozen=True)
class _Head:
    """Each environment's sums of products of (1, latents, response), as fitted and as cross-fitted."""

    sums: np.ndarray
    cross_fitted: np.ndarray
    group: np.ndarray
    env_weights: str
    shrinkage: float


def _with_no_score(sums: np.ndarray) -> Sums:
    of_response = np.insert(sums[:, -1], -1, 0, axis=1)
    return Sums(sums[None, :, :-1, :-1], np.zeros(1, int), np.stack([0 * of_response, of_response], axis=1)[None])


def _heads(head: _Head, gamma: float) -> Heads:
    """Format 1 left out one group of targets at a time, and held the head to its first latent at every γ."""
    fold = np.append(-1, np.unique(head.group[1:], return_inverse=True)[1] % _MAX_LEFT_OUT_FITS)
    return Heads(
        sums=_with_no_score(head.cross_fitted),
        fitted_sums=_with_no_score(head.sums),
        folds=Folds(fold == np.arange(fold.max() + 1)[:, None], fold, head.group),
        env_weights=head.env_weights,
        is_own=np.zeros((1, len(fold)), bool),
        min_cells=0,
        uses_score=np.array([False]),
        is_cautious=np.array([False]),
        gamma=np.array([gamma]),
        shrinkage=head.shrinkage,
        anchor=0,
    )


def _encoder(entry: dict[str, Any]) -> Any:
    recipe, weights, params = entry["recipe"], entry["weights"], entry["params"]
    if recipe == "recovered":
        return from_plain(ENCODERS[recipe], weights | {"kink_rounding": 0.06}, "weights/")
    is_ensemble = recipe == "ensemble"
    layers = [f"{kind}{i}" for i in range(1 + (params["depth"] or 1 + is_ensemble)) for kind in ("weight", "bias")]
    for name in {*layers, *["skip"] * bool(is_ensemble or params["skip"])}.difference(weights["layers"]):
        raise KeyError(f"weights/layers/{name}")
    return from_plain(EnsembleEncoder if is_ensemble else ENCODERS[recipe], weights | CONSTANTS, "weights/")


def model_from_format_1(entry: dict[str, Any]) -> Model:
    cells, loadings, environments = entry["calibration"], entry["loadings"], entry["environments"]
    return Model(
        params=dict(entry["params"]),
        schema=schema_from_format_1(entry),
        environments=environments.drop(columns="targets_response"),
        own_pairs=np.argwhere(environments[["targets_response"]].to_numpy()),
        recipe=entry["recipe"],
        weights=_encoder(entry),
        history=entry["history"],
        elbow=entry["elbow"],
        predictor=None,
        predictor_history=None,
        regression=_heads(from_plain(_Head, entry["head"], "head/"), entry["gamma"]),
        calibration=Calibration(cells[:, 0].astype(int), cells[:, 1:-1], np.zeros((len(cells), 1)), cells[:, -1:]),
        gene_model=None,
        loadings=Loadings(loadings, np.zeros((len(loadings), 1)), np.ones(len(loadings))),
        labelling=from_plain(Labelling, entry["labelling"], "labelling/"),
        locations={},
        gene_means=None,
        added_risk=np.zeros(1),
        applied=bool(entry["applied"]),
        adapted=bool(entry["adapted"]),
    )
