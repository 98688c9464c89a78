from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from sc_cirrl._data._screen import Screen, copy_of
from sc_cirrl._effects._adaptation import Adapter
from sc_cirrl._pipeline._predicting import apply_model, models_for
from sc_cirrl._store._slots import Result, write


def _labelled_mask(screen: Screen, labelled: str | ArrayLike | None) -> np.ndarray:
    n_cells = screen.adata.n_obs
    if labelled is None:
        return np.zeros(n_cells, bool)
    values = screen.obs(labelled, "labelled") if isinstance(labelled, str) else pd.Series(labelled)
    if not pd.api.types.is_bool_dtype(values) or len(values) != n_cells:
        raise ValueError(
            f"`labelled` must be one boolean for each of {n_cells:,} cells, not {len(values):,} of {values.dtype}."
        )
    return values.to_numpy(bool, na_value=False)


def _adapted(result: Result, labelled: np.ndarray) -> Result:
    model, env = result.model, result.env.codes.astype(np.intp)
    if n_missing := np.isnan(result.observed[labelled]).sum():
        raise ValueError(f"{n_missing:,} cells are marked as labelled but have no value of {model.response!r}.")
    if not (assigned := env >= 0).any():
        raise ValueError(f"No cell has a perturbation in {model.labelling.env_key!r}, so there is nothing to adapt to.")
    residuals = np.where(labelled, result.observed - result.predicted, np.nan)
    predicted = result.predicted.copy()
    adapter = Adapter.fit(model.head, model.gamma)
    predicted[assigned] += adapter.corrections(result.latents[assigned], env[assigned], residuals[assigned])
    observed = np.where(labelled, np.nan, result.observed)
    return replace(result, model=replace(model, adapted=True), predicted=predicted, observed=observed)


def adapt(
    adata: AnnData,
    reference: AnnData,
    *,
    env_key: str,
    labelled: str | ArrayLike | None = None,
    key: str | None = None,
    modality: str | None = None,
    client: Any = None,
    copy: bool = False,
    **locations: Any,
) -> AnnData | None:
    """Predict new cells, then correct the predictions for each perturbation.

    With no labels, the correction follows from where the perturbation's cells lie on average. With a few measured
    responses, it also fits a shrunken offset and slopes. Unassigned cells get the plain prediction.

    Parameters
    ----------
    adata
        The new cells.
    reference
        The AnnData that was fitted, or its model.
    env_key
        The column of `obs` that names each new cell's perturbation.
    labelled
        A boolean column of `obs`, or array, marking the cells whose response may be used. No other is.
    key, modality, client, copy, **locations
        As in :func:`~sc_cirrl.tl.predict`.

    Returns
    -------
    The copy if `copy=True`, else `None`. It writes the same slots as :func:`~sc_cirrl.tl.fit`.
    `obs["cirrl_observed"]` is NaN in the labelled cells, so that they do not flatter the errors.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.scm()
    >>> train, new = adata[adata.obs["split"] == "train"].copy(), adata[adata.obs["split"] == "test"].copy()
    >>> sc_cirrl.tl.fit(train, env_key="env", response="y")
    >>> first_ten = new.obs.groupby("env", observed=True).cumcount() < 10
    >>> sc_cirrl.tl.adapt(new, train, env_key="env", labelled=first_ten)
    >>> int(sc_cirrl.get.errors(new).loc["test", "n_cells"])
    1990
    """
    adata = copy_of(adata) if copy else adata
    screen, models = models_for(adata, reference, key, modality)
    mask, locations = _labelled_mask(screen, labelled), locations | {"env_key": env_key}
    write(
        screen.adata,
        {name: _adapted(apply_model(screen, model, locations, client), mask) for name, model in models.items()},
    )
    return adata if copy else None
