from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._head import Sums, check_level, conformal_bound, covering_gamma
from sc_cirrl._store import Result, find, read_model, read_result
from sc_cirrl.get._tables import Responses, by_response, describe, require_labels


def _intervals(result: Result, cells: pd.Index, level: float, response: int) -> pd.DataFrame:
    model, predicted = result.model, result.predicted[:, response]
    assert model.calibration is not None
    fitted, added = predicted - result.offset[:, response], result.added_variance[:, response]
    lower, upper = predicted + model.calibration.margins(model.heads[response], response, fitted, added, level).T
    return pd.DataFrame({"pred": predicted, "lower": lower, "upper": upper}, cells)


def _shifts(result: Result, labels: pd.Index, sums: Sums, response: int) -> pd.DataFrame:
    own_sums = sums[response][:, :-1, :-1]
    table = describe(result.model, labels, response)[["split"]]
    table.insert(0, "n_cells", own_sums[:, 0, 0].astype(int))
    return table.assign(covering_gamma=covering_gamma(result.model.heads[response], own_sums))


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
    return conformal_bound(model.heads[position].target_mse, level) + float(model.added_risk[position])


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
    env = result.env.remove_unused_categories()
    labels = pd.Index(env.categories.astype(str), name="perturbation")
    sums = Sums.of(result.latents, result.left_out_score, np.zeros_like(result.score), env.codes, len(labels))
    return by_response(result.model, response, partial(_shifts, result, labels, sums))
