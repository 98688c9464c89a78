from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._baselines import ORACLE, choose_methods
from sc_cirrl._data import Problem, Screen, as_list, held_out, outer_folds
from sc_cirrl._head import check_gamma
from sc_cirrl._pipeline._options import Options
from sc_cirrl._pipeline._scoring import NOISE_FLOOR, OURS, OURS_POOLED, Contest, score_split
from sc_cirrl._store import check_writable, write
from sc_cirrl._utils._cluster import run_tasks
from sc_cirrl._utils._messages import logger
from sc_cirrl.get import verdict
from sc_cirrl.tl._fit import Label

_COLUMNS = [
    "response",
    "perturbation",
    "fold",
    "method",
    "gamma",
    "n_cells",
    "mse",
    "bias",
    "effect",
    "observed_effect",
    "target",
]


def _contest(
    screen: Screen, options: Options, baselines: Any, simple: bool, gammas: Any, true_latents: str, client: Any
) -> Contest:
    if not options.selection.response:
        raise ValueError("`response` names nothing to score.")
    methods = choose_methods(baselines, simple=simple, reserved=(OURS, OURS_POOLED, NOISE_FLOOR))
    for gamma in (gammas := [float(gamma) for gamma in as_list(gammas)]):
        check_gamma(gamma)
    oracle = None
    if ORACLE in methods:
        oracle = Problem.of(screen, replace(options.selection, obsm=true_latents, exclude=[], mask_var=None), client)
    return Contest(Problem.of(screen, options.selection, client), options, methods, gammas, oracle)


def _score_fold(contest: Contest, fold: int, is_held: np.ndarray, is_scored: np.ndarray) -> pd.DataFrame:
    return score_split(contest, is_held, is_scored)[1].query("~is_own").assign(fold=fold)


def _finished(table: pd.DataFrame) -> pd.DataFrame:
    if table.empty:
        raise ValueError("No held-out cell has a response, so there is nothing to score.")
    logger.info(verdict(table))
    return table[_COLUMNS].reset_index(drop=True)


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
    A row for each `response`, `perturbation` and `method`, with its `target`, `fold` and `n_cells`:

    `mse`, `bias`
        Over the perturbation's cells. They are NaN for a method that failed.
    `effect`, `observed_effect`
        Its effect against the controls as the method estimates it, and as measured. `cirrl` uses
        :func:`~sc_cirrl.tl.effects`; the others average their predictions.
    `gamma`
        NaN, except in the rows that `gammas` adds.

    The method `cirrl_pooled` is ours at `gamma=1`. `noise_floor` is the least MSE that any method has in a
    perturbation once its bias there is taken out. See :func:`sc_cirrl.get.summary`,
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
    options = Options.of(env_key=env_key, response=response, **fit_arguments)
    screen = Screen.of(adata, options.modality)
    contest = _contest(screen, options, baselines, simple_baselines, gammas, true_latents, client)
    problem = contest.problem
    always_held = held_out(problem.labels, problem.labelling, options.holdout)
    is_eligible = (problem.n_cells >= options.selection.min_cells) & ~always_held & ~problem.targets_response.all(1)
    folds = outer_folds(
        problem.labels, is_eligible, n_folds, np.random.default_rng(options.rng), options.selection.min_cells
    )
    contest = contest if client is None else contest.portable()
    tasks = [(contest, fold, is_held | always_held, is_scored) for fold, (is_held, is_scored) in enumerate(folds)]
    return _finished(pd.concat(run_tasks(_score_fold, tasks, client)))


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
    key_added: str | None = None,
    client: Any = None,
    **fit_arguments: Any,
) -> pd.DataFrame:
    """Score the model and its baselines on one set of held-out perturbations.

    Parameters
    ----------
    adata
        The screen. It is not changed, unless `key_added` is given.
    holdout
        The perturbations to score.
    key_added
        Also keep the fit under this key, as :func:`~sc_cirrl.tl.fit` would, which spares training twice.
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
    options = Options.of(env_key=env_key, response=response, holdout=holdout, **fit_arguments)
    screen = Screen.of(adata, options.modality)
    if key_added is not None:
        check_writable(screen.adata, [key_added])
    contest = _contest(screen, options, baselines, simple_baselines, gammas, true_latents, client)
    is_held = held_out(contest.problem.labels, contest.problem.labelling, options.holdout)
    result, errors = score_split(contest, is_held, is_held)
    table = _finished(errors.assign(fold=0))
    if key_added is not None:
        write(screen.adata, {key_added: result})
    return table
