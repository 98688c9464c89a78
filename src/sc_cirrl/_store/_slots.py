"""What is in `uns`, `obs` and `obsm`, and its version."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._data._batches import Batches
from sc_cirrl._data._features import Features
from sc_cirrl._data._labels import Labelling
from sc_cirrl._data._screen import as_list, column, modalities
from sc_cirrl._head._head import Head
from sc_cirrl._latents._recovery._recover import RecoveredEncoder
from sc_cirrl._predictor._ensemble import EnsembleEncoder
from sc_cirrl._utils._messages import listing
from sc_cirrl._utils._network import NetworkEncoder
from sc_cirrl._utils._types import Encoder

FORMAT_VERSION = 1
DEFAULT_KEY = "cirrl"
_ENCODERS = {"paper": NetworkEncoder, "recovered": RecoveredEncoder, "ensemble": EnsembleEncoder}


@dataclass(frozen=True)
class Model:
    """`adata.uns[key]`, field for field. The manual's page on storage describes each."""

    params: dict
    recipe: str
    weights: Encoder
    history: pd.DataFrame
    elbow: pd.DataFrame
    gamma: float
    coef: np.ndarray
    intercept: float
    head: Head
    environments: pd.DataFrame
    #: Cross-fitted (environment, latents, response) of a sample of perturbed training cells.
    calibration: np.ndarray
    loadings: np.ndarray
    labelling: Labelling
    features: Features
    response_features: Features | None
    batches: Batches | None
    #: Whether the cells beside it came from `predict` or `adapt`, not from the fit.
    applied: bool = False
    adapted: bool = False

    @property
    def response(self) -> str:
        return self.params["response"]

    @property
    def trained(self) -> pd.Index:
        """The labels of the head's environments, the controls first."""
        table = self.environments
        return pd.Index(table["label"][table["split"].isin(["control", "train"])].astype(str), name="perturbation")

    def at_gamma(self, gamma: float | str) -> "Model":
        value = self.head.choose_gamma() if isinstance(gamma, str) else float(gamma)
        coef, intercept = self.head.solve(value)
        return replace(self, gamma=value, coef=coef, intercept=intercept, params=self.params | {"gamma": gamma})


@dataclass(frozen=True)
class Result:
    """A model, and what it says of the cells of one screen."""

    model: Model
    latents: np.ndarray
    predicted: np.ndarray
    observed: np.ndarray
    env: pd.Categorical


def _plain(value: Any) -> Any:
    """Reduce a value to what h5ad and zarr both keep, under every supported version of anndata and pandas."""
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, pd.DataFrame):
        text = [name for name in value if not pd.api.types.is_numeric_dtype(value[name])]
        return value.assign(**{name: _categorical(value[name]) for name in text})
    return np.array(value, dtype=object) if isinstance(value, list) else value


def _categorical(labels: Any) -> pd.Categorical:
    values = pd.Categorical(labels)
    return values.rename_categories(values.categories.astype(object))


def _typed(kind: Any, value: Any) -> Any:
    """The inverse of `_plain`, also after a round trip through a file."""
    if value is None:
        return None
    if isinstance(kind, UnionType):
        return _typed(get_args(kind)[0], value)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: _typed(hint, value.get(name)) for name, hint in get_type_hints(kind).items()})
    if get_origin(kind) is list:
        return [str(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "TU":
        return value.astype(object)
    return kind(value) if kind in (int, float, bool, str, dict) else value


def model_keys(data: Any) -> list[str]:
    """The keys of every model in an AnnData or in a MuData's modalities."""
    entries = [entry for adata in modalities(data).values() for entry in adata.uns.items()]
    return [
        key for key, value in entries if isinstance(value, dict) and {"format_version", "coef", "recipe"} <= set(value)
    ]


def find(data: Any, key: str | None) -> tuple[AnnData, str]:
    """The AnnData that holds the model `key`; with no key, the default model or the only one."""
    keys = model_keys(data)
    if not keys:
        raise KeyError("There is no model here. Run `sc_cirrl.tl.fit` or `sc_cirrl.tl.predict` first.")
    key = key or (keys[0] if len(keys) == 1 else DEFAULT_KEY)
    if key not in keys:
        raise KeyError(f"Choose a model with `key=`: {listing(keys)}.")
    return next(adata for adata in modalities(data).values() if key in model_keys(adata)), key


def find_all(data: Any, keys: str | Sequence[str] | None) -> list[tuple[AnnData, str]]:
    """The models named, or with no name every model."""
    return [find(data, key) for key in as_list(keys) or model_keys(data)] or [find(data, None)]


def result_keys(key_added: str | None, responses: list[str]) -> list[str]:
    key = DEFAULT_KEY if key_added is None else key_added
    return [key] if len(responses) == 1 else [f"{key}_{str(name).replace('/', '_')}" for name in responses]


def read_model(data: Any, key: str | None) -> Model:
    adata, key = find(data, key)
    stored = adata.uns[key]
    if stored["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"The model {key!r} has format {stored['format_version']}, from a newer sc_cirrl. Upgrade to read it."
        )
    return replace(_typed(Model, stored), weights=_typed(_ENCODERS[stored["recipe"]], stored["weights"]))


def read_result(data: Any, key: str | None) -> Result:
    adata, key = find(data, key)
    names = [f"{key}_{suffix}" for suffix in ("pred", "observed", "env")]
    if f"X_{key}" not in adata.obsm or not set(names) <= set(adata.obs.columns):
        raise KeyError(f"These cells have no predictions from the model {key!r}. Run `sc_cirrl.tl.predict` on them.")
    predicted, observed, env = (column(adata.obs, name) for name in names)
    latents = np.asarray(adata.obsm[f"X_{key}"])
    return Result(
        read_model(adata, key), latents, predicted.to_numpy(float), observed.to_numpy(float), pd.Categorical(env)
    )


def model_entry(model: Model) -> dict[str, Any]:
    """The dict for `uns`: the model, and a few figures derived from it for users to read."""
    return _plain(model) | {
        "format_version": FORMAT_VERSION,
        "max_gamma": model.head.problem.max_gamma,
        "worst_case_risk": model.head.worst_case_risk(model.gamma),
        "worst_case_holds": model.head.worst_case_holds,
    }


def check_writable(adata: AnnData, keys: list[str]) -> None:
    """Refuse, before any work, what `write` could not do or should not overwrite."""
    if adata.isbacked and adata.is_view:
        raise ValueError("A view of a backed AnnData cannot be written to. Use the whole of it, or `.to_memory()`.")
    if len(set(keys)) < len(keys) or any(not key or "/" in key for key in keys):
        raise ValueError(f"Keys must be distinct, not empty and without '/', unlike {listing(keys)}.")
    if taken := [key for key in keys if key in adata.uns and key not in model_keys(adata)]:
        raise ValueError(f"`uns` already has {listing(taken)}, and it is not a model. Choose another `key_added`.")


def write(adata: AnnData, results: dict[str, Result]) -> None:
    """Replace every slot of these keys. Assigning `uns` first turns a view into a copy, which spares its parent."""
    adata.uns = dict(adata.uns) | {key: model_entry(result.model) for key, result in results.items()}
    if not isinstance(adata.obs, pd.DataFrame):
        adata.obs = adata.obs.to_memory()
    for key, result in results.items():
        adata.obsm[f"X_{key}"] = result.latents
        adata.obs[f"{key}_pred"] = result.predicted
        adata.obs[f"{key}_observed"] = result.observed
        adata.obs[f"{key}_env"] = _categorical(result.env)
