import pandas as pd
from anndata import AnnData

from sc_cirrl._store import read_model


def latent_names(n_latent: int) -> pd.Index:
    return pd.Index([f"latent_{i + 1}" for i in range(n_latent)], dtype=object)


def programs(adata: AnnData, *, key: str | None = None) -> pd.DataFrame:
    """Each latent's program: the genes that rise and fall with it, according to the decoder.

    A perturbation's shift in the latents, times these, is the change in the genes that runs through the programs. They
    are not the weights by which the encoder reads a latent: :func:`~sc_cirrl.get.gene_effects` has those.

    Parameters
    ----------
    adata
        An AnnData with a model.
    key
        The model, if there are several.

    Returns
    -------
    Genes × latents: the change in each predictor, on the model's scale, for one unit of the latent while the other
    latents are held. The latents come in order of importance, and their signs are arbitrary.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=2000, n_genes=100, n_perturbations=5)
    >>> sc_cirrl.tl.fit(adata, env_key="target", n_latent=4)
    >>> programs = sc_cirrl.get.programs(adata)
    >>> programs.shape
    (100, 4)
    >>> leading_genes = programs["latent_1"].abs().nlargest(10).index
    """
    model = read_model(adata, key)
    table = pd.DataFrame(
        model.representation.programs,
        pd.Index(model.preprocessor.genes, name="gene"),
        latent_names(model.n_latent),
        copy=True,
    )
    if table.isna().any(axis=None):
        raise ValueError("This model is from sc_cirrl 0.1, which kept no decoder. Fit it again.")
    return table
