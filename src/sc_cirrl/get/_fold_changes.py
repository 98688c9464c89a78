from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from sc_cirrl._data import spell_all
from sc_cirrl._utils._memory import require_memory
from sc_cirrl._utils._messages import listing

_LAYERS = ["low", "high", "padj", "observed", "explained"]


def _positions(wanted: str | Sequence[str] | None, names: list[pd.Index], argument: str) -> np.ndarray:
    """Where any of the `names` is one that is wanted."""
    if wanted is None:
        return np.arange(len(names[0]))
    labels = spell_all(wanted)
    if missing := set(labels).difference(*names):
        raise KeyError(f"`{argument}` has names that the result does not: {listing(sorted(missing))}.")
    return np.flatnonzero(np.any([index.isin(labels) for index in names], axis=0))


def select(result: AnnData, groups: str | Sequence[str] | None, genes: str | Sequence[str] | None) -> AnnData:
    """A view of these perturbations, by row name, label or target, and of these genes, by name or symbol."""
    if not isinstance(result, AnnData) or not {*_LAYERS, "is_own_gene"}.issubset(result.layers):
        raise ValueError("This needs the result of `sc_cirrl.tl.fold_changes`, not the cells.")
    labels = [result.obs_names, *(pd.Index(result.obs[column]) for column in ("perturbation", "target"))]
    rows = _positions(groups, labels, "groups")
    columns = _positions(genes, [result.var_names, pd.Index(result.var["symbol"])], "genes")
    return result if groups is None and genes is None else result[rows, columns]


def fold_changes(
    result: AnnData,
    *,
    groups: str | Sequence[str] | None = None,
    genes: str | Sequence[str] | None = None,
    fdr: float | None = None,
    min_log2_fold_change: float = 0,
) -> pd.DataFrame:
    """The fold changes as a long table, for a spreadsheet.

    Parameters
    ----------
    result
        From :func:`~sc_cirrl.tl.fold_changes`.
    groups
        The perturbations to keep, by label or by target. By default, all.
    genes
        The genes to keep, by name or symbol. By default, all.
    fdr
        Keep only the hits, whose `padj` is below this; 0.05 is usual. By default, every pair.
    min_log2_fold_change
        Keep only changes of at least this size, up or down.

    Returns
    -------
    A row for each `perturbation` and `gene`, each perturbation's clearest change first. The other columns are
    `n_cells`, `log2_fold_change` and the layers of `result`; also `group` after `groupby`, and `symbol` where the genes
    have other names.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=3000, n_genes=100, n_perturbations=10)
    >>> sc_cirrl.tl.fit(adata, env_key="target")
    >>> hits = sc_cirrl.get.fold_changes(sc_cirrl.tl.fold_changes(adata), groups="gene0", fdr=0.05)
    >>> hits.loc[hits["is_own_gene"], "gene"].tolist()
    ['gene0']
    """
    if fdr is not None and not 0 < fdr <= 1:
        raise ValueError(f"`fdr` must be above 0 and at most 1, not {fdr!r}.")
    result = select(result, groups, genes)
    values, padj = np.asarray(result.X), np.asarray(result.layers["padj"])
    is_kept = np.abs(values) >= min_log2_fold_change
    if fdr is not None:
        is_kept &= padj < fdr
    require_memory(100.0 * is_kept.sum(), f"A table of {is_kept.sum():,} rows", "Keep the hits with `fdr=0.05`.")
    kept = map(np.flatnonzero, is_kept)
    by_row = [own[np.lexsort((-np.abs(values[row, own]), padj[row, own]))] for row, own in enumerate(kept)]
    rows, columns = np.repeat(np.arange(len(values)), is_kept.sum(axis=1)), np.concatenate([np.zeros(0, int), *by_row])

    table = {name: result.obs[name].array.take(rows) for name in ("perturbation", "group") if name in result.obs}
    table["gene"] = pd.Categorical(result.var_names).take(columns)
    if list(result.var["symbol"]) != list(result.var_names):
        table["symbol"] = result.var["symbol"].array.take(columns)
    table |= {"n_cells": result.obs["n_cells"].to_numpy()[rows], "log2_fold_change": values[rows, columns]}
    for name in [*_LAYERS, *["padj_differs"] * ("padj_differs" in result.layers), "is_own_gene"]:
        layer = result.layers[name]
        table[name] = (layer.toarray() if sparse.issparse(layer) else np.asarray(layer))[rows, columns]
    return pd.DataFrame(table)
