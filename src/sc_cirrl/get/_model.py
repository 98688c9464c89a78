from collections.abc import Sequence
from copy import deepcopy

from anndata import AnnData

from sc_cirrl._store import find_all, read_model, to_entry


def model(adata: AnnData, *, key: str | Sequence[str] | None = None) -> AnnData:
    """The model alone, as an AnnData with no cells: a small file to save and to pass to `predict`.

    Parameters
    ----------
    adata
        An AnnData with a model.
    key
        The model or models to take. By default, all of them.

    Returns
    -------
    An AnnData that has only `uns`.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.scm()
    >>> sc_cirrl.tl.fit(adata, env_key="env", response="y")
    >>> sc_cirrl.get.model(adata).shape
    (0, 0)
    """
    models = {name: read_model(holder, name) for holder, name in find_all(adata, key)}
    return AnnData(uns={name: deepcopy(to_entry(model)) for name, model in models.items()})
