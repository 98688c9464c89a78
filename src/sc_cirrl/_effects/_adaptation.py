"""Correcting the predictions for a new perturbation, from its cells as a group."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from sc_cirrl._head._head import Head, centred
from sc_cirrl._utils._groups import group_means, group_moments
from sc_cirrl._utils._linear import column_scale

#: A regression on noisy cells understates the slope between perturbations, whose means are nearly free of noise.
_EXTRA_SLOPE, _EXTRA_SLOPE_SD = 0.1, 0.1
#: Prior standard deviations of the latents' slopes: the ensemble's matter little, the other recipes' may.
_ENSEMBLE_LATENT_SD, _LATENT_SD = 0.03, 0.3
#: Most perturbations are as hard as the left-out ones, a few far harder: multiples of their variance, and chances.
_SCALES, _CHANCES = np.array([0.25, 1, 4, 16, 100]), np.array([0.35, 0.35, 0.2, 0.07, 0.025])
#: However easy those were, a new one may move the response directly: that variance, and its chance.
_SURPRISE, _SURPRISE_CHANCE = 10.0, 0.005
#: The prior variances of a perturbation's own slopes, on the prediction and on each latent, relative to its offset's.
_OWN_SLOPE, _OWN_LATENT_SLOPE = 0.3, 0.05
_TAIL_DOF = 10


@dataclass(frozen=True)
class Adapter:
    """What the left-out perturbations say about a new one, in units of the response's standard deviation."""

    control_mean: np.ndarray
    #: Maps centred latents to (prediction, standardised latents).
    features: np.ndarray
    unit: float
    #: From a perturbation's mean features to its mean residual.
    slopes: np.ndarray
    noise_variance: float
    offset_variance: float

    @classmethod
    def fit(cls, head: Head, gamma: float) -> "Adapter":
        scale, coef = column_scale(np.diag(head.problem.pooled)), head.problem.coef(gamma)
        unit, features = scale[-1], np.column_stack([coef / scale[-1], np.diag(1 / scale[:-1])])
        mse, bias = head.left_out(gamma)
        if not np.isfinite(mse).all():  # γ is unstable without some perturbation
            mse, bias = head.left_out(1)
        noise = max(np.average(mse - bias**2, weights=head.sizes) / unit**2, 1e-8)
        shifts, bias, sampling = (
            centred(head.cross_fitted)[0][1:, :-1] @ features,
            bias[1:] / unit,
            noise / head.sizes[1:],
        )
        is_ensemble = head.shrinkage > 0
        prior_mean = np.append(_EXTRA_SLOPE * is_ensemble, np.zeros(len(coef)))
        prior_sd = np.append(_EXTRA_SLOPE_SD, np.full(len(coef), _ENSEMBLE_LATENT_SD if is_ensemble else _LATENT_SD))
        offset_variance = max((bias**2 - sampling).mean(), 1e-3 * noise)
        weighted = shifts.T / (offset_variance + sampling)
        slopes = prior_mean + np.linalg.solve(
            weighted @ shifts + np.diag(prior_sd**-2), weighted @ (bias - shifts @ prior_mean)
        )
        return cls(head.control_mean[:-1], features, unit, slopes, noise, offset_variance)

    def corrections(self, z: np.ndarray, env: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """What to add to each cell's prediction. `residuals` (response − prediction) is NaN for unlabelled cells."""
        n_envs = env.max() + 1
        features = (z - self.control_mean) @ self.features
        means = group_means(features, env, n_envs)[env]
        blind = means @ self.slopes
        design, known = np.column_stack([np.ones(len(z)), features - means]), ~np.isnan(residuals)
        table = np.column_stack([design[known], residuals[known] / self.unit - blind[known]])
        coef = self._posterior_mean(group_moments(table, env[known], n_envs))
        return self.unit * (blind + (design * coef[env]).sum(1))

    def _posterior_mean(self, sums: np.ndarray) -> np.ndarray:
        """Each perturbation's Bayesian regression of its labelled residuals, averaged over the prior's scales."""
        xx, xy, yy, n = sums[:, :-1, :-1], sums[:, :-1, -1], sums[:, -1, -1], sums[:, 0, 0]
        relative = np.r_[1, _OWN_SLOPE, np.full(xy.shape[1] - 2, _OWN_LATENT_SLOPE)]
        coefs, log_evidence = [], []
        variances = np.append(_SCALES * self.offset_variance, _SURPRISE)
        for variance, chance in zip(variances, np.append(_CHANCES, _SURPRISE_CHANCE), strict=True):
            penalty = self.noise_variance / (variance * relative)
            precision = xx + np.diag(penalty)
            coefs.append(np.linalg.solve(precision, xy[..., None])[..., 0])
            misfit = np.maximum(yy - (coefs[-1] * xy).sum(1), 0) / self.noise_variance
            complexity = np.linalg.slogdet(precision)[1] - np.log(penalty).sum()
            log_evidence.append(np.log(chance) - complexity / 2 - (n + _TAIL_DOF) / 2 * np.log1p(misfit / _TAIL_DOF))
        return np.einsum("se,sei->ei", softmax(log_evidence, axis=0), coefs)
