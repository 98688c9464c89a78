from collections.abc import Sequence

import pandas as pd
from anndata import AnnData
from scipy.special import ndtri

from sc_cirrl._comparison import adjusted, compare
from sc_cirrl._head import check_level
from sc_cirrl._pipeline._comparing import Compared
from sc_cirrl._store import read_result
from sc_cirrl.get._tables import by_response, describe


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
    result = read_result(adata, key)
    compared = Compared.read(adata, key, result)
    found = compare(compared.design, compared.observed - compared.blind(result.model.heads))

    def table(r: int) -> pd.DataFrame:
        effect, margin, pvalue = (
            found.shift[:, r],
            ndtri((1 + level) / 2) * found.variance[:, r] ** 0.5,
            found.pvalue[:, r],
        )
        columns = {"effect": effect, "effect_low": effect - margin, "effect_high": effect + margin, "pvalue": pvalue}
        rows = pd.DataFrame(
            columns | {"padj": adjusted(pvalue), "n_cells": found.n_cells[:, r]}, compared.perturbations
        )
        return rows.join(describe(result, rows.index, r)).sort_values("pvalue")

    return by_response(result.model, response, table)
