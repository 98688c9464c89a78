"""Which cells escaped their perturbation: a mixture of its Gaussian in the latents and the controls'."""

import numpy as np
from scipy import sparse
from scipy.special import expit

from sc_cirrl._latents._map import Regression
from sc_cirrl._utils._linear import whitener

_N_ROUNDS = 30


def escape_probabilities(fit: Regression, is_hit: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each cell, the probability that it is a draw from its batch's controls. NaN if it carries several.

    Both Gaussians have the controls' covariance. Each hit's mean and share of escapes are found by EM. The mean starts
    at its row of `expected`, which also counts as one more cell for each latent. A cell is judged by the mean of the
    others, or it would look perturbed merely by being unusual. Cells of the other perturbations are like the controls.
    """
    design, whitening = fit.design, whitener(fit.unperturbed_covariance()[0])
    n_carried = np.diff(design.carries.indptr)
    escape = np.where(design.is_used & (n_carried <= 1), 1.0, np.nan)
    rows = np.flatnonzero((n_carried == 1) & (design.carries @ is_hit > 0))
    carries = sparse.csr_array(design.carries[rows])
    z, group, expected = fit.from_controls[rows] @ whitening, carries.indices, expected @ whitening
    squares, sizes, prior_cells = np.einsum("ij,ij->i", z, z), carries.sum(axis=0), z.shape[1]

    is_perturbed = np.full(len(rows), 0.5)
    for _ in range(_N_ROUNDS):
        carries.data = is_perturbed
        n_perturbed = carries.sum(axis=0)
        weight = n_perturbed + prior_cells
        mean = (carries.T @ z + prior_cells * expected) / weight[:, None]
        from_mean = squares - 2 * np.einsum("ij,ij->i", z, mean[group]) + (mean**2).sum(axis=1)[group]
        from_others = from_mean / (1 - is_perturbed / weight[group]) ** 2
        log_odds = np.log((n_perturbed + 1) / (sizes - n_perturbed + 1))
        is_perturbed = expit(log_odds[group] + (squares - from_others) / 2)
    escape[rows] = 1 - is_perturbed
    return escape
