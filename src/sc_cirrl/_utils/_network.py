"""A stack of ReLU layers beside a linear path. One forward pass serves torch in training and numpy afterwards."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

Layers = dict[str, Any]


def new_layers(n_models: int, sizes: list[int], rng: np.random.Generator, *, skip: bool = True) -> Layers:
    """Random layers of the given sizes. Beside a linear path, the nonlinear one starts near zero."""
    layers = {"skip": np.zeros((n_models, sizes[0], sizes[-1]))} if skip else {}
    for i, (n_in, n_out) in enumerate(pairwise(sizes)):
        is_last = i == len(sizes) - 2
        gain = 0.1 if is_last and skip else 1.0
        layers[f"weight{i}"] = rng.normal(0, gain * n_in**-0.5, (n_models, n_in, n_out))
        layers[f"bias{i}"] = rng.normal(0, 0.0 if is_last else 0.2, (n_models, 1, n_out))
    return layers


def forward(layers: Layers, x: Any, normalise: Callable[[int, Any], Any] | None = None) -> Any:
    """Map (models, cells, inputs) to (models, cells, outputs). `normalise` acts before each ReLU."""
    n_layers = sum(name.startswith("weight") for name in layers)
    hidden = x
    for i in range(n_layers):
        weight, bias = layers[f"weight{i}"], layers[f"bias{i}"]
        if isinstance(x, np.ndarray):
            hidden = hidden @ weight
            hidden += bias
        else:
            hidden = bias.baddbmm(hidden, weight)
        if i < n_layers - 1:
            hidden = normalise(i, hidden) if normalise else hidden
            hidden = np.maximum(hidden, 0, out=hidden) if isinstance(x, np.ndarray) else hidden.relu_()
    return hidden + x @ layers["skip"] if "skip" in layers else hidden


def select(layers: Layers, models: Any) -> Layers:
    return {name: array[models] for name, array in layers.items()}
