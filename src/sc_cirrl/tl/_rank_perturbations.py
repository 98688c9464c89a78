from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._comparison import MIN_TESTED_CELLS, adjusted
from sc_cirrl._effects import unexplained
from sc_cirrl._head import check_level
from sc_cirrl._pipeline._comparing import By, Compared
from sc_cirrl._pipeline._describing import splits
from sc_cirrl._pipeline._effects import Evidence
from sc_cirrl._store import Result, read_result
from sc_cirrl._utils._cluster import one_blas_thread
from sc_cirrl.get._tables import by_response


def _min_cells(result: Result) -> int:
    return max(result.model.preprocessor.min_cells, MIN_TESTED_CELLS)


def _rankings(evidence: Evidence, level: float, responses: list[int]) -> list[pd.DataFrame]:
    """One context's table for each response, without the perturbations that are not tested."""
    residual, min_cells, names = evidence.residual, _min_cells(evidence.result), evidence.compared.perturbations
    estimate = unexplained(evidence.predicted, evidence.blind, residual)
    is_tested = (residual.n_cells >= min_cells) & evidence.has_reference(min_cells)
    pvalue = np.where(is_tested, np.maximum(2 * estimate.wrong_sign, residual.tail(estimate.z)), np.nan)
    low, high = estimate.interval(level)
    columns = {"effect": estimate.value, "effect_low": low, "effect_high": high, "pvalue": pvalue}
    columns |= {"padj": adjusted(pvalue), "n_cells": residual.n_cells}
    tables, is_unlike = [], evidence.is_unlike_training
    for r, split in zip(responses, splits(evidence.result, names, responses).T, strict=True):
        about = {"split": split, "targets_response": evidence.shifts.is_own[:, r], "unlike_training": is_unlike}
        table = pd.DataFrame({name: values[:, r] for name, values in columns.items()} | about, names)
        tables.append(table.iloc[np.lexsort((-np.abs(estimate.value[:, r]), pvalue[:, r]))].dropna(subset="pvalue"))
    return tables


def _tables(result: Result, compared: Compared, level: float, responses: list[int]) -> Iterator[pd.DataFrame]:
    contexts = Evidence.of_contexts(result, compared)
    by_context = [_rankings(evidence, level, responses) for evidence in contexts.values()]
    for r, *rankings in zip(responses, *by_context, strict=True):
        if not any(map(len, rankings)):
            raise ValueError(
                f"Ranking needs {_min_cells(result)} controls ({result.control!r}) and a perturbation as large, with "
                f"values of {result.model.responses[r]!r}. For a response that was not measured, use `tl.effects`."
            )
        yield rankings[0] if None in contexts else pd.concat(rankings, keys=list(contexts), names=["group"])


def rank_perturbations(
    adata: AnnData,
    *,
    response: str | Sequence[str] | None = None,
    by: By = None,
    groupby: str | None = None,
    replicate_key: str | None = None,
    key: str | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Find the perturbations that move a measured response more than the cells' state explains.

    **The column `effect` is a residual**, not the perturbation's effect on the response: for that, see
    :func:`~sc_cirrl.tl.effects`. A strong perturbation that the model predicts well has a residual near 0.

    It is the observed effect less the one predicted by models that never saw the perturbation. The test allows for the
    cells' noise and for the error that the model makes in an ordinary perturbation. The results are hypotheses, not
    causal proof: a large residual can also mean that the model extrapolates badly.

    Parameters
    ----------
    adata
        A fitted AnnData, or new cells with predictions, the response and controls.
    response
        The responses to rank for. By default, all.
    by, groupby, replicate_key
        As in :func:`~sc_cirrl.tl.effects`. With `groupby`, the index has a level `group` before the perturbations.
    key
        The model, if there are several.
    level
        The confidence of the interval.

    Returns
    -------
    A row per perturbation, the clearest first: `effect` (observed − predicted), its interval `effect_low` to
    `effect_high`, `pvalue`, `padj` (Benjamini-Hochberg), `n_cells` (those measured), `split`, `targets_response` and
    `unlike_training`. Perturbations under `min_cells` are not tested. With several responses, `response` is the outer
    index level.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=3000, n_genes=60, n_perturbations=10)
    >>> sc_cirrl.tl.fit(adata, env_key="target", response="gene3")
    >>> sc_cirrl.tl.rank_perturbations(adata).index[0]
    'gene3'
    """
    check_level(level)
    result = read_result(adata, key)
    result.model.positions(response)
    compared = Compared.read(adata, key, result, by=by, groupby=groupby, replicate_key=replicate_key)
    with one_blas_thread():
        return by_response(result.model, response, partial(_tables, result, compared, level))
