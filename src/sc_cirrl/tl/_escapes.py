import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._data import copy_of, in_memory
from sc_cirrl._latents._map import HIT, Departures, LatentFit, escape_probabilities
from sc_cirrl._pipeline._comparing import By, Compared
from sc_cirrl._store import Result, check_writable, find, read_result
from sc_cirrl._utils._cluster import one_blas_thread
from sc_cirrl._utils._messages import logger


def _with_own_transcripts(result: Result, compared: Compared) -> np.ndarray:
    """The latents without depth's artefact but with the knockdown, which does show whether a cell's guide worked."""
    model, labels = result.model, compared.labels
    slopes = model.genes.on_latents / model.genes.sd[:, None]
    own = labels.carries @ (model.preprocessor.targeted(labels.target_names) @ slopes)
    own = (own / np.maximum(np.linalg.norm(own, axis=1, keepdims=True), 1e-100)).astype(np.float32)[labels.codes]
    return compared.latents + own * np.einsum("ij,ij->i", result.latents - compared.latents, own)[:, None]


def _expected_shifts(result: Result, compared: Compared, measured: np.ndarray) -> np.ndarray:
    """From the model's Gaussians for the perturbations that it was trained on, and from these cells for the others."""
    means, env = result.model.representation.gaussians.mean, result.model.training_env(compared.perturbations)
    trained = np.where(env[:, None] > 0, means[env] - means[0], np.nan)
    return np.where(np.isnan(trained), measured, trained)


def escapes(
    adata: AnnData, *, by: By = None, groupby: str | None = None, key: str | None = None, copy: bool = False
) -> AnnData | None:
    """Find the cells that escaped their perturbation: they carry its guide, but are like the controls.

    In the latents, a perturbation's cells are a mixture of its own Gaussian and that of their batch's controls. If a
    perturbation cannot be told from the controls (`padj` of 0.05 or more), all its cells get 1, and if it barely
    can, they get nearly 1. Here, unlike elsewhere, the knockdown of the target's own transcript counts as evidence.

    These genes chose the cells, so a test of them among the chosen cells is biased. The manual's page on escapes shows
    how to avoid that.

    Parameters
    ----------
    adata
        Cells after :func:`~sc_cirrl.tl.fit` or :func:`~sc_cirrl.tl.predict`, with labels and controls. Most must carry
        one perturbation; a combination that is common enough to be a group counts as one.
    by
        `"label"` gives each label its own mixture, and `"target"` one to all the guides of a target.
    groupby
        A column of `obs` with cell lines or cultures, in each of which a perturbation may act differently.
    key
        The model, if there are several.
    copy
        Return a copy instead of writing to `adata`.

    Returns
    -------
    The copy if `copy=True`, else `None`.

    `obs["cirrl_escape"]`
        The probability that the cell is like the controls. It is 1 in a control, and NaN in a cell without a label or,
        by target, with several. :func:`~sc_cirrl.get.perturbations` then gives each perturbation's share.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=3000, n_genes=100, n_perturbations=5, n_null=1)
    >>> sc_cirrl.tl.fit(adata, env_key="target")
    >>> sc_cirrl.tl.escapes(adata)
    >>> float(sc_cirrl.get.perturbations(adata).obs.loc["null0", "escaped"])
    1.0
    """
    adata = copy_of(adata) if copy else adata
    (holder, key), result = find(adata, key), read_result(adata, key)
    check_writable(holder, [key])
    compared = Compared.read(adata, key, result, by=by, groupby=groupby)
    n_carried = sum(np.diff(design.carries.indptr) for design in compared.designs.values())
    if 2 * np.sum(n_carried > 1) > np.count_nonzero(n_carried):
        raise ValueError(
            "Most of these cells carry several targets, and a cell may escape one but not another, so it has no one "
            "probability. Keep the controls and the cells with a single target, or pass by='label' if the combinations "
            "are common enough to be groups."
        )
    latents, escape = _with_own_transcripts(result, compared), np.full(holder.n_obs, np.nan)
    has_hit = np.zeros(len(compared.perturbations), bool)
    with one_blas_thread():
        for design in compared.designs.values():
            fit = LatentFit.of(design, latents)
            is_hit, expected = Departures.of(fit).padj < HIT, _expected_shifts(result, compared, fit.shift)
            escape[design.is_used] = escape_probabilities(fit, is_hit, expected)[design.is_used]
            has_hit |= is_hit
    logger.info(
        f"{has_hit.sum():,} of {len(has_hit):,} perturbations can be told from the controls. "
        "The cells of any other count as escaped."
    )
    if not isinstance(holder.obs, pd.DataFrame):
        holder.obs = in_memory(holder.obs)
    holder.obs = holder.obs.assign(**{f"{key}_escape": escape})
    return adata if copy else None
