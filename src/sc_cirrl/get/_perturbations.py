import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._latents import Contrast, Gaussians
from sc_cirrl._pipeline._comparing import require_labels
from sc_cirrl._pipeline._describing import splits
from sc_cirrl._store import read_result
from sc_cirrl._store._plain import categorical


def _adjusted(pvalues: np.ndarray) -> np.ndarray:
    from scipy.stats import false_discovery_control

    adjusted, is_tested = pvalues.copy(), ~np.isnan(pvalues)
    adjusted[is_tested] = false_discovery_control(pvalues[is_tested])
    return adjusted


def perturbations(adata: AnnData, *, key: str | None = None) -> AnnData:
    """Each perturbation's place in the latents, and whether it differs from the controls'.

    The test is Hotelling's, on cells whose distance from the controls is capped. With `batch_key`, cells are compared
    with their own batch's controls. It holds for training perturbations too, as only those that are already far from
    chance shape the default latents.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    key
        The model, if there are several.

    Returns
    -------
    Perturbations × latents for the cells that are present, the controls included:

    `X`, `obsm["covariance"]`
        The mean of the cells' latents, and their covariance (perturbations × latents × latents).
    `obs["n_cells"]`, `obs["split"]`
        The number of cells, and `"control"`, `"train"`, `"holdout"` or `"unused"`.
    `obs["distance"]`
        The Mahalanobis distance from the controls, in standard deviations of a perturbation's cells. The part that is
        due to sampling is taken out, so it can be compared between large and small perturbations. For a
        weak hit that was trained on, it is somewhat high.
    `obs["pvalue"]`, `obs["padj"]`
        The test that the mean is the controls', and its Benjamini-Hochberg adjustment. Without controls among the
        cells, these and the distance are NaN.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=2000, n_genes=100, n_perturbations=5, n_null=2)
    >>> sc_cirrl.tl.fit(adata, env_key="target")
    >>> sc_cirrl.get.perturbations(adata).obs.query("padj < 0.01").index.tolist()
    ['gene0', 'gene1', 'gene2', 'gene3', 'gene4']
    """
    result = read_result(adata, key)
    require_labels(result)
    is_labelled = result.env.codes >= 0
    codes, group = np.unique(result.env.codes[is_labelled], return_inverse=True)
    labels = pd.Index(result.env.categories[codes].astype(str), dtype=object, name="perturbation")
    z, split = result.latents[is_labelled].astype(float), splits(result, labels)

    gaussians, distances, pvalues = Gaussians.of(z, group), *np.full((2, len(labels)), np.nan)
    if (control := labels.get_indexer([result.control])[0]) >= 0:
        contrast = Contrast.of(
            z, group, control, 0 * group if result.batch is None else result.batch.codes[is_labelled].astype(int)
        )
        distances, pvalues = contrast.distances(), contrast.pvalues()
    columns = {"n_cells": gaussians.sizes, "split": categorical(split), "distance": distances, "pvalue": pvalues}
    return AnnData(
        gaussians.mean,
        obs=pd.DataFrame(columns | {"padj": _adjusted(pvalues)}, labels),
        var=pd.DataFrame(index=pd.Index([f"latent_{i + 1}" for i in range(z.shape[1])], dtype=object)),
        obsm={"covariance": gaussians.covariance},
    )
