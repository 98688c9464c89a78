from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._head import GAMMAS, Head, check_gamma, environment_sums
from sc_cirrl._pipeline._describing import splits
from sc_cirrl._store import Model, Result, read_result
from sc_cirrl.get._tables import Responses, by_response


def stable_heads(model: Model, response: int, gammas: Iterable[float] | None) -> list[Head]:
    """The heads at the values asked for, or on the usual grid with the model's own, as far as they are stable."""
    head = model.heads[response]
    values = sorted({*GAMMAS, head.gamma} if gammas is None else set(gammas))
    for gamma in values:
        check_gamma(gamma)
    return [head.at(gamma) for gamma in values if gamma <= head.max_gamma or gamma == values[0]]


def _paths(result: Result, gammas: list[float] | None, responses: list[int]) -> Iterator[pd.DataFrame]:
    model, labels = result.model, pd.Index(result.env.categories.astype(str))
    is_unseen = np.isin(splits(result, labels, responses), ["holdout", "unseen"])
    rows = np.flatnonzero(np.append(is_unseen.any(axis=1), False)[result.env.codes])
    y, score = (result.observed[rows] - result.offset[rows])[:, responses], result.score[rows][:, responses]
    all_sums = environment_sums(result.latents[rows], score, y, result.env.codes[rows], max(len(labels), 1))
    for r, sums, may_show in zip(responses, all_sums, is_unseen.T, strict=True):
        heads, is_left_out = stable_heads(model, r, gammas), model.heads[r].target >= 0
        held = np.flatnonzero(may_show & (sums[: len(labels), 0, 0] > 0))
        residuals = np.array([np.r_[-head.intercept, -head.coef, 1] for head in heads])
        of_held = np.einsum("eih,hi->he", sums[held] @ residuals.T, residuals) / sums[held, 0, 0]
        mse = np.hstack([[head.left_out_mse[is_left_out] for head in heads], of_held])
        yield pd.DataFrame(
            {
                "perturbation": np.tile(model.trained[is_left_out].append(labels[held]), len(heads)),
                "split": np.tile(np.repeat(["left_out", "holdout"], [is_left_out.sum(), len(held)]), len(heads)),
                "gamma": np.repeat([head.gamma for head in heads], mse.shape[1]),
                "mse": mse.ravel(),
            }
        )


def gamma_path(
    adata: AnnData, *, gammas: Iterable[float] | None = None, response: Responses = None, key: str | None = None
) -> pd.DataFrame:
    """Each perturbation's error under the head of each explicit γ, up to the largest stable one.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    gammas
        The values to try. By default, a grid from 0 to 50.
    response
        The response or responses to show. By default all, which are then the outer index level if there are several.
    key
        The model, if there are several.

    Returns
    -------
    A row per `perturbation` and `gamma`, with its `mse`. `split` is `"holdout"` for the perturbations present
    that were not trained on, and `"left_out"` for training perturbations, each scored by a model that had not seen it.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.scm()
    >>> sc_cirrl.tl.fit(adata, env_key="env", response="y", holdout="test")
    >>> sc_cirrl.get.gamma_path(adata, gammas=[0, 1, 5]).query("split == 'holdout'")["gamma"].tolist()
    [0.0, 1.0, 5.0]
    """
    result = read_result(adata, key)
    if result.reading.is_adapted:
        raise ValueError("These predictions were adapted at one γ. Use `predict` instead of `adapt`.")
    return by_response(result.model, response, partial(_paths, result, None if gammas is None else list(gammas)))
