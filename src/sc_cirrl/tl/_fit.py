from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from anndata import AnnData

from sc_cirrl._data import Problem, Screen, Selection, as_list, copy_of, held_out, spell_all
from sc_cirrl._pipeline._fitting import fit_prepared, prepare_for
from sc_cirrl._pipeline._options import Options
from sc_cirrl._store import DEFAULT_KEY, check_writable, write
from sc_cirrl._utils._networks import Training

Label = str | int | float


def fit(
    adata: AnnData,
    *,
    env_key: str,
    response: str | Sequence[str] | None = None,
    control: Label | Iterable[Label] | None = None,
    holdout: Label | Iterable[Label] | None = None,
    gamma: float | Literal["auto"] = "auto",
    n_latent: int | Literal["auto"] = "auto",
    objective: Literal["auto", "paper"] = "auto",
    layer: str | None = None,
    obsm: str | None = None,
    mask_var: Any = ...,
    mask_obs: Any = None,
    exclude: str | Iterable[str] | None = None,
    gene_symbols: str | None = None,
    transform: Literal["auto", "none", "log1p", "log_normalize"] = "auto",
    depth_key: str | None = None,
    batch_key: str | Sequence[str] | None = None,
    target_key: str | None = None,
    sep: str | None = None,
    ignore: Label | Iterable[Label] | None = None,
    min_cells: int = 10,
    max_cells: int = 100_000,
    env_weights: Literal["cells", "uniform"] = "cells",
    modality: str | None = None,
    alpha: float = 0.1,
    width: int | None = None,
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
    """Learn a representation of a screen and, from it, to predict responses under perturbations not trained on.

    Parameters
    ----------
    adata
        The screen: in memory, backed or lazy. A MuData also works; see `modality`.
    env_key
        The column of `obs` that names each cell's perturbation.
    response
        A gene, a column of `obs`, a column of an `obsm` entry (`"protein:CD86"`, `"X_scores:0"`) or a feature of
        another modality. A list, a whole `obsm` entry or a whole modality gives one model for all of them. No
        response is ever a predictor. With none, only the representation is learnt.
    control
        The label or labels of the controls. By default, the one usual spelling present.
    holdout
        Perturbations that are predicted and influence nothing.
    gamma
        How strong a shift to guard against: 0 fits the controls, 1 all training cells, more goes beyond them.
        `"auto"` uses none, and takes the predictor as it is, unless some γ is clearly better on left-out
        perturbations. That is not the model of `gamma=1`.
    n_latent
        The number of latents, up to 32. By default, as many as the screen supports.
    objective
        `"auto"` adds a predictor of what the latents miss about each response. `"paper"` is the method as published.
    layer
        Read this layer instead of `X`.
    obsm
        Predict from this entry of `obsm` instead of from genes.
    mask_var
        The genes that may be predictors: a boolean column of `var`, a boolean array, a list of names, or `None`
        for all. By default, `var["highly_variable"]` if it exists. More than 512 genes are screened further.
    mask_obs
        The cells to fit, without a copy: a boolean column of `obs`, array or Series. The others are only predicted.
    exclude
        Predictors to leave out.
    gene_symbols
        The column of `var` with the names used in `response`, `exclude` and the labels.
    transform
        `"auto"` depth-normalises and logs counts, and takes other values as they are unless they give a response away.
    depth_key
        The column of `obs` with each cell's depth. By default, depth is the sum of the possible predictors,
        less a few very abundant ones.
    batch_key
        The column of `obs` with batches, donors or cell lines; or several, each of whose combinations is a batch.
        Each is centred on its own controls.
    target_key
        Where `env_key` names guides, the column with their targets. A target's guides are never split up.
    sep
        The separator of combinations such as `"A+B"`. Holding out `"A"` then holds out all that contain it.
    ignore
        Labels that are not perturbations, such as `"multiple"`. Their cells are only predicted.
    min_cells
        Smaller perturbations are only predicted. Where that would be most cells, as with many guides in each, all
        cells are trained on.
    max_cells
        The networks train on at most this many cells, drawn from every perturbation. The head uses all.
    env_weights
        Weigh the head's environments by their cells, or equally.
    modality
        The modality of a MuData that holds the predictors and receives the results. By default, `"rna"`.
    alpha
        The weight of the prior's loss.
    width
        Units in a hidden layer: by default 32 to 96, by the numbers of genes and responses. This and the settings down
        to `n_steps` are for the predictor or, with `objective="paper"`, for the autoencoder.
    depth
        Hidden layers. By default 1 for `"paper"` and 2 for the predictor.
    batch_norm
        Use batch normalisation, with `objective="paper"`.
    skip
        Add linear paths that start at the principal components, with `objective="paper"`.
    learning_rate
        Adam's peak rate. By default 0.01 for `"paper"` and 0.02 for the predictor.
    schedule
        How the learning rate changes during training.
    batch_size
        Cells in a step. With `"paper"`, at least the number of cells gives full-batch epochs.
    n_steps
        Training steps. By default 150 to 2,000 for the predictor, by the number of cells; for `"paper"`, 300, or
        1,000 to compare sizes.
    key_added
        The name of the results, `"cirrl"` by default.
    rng
        The seed. Global random state is neither used nor changed.
    device
        The torch device for `objective="paper"`; the default runs in numpy. `"auto"` takes CUDA for large networks.
    client
        A `dask.distributed.Client`, whose workers then read the blocks.
    copy
        Annotate and return a copy.

    Returns
    -------
    The copy if `copy=True`, else `None`. For the default key it writes:

    `obsm["X_cirrl"]`
        The latents.
    `obs["cirrl_env"]`
        The perturbation as it was read.
    `obs["cirrl_pred"]`, `obs["cirrl_observed"]`
        The prediction, and the response in the same units. For several responses they are in `obsm`; see
        :func:`sc_cirrl.get.predictions`.
    `obsm["cirrl_score"]`, `obsm["cirrl_left_out_score"]`
        The predictor's score for each response, and that of a model blind to the cell's perturbation.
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
    batch_key = batch_key if isinstance(batch_key, str) else as_list(batch_key)
    selection = Selection(
        env_key=env_key, response=as_list(response), control=spell_all(control), ignore=spell_all(ignore), sep=sep,
        target_key=target_key, layer=layer, obsm=obsm, mask_var=mask_var, mask_obs=mask_obs, exclude=spell_all(exclude),
        gene_symbols=gene_symbols, transform=transform, depth_key=depth_key, batch_key=batch_key, min_cells=min_cells,
        max_cells=max_cells,
    )  # fmt: skip
    training = Training(alpha, width, depth, batch_norm, skip, learning_rate, schedule, batch_size, n_steps, device)
    options = Options(selection, training, holdout, modality, objective, n_latent, gamma, env_weights, rng)
    adata = copy_of(adata) if copy else adata
    screen, key = Screen.of(adata, modality), DEFAULT_KEY if key_added is None else key_added
    check_writable(screen.adata, [key])
    problem = Problem.of(screen, selection, client)
    data = prepare_for(problem, held_out(problem.labels, problem.labelling, options.holdout), options)
    write(screen.adata, {key: fit_prepared(problem, data, options)})
    return adata if copy else None
