"""Training the ensemble's networks to predict the response from corrupted inputs."""

import numpy as np
import torch

from sc_cirrl._predictor._inputs import N_GENE_INPUTS, Inputs
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._linear import principal_axes
from sc_cirrl._utils._network import Layers, forward, new_layers
from sc_cirrl._utils._settings import Training
from sc_cirrl._utils._training import Descent, Losses, Weights, choose_device, descend, tensor
from sc_cirrl._utils._types import Cells

_WEIGHT_DECAY = 0.1
#: The group-lasso penalty on each input, times the square root of the number of cells.
INPUT_PENALTY = 0.2
#: The chance that an input gene is swapped for another cell's. A perturbation hits a few genes directly.
MAX_SWAP_RATE, _SWAPS_PER_CELL = 0.15, 3
#: The weight on each of the side outputs, which predict where the cell's perturbation lies on average.
SHIFT_WEIGHT, _N_SHIFT_OUTPUTS = 0.1, 7


def shift_targets(cells: Cells, inputs: Inputs, y: np.ndarray) -> np.ndarray:
    """For each cell, its environment's coordinates along the main axes on which the environments' means differ."""
    n_envs = cells.env.max() + 1
    x_means = (group_means(cells.x, cells.env, n_envs) - inputs.mean) / inputs.scale
    means = np.column_stack([x_means, 2 * group_means(y, cells.env, n_envs)])
    means -= means.mean(0)
    values, axes = principal_axes(means.T @ means / n_envs, min(_N_SHIFT_OUTPUTS, n_envs - 1))
    return (means @ axes / np.sqrt(np.maximum(values, 1e-6)))[cells.env]


def default_steps(n_cells: int) -> int:
    """Thirty epochs on small data, and fewer as cells become plentiful."""
    return int(np.clip(min(30 * n_cells / 256, 10 * n_cells**0.5), 150, 3000))


def train_networks(
    seen: np.ndarray,
    targets: np.ndarray,
    fold_weights: np.ndarray,
    network_fold: np.ndarray,
    training: Training,
    rng: np.random.Generator,
) -> Descent:
    (_, n, n_inputs), n_networks, size = seen.shape, len(network_fold), training.batch_size
    n_steps = training.n_steps or default_steps(n)
    hidden = [training.width] + [max(1, training.width // 2)] * ((training.depth or 2) - 1)
    layers = new_layers(n_networks, [n_inputs, *hidden, targets.shape[1]], rng)
    for network, fold in enumerate(network_fold):  # start with the inputs that follow the response
        relevance = np.abs((fold_weights[fold] * targets[:, 0]) @ seen[fold]) / (seen[fold].std(0) + 1e-6)
        layers["weight0"][network] *= 0.1 + 0.7 * relevance[:, None] / (np.sqrt((relevance**2).mean()) + 1e-12)

    device = choose_device(training.device, 3 * size * sum(array.size for array in layers.values()))
    n_draws = min(n_steps * size, 2**19) + size
    draws = [rng.choice(n, n_draws, p=fold_weights[fold] / fold_weights[fold].sum()) for fold in network_fold]
    cell_draws = torch.as_tensor(np.array(draws), device=device)
    row_draws = cell_draws + torch.as_tensor(network_fold[:, None] * n, device=device)
    is_gene = np.arange(n_inputs) < N_GENE_INPUTS
    swap_rate = is_gene * min(MAX_SWAP_RATE, _SWAPS_PER_CELL / is_gene.sum())
    swaps = tensor(rng.random((n_networks, 2048 + size, n_inputs), np.float32) < swap_rate, device)
    rows, wanted = tensor(seen.reshape(-1, n_inputs), device), tensor(targets, device)
    output_weights = tensor(np.append(1, np.full(targets.shape[1] - 1, SHIFT_WEIGHT)), device)
    starts = iter(np.arange(n_steps) * size % (n_draws - size))

    def losses(weights: Weights) -> Losses:
        start, offset = next(starts), rng.integers(2048)
        x, y = (
            table.index_select(0, index[:, start : start + size].ravel()).view(n_networks, size, -1)
            for table, index in ((rows, row_draws), (wanted, cell_draws))
        )
        x.lerp_(x.roll(1, 1), swaps[:, offset : offset + size])
        errors = (forward(weights, x) - y).square().mean(1)
        input_norms = (weights["weight0"].square().sum(2) + weights["skip"][..., 0].square() + 1e-8).sqrt()
        return {"loss": errors @ output_weights + INPUT_PENALTY / n**0.5 * input_norms.sum(1), "response": errors[:, 0]}

    rate = training.learning_rate or 0.02
    return descend(
        layers,
        losses,
        n_steps=n_steps,
        learning_rate=rate,
        training=training,
        device=device,
        weight_decay=_WEIGHT_DECAY,
    )


def response_output(layers: Layers) -> Layers:
    """Drop the side outputs, which only shape the training."""
    last = sum(name.startswith("weight") for name in layers) - 1
    return layers | {name: layers[name][..., :1].copy() for name in ("skip", f"weight{last}", f"bias{last}")}
