"""Equation 4 for a linear encoder, with its gradient written out so that the default fit needs no torch.

The cells are given by the white scores u of a few more programs than latents, and the latents are z = u E. Under the
decoder's Gaussian the scores have a covariance S. A draw of them given z is u′ + (z − u′E)(EᵀSE)⁻¹EᵀS, for any draw u′.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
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


def _power(matrix: np.ndarray, power: float) -> np.ndarray:
    """A positive definite matrix to a power."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-12) ** power) @ vectors.T


def _through_whitening(matrix: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """From a gradient in `_power(matrix, -0.5)` to one in the matrix."""
    values, vectors = np.linalg.eigh(matrix)
    roots = np.sqrt(values)
    slopes = -1 / np.add.outer(roots, roots) / np.outer(roots, roots)
    return vectors @ (vectors.T @ (gradient + gradient.T) @ vectors * slopes / 2) @ vectors.T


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
    - `log_sd`, (latents,), and `own_log_sd`, (Gaussians, latents), which add up.

    The decoder's factors are no weights. Given the latents the loss hardly depends on them, so steps would only
    spoil them as a description of the genes.
    """

    #: Of the scores, under the decoder.
    covariance: np.ndarray
    #: An error in the scores times this is as long as that in the genes, in units of a typical gene's deviation.
    metric: np.ndarray
    n_latent: int
    alpha: float

    @classmethod
    def of(cls, basis: np.ndarray, covariance: np.ndarray, decoder: Decoder, size: int, alpha: float) -> "Objective":
        """`basis` is (genes, programs), from genes to scores, and `covariance` is that of the cells' genes."""
        to_genes, typical = covariance @ basis, np.average(np.diag(covariance), weights=np.diag(covariance))
        shared = basis.T @ decoder.loadings
        of_scores = shared @ shared.T + (basis.T * decoder.own_variance) @ basis
        return cls(of_scores, _power(to_genes.T @ to_genes / typical, 0.5), size, alpha)

    @cached_property
    def _root(self) -> np.ndarray:
        return _power(self.covariance, 0.5)

    def encoder(self, weights: Weights) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """E, with orthonormal columns so that the latents stay white; and the map back for its gradient."""
        raw = np.vstack([np.eye(self.n_latent), weights["encoder"]])
        whitening = _power(raw.T @ raw, -0.5)

        def backward(of_encoder: np.ndarray) -> np.ndarray:
            of_raw = of_encoder @ whitening + 2 * raw @ _through_whitening(raw.T @ raw, raw.T @ of_encoder)
            return of_raw[self.n_latent :]

        return raw @ whitening, backward

    def _dpa(self, encoder: np.ndarray, batch: Batch) -> tuple[float, np.ndarray]:
        """The energy score of the cells given their latents, and its gradient in E."""
        covariance, root, as_cells = self.covariance, self._root, batch.scores.dtype
        precision = np.linalg.inv(encoder.T @ covariance @ encoder)
        slopes = precision @ encoder.T @ covariance
        # A cell and its draw have the same latents, so they differ only in what those leave.
        left = self.metric - encoder @ slopes @ self.metric
        loss, of_cells, of_draws = _energy(
            batch.scores @ left.astype(as_cells), batch.noise @ (root @ left).astype(as_cells)
        )

        of_left = batch.scores.T @ of_cells + root @ (batch.noise.transpose(0, 2, 1) @ of_draws).sum(0)
        of_projection = -of_left @ self.metric
        of_cross = precision @ encoder.T @ of_projection
        of_inner = -of_cross @ slopes.T
        return loss, of_projection @ slopes.T + covariance @ (of_cross.T + encoder @ (of_inner + of_inner.T))

    def __call__(self, weights: Weights, batch: Batch) -> tuple[dict[str, float], Weights]:
        """The losses, and the gradient of their weighted sum."""
        encoder, encoder_backward = self.encoder(weights)
        dpa, of_encoder = self._dpa(encoder, batch)

        # A Gaussian's mean follows its cells' as the encoder moves, so only the deviations from it are scored.
        draws = np.exp(weights["log_sd"] + weights["own_log_sd"][batch.group]) * batch.noise[..., : self.n_latent]
        energy, of_deviations, of_draws = _energy(batch.deviations @ encoder.astype(draws.dtype), draws)
        prior, weight = LATENT_SCALE * energy, LATENT_SCALE * self.alpha
        of_log_sd = group_sums((of_draws * draws).sum(0), batch.group, len(weights["own_log_sd"])) * weight
        return {"loss": dpa + self.alpha * prior, "dpa": dpa, "prior": prior}, {
            "encoder": encoder_backward(of_encoder + weight * batch.deviations.T @ of_deviations),
            "log_sd": of_log_sd.sum(0),
            "own_log_sd": of_log_sd,
        }


@dataclass(frozen=True)
class Refinement:
    #: (programs, latents): from scores to white latents.
    encoder: np.ndarray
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

    validation = batch(draw(validating, (_BATCH_SIZE,)), 0)
    start = {
        "encoder": np.zeros((n_programs - size, size)),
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
    return Refinement(objective.encoder(kept)[0], sd, pd.DataFrame(records))
