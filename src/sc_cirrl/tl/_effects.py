from collections.abc import Sequence

import pandas as pd
from anndata import AnnData

from sc_cirrl._head import check_level
from sc_cirrl._pipeline._comparing import By, Compared
from sc_cirrl._pipeline._effects import effects_table
from sc_cirrl._store import read_result
from sc_cirrl._utils._cluster import one_blas_thread


def effects(
    adata: AnnData,
    *,
    response: str | Sequence[str] | None = None,
    by: By = None,
    groupby: str | None = None,
    replicate_key: str | None = None,
    key: str | None = None,
    level: float = 0.9,
) -> pd.DataFrame:
    """Estimate how much each perturbation changes each response, whether or not the response was measured.

    An effect is a perturbation's mean response less that of the controls in its own batches. The mean of its cells'
    predictions understates it, as a regression on noisy cells is shrunk. That shrinkage is removed, and the interval
    includes the error that the model made on left-out training perturbations. Measured cells are then used as far as
    they go. The manual's page on effects has the method.

    Parameters
    ----------
    adata
        Cells after :func:`~sc_cirrl.tl.fit` or :func:`~sc_cirrl.tl.predict`, with labels and controls. The response
        may be NaN or absent in any of them.
    response
        The responses to report. By default, all.
    by
        `"label"` gives a row for each label. `"target"` gives one for each target, from all the cells that carry it
        and adjusted for their other targets. That is the default where most cells' labels are too rare to be groups.
    groupby
        A column of `obs` with cell lines or cultures, in each of which the effects are estimated.
    replicate_key
        A column of `obs` with wells or donors, whose spread then enters the error.
    key
        The model, if there are several.
    level
        The confidence of the interval.

    Returns
    -------
    A row for each `response` and `perturbation`, each response's clearest effect first.

    `n_cells`, `n_measured`
        The perturbation's cells, and those among them with the response.
    `effect`, `effect_low`, `effect_high`
        The best estimate and its interval. It is `observed` where all cells are measured. Where none is, it is
        `predicted`, plus what training measured of the same targets, as far as the two screens are alike.
    `pvalue`, `padj`
        For no effect, and adjusted over one response's perturbations by Benjamini and Hochberg's method. Neither is
        below the chance that the sign is wrong. So at most about 5% of the hits at 5% are null or of the wrong sign.
        Both are 1 for a perturbation of under three cells.
    `predicted`
        From the genes alone. For a training perturbation it comes from models that never saw its response.
    `observed`
        The plain difference between the measured cells and the measured controls.
    `explained`, `unexplained`
        Where cells are measured, `effect` in two parts: `predicted`, which the cells' state explains, and the rest.
        :func:`~sc_cirrl.tl.rank_perturbations` tests the rest.
    `targets_response`
        Whether it targets the response's own gene, whose knockdown the other genes cannot show.
    `unlike_training`
        Whether it moves the genes in a way that no training perturbation did. A predicted effect may then be far too
        small, and its interval is wide.
    `group`, `padj_differs`
        With `groupby`: the context of the row, and the adjusted p-value for the same effect in every context.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=6000, n_genes=100, n_perturbations=20)
    >>> train, new = adata[:3000].copy(), adata[3000:].copy()
    >>> del new.obs["fitness"]
    >>> sc_cirrl.tl.fit(train, env_key="target", response="fitness")
    >>> sc_cirrl.tl.predict(new, train)
    >>> table = sc_cirrl.tl.effects(new)
    >>> len(table), int(table["n_measured"].sum())
    (20, 0)
    """
    check_level(level)
    result = read_result(adata, key)
    responses = result.model.positions(response)
    compared = Compared.read(adata, key, result, by=by, groupby=groupby, replicate_key=replicate_key)
    with one_blas_thread():
        return effects_table(result, compared, responses, level)
