"""Choosing the recipe that learns the latents. No choice here depends on γ.

Importing torch takes longer than most fits, so it waits until a recipe needs it. The default on real screens does not.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from sc_cirrl._latents._autoencoder import fit_autoencoder
from sc_cirrl._latents._charts import first_guess
from sc_cirrl._latents._representation import Representation
from sc_cirrl._utils._arrays import some_columns
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._networks import Training


def learn_representation(
    cells: Cells,
    latent_genes: np.ndarray,
    *,
    objective: str,
    n_latent: int | None,
    training: Training,
    rng: np.random.Generator,
    targeted: sparse.csr_array | None = None,
) -> Representation:
    """Train the published autoencoder if asked; else the true latents if the data have them; else the default one.

    The encoder reads the `latent_genes`, which are positions among the cells' genes. The decoder describes them all.
    `targeted` is (environments, genes), and marks the transcripts of each one's own targets.
    """
    if n_latent and n_latent > len(latent_genes):
        raise ValueError(f"n_latent={n_latent} is more than the {len(latent_genes)} predictors.")
    if objective == "paper":
        from sc_cirrl._latents._paper import fit_paper

        seen = replace(cells, x=some_columns(cells.x, latent_genes))
        return fit_paper(seen, n_latent, training, rng).described(cells, latent_genes, rng)
    if training.device not in ("auto", "cpu"):
        from sc_cirrl._utils._training import choose_device

        choose_device(training.device, work=0)  # refuses a device that cannot be used
    recovery_rng, autoencoder_rng = rng.spawn(2)
    if guess := first_guess(cells, latent_genes, n_latent, recovery_rng):
        from sc_cirrl._latents._recovery import recover

        if found := recover(cells, guess, n_latent, recovery_rng):
            return found.described(cells, latent_genes, rng)
    if targeted is None:
        targeted = sparse.csr_array((cells.n_envs, cells.x.shape[1]), dtype=bool)
    is_own = targeted[:, latent_genes].toarray().astype(bool)
    return fit_autoencoder(cells, latent_genes, is_own, n_latent, training.alpha, autoencoder_rng)
