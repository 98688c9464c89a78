"""Linear programs, refined by equation 4."""

import numpy as np
import pandas as pd
import torch

from sc_cirrl._latents._encoders import LinearEncoder
from sc_cirrl._latents._energy import energy_score
from sc_cirrl._latents._representation import Representation
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._linear import principal_axes
from sc_cirrl._utils._settings import Training
from sc_cirrl._utils._training import Losses, Weights, choose_device, descend, tensor


def fit_autoencoder(cells: Cells, n_latent: int | None, training: Training, rng: np.random.Generator) -> Representation:
    (n, d), sizes = cells.x.shape, np.bincount(cells.env, minlength=cells.n_envs)
    mean, depth = cells.x.mean(0), cells.depth[:, :1] if d >= 30 else cells.depth[:, :0]
    within = depth - group_means(depth, cells.env, cells.n_envs)[cells.env]
    slope = np.linalg.pinv(within.T @ within) @ (within.T @ (cells.x - mean))
    x = cells.x - mean - (depth - depth.mean(0)) @ slope
    covariance, shifts = x.T @ x / n, group_means(x, cells.env, cells.n_envs)
    values, axes = principal_axes(covariance + 10 * ((shifts.T * sizes) @ shifts - len(sizes) * covariance) / n, 48)
    k = n_latent or min(d, 10)
    u = x @ axes.astype(np.float32)
    spread = u.std(0) + 1e-6
    device = choose_device(training.device, 0)
    generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))
    start = {
        "encoder": np.eye(len(values), k)[None],
        "decoder": np.eye(k, len(values))[None] * spread,
        "noise": spread[None, None] * (np.arange(len(values)) >= k),
        "prior_mean": group_means(u / spread, cells.env, cells.n_envs)[None, :, :k],
    }
    data, scale, env = tensor(u, device), tensor(spread, device), torch.as_tensor(cells.env, device=device)

    def losses(weights: Weights) -> Losses:
        rows = torch.randint(n, (256,), generator=generator, device=device)
        z = data[rows] / scale @ weights["encoder"]
        z = z / (z.std(1, keepdim=True) + 1e-6)
        noise = torch.randn(512, len(values), generator=generator, device=device)
        dpa = energy_score(data[rows], (z @ weights["decoder"]).repeat(1, 2, 1) + weights["noise"] * noise)
        prior = energy_score(z, weights["prior_mean"][:, env[rows].repeat(2)] + noise[:, :k])
        return {"loss": dpa + training.alpha * prior, "dpa": dpa, "prior": prior}

    light = Training()
    descent = descend(start, losses, n_steps=60, learning_rate=0.001, training=light, device=device)
    weight = (axes / spread @ descent.weights["encoder"][0] * spread[:k]).astype(np.float32)
    depth_weight = np.zeros((cells.depth.shape[1], k), np.float32)
    depth_weight[: len(slope)] = -slope @ weight
    encoder = LinearEncoder(weight, depth_weight, -mean @ weight - cells.depth.mean(0) @ depth_weight)
    elbow = pd.DataFrame({"n_latent": np.arange(len(values)) + 1, "loss": values})
    return Representation("autoencoder", encoder, descent.history(), elbow)
