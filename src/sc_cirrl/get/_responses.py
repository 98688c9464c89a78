import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._head import check_level
from sc_cirrl._pipeline._describing import gamma_in_words, performance
from sc_cirrl._store import find, read_model, read_result
from sc_cirrl._utils._messages import listing
from sc_cirrl.get._tables import Responses
from sc_cirrl.get._uncertainty import added_risks


def predictions(
    adata: AnnData, *, observed: bool = False, response: Responses = None, key: str | None = None
) -> pd.DataFrame:
    """The predictions, as cells × responses.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    observed
        Give the measured values instead, in the same units and NaN where unknown.
    response
        The response or responses to show. By default, all.
    key
        The model, if there are several.

    Returns
    -------
    A row per cell and a column per response.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=1500, n_genes=60, n_perturbations=8)
    >>> sc_cirrl.tl.fit(adata, env_key="target", response=["fitness", "gene20"])
    >>> sc_cirrl.get.predictions(adata).shape
    (1500, 2)
    """
    result = read_result(adata, key)
    positions, values = result.model.positions(response), result.observed if observed else result.predicted
    return pd.DataFrame(
        values[:, positions], find(adata, key)[0].obs_names, np.array(result.model.responses)[positions]
    )


def responses(adata: AnnData, *, level: float = 0.9, key: str | None = None) -> pd.DataFrame:
    """How well each response is predicted in training perturbations that the model had not seen.

    Parameters
    ----------
    adata
        An AnnData with a model.
    level
        The share of new perturbations that `risk_bound` covers.
    key
        The model, if there are several.

    Returns
    -------
    A row per response:

    `left_out_mse`, `mse_of_mean`
        The model's MSE and that of a constant, averaged over the `n_targets` training targets.
    `gain`, `beats_mean`
        The share of the constant's MSE that the model removes, and whether that is clearly above zero.
    `gamma`, `uses_gamma`, `uses_score`
        The head's γ, and whether it acts: `gamma="auto"` usually keeps the predictor's score as it is, and then shows
        1. `uses_score` is false where the latents alone do as well.
    `risk_bound`
        See :func:`~sc_cirrl.get.risk_bound`.
    `worst_case_risk`
        The paper's largest MSE over the shifts of radius γ. It is NaN where the condition for it fails.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=1500, n_genes=60, n_perturbations=8)
    >>> sc_cirrl.tl.fit(adata, env_key="target", response=["fitness", "score"])
    >>> sc_cirrl.get.responses(adata)["beats_mean"].tolist()
    [True, True]
    """
    check_level(level)
    table, (of_screen, of_perturbations) = performance(read_model(adata, key), level), added_risks(adata, key, level)
    table["risk_bound"] += of_screen + of_perturbations
    table["worst_case_risk"] = np.where(of_screen, np.nan, table["worst_case_risk"])
    return table


def settings(adata: AnnData, *, key: str | None = None) -> pd.Series:
    """What a fit found and chose, in words.

    Parameters
    ----------
    adata
        An AnnData with a model.
    key
        The model, if there are several.

    Returns
    -------
    A line of text for each topic.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=1500, n_genes=60, n_perturbations=8)
    >>> sc_cirrl.tl.fit(adata, env_key="target")
    >>> sc_cirrl.get.settings(adata)["Controls"]
    "225 cells of 'non-targeting'"
    """
    model = read_model(adata, key)
    table = model.environments
    trained, held = (table["n_cells"][table["split"] == split] for split in ("train", "holdout"))
    lines = {
        "Controls": f"{table['n_cells'].iloc[0]:,} cells of {table['label'].iloc[0]!r}",
        "Perturbations": f"{len(trained):,} in training, with {trained.sum():,} cells; {len(held):,} held out",
        "Values": model.preprocessor.describe(),
        "Latents": f"{model.n_latent} ({model.representation.recipe})",
    }
    if model.responses:
        lines["Responses"] = listing(model.responses)
        lines["γ"] = gamma_in_words(model)
    return pd.Series(lines)
