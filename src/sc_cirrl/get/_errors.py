import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import chdtri

from sc_cirrl._head._calibration import check_level
from sc_cirrl._store._slots import Model, Result, read_result


def scored_cells(result: Result) -> pd.Series:
    """Predicted − observed, indexed by perturbation, for the cells that have both a label and a response."""
    model = result.model
    if np.isnan(result.observed).all():
        raise ValueError(f"These cells have no value of {model.response!r}, so their errors are unknown.")
    if not (scored := (result.env.codes >= 0) & ~np.isnan(result.observed)).any():
        raise ValueError(f"These cells have no labels in {model.labelling.env_key!r}. Pass `env_key=` to `predict`.")
    return pd.Series((result.predicted - result.observed)[scored], pd.CategoricalIndex(result.env[scored]))


def describe(model: Model, labels: pd.Index) -> pd.DataFrame:
    """The `split` of each label, and whether it targets the response. Labels that the fit never met are held out."""
    known = model.environments.astype({"label": str, "split": str}).set_index("label")
    split = known["split"].reindex(labels, fill_value="holdout")
    if model.applied:
        split = split.mask(split == "unused", "holdout").mask(labels == model.labelling.control_name, "control")
    is_named = [model.response in model.labelling.split(label) for label in labels]
    is_own = known["targets_response"].reindex(labels, fill_value=False) | np.array(is_named, bool)
    return pd.DataFrame({"split": split, "targets_response": is_own})


def errors(adata: AnnData, *, key: str | None = None, level: float = 0.95) -> pd.DataFrame:
    """The error in each perturbation, for the cells that are present.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData, with the response.
    key
        The model, if there are several.
    level
        The confidence of the interval.

    Returns
    -------
    A row per perturbation, and one for the controls:

    `n_cells`
        Cells with a response.
    `split`
        `"control"`, `"train"`, `"holdout"`, or `"unused"` for one that was too small or targets the response.
    `mse`, `mse_low`, `mse_high`
        The mean squared error and its interval. For training cells it is optimistic.
    `bias`
        The mean of predicted − observed.
    `left_out_mse`
        For a training perturbation, its MSE during the fit when the model had not seen it.
    `targets_response`
        Whether the perturbation targets the response's own gene.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.scm()
    >>> sc_cirrl.tl.fit(adata, env_key="env", response="y", holdout="test")
    >>> sc_cirrl.get.errors(adata)["split"].tolist()
    ['control', 'train', 'train', 'train', 'train', 'holdout']
    """
    check_level(level)
    result = read_result(adata, key)
    model, error = result.model, scored_cells(result)
    squares = (error**2).groupby(level=0, observed=True)
    table = pd.DataFrame({"n_cells": squares.size(), "mse": squares.mean()})
    # A scaled χ² with as many degrees of freedom as the squares' spread implies, and no more than Gaussian errors have.
    dof = np.fmin(2 * table["n_cells"] * table["mse"] ** 2 / squares.var(), table["n_cells"])
    table["mse_low"], table["mse_high"] = (table["mse"] * dof / chdtri(dof, (1 + side * level) / 2) for side in (-1, 1))
    table["bias"] = error.groupby(level=0, observed=True).mean()
    table.index = table.index.astype(str).rename("perturbation")
    table["left_out_mse"] = pd.Series(model.head.left_out(model.gamma)[0], model.trained)
    about = describe(model, table.index)
    table.insert(1, "split", about["split"])
    return table.assign(targets_response=about["targets_response"])
