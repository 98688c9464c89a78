from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from anndata import AnnData

from sc_cirrl._head import check_gamma
from sc_cirrl._pipeline._describing import log_performance
from sc_cirrl._store import Result, check_writable, find, has_cells, read_model, read_result, write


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
    result = read_result(adata, key) if has_cells(adata, key) else None
    if result is not None and result.reading.is_adapted:
        raise ValueError("These predictions were adapted. Set γ on the reference, then call `adapt` again.")
    model = read_model(adata, key) if result is None else result.model
    changed = model.positions(response)
    heads = [head.at(gamma) if r in changed else head for r, head in enumerate(model.heads)]
    model = replace(model, heads=heads, params=model.params | {"gamma": gamma})
    write(adata, {key: model if result is None else Result.of(model, result)}, has_new_latents=False)
    log_performance(model)
