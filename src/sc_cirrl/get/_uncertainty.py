from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._head import check_level, conformal_bound, environment_sums
from sc_cirrl._pipeline._comparing import require_labels
from sc_cirrl._pipeline._describing import splits
from sc_cirrl._store import Result, find, read_model, read_result
from sc_cirrl.get._tables import Responses, added_risk, by_response


def _intervals(result: Result, cells: pd.Index, level: float, response: int) -> pd.DataFrame:
    model, predicted = result.model, result.predicted[:, response]
    assert model.calibration is not None
    head, added = model.heads[response], result.added_variance[:, response]
    fitted = result.latents @ head.coef[:-1] + result.score[:, response] * head.coef[-1] + head.intercept
    lower, upper = predicted + model.calibration.margins(head, response, fitted, added, level).T
    return pd.DataFrame({"pred": predicted, "lower": lower, "upper": upper}, cells)


def _shifts(result: Result, env: pd.Categorical, response: int) -> pd.DataFrame:
    labels, score = pd.Index(env.categories.astype(str), name="perturbation"), result.left_out_score[:, [response]]
    (sums,) = environment_sums(result.latents, score, np.zeros_like(score), env.codes, len(labels))
    covering = result.model.heads[response].covering_gamma(sums[:, :-1, :-1])
    columns = {"n_cells": sums[:, 0, 0].astype(int), "split": splits(result, labels, response)}
    return pd.DataFrame(columns | {"covering_gamma": covering}, labels)


def risk_bound(adata: AnnData, *, level: float = 0.9, response: str | None = None, key: str | None = None) -> float:
    """The MSE that a new perturbation stays under, with chance `level`.

    It is a conformal quantile of the training targets' left-out errors, and holds for perturbations like those and of
    similar size. After `predict` it is raised by as much as the new screen's differences should cost, or as its
    measured controls show. It does not change when the AnnData is subset.

    Parameters
    ----------
    adata
        An AnnData with a model.
    level
        The share of new perturbations to cover.
    response
        The response, if there are several. :func:`~sc_cirrl.get.responses` has the bounds of all.
    key
        The model, if there are several.

    Returns
    -------
    The bound. It is infinite if there are too few training targets: 0.9 takes 9.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.scm()
    >>> sc_cirrl.tl.fit(adata, env_key="env", response="y", holdout="test")
    >>> sc_cirrl.get.risk_bound(adata, level=0.9)
    inf
    """
    check_level(level)
    model = read_model(adata, key)
    position = model.position(response)
    return conformal_bound(model.heads[position].target_mse, level) + float(
        np.broadcast_to(added_risk(adata, key), len(model.heads))[position]
    )


def intervals(
    adata: AnnData, *, level: float = 0.9, response: Responses = None, key: str | None = None
) -> pd.DataFrame:
    """A prediction interval for each cell, calibrated on left-out perturbations.

    Coverage holds on average over perturbations like the training ones, not within each.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    level
        The share of cells to cover.
    response
        The response or responses to show. By default all, which are then the outer index level if there are several.
    key
        The model, if there are several.

    Returns
    -------
    A row per cell: `pred`, `lower` and `upper`.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.scm()
    >>> sc_cirrl.tl.fit(adata, env_key="env", response="y", holdout="test")
    >>> sc_cirrl.get.intervals(adata).columns.tolist()
    ['pred', 'lower', 'upper']
    """
    check_level(level)
    result = read_result(adata, key)
    return by_response(result.model, response, partial(_intervals, result, find(adata, key)[0].obs_names, level))


def shifts(adata: AnnData, *, response: Responses = None, key: str | None = None) -> pd.DataFrame:
    """How far each perturbation lies outside the training shifts. The response is not used.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    response
        The response or responses to show. By default all, which are then the outer index level if there are several.
    key
        The model, if there are several.

    Returns
    -------
    A row per perturbation: `n_cells`, `split` and `covering_gamma`, the least γ whose set of shifts holds its latents
    and score. 0 looks like the controls, and 1 like the training cells on average. A perturbation that acts on the
    response directly can have a small value and a large error.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.scm(eta=10)
    >>> sc_cirrl.tl.fit(adata, env_key="env", response="y", holdout="test")
    >>> sc_cirrl.get.shifts(adata)["covering_gamma"].idxmax()
    'test'
    """
    result = read_result(adata, key)
    require_labels(result)
    return by_response(result.model, response, partial(_shifts, result, result.env.remove_unused_categories()))
