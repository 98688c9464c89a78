import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._head._calibration import check_level, conformal_bound, covering_gamma, interval_offsets
from sc_cirrl._store._slots import find, read_model, read_result
from sc_cirrl._utils._groups import group_moments
from sc_cirrl.get._errors import describe


def risk_bound(adata: AnnData, *, level: float = 0.9, key: str | None = None) -> float:
    """The MSE that a new perturbation stays under, with chance `level`.

    It is a conformal quantile of the training perturbations' left-out errors. It holds for perturbations like those,
    of similar size and from the same screen, and does not change when the AnnData is subset.

    Parameters
    ----------
    adata
        An AnnData with a model.
    level
        The share of new perturbations to cover.
    key
        The model, if there are several.

    Returns
    -------
    The bound. It is infinite if there are too few training perturbations: 0.9 takes 9.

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
    return conformal_bound(model.head.left_out_mse(model.gamma), level)


def intervals(adata: AnnData, *, level: float = 0.9, key: str | None = None) -> pd.DataFrame:
    """A prediction interval for each cell, calibrated on left-out perturbations.

    Coverage holds on average over perturbations like the training ones, not within each.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    level
        The share of cells to cover.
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
    model = result.model
    fitted = result.latents @ model.coef + model.intercept
    lower, upper = result.predicted + interval_offsets(model.head, model.gamma, model.calibration, fitted, level).T
    return pd.DataFrame({"pred": result.predicted, "lower": lower, "upper": upper}, find(adata, key)[0].obs_names)


def shifts(adata: AnnData, *, key: str | None = None) -> pd.DataFrame:
    """How far each perturbation lies outside the training shifts. The response is not used.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    key
        The model, if there are several.

    Returns
    -------
    A row per perturbation: `n_cells`, `split` and `covering_gamma`, the least γ whose set of shifts holds its latents.
    0 looks like the controls, and 1 like the training cells on average. A perturbation that acts on the response
    directly can have a small value and a large error.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.scm(eta=10)
    >>> sc_cirrl.tl.fit(adata, env_key="env", response="y", holdout="test")
    >>> sc_cirrl.get.shifts(adata)["covering_gamma"].idxmax()
    'test'
    """
    result = read_result(adata, key)
    env = result.env.remove_unused_categories()
    if not (assigned := env.codes >= 0).any():
        raise ValueError("These cells have no perturbation labels. Pass `env_key=` to `predict`.")
    columns = np.column_stack([np.ones(assigned.sum()), result.latents[assigned]])
    sums = group_moments(columns, env.codes[assigned], len(env.categories))
    labels = pd.Index(env.categories.astype(str), name="perturbation")
    table = describe(result.model, labels)[["split"]]
    table.insert(0, "n_cells", sums[:, 0, 0].astype(int))
    return table.assign(covering_gamma=covering_gamma(result.model.head, sums))
