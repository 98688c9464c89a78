from typing import Any

from anndata import AnnData

from sc_cirrl._data import all_genes
from sc_cirrl._pipeline._comparing import By, Compared, screen_of
from sc_cirrl._pipeline._fold_changes import fold_change_table
from sc_cirrl._store import read_result
from sc_cirrl._utils._cluster import one_blas_thread


def fold_changes(
    adata: AnnData,
    *,
    by: By = None,
    groupby: str | None = None,
    replicate_key: str | None = None,
    key: str | None = None,
    client: Any = None,
) -> AnnData:
    """Estimate every perturbation's fold change in every gene, with an interval and an adjusted p-value.

    A fold change compares summed counts over summed depth with those of the controls in the same batches. Each one
    borrows strength from the genes that move with it and from the perturbations that act alike. The matrix is read
    once, as it is now: counts, or normalised counts that may be logged. The manual's page on fold changes has the
    method.

    Parameters
    ----------
    adata
        Cells after :func:`~sc_cirrl.tl.fit` or :func:`~sc_cirrl.tl.predict`, with labels and controls.
    by
        `"label"` gives a row for each label. `"target"` gives one for each target, from all the cells that carry it
        and adjusted for their other targets. That is the default where most cells' labels are too rare to be groups.
    groupby
        A column of `obs` with cell lines or cultures, in each of which the fold changes are estimated.
    replicate_key
        A column of `obs` with wells or donors, whose spread then enters the error.
    key
        The model, if there are several.
    client
        A `dask.distributed.Client`, whose workers then read the matrix.

    Returns
    -------
    An AnnData of perturbations × all genes, for :func:`~sc_cirrl.get.fold_changes` and
    :func:`~sc_cirrl.pl.fold_changes`. With `groupby` it has a row for each perturbation in each group.

    `X`
        The log2 fold change.
    `layers["low"]`, `layers["high"]`
        Its 90% interval.
    `layers["padj"]`
        The chance that the gene does not move that way, given all pairs. Hits are below 0.05. It is NaN for a
        perturbation of fewer than three cells.
    `layers["observed"]`
        The plain log2 fold change, not shrunk. No counts at all are taken as half a count.
    `layers["explained"]`
        The part of `X` that runs through the cells' programs. The rest is direct.
    `layers["is_own_gene"]`
        Whether the gene is the perturbation's target. That pair is hardly shrunk, and is no evidence about any other.
    `layers["padj_differs"]`
        With `groupby`: the adjusted p-value that the fold change is the same in all groups.
    `obs`
        `perturbation`, `group`, `target`, `n_cells`, and `n_hits` among the other genes. `own_log2_fold_change`,
        `own_low`, `own_high` and `own_padj` say how well the guide worked, if its target is among the genes. Of several
        targets, they are those of the least clear one.
    `var`
        Each gene's `symbol`.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=3000, n_genes=100, n_perturbations=10)
    >>> sc_cirrl.tl.fit(adata, env_key="target")
    >>> result = sc_cirrl.tl.fold_changes(adata)
    >>> result.shape
    (10, 100)
    >>> bool((result.obs["own_log2_fold_change"] < -1).all())
    True
    """
    result = read_result(adata, key)
    compared = Compared.read(adata, key, result, by=by, groupby=groupby, replicate_key=replicate_key)
    genes = all_genes(screen_of(adata, key), result.model.preprocessor, result.reading.locations, client)
    with one_blas_thread():
        return fold_change_table(compared, genes)
