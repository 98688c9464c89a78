from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._data._problem import pose
from sc_cirrl._data._screen import Screen, as_list
from sc_cirrl._data._split import held_out, outer_folds
from sc_cirrl._head._head import check_gamma
from sc_cirrl._pipeline._scoring import Contest, baseline_table, score_split
from sc_cirrl._utils._cluster import run_tasks
from sc_cirrl._utils._messages import logger
from sc_cirrl.get import verdict
from sc_cirrl.tl._fit import Label, fit_options


def _contests(
    adata: AnnData, arguments: dict[str, Any], baselines: dict[str, Any], gammas: Any, true_latents: str
) -> list[Contest]:
    options, gammas = fit_options(arguments), [float(gamma) for gamma in as_list(gammas)]
    for gamma in gammas:
        check_gamma(gamma)
    screen = Screen.of(adata, options.modality)
    problems = pose(screen, options)
    oracles: Sequence[Any] = [None] * len(problems)
    if "oracle" in baselines:
        oracles = pose(screen, replace(options, obsm=true_latents, exclude=[]))
    return [
        Contest(problem, options, baselines, gammas, oracle) for problem, oracle in zip(problems, oracles, strict=True)
    ]


def _score(splits: list[tuple[Contest, int, np.ndarray, np.ndarray]], client: Any) -> pd.DataFrame:
    if client is not None and len(splits) > 1:
        tasks = [(contest.portable(), is_held, is_scored) for contest, _, is_held, is_scored in splits]
        tables = list(run_tasks(score_split, tasks, client))
    else:
        tables = [score_split(contest, is_held, is_scored, client) for contest, _, is_held, is_scored in splits]
    named = [
        part.assign(response=c.problem.response, fold=fold)
        for part, (c, fold, *_) in zip(tables, splits, strict=True)
        if len(part)
    ]
    if not named:
        raise ValueError("No held-out cell has a response, so there is nothing to score.")
    table = pd.concat(named, ignore_index=True)[
        ["response", "perturbation", "fold", "method", "gamma", "n_cells", "mse", "bias"]
    ]
    logger.info(verdict(table))
    return table


def cross_validate(
    adata: AnnData,
    *,
    env_key: str,
    response: str | Sequence[str],
    n_folds: int = 5,
    baselines: Any = None,
    simple_baselines: bool = True,
    gammas: Iterable[float] | None = None,
    true_latents: str = "X_true",
    client: Any = None,
    **fit_arguments: Any,
) -> pd.DataFrame:
    """Score the model and its baselines on folds of whole perturbations.

    The targets are split first; normalisation, gene selection and every choice are then redone in each fold.
    Perturbations that target the response, are under `min_cells`, or are in `holdout` are not scored.

    Parameters
    ----------
    adata
        The screen. It is not changed.
    env_key, response
        As in :func:`~sc_cirrl.tl.fit`.
    n_folds
        The number of folds, reduced to the number of targets if there are fewer.
    baselines
        Further methods: any of `"erm"`, `"irm"`, `"linear_drig"`, `"anchor"` and `"oracle"`, scikit-learn
        regressors, or a dict of regressors by name. All see the same cells and predictors as our model.
    simple_baselines
        Score `control_mean`, `perturbed_mean`, `ridge`, `control_ridge` and `boosting`.
    gammas
        Also score each method that has a γ at these values, where they are stable.
    true_latents
        The entry of `obsm` on which `"oracle"` runs DRIG.
    client
        A `dask.distributed.Client`, whose workers then run one fold each.
    **fit_arguments
        Passed to :func:`~sc_cirrl.tl.fit`.

    Returns
    -------
    A row for each `response`, `perturbation` and `method`, with `fold`, `n_cells`, `mse` and `bias`. `gamma` is NaN
    except in the rows that `gammas` adds. The method `cirrl_pooled` is ours at γ = 1, and `noise_floor` is ours on
    as many left-out control cells as the perturbation has. See :func:`sc_cirrl.get.summary`,
    :func:`sc_cirrl.get.verdict` and :func:`sc_cirrl.pl.compare`.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=1500, n_genes=60, n_perturbations=8)
    >>> table = sc_cirrl.tl.cross_validate(adata, env_key="target", response="fitness", n_folds=2)
    >>> table["perturbation"].nunique()
    8
    """
    if not (isinstance(n_folds, int | np.integer) and n_folds >= 2):
        raise ValueError(f"`n_folds` must be a whole number, 2 or more, not {n_folds!r}.")
    arguments = fit_arguments | {"env_key": env_key, "response": response}
    splits = []
    for contest in _contests(adata, arguments, baseline_table(baselines, simple_baselines), gammas, true_latents):
        problem, options = contest.problem, contest.options
        always_held = held_out(problem.labels, problem.labelling, options.holdout)
        is_large = problem.labels.sizes(problem.may_have_response()) >= options.min_cells
        folds = outer_folds(
            problem.labels, is_large & ~always_held & ~problem.is_own, n_folds, np.random.default_rng(options.rng)
        )
        splits += [(contest, fold, is_held | always_held, is_scored) for fold, (is_held, is_scored) in enumerate(folds)]
    return _score(splits, client)


def compare(
    adata: AnnData,
    *,
    env_key: str,
    response: str | Sequence[str],
    holdout: Label | Iterable[Label],
    baselines: Any = None,
    simple_baselines: bool = True,
    gammas: Iterable[float] | None = None,
    true_latents: str = "X_true",
    client: Any = None,
    **fit_arguments: Any,
) -> pd.DataFrame:
    """Score the model and its baselines on one set of held-out perturbations.

    Parameters
    ----------
    adata
        The screen. It is not changed.
    holdout
        The perturbations to score.
    env_key, response, baselines, simple_baselines, gammas, true_latents, client, **fit_arguments
        As in :func:`~sc_cirrl.tl.cross_validate`.

    Returns
    -------
    The same table as :func:`~sc_cirrl.tl.cross_validate`.

    Examples
    --------
    >>> import sc_cirrl
    >>> table = sc_cirrl.tl.compare(
    ...     sc_cirrl.sim.scm(), env_key="env", response="y", holdout="test", gamma=10, baselines="oracle"
    ... )
    >>> mse = table.set_index("method")["mse"]
    >>> round(float(mse["cirrl"] / mse["oracle"]), 2)
    1.0
    """
    if not (holdout := as_list(holdout)):
        raise ValueError("`holdout` names no perturbation to score.")
    arguments = fit_arguments | {"env_key": env_key, "response": response, "holdout": holdout}
    splits = []
    for contest in _contests(adata, arguments, baseline_table(baselines, simple_baselines), gammas, true_latents):
        is_held = held_out(contest.problem.labels, contest.problem.labelling, contest.options.holdout)
        splits.append((contest, 0, is_held, is_held))
    return _score(splits, client)
