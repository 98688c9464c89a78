"""Equation 4 for a linear encoder, with its gradient written out so that the default fit needs no torch.

The cells are given by the white scores u of a few more programs than latents, and the latents are z = u E. Under the
decoder's Gaussian the scores have a covariance S. A draw of them given z is u′ + (z − u′E)(EᵀSE)⁻¹EᵀS, for any draw u′.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np
import pandas as pd

from sc_cirrl._latents._decoder import Decoder
from sc_cirrl._utils._arrays import group_means, group_sums
from sc_cirrl._utils._networks import Training, adamw, flatten, unflatten

_N_STEPS, _BATCH_SIZE, _LEARNING_RATE = 20, 1024, 0.01
#: This share of the cells takes no step. One batch of them judges the start, and the weights after every second step.
_VALIDATION_SHARE = 0.2
#: L_G is taken with uncorrelated latents of this standard deviation, so that shrinking or copying them cannot lower it.
LATENT_SCALE = 15

Weights = dict[str, np.ndarray]


def _power(matrix: np.ndarray, power: float) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """A positive definite matrix to the power ±½, and the map from a gradient in that to one in the matrix."""
    values, vectors = np.linalg.eigh(matrix)
    roots = np.sqrt(np.maximum(values, 1e-12))
    slopes = 1 / np.add.outer(roots, roots) / (1 if power > 0 else -np.outer(roots, roots))

    def backward(gradient: np.ndarray) -> np.ndarray:
        return vectors @ (vectors.T @ (gradient + gradient.T) @ vectors * slopes / 2) @ vectors.T

    return (vectors * roots ** (2 * power)) @ vectors.T, backward


def _energy(observed: np.ndarray, draws: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """E‖X − X̂‖ − ½ E‖X̂ − X̂′‖ from (2, cells, columns) draws, and its gradients in both arguments."""
    gaps = np.stack([draws[0] - observed, draws[1] - observed, draws[0] - draws[1]])
    lengths = np.sqrt(np.einsum("gij,gij->gi", gaps, gaps)) + 1e-12
    gaps *= (0.5 / len(observed) / lengths)[..., None]
    of_observed = -(gaps[0] + gaps[1])
    gaps[0] -= gaps[2]
    gaps[1] += gaps[2]
    return float(lengths.mean(1, dtype=float) @ [0.5, 0.5, -0.5]), of_observed, gaps[:2]


@dataclass(frozen=True)
class Batch:
    #: (cells, programs): the scores, and the scores less the mean of the cell's Gaussian.
    scores: np.ndarray
    deviations: np.ndarray
    #: Each cell's Gaussian.
    group: np.ndarray
    #: (2, cells, programs): for two draws from the decoder. Its first columns serve the prior too.
    noise: np.ndarray


@dataclass(frozen=True)
class Objective:
    """L_DPA + α L_G.

    Its weights are all 0 at the start, but for the Gaussians' common standard deviations:

    - `encoder`, (spare programs, latents): what each latent takes from the spare programs;
    - `log_scale`, (factors,): how much stronger each of the decoder's factors is;
    - `log_sd`, (latents,), and `own_log_sd`, (Gaussians, latents), which add up.
    """

    #: (genes, programs): from genes to scores.
    basis: np.ndarray
    decoder: Decoder
    #: An error in the scores times this is as long as that in the genes, in units of a typical gene's deviation.
    metric: np.ndarray
    n_latent: int
    alpha: float

    @classmethod
    def of(cls, basis: np.ndarray, covariance: np.ndarray, decoder: Decoder, size: int, alpha: float) -> "Objective":
        to_genes, typical = covariance @ basis, np.average(np.diag(covariance), weights=np.diag(covariance))
        return cls(basis, decoder, _power(to_genes.T @ to_genes / typical, 0.5)[0], size, alpha)

    def encoder(self, weights: Weights) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """E, with orthonormal columns so that the latents stay white; and the map back for its gradient."""
        raw = np.vstack([np.eye(self.n_latent), weights["encoder"]])
        whitening, backward = _power(raw.T @ raw, -0.5)
        return raw @ whitening, lambda of_e: (of_e @ whitening + 2 * raw @ backward(raw.T @ of_e))[self.n_latent :]

    def _dpa(self, encoder: np.ndarray, log_scale: np.ndarray, batch: Batch) -> tuple[float, np.ndarray, np.ndarray]:
        """The energy score of the cells given their latents, and its gradients in E and in the decoder's weights."""
        decoder = self.decoder.rescaled(log_scale)
        shared = self.basis.T @ decoder.loadings
        covariance = shared @ shared.T + (self.basis.T * decoder.own_variance) @ self.basis
        root, root_backward = _power(covariance, 0.5)
        precision = np.linalg.inv(encoder.T @ covariance @ encoder)
        slopes = precision @ encoder.T @ covariance
        # A cell and its draw have the same latents, so they differ only in what those leave.
        left = self.metric - encoder @ slopes @ self.metric
        as_cells = batch.scores.dtype
        loss, of_cells, of_draws = _energy(
            batch.scores @ left.astype(as_cells), batch.noise @ (root @ left).astype(as_cells)
        )

        of_product = (batch.noise.transpose(0, 2, 1) @ of_draws).sum(0)
        of_projection = -(batch.scores.T @ of_cells + root @ of_product) @ self.metric
        of_cross = precision @ encoder.T @ of_projection
        of_inner = -of_cross @ slopes.T
        of_encoder = of_projection @ slopes.T + covariance @ (of_cross.T + encoder @ (of_inner + of_inner.T))
        of_covariance = encoder @ (of_cross + of_inner @ encoder.T)
        of_covariance = (of_covariance + of_covariance.T) / 2 + root_backward(of_product @ left.T)
        pulled = self.basis @ of_covariance
        of_own = (pulled * self.basis).sum(1) * (decoder.own_variance > self.decoder.least_own_variance)
        of_loadings = 2 * (pulled @ shared - of_own[:, None] * decoder.loadings)
        return loss, of_encoder, (decoder.loadings * of_loadings).sum(0)

    def __call__(self, weights: Weights, batch: Batch) -> tuple[dict[str, float], Weights]:
        """The losses, and the gradient of their weighted sum."""
        encoder, encoder_backward = self.encoder(weights)
        dpa, of_encoder, of_log_scale = self._dpa(encoder, weights["log_scale"], batch)

        # A Gaussian's mean follows its cells' as the encoder moves, so only the deviations from it are scored.
        draws = np.exp(weights["log_sd"] + weights["own_log_sd"][batch.group]) * batch.noise[..., : self.n_latent]
        energy, of_deviations, of_draws = _energy(batch.deviations @ encoder.astype(draws.dtype), draws)
        prior, weight = LATENT_SCALE * energy, LATENT_SCALE * self.alpha
        of_log_sd = group_sums((of_draws * draws).sum(0), batch.group, len(weights["own_log_sd"])) * weight
        return {"loss": dpa + self.alpha * prior, "dpa": dpa, "prior": prior}, {
            "encoder": encoder_backward(of_encoder + weight * batch.deviations.T @ of_deviations),
            "log_scale": of_log_scale,
            "log_sd": of_log_sd.sum(0),
            "own_log_sd": of_log_sd,
        }


