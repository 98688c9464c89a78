"""The published recipe: a distributional autoencoder with a Gaussian prior for each environment (equation 4)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from sc_cirrl._latents._representation import Found, NetworkEncoder
from sc_cirrl._utils._arrays import group_means, principal_axes, weighted_gram
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._networks import Layers, Training, forward, new_layers, select
from sc_cirrl._utils._training import Losses, Weights, choose_device, descend, tensor, threads, torch_defaults

_MAX_AUTO_LATENTS = 8
_MAX_NOISE_INPUTS = 16
_EVALUATION_CELLS = 20_000


def energy_score(observed: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """E‖X − X̂‖ − ½ E‖X̂ − X̂′‖ for each model, from two draws for each cell, stacked along the cells."""
    pair = draws.unflatten(1, (2, -1))
    distance = torch.linalg.vector_norm(pair - observed.unsqueeze(-3), dim=3).mean((1, 2))
    return distance - 0.5 * torch.linalg.vector_norm(torch.sub(*pair.unbind(1)), dim=2).mean(1)


def _part(weights: Layers, prefix: str) -> Layers:
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def _start(x: np.ndarray, env: np.ndarray, sizes: list[int], training: Training, rng: np.random.Generator) -> Layers:
    """Weights for one autoencoder of each size. The linear paths start as principal components with Gaussian noise."""
    (n, d), n_models, k = x.shape, len(sizes), max(sizes)
    n_noise, hidden = min(d, _MAX_NOISE_INPUTS), [training.units] * (training.depth or 1)
    networks = {
        "encoder": new_layers(n_models, [d, *hidden, k], rng, skip=training.skip),
        "decoder": new_layers(n_models, [k + n_noise, *hidden, d], rng, skip=training.skip),
    }
    n_envs = env.max() + 1
    weights = {
        "prior_mean": np.zeros((n_models, n_envs, k)),
        "prior_root": np.tile(np.eye(k), (n_models, n_envs, 1, 1)),
    }
    if training.skip:
        covariance = weighted_gram(x, np.full(n, 1 / n))
        values, axes = principal_axes(covariance, k + n_noise)
        spread = np.sqrt(np.maximum(values, 1e-6))
        networks["encoder"]["skip"][:] = axes[:, :k] / spread[:k]
        weights["prior_mean"][:] = group_means(x @ networks["encoder"]["skip"][0], env, n_envs)
        weights["gene_noise"] = np.zeros((n_models, 1, d))
        for model, size in enumerate(sizes):
            loadings = (axes * spread).T[: size + n_noise]
            networks["decoder"]["skip"][model, :size] = loadings[:size]
            networks["decoder"]["skip"][model, k : k + len(loadings) - size] = loadings[size:]
            weights["gene_noise"][model] = np.sqrt(np.maximum(np.diag(covariance) - (loadings**2).sum(0), 0))
    for prefix, layers in networks.items():
        for i in range(len(hidden) if training.batch_norm else 0):
            layers[f"gain{i}"], layers[f"shift{i}"] = (
                np.ones_like(layers[f"bias{i}"]),
                np.zeros_like(layers[f"bias{i}"]),
            )
        weights |= {f"{prefix}_{name}": value for name, value in layers.items()}
    return weights


def _run(layers: Layers, x: torch.Tensor, folded: Layers | None = None) -> torch.Tensor:
    """A forward pass. With batch norm, `folded` receives plain layers that have this batch's statistics built in."""

    def normalise(i: int, hidden: torch.Tensor) -> torch.Tensor:
        variance, mean = torch.var_mean(hidden, dim=1, keepdim=True, correction=0)
        gain = layers[f"gain{i}"] * (variance + 1e-5).rsqrt()
        shift = layers[f"shift{i}"] - mean * gain
        if folded is not None:
            folded[f"weight{i}"], folded[f"bias{i}"] = layers[f"weight{i}"] * gain, layers[f"bias{i}"] * gain + shift
        return torch.addcmul(shift, hidden, gain)

    return forward(layers, x, normalise if "gain0" in layers else None)


