"""Choosing the recipe that learns the latents. No choice here depends on γ."""

import numpy as np

from sc_cirrl._latents._recovery._recover import recover
from sc_cirrl._latents._representation import Representation
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._settings import Training


def learn_latents(
    cells: Cells, *, objective: str, n_latent: int | None, training: Training, rng: np.random.Generator
) -> Representation:
    """Train the published autoencoder if asked; else the true latents if the data have them; else the default one."""
    # These two import torch, which `predict` does without.
    from sc_cirrl._latents._autoencoder._fit import fit_autoencoder
    from sc_cirrl._latents._paper import fit_paper

    if objective == "paper":
        return fit_paper(cells, n_latent, training, rng)
    recovery_rng, autoencoder_rng = rng.spawn(2)
    return recover(cells, n_latent, recovery_rng) or fit_autoencoder(cells, n_latent, training, autoencoder_rng)