@dataclass(frozen=True)
class Refinement:
    #: (programs, latents): from scores to white latents.
    encoder: np.ndarray
    #: For `Decoder.rescaled`.
    log_scale: np.ndarray
    #: (environments, latents).
    sd: np.ndarray
    #: By step, the validation cells' losses under the best weights so far.
    history: pd.DataFrame


def train(
    objective: Objective, scores: np.ndarray, env: np.ndarray, is_evident: np.ndarray, rng: np.random.Generator
) -> Refinement:
    """Descend from the start, and keep the weights that the validation cells like best, which may be the start's.

    An environment that has not evidently left the controls shares their Gaussian, so its label shapes nothing.
    """
    group_of_env, (n_cells, n_programs), size = np.cumsum(is_evident) * is_evident, scores.shape, objective.n_latent
    group, n_groups = group_of_env[env], is_evident.sum() + 1
    validating, stepping = np.split(rng.permutation(n_cells), [int(np.ceil(_VALIDATION_SHARE * n_cells))])
    means = group_means(scores[stepping], group[stepping], n_groups).astype(np.float32)

    def draw(among: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Halfway between counting every cell and every Gaussian equally."""
        shares = np.bincount(group)[group[among]] ** -0.5
        return rng.choice(among, shape, p=shares / shares.sum())

    rows = draw(stepping, (_N_STEPS, _BATCH_SIZE))
    # Drawing noise would take longer than a step, so each batch takes a stretch of this.
    noise = rng.standard_normal((2, 2 * _BATCH_SIZE, n_programs), np.float32)

    def batch(rows: np.ndarray, first_noise: int) -> Batch:
        some = scores[rows]
        return Batch(some, some - means[group[rows]], group[rows], noise[:, first_noise : first_noise + len(rows)])

    validation, n_factors = batch(draw(validating, (_BATCH_SIZE,)), 0), objective.decoder.loadings.shape[1]
    start = {
        "encoder": np.zeros((n_programs - size, size)),
        "log_scale": np.zeros(n_factors),
        "log_sd": np.log((scores[rows, :size] - means[group[rows], :size]).std((0, 1)) + 1e-6),
        "own_log_sd": np.zeros((n_groups, size)),
    }
    flat, steps = flatten(start), count()
    records: list[dict[str, float]] = []
    weights, best = unflatten(flat, start), flat.copy()

    def validate(step: int) -> None:
        losses = objective(weights, validation)[0]
        if not records or losses["loss"] < records[-1]["loss"]:
            best[:] = flat
            records.append({"step": step} | losses)
        else:
            records.append(records[-1] | {"step": step})

    def gradient_and_losses() -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if (step := next(steps)) % 2 == 0:
            validate(step)
        losses, gradient = objective(weights, batch(rows[step], int(rng.integers(_BATCH_SIZE))))
        return flatten(gradient), {"loss": np.array(losses["loss"])}

    adamw(
        flat, gradient_and_losses, n_steps=_N_STEPS, learning_rate=_LEARNING_RATE, weight_decay=0, training=Training()
    )
    validate(_N_STEPS)
    kept = unflatten(best, start)
    sd = np.exp(kept["log_sd"] + kept["own_log_sd"][group_of_env])
    return Refinement(objective.encoder(kept)[0], kept["log_scale"], sd, pd.DataFrame(records))
