from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from anndata import AnnData

from sc_cirrl._data._prepare import prepare
from sc_cirrl._data._problem import Problem, pose
from sc_cirrl._data._screen import Screen, copy_of
from sc_cirrl._data._split import held_out
from sc_cirrl._pipeline._fitting import fit_prepared
from sc_cirrl._pipeline._options import Options
from sc_cirrl._store._slots import Result, check_writable, result_keys, write
from sc_cirrl._utils._cluster import run_tasks

Label = str | int | float


def _fit_problem(problem: Problem, options: Options, client: Any = None) -> Result:
    is_held = held_out(problem.labels, problem.labelling, options.holdout)
    return fit_prepared(problem, prepare(problem, is_held, options, client), options, client)[0]


def fit(
    adata: AnnData,
    *,
    env_key: str,
    response: str | Sequence[str],
    control: Label | Iterable[Label] | None = None,
    holdout: Label | Iterable[Label] | None = None,
    gamma: float | Literal["auto"] = "auto",
    n_latent: int | Literal["auto"] = "auto",
    objective: Literal["auto", "paper"] = "auto",
    layer: str | None = None,
    obsm: str | None = None,
    mask_var: Any = ...,
    exclude: str | Iterable[str] | None = None,
    gene_symbols: str | None = None,
    transform: Literal["auto", "none", "log1p", "log_normalize"] = "auto",
    depth_key: str | None = None,
    batch_key: str | None = None,
    target_key: str | None = None,
    sep: str | None = None,
    ignore: Label | Iterable[Label] | None = None,
    min_cells: int = 10,
    max_cells: int = 100_000,
    env_weights: Literal["cells", "uniform"] = "cells",
    modality: str | None = None,
    alpha: float = 0.1,
    width: int = 64,
    depth: int | None = None,
    batch_norm: bool = False,
    skip: bool = True,
    learning_rate: float | None = None,
    schedule: Literal["one_cycle", "constant"] = "one_cycle",
    batch_size: int = 256,
    n_steps: int | None = None,
    key_added: str | None = None,
    rng: int | np.random.Generator | None = 0,
    device: str = "auto",
    client: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Learn to predict a response from a cell's other genes, under perturbations not trained on.

    Parameters
    ----------
    adata
        The screen: in memory, backed or lazy. A MuData also works; see `modality`.
    env_key
        The column of `obs` that names each cell's perturbation.
    response
        A gene, a column of `obs`, a column of an `obsm` entry (`"protein:CD86"`, `"X_scores:0"`) or a feature of
        another modality. A list fits one model each. No response is ever a predictor.
    control
        The label or labels of the controls. By default, the one usual spelling present.
    holdout
        Perturbations that are predicted and influence nothing.
    gamma
        How strong a shift to guard against: 0 fits the controls, 1 all training cells, more goes beyond them.
        `"auto"` keeps 1 unless another value is clearly better on left-out perturbations.
    n_latent
        The number of latents, up to 32.
    objective
        `"auto"` recovers the true latents where the data allow it, and otherwise learns latents that predict the
        response. `"paper"` is the method as published.
    layer
        Read this layer instead of `X`.
    obsm
        Predict from this entry of `obsm` instead of from genes.
    mask_var
        The genes that may be predictors: a boolean column of `var`, a boolean array, a list of names, or `None`
        for all. By default, `var["highly_variable"]` if it exists. More than 512 genes are screened further.
    exclude
        Predictors to leave out, such as a score's own genes.
    gene_symbols
        The column of `var` with the names used in `response`, `exclude` and the labels.
    transform
        `"auto"` depth-normalises and logs non-negative whole numbers, and takes other values as they are.
    depth_key
        The column of `obs` with each cell's depth. By default, depth is the sum of the possible predictors.
    batch_key
        The column of `obs` with batches, donors or cell lines. Each is centred on its own controls.
    target_key
        Where `env_key` names guides, the column with their targets. A target's guides are never split up.
    sep
        The separator of combinations such as `"A+B"`. Holding out `"A"` then holds out all that contain it.
    ignore
        Labels that are not perturbations, such as `"multiple"`. Their cells are only predicted.
    min_cells
        Smaller perturbations are only predicted. Each batch needs this many controls.
    max_cells
        The encoder trains on at most this many cells, drawn from every perturbation. The head uses all.
    env_weights
        Weigh the head's environments by their cells, or equally.
    modality
        The modality of a MuData that holds the predictors and receives the results. By default, `"rna"`.
    alpha
        The weight of the prior's loss, with `objective="paper"`.
    width
        Units in a hidden layer.
    depth
        Hidden layers. By default 1 for `"paper"` and 2 for the ensemble.
    batch_norm
        Use batch normalisation, with `objective="paper"`.
    skip
        Add linear paths that start at the principal components, with `objective="paper"`.
    learning_rate
        Adam's peak rate. By default 0.01 for `"paper"` and 0.02 for the ensemble.
    schedule
        How the learning rate changes during training.
    batch_size
        Cells in a step. With `"paper"`, at least the number of cells gives full-batch epochs.
    n_steps
        Training steps. By default 150 to 3,000 for the ensemble, by the number of cells; for `"paper"`, 300, or
        1,000 to compare sizes.
    key_added
        The name of the results, `"cirrl"` by default. Several responses get `f"{key_added}_{response}"`.
    rng
        The seed. Global random state is neither used nor changed.
    device
        A torch device. `"auto"` takes CUDA for large networks, if it is there. Prediction always runs on the CPU.
    client
        A `dask.distributed.Client`, whose workers then read the blocks, or fit one response each.
    copy
        Annotate and return a copy.

    Returns
    -------
    The copy if `copy=True`, else `None`. For the default key it writes:

    `obsm["X_cirrl"]`
        The latents.
    `obs["cirrl_pred"]`
        The prediction: latents @ coef + intercept, plus the batch's offset.
    `obs["cirrl_observed"]`, `obs["cirrl_env"]`
        The response in the units predicted, and the perturbation as it was read.
    `uns["cirrl"]`
        The model, as plain arrays.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=2000, n_genes=100, n_perturbations=10)
    >>> sc_cirrl.tl.fit(adata, env_key="target", response="fitness", holdout=["gene1", "gene2"])
    >>> sc_cirrl.get.errors(adata).loc["gene1", "split"]
    'holdout'
    """
    options = fit_options({name: value for name, value in locals().items() if name not in _NOT_OPTIONS})
    adata = copy_of(adata) if copy else adata
    screen, keys = Screen.of(adata, modality), result_keys(key_added, options.response)
    check_writable(screen.adata, keys)
    problems = pose(screen, options)
    if client is not None and len(problems) > 1:
        results = list(run_tasks(_fit_problem, [(problem.portable(), options) for problem in problems], client))
    else:
        results = [_fit_problem(problem, options, client) for problem in problems]
    write(screen.adata, dict(zip(keys, results, strict=True)))
    return adata if copy else None


_NOT_OPTIONS = ("adata", "key_added", "client", "copy")


def fit_options(arguments: dict[str, Any]) -> Options:
    """These arguments, and the defaults of `fit` for the rest."""
    defaults = {name: value for name, value in (fit.__kwdefaults__ or {}).items() if name not in _NOT_OPTIONS}
    return Options.of(defaults | arguments)
