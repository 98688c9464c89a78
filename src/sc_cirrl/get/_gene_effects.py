from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._store import Model, read_model
from sc_cirrl.get._gamma_path import stable_heads
from sc_cirrl.get._programs import latent_names
from sc_cirrl.get._tables import Responses, by_response


def _on_latents(model: Model) -> pd.DataFrame:
    genes = pd.Index(model.preprocessor.genes, name="gene")
    return pd.DataFrame(model.genes.on_latents, genes, latent_names(model.n_latent), copy=True)


def _on_prediction(model: Model, gammas: list[float], response: int) -> pd.DataFrame:
    table, loadings = (
        _on_latents(model),
        np.column_stack([model.genes.on_latents, model.genes.on_scores[:, response]]),
    )
    table.insert(0, "effect", loadings @ model.heads[response].coef)
    at_gammas = {f"gamma_{head.gamma:g}": loadings @ head.coef for head in stable_heads(model, response, gammas)}
    return table.assign(**at_gammas).sort_values("effect", key=np.abs, ascending=False, kind="stable")


def gene_effects(
    adata: AnnData, *, gammas: Iterable[float] | None = None, response: Responses = None, key: str | None = None
) -> pd.DataFrame:
    """Which genes drive the prediction and each latent.

    An effect is the change for one standard deviation of a gene, the other genes held fixed, in the model's best
    linear approximation over the training cells. It describes the predictor; it is not a causal effect.

    Parameters
    ----------
    adata
        An AnnData with a model.
    gammas
        Also give the effect on the prediction at these γ, as far as they are stable.
    response
        The response or responses to show. By default all, which are then the outer index level if there are several.
    key
        The model, if there are several.

    Returns
    -------
    A row per predictor, the strongest first: `effect` on the prediction, `latent_1` and so on for the latents, and
    `gamma_0.5` and so on for `gammas`. A model without a response has only the latents' columns.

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
    if not model.responses and gammas is None and response is None:
        return _on_latents(model)
    table_of = partial(_on_prediction, model, [] if gammas is None else list(gammas))
    return by_response(model, response, partial(map, table_of))
