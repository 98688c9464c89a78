"""Equation 4 for a linear encoder, with the cells given by their leading programs."""

from dataclasses import dataclass
from itertools import count

import numpy as np
import pandas as pd
import torch

from sc_cirrl._latents._energy import energy_score
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._settings import Training
from sc_cirrl._utils._training import Losses, Weights, choose_device, descend, tensor, threads

_N_STEPS, _BATCH_SIZE, _LEARNING_RATE = 40, 512, 0.01
_STEPS_PER_RECORD, _RECORDED_CELLS = 4, 1024
#: L_G is taken with uncorrelated latents of this standard deviation, so that shrinking or copying them cannot lower it.
_LATENT_SCALE = 30


@dataclass(frozen=True)
class _Batch:
    rows: torch.Tensor
    #: (2, cells, programs): for two draws from the decoder, and from the prior.
    noise: torch.Tensor


@dataclass(frozen=True)
class _Objective:
    """L_DPA + α L_G."""

    #: (cells, programs), centred.
    scores: torch.Tensor
    covariance: torch.Tensor
    env: torch.Tensor
    env_means: torch.Tensor
    #: Marks the environments whose Gaussians may pull on the encoder.
    is_evident: torch.Tensor
    alpha: float

    def whitened(self, encoder: torch.Tensor) -> torch.Tensor:
        """The encoder whose latents are uncorrelated with unit variance, each made from those up to it."""
        root = torch.linalg.cholesky(encoder.T @ self.covariance @ encoder, upper=True)
        return torch.linalg.solve_triangular(root, encoder, upper=True, left=False)

    def __call__(self, weights: Weights, batch: _Batch) -> Losses:
        scores, env = self.scores[batch.rows], self.env[batch.rows]
        encoder = self.whitened(weights["encoder"])
        z = scores @ encoder
        decoded = torch.addcmul(z @ weights["decoder"], weights["decoder_noise"], batch.noise)
        dpa = energy_score(scores, decoded.flatten(0, 1)[None])

        # A Gaussian's mean follows its cells' as the encoder moves, so only the deviations from it are scored.
        deviations = z - self.env_means[env] @ encoder
        deviations = torch.where(self.is_evident[env, None], deviations, deviations.detach())
        drawn = weights["prior_log_sd"].index_select(0, env).exp() * batch.noise[..., : z.shape[1]]
        prior = _LATENT_SCALE * energy_score(deviations, drawn.flatten(0, 1)[None])
        return {"loss": dpa + self.alpha * prior, "dpa": dpa, "prior": prior}


def _start(covariance: np.ndarray, n_envs: int, size: int) -> dict[str, np.ndarray]:
    """The first programs as latents, their least-squares decoder, and Gaussians of unit variance."""
    encoder = np.eye(len(covariance), size) @ np.linalg.inv(np.linalg.cholesky(covariance[:size, :size])).T
    decoder = encoder.T @ covariance
    return {
        "encoder": encoder,
        "decoder": decoder,
        "decoder_noise": np.sqrt(np.maximum(np.diag(covariance) - (decoder**2).sum(0), 1e-6)),
        "prior_log_sd": np.zeros((n_envs, size)),
    }


@threads(1)
def train(
    scores: np.ndarray,
    cells: Cells,
    is_evident: np.ndarray,
    n_latent: int,
    training: Training,
    rng: np.random.Generator,
) -> tuple[np.ndarray, pd.DataFrame]:
    """The trained map from program scores to white latents, and the losses on the way, always on the same cells."""
    covariance = (scores.T @ scores).astype(float) / len(scores)
    device = choose_device(training.device, 5 * _BATCH_SIZE * covariance.size)
    generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))
    objective = _Objective(
        tensor(scores, device),
        tensor(covariance, device),
        torch.tensor(cells.env, dtype=torch.long, device=device),
        tensor(group_means(scores, cells.env, len(is_evident)), device),
        torch.tensor(is_evident, device=device),
        training.alpha,
    )
    sample = rng.choice(len(scores), _N_STEPS * _BATCH_SIZE + _RECORDED_CELLS, p=cells.weights / len(scores))
    rows = torch.tensor(sample, device=device)

    def batch(rows: torch.Tensor) -> _Batch:
        return _Batch(rows, torch.randn(2, len(rows), len(covariance), generator=generator, device=device))

    recorded, steps, records = batch(rows[-_RECORDED_CELLS:]), count(), []

    @torch.no_grad()
    def record(step: int, weights: Weights) -> None:
        records.append({"step": step} | {name: loss.item() for name, loss in objective(weights, recorded).items()})

    def losses(weights: Weights) -> Losses:
        if (step := next(steps)) % _STEPS_PER_RECORD == 0:
            record(step, weights)
        return objective(weights, batch(rows[step * _BATCH_SIZE : (step + 1) * _BATCH_SIZE]))

    descent = descend(
        _start(covariance, len(is_evident), n_latent),
        losses,
        n_steps=_N_STEPS,
        learning_rate=_LEARNING_RATE,
        training=Training(),
        device=device,
    )
    weights = {name: tensor(array, device) for name, array in descent.weights.items()}
    record(_N_STEPS, weights)
    return objective.whitened(weights["encoder"]).cpu().numpy(), pd.DataFrame(records)
