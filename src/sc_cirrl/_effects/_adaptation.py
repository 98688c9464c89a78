"""Correcting each cell's prediction by a few measured cells of its perturbation."""

import numpy as np
from scipy.special import softmax

from sc_cirrl._effects._mixture import Mixture
from sc_cirrl._utils._groups import group_means, group_moments

#: The prior variances of a perturbation's own slopes, on the prediction and on all latents, relative to its offset's.
_OWN_SLOPE, _OWN_LATENT_SLOPES = 0.3, 0.15
#: A perturbation's cells may be noisier than the training ones: the degrees of freedom of that belief.
_TAIL_DOF = 10


def own_corrections(
    features: np.ndarray, residuals: np.ndarray, group: np.ndarray, prior: Mixture, cell_variance: float
) -> np.ndarray:
    """Each group's Bayesian regression of its known residuals on 1 and `features`, evaluated in all of its cells.

    `features` are the prediction and the latents, standardised. `prior` is that of each group's offset.
    """
    n_groups, n_latent, is_known = len(prior.chances), features.shape[1] - 1, ~np.isnan(residuals)
    design = np.column_stack([np.ones(len(group)), features - group_means(features, group, n_groups)[group]])
    sums = group_moments(np.column_stack([design[is_known], residuals[is_known]]), group[is_known], n_groups)
    xx, xy, yy, n_known = sums[:, :-1, :-1], sums[:, :-1, -1], sums[:, -1, -1], sums[:, 0, 0]
    relative = np.r_[1, _OWN_SLOPE, np.full(n_latent, _OWN_LATENT_SLOPES / n_latent)]
    coefs, log_evidence = [], []
    for variance in prior.variances.T:
        penalty = cell_variance / np.outer(variance, relative)
        precision = xx + penalty[..., None] * np.eye(len(relative))
        coefs.append(np.linalg.solve(precision, xy[..., None])[..., 0])
        misfit = np.maximum(yy - (coefs[-1] * xy).sum(1), 0) / cell_variance
        complexity = np.linalg.slogdet(precision)[1] - np.log(penalty).sum(1)
        log_evidence.append(-complexity / 2 - (n_known + _TAIL_DOF) / 2 * np.log1p(misfit / _TAIL_DOF))
    chances = softmax(np.log(prior.chances.T + 1e-300) + log_evidence, axis=0)
    return (design * np.einsum("cg,cgi->gi", chances, coefs)[group]).sum(1)