@dataclass(frozen=True)
class _Objective:
    """L_DPA + α L_G, with L_DPA in the data's units."""

    x: torch.Tensor
    env: torch.Tensor
    #: (models, 1, latents): which latents each model has.
    mask: torch.Tensor
    scale: float
    alpha: float
    generator: torch.Generator

    def _noise(self, n_cells: int, size: int) -> torch.Tensor:
        """Noise for two draws a cell. The models share it, which makes their losses easier to compare."""
        return torch.randn(2 * n_cells, size, generator=self.generator, device=self.x.device)

    def __call__(self, weights: Weights, rows: torch.Tensor | slice, folded: Layers | None = None) -> Losses:
        x, env, k = self.x[rows], self.env[rows].repeat(2), self.mask.shape[2]
        z = _run(_part(weights, "encoder_"), x.expand(len(self.mask), -1, -1), folded) * self.mask
        noise = self._noise(len(x), weights["decoder_weight0"].shape[1] - k).expand(len(z), -1, -1)
        decoded = _run(_part(weights, "decoder_"), torch.cat([z.repeat(1, 2, 1), noise], 2))
        if "gene_noise" in weights:
            decoded = torch.addcmul(decoded, weights["gene_noise"], self._noise(*x.shape))
        spread = (weights["prior_root"].index_select(1, env).tril() * self._noise(len(x), k)[:, None]).sum(3)
        dpa = self.scale * energy_score(x, decoded)
        prior = energy_score(z, (weights["prior_mean"].index_select(1, env) + spread) * self.mask)
        return {"loss": dpa + self.alpha * prior, "dpa": dpa, "prior": prior}


def elbow(losses: np.ndarray) -> int:
    """The position furthest below the line from the first loss to the last; the next one if the bend is slight."""
    drop = losses[0] - losses[-1]
    if len(losses) < 3 or drop <= 0:
        return int(losses.argmin())
    bend = int((np.linspace(losses[0], losses[-1], len(losses)) - losses).argmax())
    return bend if losses[bend] - losses[-1] < 0.25 * drop else bend + 1


@torch_defaults()
def fit_paper(cells: Cells, n_latent: int | None, training: Training, rng: np.random.Generator) -> Found:
    """Train the autoencoder, at every size up to 8 at once if none is given. It never sees the response."""
    (n, d), mean = cells.x.shape, cells.x.mean(0, dtype=float).astype(np.float32)
    x = cells.x - mean
    scale = float(np.sqrt(np.einsum("ij,ij->", x, x, dtype=float) / x.size))
    x /= scale
    sizes = [n_latent] if n_latent else list(range(1, min(d, _MAX_AUTO_LATENTS) + 1))
    start = _start(x, cells.env, sizes, training, rng)
    network_size = sum(value.size for name, value in start.items() if not name.startswith("prior"))
    device = choose_device(training.device, 5 * min(n, training.batch_size) * network_size)
    generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))
    mask = tensor(np.arange(max(sizes)) < np.reshape(sizes, (-1, 1, 1)), device)
    objective = _Objective(
        tensor(x, device), torch.as_tensor(cells.env, device=device), mask, scale, training.alpha, generator
    )

    def losses(weights: Weights) -> Losses:
        if training.batch_size >= n:
            return objective(weights, slice(None))
        return objective(weights, torch.randint(n, (training.batch_size,), generator=generator, device=device))

    # Small sizes converge last, so comparing sizes takes longer.
    n_steps, rate = training.n_steps or (300 if n_latent else 1000), training.learning_rate or 0.01
    descent = descend(start, losses, n_steps=n_steps, learning_rate=rate, training=training, device=device)

    finals, encoders, rows = [], [], slice(None, None, -(-n // _EVALUATION_CELLS))
    for model, size in enumerate(sizes):
        weights = {name: tensor(value, device) for name, value in select(descent.weights, [model]).items()}
        layers = {name: value for name, value in _part(weights, "encoder_").items() if name[:4] not in ("gain", "shif")}
        with threads(1):
            final = _Objective(objective.x, objective.env, mask[[model]], scale, training.alpha, generator)(
                weights, rows, layers
            )
        finals.append({name: value.item() for name, value in final.items()})
        encoders.append(
            NetworkEncoder(mean, scale, {name: value.cpu().numpy() for name, value in layers.items()}, size)
        )
    by_size = pd.DataFrame({"n_latent": sizes, "loss": [final["loss"] for final in finals]})
    best = elbow(by_size["loss"].to_numpy())
    history = descent.history([best])
    history.loc[history.index[-1], list(finals[best])] = list(finals[best].values())
    return Found("paper", encoders[best], history, by_size)
