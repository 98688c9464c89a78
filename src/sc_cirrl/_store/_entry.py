"""A model as the dict in `uns`, and back."""

from dataclasses import replace
from typing import Any

import numpy as np

from sc_cirrl._latents import ENCODERS
from sc_cirrl._store._format_1 import EnsembleEncoder, model_from_format_1
from sc_cirrl._store._model import Model
from sc_cirrl._store._plain import check_contents, from_plain, list_contents, to_plain

FORMAT_VERSION = 2
_ENCODERS = {**ENCODERS, "ensemble": EnsembleEncoder}
_HALLMARKS = {"format_version", "recipe", "weights", "elbow", "environments", "loadings"}


def is_model(entry: Any) -> bool:
    """A damaged model counts too, so that it is refused by what it lacks."""
    return isinstance(entry, dict) and len(_HALLMARKS & entry.keys()) > len(_HALLMARKS) / 2


def _figures(model: Model) -> dict[str, Any]:
    """What users may read of the heads: plain numbers for one response, and a row each for several."""
    if model.regression is None:
        return {}
    heads = [model.heads[r] for r in range(len(model.responses))]
    risk, holds = zip(*(head.worst_case() for head in heads), strict=True)
    figures = dict(zip(("coef", "score_coef", "intercept"), model.linear, strict=True)) | {
        "gamma": model.heads.gamma,
        "max_gamma": np.array([model.heads.explicit(r, 1).problem.max_gamma for r in range(len(heads))]),
        "worst_case_risk": np.array(risk),
        "worst_case_holds": np.array(holds),
    }
    if len(heads) > 1:
        return figures
    return {name: values[0] if values.ndim > 1 else values.item() for name, values in figures.items()}


def to_entry(model: Model) -> dict[str, Any]:
    entry = to_plain(model) | _figures(model) | {"responses": to_plain(model.responses)}
    return entry | {"format_version": FORMAT_VERSION, "contents": list_contents(entry)}


def from_entry(entry: dict[str, Any], key: str) -> Model:
    """Check a stored model of any format, and bring it to the present one."""
    if (version := entry.get("format_version", 0)) > FORMAT_VERSION:
        raise ValueError(f"The model {key!r} has format {version}, from a newer sc_cirrl. Upgrade to read it.")
    try:
        if entry["format_version"] == 1:
            return model_from_format_1(entry)
        check_contents(entry, entry["contents"])
        return replace(
            from_plain(Model, entry), weights=from_plain(_ENCODERS[entry["recipe"]], entry["weights"], "weights/")
        )
    except (KeyError, ValueError) as error:
        fault = f"it lacks `{error.args[0]}`" if isinstance(error, KeyError) else error
        raise ValueError(f"The model {key!r} is damaged: {fault}. Read it from its file again, or refit.") from error
