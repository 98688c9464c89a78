"""Choosing the recipe that learns the latents. No choice here depends on γ."""

import numpy as np

from sc_cirrl._latents._decoder import Decoder
from sc_cirrl._latents._recovery._recover import recover
from sc_cirrl._latents._representation import Found, Representation
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._linear import linear_approximation
from sc_cirrl._utils._settings import Training


def learn_latents(
    cells: Cells, *, objective: str, n_latent: int | None, training: Training, rng: np.random.Generator
) -> Found:
    """Train the published autoencoder if asked; else the true latents if the data have them; else the default one."""
    # These two import torch, which `predict` does without.
    from sc_cirrl._latents._autoencoder._fit import fit_autoencoder
    from sc_cirrl._latents._paper import fit_paper

    if objective == "paper":
        return fit_paper(cells, n_latent, training, rng)
    recovery_rng, autoencoder_rng = rng.spawn(2)
    return recover(cells, n_latent, recovery_rng) or fit_autoencoder(cells, n_latent, training, autoencoder_rng)


def learn_representation(
    cells: Cells,
    latent_genes: np.ndarray,
    *,
    objective: str,
    n_latent: int | None,
    training: Training,
    rng: np.random.Generator,
) -> Representation:
    """Learn an encoder of the `latent_genes`, which are positions among the cells' genes, and a decoder of them all."""
    from sc_cirrl._utils._training import torch_defaults

    seen = cells.with_genes(latent_genes)
    if n_latent and n_latent > len(latent_genes):
        raise ValueError(f"n_latent={n_latent} is more than the {len(latent_genes)} predictors.")
    with torch_defaults():
        found = learn_latents(seen, objective=objective, n_latent=n_latent, training=training, rng=rng)
    slopes, scale = linear_approximation(seen.x, found.encoder(seen.x, seen.depth))
    weights = np.zeros((cells.x.shape[1], slopes.shape[1]))
    weights[latent_genes] = slopes / scale[:, None]
    mean = cells.x.mean(0, dtype=float)
    decoder = Decoder.fit(cells.x - mean.astype(np.float32), mean, weights)
    return Representation(found.recipe, found.encoder, decoder, found.history, found.elbow)
