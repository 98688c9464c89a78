from dataclasses import replace
from typing import Literal

from anndata import AnnData

from sc_cirrl._head._head import check_gamma
from sc_cirrl._pipeline._fitting import log_head
from sc_cirrl._store._slots import check_writable, find, model_entry, read_model, read_result, write


def set_gamma(adata: AnnData, gamma: float | Literal["auto"], *, key: str | None = None) -> None:
    """Change γ without retraining: the latents never depend on it.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData, or a model from :func:`sc_cirrl.get.model`.
    gamma
        The new γ. One above `uns["cirrl"]["max_gamma"]` is refused.
    key
        The model, if there are several.

    Returns
    -------
    Nothing. It updates `obs["cirrl_pred"]`, and the coefficients and risks in `uns["cirrl"]`.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.scm()
    >>> sc_cirrl.tl.fit(adata, env_key="env", response="y", holdout="test")
    >>> sc_cirrl.tl.set_gamma(adata, 10)
    >>> adata.uns["cirrl"]["gamma"]
    10.0
    """
    check_gamma(gamma)
    adata, key = find(adata, key)
    check_writable(adata, [key])
    before = read_model(adata, key)
    if before.adapted:
        raise ValueError("These predictions were adapted. Set γ on the reference, then call `adapt` again.")
    after = before.at_gamma(gamma)
    if adata.n_obs:
        result = read_result(adata, key)
        change = result.latents @ (after.coef - before.coef) + (after.intercept - before.intercept)
        write(adata, {key: replace(result, model=after, predicted=result.predicted + change)})
    else:
        adata.uns = dict(adata.uns) | {key: model_entry(after)}
    log_head(after)
