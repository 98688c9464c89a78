from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._head import check_level, conformal_bound, environment_sums
from sc_cirrl._pipeline._adapting import far_variance
from sc_cirrl._pipeline._comparing import require_labels
from sc_cirrl._pipeline._describing import splits
from sc_cirrl._store import Result, find, has_cells, read_model, read_result
from sc_cirrl.get._tables import Responses, by_response


def added_risks(adata: Any, key: str | None, level: float) -> tuple[np.ndarray | float, np.ndarray | float]:
    """What the cells beside a model add to each response's bound, as a screen and in the farthest perturbations."""
    if not has_cells(adata, key):
        return 0.0, 0.0
    result = read_result(adata, key)
    result.model.positions(None)
    labels, far = far_variance(result)
    is_new = result.reading.is_new | (result.model.training_env(labels.names[1:]) < 0)
    far = far[1:][is_new & (labels.sizes()[1:] > 0)]
    return result.added_risk, np.quantile(far, level, axis=0, method="higher") if len(far) else 0.0


def _intervals(result: Result, cells: pd.Index, level: float, responses: list[int]) -> Iterator[pd.DataFrame]:
    model, (labels, far) = result.model, far_variance(result)
    assert model.calibration is not None
    for r in responses:
        head, predicted = model.heads[r], result.predicted[:, r].copy()
        added = result.added_variance[:, r] + np.append(far[:, r], 0)[labels.codes]
        fitted = (
            result.latents @ head.coef[:-1].astype(np.float32) + result.score[:, r] * head.coef[-1] + head.intercept
        )
        lower, upper = predicted + model.calibration.margins(head, r, fitted, added, level).T
        yield pd.DataFrame({"pred": predicted, "lower": lower, "upper": upper}, cells)


def _shifts(result: Result, responses: list[int]) -> Iterator[pd.DataFrame]:
    env, score, (labels, far) = result.env.remove_unused_categories(), result.left_out_score, far_variance(result)
    names, score = pd.Index(env.categories.astype(str), name="perturbation"), score[:, responses]
    is_unlike = names.isin(labels.names[far.any(axis=1)])
    all_sums = environment_sums(result.latents, score, np.zeros_like(score), env.codes, len(names))
    for r, sums, split in zip(responses, all_sums, splits(result, names, responses).T, strict=True):
        covering = result.model.heads[r].covering_gamma(sums[:, :-1, :-1])
        columns = {"n_cells": sums[:, 0, 0].astype(int), "split": split}
        yield pd.DataFrame(columns | {"covering_gamma": covering, "unlike_training": is_unlike}, names)


def risk_bound(adata: AnnData, *, level: float = 0.9, response: str | None = None, key: str | None = None) -> float:
    """The MSE that a new perturbation stays under, with chance `level`.

    It is a conformal quantile of the training targets' left-out errors, and holds for perturbations like those and of
    similar size. After `predict` it is raised by as much as the new screen's differences should cost, or as its
    measured controls show. It is raised again if more than `1 - level` of the new or held-out perturbations beside the
    model are unlike anything in training.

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
    added = np.broadcast_to(np.add(*added_risks(adata, key, level)), len(model.heads))[position]
    return conformal_bound(model.heads[position].target_mse, level) + float(added)


def intervals(
    adata: AnnData, *, level: float = 0.9, response: Responses = None, key: str | None = None
) -> pd.DataFrame:
    """A prediction interval for each cell, calibrated on left-out perturbations.

    Coverage holds on average over perturbations like the training ones, not within each. The intervals are wider in
    a perturbation or a screen that is unlike those.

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
    response directly can have a small value and a large error. `unlike_training` is as in
    :func:`~sc_cirrl.tl.effects`.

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
    return by_response(result.model, response, partial(_shifts, result))
