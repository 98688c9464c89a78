"""Training the networks that predict the responses from corrupted inputs.

The gradients are written out in numpy: for networks this small, that takes half the time of torch's automatic ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sc_cirrl._utils._networks import Descent, Layers, Training, adamw, default_steps, flatten, new_layers, unflatten

_LEARNING_RATE, _WEIGHT_DECAY = 0.02, 0.1
#: The group-lasso penalty on each input, times the square root of the number of cells.
INPUT_PENALTY = 0.2
#: The chance that a shown gene is swapped for another cell's. A perturbation hits a few genes directly.
MAX_SWAP_RATE, _SWAPS_PER_CELL = 0.15, 3
_FEW_INPUTS = 40


@dataclass(frozen=True)
class Examples:
    """What each model learns from, as (models, cells, ...)."""

    inputs: np.ndarray
    #: The ridge's prediction from the genes that are not among the inputs. A network scales it and adds to it.
    from_others: np.ndarray
    #: The responses, NaN where unmeasured, then any side targets. Until cells are drawn, the models share it.
    y: np.ndarray


def backpropagate(layers: Layers, batch: Examples, penalty: float, gradients: Layers) -> np.ndarray:
    """Fill in `gradients`, and return each model's MSE in the responses. The loss sums the MSEs of all outputs."""
    n_layers, (_, n_cells, n_responses) = sum(name.startswith("weight") for name in layers), batch.from_others.shape
    activations = [batch.inputs]
    for i in range(n_layers):
        hidden = activations[-1] @ layers[f"weight{i}"]
        hidden += layers[f"bias{i}"]
        activations.append(np.maximum(hidden, 0, out=hidden) if i < n_layers - 1 else hidden)
    slope = activations.pop()
    slope += batch.inputs @ layers["skip"]
    of_responses = slope[..., :n_responses]
    of_responses += batch.from_others * layers["gain"]
    slope -= batch.y
    slope[np.isnan(batch.y)] = 0
    mse = np.einsum("mij,mij->m", of_responses, of_responses) / (n_cells * n_responses)

    slope *= 2 / n_cells
    ones = np.ones((1, n_cells), slope.dtype)
    np.matmul(batch.inputs.mT, slope, out=gradients["skip"])
    np.matmul(ones, batch.from_others * of_responses, out=gradients["gain"])
    for i in reversed(range(n_layers)):
        np.matmul(activations[i].mT, slope, out=gradients[f"weight{i}"])
        np.matmul(ones, slope, out=gradients[f"bias{i}"])
        if i:
            slope = slope @ layers[f"weight{i}"].mT
            slope *= activations[i] > 0

    squares = sum(np.einsum("mij,mij->mi", layers[name], layers[name]) for name in ("weight0", "skip"))
    pull = (penalty / np.sqrt(squares + 1e-8))[..., None]
    for name in ("weight0", "skip"):
        gradients[name] += pull * layers[name]
    return mse


def _batches(
    examples: Examples, weights: np.ndarray, n_genes: int, size: int, rng: np.random.Generator
) -> Iterator[Examples]:
    """Cells drawn by each model's weights, with some of their first `n_genes` inputs swapped."""
    n_models, n_cells, _ = examples.inputs.shape
    n_swaps = round(size * min(MAX_SWAP_RATE * n_genes, _SWAPS_PER_CELL))
    inputs, from_others = (part.reshape(n_models * n_cells, -1) for part in (examples.inputs, examples.from_others))
    n_draws = size * max(64, n_cells // size)
    while True:
        counts = rng.multinomial(n_draws, weights / weights.sum(1, keepdims=True))
        draws = rng.permuted([np.repeat(np.arange(n_cells), own) for own in counts], axis=1)
        # Each batch swaps the values at a stretch of these places.
        places = np.divmod(rng.permutation(size * n_genes), n_genes)
        starts = rng.integers(size * n_genes - n_swaps + 1, size=n_draws // size)
        for cells, start in zip(np.split(draws, n_draws // size, axis=1), starts, strict=True):
            rows = cells + n_cells * np.arange(n_models)[:, None]
            x = inputs.take(rows, axis=0)
            cell, gene = (part[start : start + n_swaps] for part in places)
            x[:, cell, gene] = x[:, cell - 1, gene]
            yield Examples(x, from_others.take(rows, axis=0), examples.y.take(cells, axis=0))


def _start(examples: Examples, shown_coef: np.ndarray, training: Training, rng: np.random.Generator) -> Layers:
    """Networks that begin as the ridge."""
    n_models, n_genes, n_responses = shown_coef.shape
    n_inputs = examples.inputs.shape[2]
    # A wide layer on many noisy genes overfits, unless many responses share it.
    width = training.width or (64 if n_inputs < _FEW_INPUTS else int(32 * n_responses**0.2))
    hidden = [width] + [max(1, width // 2)] * ((training.depth or 2) - 1)
    layers = new_layers(n_models, [n_inputs, *hidden, examples.y.shape[1]], rng)
    layers["weight0"] *= 0.5
    layers["skip"][:, :n_genes, :n_responses] = shown_coef
    return layers | {"gain": np.ones((n_models, 1, n_responses))}


def train_networks(
    examples: Examples,
    weights: np.ndarray,
    shown_coef: np.ndarray,
    training: Training,
    rng: np.random.Generator,
    *,
    swaps_genes: bool,
) -> Descent:
    """Train one network for each row of cell `weights`. The side targets only shape the training."""
    _, n_cells, n_responses = examples.from_others.shape
    start = _start(examples, shown_coef, training, rng)
    flat, flat_gradient = flatten(start), flatten(start)
    layers, gradients = unflatten(flat, start), unflatten(flat_gradient, start)
    batches = _batches(
        examples, weights.astype(float), shown_coef.shape[1] if swaps_genes else 0, training.batch_size, rng
    )
    penalty = INPUT_PENALTY * (n_responses / n_cells) ** 0.5
    # Each response teaches the layers that they share, so many need fewer steps; and their wider layers, more decay.
    n_steps = max(int(default_steps(n_cells) * n_responses**-0.15), default_steps(0))

    def gradient_and_losses() -> tuple[np.ndarray, dict[str, np.ndarray]]:
        return flat_gradient, {"response": backpropagate(layers, next(batches), penalty, gradients)}

    with np.errstate(all="ignore"):  # a loss that is not finite is refused by name
        steps, losses = adamw(
            flat,
            gradient_and_losses,
            n_steps=training.n_steps or n_steps,
            learning_rate=training.learning_rate or _LEARNING_RATE,
            weight_decay=_WEIGHT_DECAY * n_responses**0.4,
            training=training,
        )
    last = sum(name.startswith("weight") for name in layers) - 1
    outputs = {name: layers[name][..., :n_responses].copy() for name in ("skip", f"weight{last}", f"bias{last}")}
    return Descent(layers | outputs, steps, losses)
