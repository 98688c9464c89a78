"""Which columns may be predictors, and where they are in new data."""

from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data._screen import Screen
from sc_cirrl._utils._messages import listing, logger


def _named(names: list[str], ids: np.ndarray, symbols: np.ndarray, argument: str) -> np.ndarray:
    if missing := sorted(set(names).difference(ids, symbols)):
        raise KeyError(f"`{argument}` names genes that the data do not have: {listing(missing)}.")
    return pd.Index(ids).isin(names) | pd.Index(symbols).isin(names)


def gene_mask(screen: Screen, mask_var: Any, gene_symbols: str | None) -> np.ndarray:
    """Read `mask_var`: a column of `var`, a boolean array, gene names, `None` for all, or `...` for the default."""
    if mask_var is ...:
        mask_var = "highly_variable" if "highly_variable" in screen.adata.var.columns else None
        if mask_var:
            logger.info("Predictors come from var['highly_variable']; `mask_var=None` allows every gene.")
    if mask_var is None:
        return np.ones(screen.adata.n_vars, bool)
    if isinstance(mask_var, str):
        flags = screen.var(mask_var, "mask_var").astype(object)
        if not flags.dropna().isin([True, False]).all():
            raise ValueError(f"var[{mask_var!r}] must be boolean to serve as `mask_var`.")
        return flags.isin([True]).to_numpy()
    mask = np.asarray(list(mask_var))
    if mask.dtype != bool:
        return _named(list(map(str, mask)), screen.gene_names(), screen.gene_names(gene_symbols), "mask_var")
    if mask.shape != (screen.adata.n_vars,):
        raise ValueError(f"`mask_var` has {len(mask)} entries for {screen.adata.n_vars} genes.")
    return mask


def candidate_columns(
    ids: np.ndarray, symbols: np.ndarray, mask: np.ndarray, *, exclude: list[str], responses: list[int]
) -> np.ndarray:
    """The columns of `mask` less the excluded ones, the responses and whatever shares a name with one."""
    allowed = mask & ~_named(exclude, ids, symbols, "exclude") & ~pd.Index(symbols).isin(symbols[responses])
    if (repeated := allowed & pd.Index(ids).duplicated(keep=False)).any():
        logger.info(f"Left out genes whose names repeat, as new data could not be aligned: {listing(ids[repeated])}.")
        allowed &= ~repeated
    if not allowed.any():
        raise ValueError("No predictors are left once the response, `exclude` and `mask_var` are applied.")
    return np.flatnonzero(allowed)


def locate(wanted: list[np.ndarray], available: list[np.ndarray]) -> np.ndarray:
    """Find genes in new data. Each side lists its ways of naming them: the index, then any symbols."""
    attempts = [(pd.Index(names), pd.Index(columns)) for names in wanted for columns in available]
    names, columns = max(attempts, key=lambda attempt: attempt[0].unique().isin(attempt[1]).sum())
    if len(missing := names[~names.isin(columns)]):
        raise KeyError(
            f"The data lack {len(missing):,} of the {len(names):,} genes that the model needs: {listing(missing)}. "
            "Refit with `mask_var=` set to the genes that both screens have."
        )
    repeated = names[names.isin(columns[columns.duplicated()]) | names.duplicated()]
    if len(repeated):
        raise ValueError(f"These predictors cannot be aligned, as their names repeat: {listing(repeated.unique())}.")
    is_wanted = columns.isin(names)
    return np.flatnonzero(is_wanted)[columns[is_wanted].get_indexer(names)]
