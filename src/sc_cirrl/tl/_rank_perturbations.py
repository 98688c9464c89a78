import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import stdtr, stdtrit

from sc_cirrl._head._calibration import check_level
from sc_cirrl._store._slots import Result, read_result
from sc_cirrl.get._errors import describe, scored_cells


def _residuals(result: Result) -> pd.DataFrame:
    """Each environment's out-of-sample residuals: cross-fitted if it was trained on here, else as predicted."""
    by_env = (-scored_cells(result)).groupby(level=0, observed=True)
    table = pd.DataFrame({"n_cells": by_env.size(), "mean": by_env.mean(), "variance": by_env.var()})
    table.index = table.index.astype(str)
    model = result.model
    if not model.applied:
        (mse, mean), n = model.head.left_out(model.gamma), model.head.sizes
        if not np.isfinite(mse).all():
            raise ValueError(
                f"γ = {model.gamma:g} is unstable once a perturbation is left out. Lower it with `set_gamma`."
            )
        stored = pd.DataFrame(
            {"n_cells": n.astype(int), "mean": mean, "variance": (mse - mean**2) * n / np.maximum(n - 1, 1)},
            model.trained,
        )
        stored = stored[stored.index.isin(table.index) | (np.arange(len(stored)) == 0)]
        table = pd.concat([stored, table.drop(stored.index, errors="ignore")])
    return table


def rank_perturbations(adata: AnnData, *, key: str | None = None, level: float = 0.95) -> pd.DataFrame:
    """Find the perturbations that move the response more than the cells' state explains.

    Each perturbation's mean residual, from a model that never saw it, is compared with the controls' by a t-test.
    The results are hypotheses, not causal proof: a large residual can also mean that the model extrapolates badly.

    Parameters
    ----------
    adata
        A fitted AnnData, or new cells with predictions, the response and controls.
    key
        The model, if there are several.
    level
        The confidence of the interval.

    Returns
    -------
    A row per perturbation, the clearest first: `effect` (observed − predicted, less the controls'), its interval
    `effect_low` to `effect_high`, `pvalue`, `padj` (Benjamini-Hochberg), `n_cells`, `split` and `targets_response`.
    Perturbations under `min_cells` are not tested. Training perturbations count with all their fitted cells.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=3000, n_genes=60, n_perturbations=10)
    >>> sc_cirrl.tl.fit(adata, env_key="target", response="gene3")
    >>> sc_cirrl.tl.rank_perturbations(adata).index[0]
    'gene3'
    """
    from scipy.stats import false_discovery_control

    check_level(level)
    result = read_result(adata, key)
    model, table = result.model, _residuals(result)
    if model.adapted:
        raise ValueError("Adapting absorbs the residuals that this tests. Use `predict` instead of `adapt`.")
    min_cells, control_name = max(2, model.params["min_cells"]), model.labelling.control_name
    table = table[table["n_cells"] >= min_cells]
    if control_name not in table.index or len(table) < 2:
        raise ValueError(
            f"Ranking needs {min_cells} controls ({control_name!r}) and a perturbation as large, with a response."
        )
    control, table = table.loc[control_name], table.drop(control_name)
    # A small group that happens to look quiet would give a false discovery, so none counts as quieter than controls.
    # The controls have a floor of their own, as no spread at all would give 0 / 0.
    least = max(control["variance"], 1e-9 * model.head.problem.pooled[-1, -1])
    own, shared = np.maximum(table["variance"], least) / table["n_cells"], least / control["n_cells"]
    error = np.sqrt(own + shared)
    dof = error**4 / (own**2 / (table["n_cells"] - 1) + shared**2 / (control["n_cells"] - 1))
    effect, margin = table["mean"] - control["mean"], stdtrit(dof, (1 + level) / 2) * error
    score = (effect / error).abs()
    pvalue = 2 * stdtr(dof, -score)
    ranking = pd.DataFrame(
        {
            "effect": effect,
            "effect_low": effect - margin,
            "effect_high": effect + margin,
            "pvalue": pvalue,
            "padj": false_discovery_control(pvalue),
            "n_cells": table["n_cells"],
        }
    )
    return ranking.join(describe(model, ranking.index)).iloc[np.lexsort((-score, pvalue))].rename_axis("perturbation")
