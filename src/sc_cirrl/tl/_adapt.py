from typing import Any

import numpy as np
from anndata import AnnData
from numpy.typing import ArrayLike

from sc_cirrl._data import cell_mask, copy_of
from sc_cirrl._pipeline._adapting import adapted
from sc_cirrl._pipeline._predicting import apply_model, models_for
from sc_cirrl._store import write


def adapt(
    adata: AnnData,
    reference: AnnData,
    *,
    env_key: str,
    labelled: str | ArrayLike | None = None,
    key: str | None = None,
    modality: str | None = None,
    client: Any = None,
    copy: bool = False,
    **locations: Any,
) -> AnnData | None:
    """Predict new cells, then correct the predictions for each perturbation.

    With no labels, it is the correction of :func:`~sc_cirrl.tl.effects`, from where the perturbation's cells lie on
    average. It needs no controls, as it uses the training ones. With a few measured responses, each perturbation also
    gets the offset that they support. Unassigned cells get the plain prediction.

    Parameters
    ----------
    adata
        The new cells.
    reference
        The AnnData that was fitted, or its model.
    env_key
        The column of `obs` that names each new cell's perturbation.
    labelled
        A boolean column of `obs`, or array, marking the cells whose responses may be used. No other is, except
        that measured controls set their batch's level, as in :func:`~sc_cirrl.tl.predict`.
    key, modality, client, copy, **locations
        As in :func:`~sc_cirrl.tl.predict`.

    Returns
    -------
    The copy if `copy=True`, else `None`. It writes the same slots as :func:`~sc_cirrl.tl.fit`.
    `obs["cirrl_observed"]` is NaN in the labelled cells, so that they do not flatter the errors.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.scm()
    >>> train, new = adata[adata.obs["split"] == "train"].copy(), adata[adata.obs["split"] == "test"].copy()
    >>> sc_cirrl.tl.fit(train, env_key="env", response="y")
    >>> first_ten = new.obs.groupby("env", observed=True).cumcount() < 10
    >>> sc_cirrl.tl.adapt(new, train, env_key="env", labelled=first_ten)
    >>> int(sc_cirrl.get.errors(new).loc["test", "n_cells"])
    1990
    """
    adata = copy_of(adata) if copy else adata
    screen, models = models_for(adata, reference, key, modality)
    mask = np.zeros(screen.adata.n_obs, bool) if labelled is None else cell_mask(screen, labelled, "labelled")
    locations |= {"env_key": env_key}
    results = {name: adapted(apply_model(screen, model, locations, client), mask) for name, model in models.items()}
    write(screen.adata, results)
    return adata if copy else None
