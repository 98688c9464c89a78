from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import chdtri

from sc_cirrl._head import check_level
from sc_cirrl._pipeline._comparing import require_labels, stored_labels
from sc_cirrl._pipeline._describing import splits
from sc_cirrl._store import Result, read_result
from sc_cirrl._utils._arrays import group_means
from sc_cirrl._utils._messages import listing
from sc_cirrl.get._tables import Responses, by_response


def _errors(result: Result, level: float, responses: list[int]) -> Iterator[pd.DataFrame]:
    model, labels = result.model, stored_labels(result)
    names = pd.Index(result.env.categories.astype(str), name="perturbation")
    own = (labels.carries @ model.preprocessor.targets_response(labels.target_names)).toarray()
    own = own[pd.Index(labels.names).get_indexer(names)]
    env, parts = model.training_env(names, result.control), splits(result, names, responses)
    for r, split in zip(responses, parts.T, strict=True):
        head, error = model.heads[r], result.predicted[:, r] - result.observed[:, r]
        is_scored = (result.env.codes >= 0) & ~np.isnan(error)
        codes, error = result.env.codes[is_scored], error[is_scored]
        sizes = np.bincount(codes, minlength=len(names))
        bias, mse, fourth = group_means(np.column_stack([error, error**2, (error**2) ** 2]), codes, len(names)).T
        # A scaled χ² with the degrees of freedom that the squares' spread implies, but no more than Gaussian errors'.
        with np.errstate(divide="ignore", invalid="ignore"):
            dof = np.fmin(2 * (sizes - 1) * mse**2 / np.maximum(fourth - mse**2, 0), sizes)
        dof = np.where(sizes > 1, dof, 1)
        low, high = (mse * dof / chdtri(dof, (1 + side * level) / 2) for side in (-1, 1))
        left_out = np.where((env >= 0) & head.is_trained[env], head.left_out_mse[env], np.nan)
        columns = {"n_cells": sizes, "split": split, "mse": mse, "mse_low": low, "mse_high": high, "bias": bias}
        yield pd.DataFrame(columns | {"left_out_mse": left_out, "targets_response": own[:, r]}, names)[sizes > 0]


def errors(adata: AnnData, *, response: Responses = None, key: str | None = None, level: float = 0.95) -> pd.DataFrame:
    """The error in each perturbation, for the cells that are present.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData, with the response.
    response
        The response or responses to show. By default all, which are then the outer index level if there are several.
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
        `"control"`, `"train"`, `"holdout"`, or `"unused"` for one that was too small, or that targets the response.
        After `predict`, a perturbation that was not held out is `"seen"` if other cells of it were trained on, and
        else `"unseen"`.
    `mse`, `mse_low`, `mse_high`
        The mean squared error and its interval. For training cells it is optimistic.
    `bias`
        The mean of predicted − observed.
    `left_out_mse`
        For a training perturbation or the controls, the MSE during the fit of a model that had not seen them.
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
    if np.isnan(result.observed[:, (positions := result.model.positions(response))]).all():
        names = listing(result.model.responses[r] for r in positions)
        raise ValueError(f"These cells have no value of {names}, so their errors are unknown.")
    require_labels(result)
    return by_response(result.model, response, partial(_errors, result, level))
