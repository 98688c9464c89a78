from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._head._head import GAMMAS, check_gamma, moment_sums
from sc_cirrl._store._slots import Model, read_result
from sc_cirrl.get._errors import describe


def stable_gammas(model: Model, gammas: Iterable[float] | None) -> list[float]:
    """The values asked for, or the usual grid with the model's own, as far as they are stable."""
    values = sorted({*GAMMAS, model.gamma} if gammas is None else set(gammas))
    for gamma in values:
        check_gamma(gamma)
    if values:
        model.head.solve(values[0])
    return [float(gamma) for gamma in values if gamma <= model.head.problem.max_gamma]


def gamma_path(adata: AnnData, *, gammas: Iterable[float] | None = None, key: str | None = None) -> pd.DataFrame:
    """Each perturbation's error at each γ, up to the largest stable one.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    gammas
        The values to try. By default, a grid from 0 to 50.
    key
        The model, if there are several.

    Returns
    -------
    A row per `perturbation` and `gamma`, with its `mse`. `split` is `"holdout"` for the held-out perturbations
    present, and `"left_out"` for training perturbations, each scored by a model that had not seen it.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.scm()
    >>> sc_cirrl.tl.fit(adata, env_key="env", response="y", holdout="test")
    >>> sc_cirrl.get.gamma_path(adata, gammas=[0, 1, 5]).query("split == 'holdout'")["gamma"].tolist()
    [0.0, 1.0, 5.0]
    """
    result = read_result(adata, key)
    model, labels = result.model, pd.Index(result.env.categories.astype(str))
    if model.adapted:
        raise ValueError("These predictions were adapted at one γ. Use `predict` instead of `adapt`.")
    rows = (result.env.codes >= 0) & ~np.isnan(result.observed)
    z, error = result.latents[rows], (result.predicted - result.observed)[rows]
    sums = moment_sums(z, error, result.env.codes[rows], len(labels))
    is_held = (describe(model, labels)["split"] == "holdout").to_numpy() & (sums[:, 0, 0] > 0)
    moments, parts = sums[is_held] / sums[is_held, :1, :1], []
    for gamma in stable_gammas(model, gammas):
        coef, intercept = model.head.solve(gamma)
        change = np.r_[intercept - model.intercept, coef - model.coef, 1]
        for split, names, mse in (
            ("left_out", model.trained[1:], model.head.left_out_mse(gamma)),
            ("holdout", labels[is_held], moments @ change @ change),
        ):
            if len(names):
                parts.append(pd.DataFrame({"perturbation": names, "split": split, "gamma": gamma, "mse": mse}))
    return pd.concat(parts, ignore_index=True)
