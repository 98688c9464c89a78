from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData
from threadpoolctl import threadpool_limits

from sc_cirrl._head import check_level
from sc_cirrl._pipeline._effects import Contrasts, significance_table
from sc_cirrl.get._tables import by_response, describe


def _ranking(contrasts: Contrasts, level: float, response: int) -> pd.DataFrame:
    model, found = contrasts.result.model, contrasts.effects(response)
    n_cells, min_cells = found.residual.n_cells, max(2, model.params["min_cells"])
    if n_cells[0] < min_cells or (n_cells[1:] < min_cells).all():
        raise ValueError(
            f"Ranking needs {min_cells} controls ({contrasts.labels[0]!r}) and a perturbation as large, with values of "
            f"{model.responses[response]!r}. For a response that was not measured, use `tl.effects`."
        )
    is_tested = (n_cells >= min_cells) & (np.arange(len(n_cells)) > 0)
    table = significance_table(found.unexplained, contrasts.labels, is_tested, level)
    return table.assign(n_cells=pd.Series(n_cells, contrasts.labels)).join(describe(model, table.index, response))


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
    `effect_high`, `pvalue`, `padj` (Benjamini-Hochberg), `n_cells` (those measured), `split` and `targets_response`.
    Perturbations under `min_cells` are not tested. With several responses, `response` is the outer index level.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=3000, n_genes=60, n_perturbations=10)
    >>> sc_cirrl.tl.fit(adata, env_key="target", response="gene3")
    >>> sc_cirrl.tl.rank_perturbations(adata).index[0]
    'gene3'
    """
    check_level(level)
    contrasts = Contrasts.read(adata, key)
    with threadpool_limits(1, "blas"):
        return by_response(contrasts.result.model, response, partial(_ranking, contrasts, level))
