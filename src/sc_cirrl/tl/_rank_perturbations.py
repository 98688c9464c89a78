from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._comparison import MIN_TESTED_CELLS, adjusted
from sc_cirrl._effects import unexplained
from sc_cirrl._head import check_level
from sc_cirrl._pipeline._comparing import Compared
from sc_cirrl._pipeline._describing import splits
from sc_cirrl._pipeline._effects import Evidence
from sc_cirrl._store import read_result
from sc_cirrl._utils._cluster import one_blas_thread
from sc_cirrl.get._tables import by_response


def rank_perturbations(
    adata: AnnData, *, response: str | Sequence[str] | None = None, key: str | None = None, level: float = 0.95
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
    model, compared = result.model, Compared.read(adata, key, result)
    min_cells = max(model.preprocessor.min_cells, MIN_TESTED_CELLS)
    with one_blas_thread():
        (evidence,) = Evidence.of_contexts(result, compared).values()
        residual, estimate = evidence.residual, unexplained(evidence.predicted, evidence.blind, evidence.residual)
    has_reference = (residual.n_controls >= min_cells) | (evidence.blind.n_controls < min_cells) & (
        compared.by == "target"
    )
    is_tested, (low, high) = (residual.n_cells >= min_cells) & has_reference, estimate.interval(level)
    pvalue = np.where(is_tested, np.maximum(2 * estimate.wrong_sign, residual.tail(estimate.z)), np.nan)
    columns = {"effect": estimate.value, "effect_low": low, "effect_high": high, "pvalue": pvalue}
    columns |= {"padj": adjusted(pvalue), "n_cells": residual.n_cells}

    def ranking(r: int) -> pd.DataFrame:
        if not is_tested[:, r].any():
            raise ValueError(
                f"Ranking needs {min_cells} controls ({result.control!r}) and a perturbation as large, with values of "
                f"{model.responses[r]!r}. For a response that was not measured, use `tl.effects`."
            )
        table = pd.DataFrame({name: values[:, r] for name, values in columns.items()}, compared.perturbations)
        table = table.assign(
            split=splits(result, table.index, r),
            targets_response=evidence.shifts.is_own[:, r],
            unlike_training=evidence.is_unlike_training,
        )
        return table.iloc[np.lexsort((-np.abs(estimate.z[:, r]), pvalue[:, r]))[: is_tested[:, r].sum()]]

    return by_response(model, response, ranking)
