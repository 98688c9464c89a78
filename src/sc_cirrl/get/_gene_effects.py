from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._store._slots import read_model
from sc_cirrl.get._gamma_path import stable_gammas


def gene_effects(adata: AnnData, *, gammas: Iterable[float] | None = None, key: str | None = None) -> pd.DataFrame:
    """Which genes drive the prediction and each latent.

    An effect is the change for one standard deviation of a gene, the other genes held fixed, in the model's best
    linear approximation over the training cells. It describes the predictor; it is not a causal effect.

    Parameters
    ----------
    adata
        An AnnData with a model.
    gammas
        Also give the effect on the prediction at these γ, as far as they are stable.
    key
        The model, if there are several.

    Returns
    -------
    A row per predictor, the strongest first: `effect` on the prediction, `latent_1` and so on for the latents, and
    `gamma_0.5` and so on for `gammas`.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=3000, n_genes=60, n_perturbations=10)
    >>> sc_cirrl.tl.fit(adata, env_key="target", response="score")
    >>> top = sc_cirrl.get.gene_effects(adata).index[0]
    >>> bool(adata.var.loc[top, "score_weight"] != 0)
    True
    """
    model = read_model(adata, key)
    columns = {"effect": model.loadings @ model.coef}
    columns |= {f"latent_{i}": loading for i, loading in enumerate(model.loadings.T, start=1)}
    for gamma in stable_gammas(model, () if gammas is None else gammas):
        columns[f"gamma_{gamma:g}"] = model.loadings @ model.head.solve(gamma)[0]
    table = pd.DataFrame(columns, pd.Index(model.features.symbols[: model.features.n_predictors], name="gene"))
    return table.iloc[np.argsort(-np.abs(columns["effect"]), kind="stable")]
