from typing import Any

from anndata import AnnData

from sc_cirrl._data import copy_of
from sc_cirrl._pipeline._predicting import apply_model, models_for
from sc_cirrl._store import write


def predict(
    adata: AnnData,
    reference: AnnData,
    *,
    key: str | None = None,
    modality: str | None = None,
    client: Any = None,
    copy: bool = False,
    **locations: Any,
) -> AnnData | None:
    """Embed new cells and predict their responses.

    Genes are matched by name, checked against the training data and normalised as in the fit. The responses and the
    labels are optional: :func:`~sc_cirrl.tl.effects` needs labels, and :func:`sc_cirrl.get.errors` both.

    Parameters
    ----------
    adata
        The new cells. A batch that the model has not seen needs its own controls.
    reference
        The AnnData that was fitted, or its model from :func:`sc_cirrl.get.model`.
    key
        The model to apply. By default, every model in `reference`.
    modality
        The modality of a MuData that holds the predictors.
    client
        A `dask.distributed.Client`, whose workers then read and encode the blocks.
    copy
        Annotate and return a copy.
    **locations
        Any of `env_key`, `control`, `ignore`, `target_key`, `layer`, `obsm`, `gene_symbols`, `depth_key` and
        `batch_key`, where the new data differ from the reference.

    Returns
    -------
    The copy if `copy=True`, else `None`. It writes the same slots as :func:`~sc_cirrl.tl.fit`.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.scm()
    >>> train, new = adata[adata.obs["split"] == "train"].copy(), adata[adata.obs["split"] == "test"].copy()
    >>> sc_cirrl.tl.fit(train, env_key="env", response="y", gamma=10)
    >>> sc_cirrl.tl.predict(new, train)
    >>> new.obsm["X_cirrl"].shape
    (2000, 2)
    """
    adata = copy_of(adata) if copy else adata
    screen, models = models_for(adata, reference, key, modality)
    write(screen.adata, {name: apply_model(screen, model, locations, client) for name, model in models.items()})
    return adata if copy else None
