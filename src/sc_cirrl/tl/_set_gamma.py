from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from anndata import AnnData

from sc_cirrl._head import check_gamma
from sc_cirrl._pipeline._performance import log_performance
from sc_cirrl._store import check_writable, find, read_model, read_result, write, write_model


def set_gamma(
    adata: AnnData,
    gamma: float | Literal["auto"],
    *,
    response: str | Sequence[str] | None = None,
    key: str | None = None,
) -> None:
    """Change γ without retraining: only the head depends on it.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData, or a model from :func:`sc_cirrl.get.model`.
    gamma
        The new γ. One above `uns["cirrl"]["max_gamma"]` is refused.
    response
        The responses whose γ changes. By default, all.
    key
        The model, if there are several.

    Returns
    -------
    Nothing. It updates the predictions, and the coefficients and risks in `uns["cirrl"]`.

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
    heads = before.heads.with_gamma(gamma, before.positions(response))
    after = replace(before, regression=heads, params=before.params | {"gamma": gamma})
    if adata.n_obs:
        result = read_result(adata, key)
        predicted = after.predict(result.latents, result.score) + result.offset
        write(adata, {key: replace(result, model=after, predicted=predicted)})
    else:
        write_model(adata, key, after)
    log_performance(after)
