"""Small networks and the one loop that trains them, for numpy arrays and torch tensors alike."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd

from sc_cirrl._utils._messages import progress_bar


@dataclass(frozen=True)
class Training:
    """The user's training settings. `None` leaves one to the stage."""

    alpha: float = 0.1
    width: int | None = None
    depth: int | None = None
    batch_norm: bool = False
    skip: bool = True
    learning_rate: float | None = None
    schedule: Literal["one_cycle", "constant"] = "one_cycle"
    batch_size: int = 256
    n_steps: int | None = None
    device: str = "auto"

    @property
    def units(self) -> int:
        """The width of a hidden layer, for a stage with no rule of its own."""
        return self.width or 64

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))  # a `torch.device` could not be stored
        for name in ("width", "depth", "learning_rate", "batch_size", "n_steps"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"`{name}` must be positive, not {value!r}.")
        if not self.alpha >= 0:
            raise ValueError(f"`alpha` must be 0 or more, not {self.alpha!r}.")
        if self.schedule not in ("one_cycle", "constant"):
            raise ValueError(f"`schedule` must be 'one_cycle' or 'constant', not {self.schedule!r}.")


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


_HISTORY_ROWS = 50


@dataclass(frozen=True)
class Descent:
    """The trained weights, and each loss as (recorded steps, models). Several small models train as one."""

    weights: dict[str, np.ndarray]
    steps: list[int]
    losses: dict[str, np.ndarray]

    def history(self, models: list[int] | slice = slice(None)) -> pd.DataFrame:
        return pd.DataFrame({"step": self.steps} | {name: by[:, models].mean(1) for name, by in self.losses.items()})


def flatten(weights: dict[str, np.ndarray]) -> np.ndarray:
    """All weights as one vector, because for networks this small the cost is per array, not per number."""
    return np.concatenate([array.ravel() for array in weights.values()], dtype=np.float32)


def unflatten(flat: np.ndarray, like: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Views of `flat` with the names and shapes of `like`."""
    parts = np.split(flat, np.cumsum([array.size for array in like.values()])[:-1])
    return {name: part.reshape(like[name].shape) for name, part in zip(like, parts, strict=True)}


def default_steps(n_cells: int) -> int:
    """Steps of 256 cells for a regression: thirty epochs on small data, and fewer as cells become plentiful."""
    return int(np.clip(min(30 * n_cells / 256, 10 * n_cells**0.5), 150, 2000))


def _share_of_rate(step: int, n_steps: int, schedule: str) -> float:
    warm_up = 0.15 * n_steps
    if schedule == "constant":
        return 1.0
    if step < warm_up:
        return (step + 1) / (warm_up + 1)
    return float(np.cos(np.pi / 2 * (step - warm_up) / (n_steps - warm_up)) ** 2)


def adamw(
    flat: Any,
    gradient_and_losses: Callable[[], tuple[Any, dict[str, Any]]],
    *,
    n_steps: int,
    learning_rate: float,
    weight_decay: Any,
    training: Training,
) -> tuple[list[int], dict[str, np.ndarray]]:
    """Update `flat` in place. Return the recorded steps, and each loss averaged over the steps since the last one."""
    momentum, squares = 0 * flat, 0 * flat
    steps, records, recent = [], [], []
    for step in progress_bar(range(1, n_steps + 1), "training"):
        gradient, losses = gradient_and_losses()
        rate = learning_rate * _share_of_rate(step - 1, n_steps, training.schedule)
        # These are sums where Adam has averages, which saves two passes; `size` and the floor make up for it.
        momentum *= 0.9
        momentum += gradient
        squares *= 0.999
        squares += gradient * gradient
        size = rate * (1000 * (1 - 0.999**step)) ** 0.5 * 0.1 / (1 - 0.9**step)
        flat *= 1 - rate * weight_decay
        flat -= size * momentum / (squares**0.5 + 3e-7)
        recent.append(losses)
        if step % max(1, n_steps // _HISTORY_ROWS) == 0 or step == n_steps:
            steps.append(step)
            records.append(np.mean([[loss.tolist() for loss in past.values()] for past in recent], axis=0))
            recent.clear()
            if not np.isfinite([*np.ravel(records[-1]), float(flat.sum())]).all():
                raise ValueError(f"The loss is not finite at step {step}. Lower `learning_rate`.")
    return steps, dict(zip(losses, np.swapaxes(records, 0, 1), strict=True))
