"""The one gradient-descent loop. Several small models train as one, along a leading axis."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from sc_cirrl._utils._settings import Training

Weights = dict[str, torch.Tensor]
Losses = dict[str, torch.Tensor]

# Below this many multiply-adds a step, launching CUDA kernels is expected to cost more than they save.
_CUDA_WORK = 2e7
# Up to this many activations in a layer, a second thread costs more in waiting than it saves.
_SMALL_LAYER = 2**17
_HISTORY_ROWS = 50


def choose_device(device: str, work: float) -> torch.device:
    """Resolve `device` for a model that takes `work` multiply-adds a step."""
    if device == "auto":
        return torch.device("cuda" if work >= _CUDA_WORK and torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"device={device!r} cannot be used here ({error}). Use 'auto' or 'cpu'.") from error


def tensor(array: np.ndarray, device: torch.device | None = None) -> torch.Tensor:
    return torch.as_tensor(np.require(array, np.float32, ["C", "W"]), device=device)


@contextmanager
def threads(n: int | None) -> Iterator[None]:
    """Run torch on `n` threads with gradients on, whatever the caller has set."""
    before = torch.get_num_threads()
    torch.set_num_threads(n or before)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(before)


def _rate(step: int, n_steps: int, schedule: str) -> float:
    if schedule == "constant":
        return 1.0
    warm_up = 0.15 * n_steps
    return (
        (step + 1) / (warm_up + 1)
        if step < warm_up
        else np.cos(np.pi / 2 * (step - warm_up) / (n_steps - warm_up)) ** 2
    )


@dataclass(frozen=True)
class Descent:
    """The trained weights, and each loss as (recorded steps, models)."""

    weights: dict[str, np.ndarray]
    steps: list[int]
    losses: dict[str, np.ndarray]

    def history(self, models: list[int] | slice = slice(None)) -> pd.DataFrame:
        return pd.DataFrame({"step": self.steps} | {name: by[:, models].mean(1) for name, by in self.losses.items()})


def descend(
    start: dict[str, np.ndarray],
    losses: Callable[[Weights], Losses],
    *,
    n_steps: int,
    learning_rate: float,
    training: Training,
    device: torch.device,
    weight_decay: np.ndarray | float = 0.0,
) -> Descent:
    """Minimise each model's `"loss"` with AdamW.

    The weights live in one flat tensor, because for networks this small the cost is per tensor, not per number.
    """
    n_models = len(next(iter(start.values())))
    flat = tensor(np.hstack([array.reshape(n_models, -1) for array in start.values()]), device).requires_grad_()
    sizes = [array[0].size for array in start.values()]
    decay = tensor(np.reshape(weight_decay, (-1, 1)), device)
    first, second = torch.zeros_like(flat), torch.zeros_like(flat)

    def unpack() -> Weights:
        return {name: part.view(start[name].shape) for name, part in zip(start, flat.split(sizes, 1), strict=True)}

    steps, records, recent = [], [], []
    with threads(1 if training.batch_size * training.width <= _SMALL_LAYER else None):
        for step in tqdm(
            range(1, n_steps + 1), "training", disable=not training.progress, leave=False, mininterval=0.5
        ):
            terms = losses(unpack())
            (gradient,) = torch.autograd.grad(terms["loss"].sum(), flat)
            rate = learning_rate * _rate(step - 1, n_steps, training.schedule)
            with torch.no_grad():
                # Written out because torch.optim has no per-model decay, and takes a second to import its compiler.
                first.lerp_(gradient, 0.1)
                second.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
                size = rate * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
                flat.mul_(1 - rate * decay).addcdiv_(first, second.sqrt().add_(1e-8), value=-size)
                recent.append(torch.stack(list(terms.values())))
            if step % max(1, n_steps // _HISTORY_ROWS) == 0 or step == n_steps:
                steps.append(step)
                records.append(torch.stack(recent).mean(0).cpu().numpy())
                recent.clear()
                if not (np.isfinite(records[-1]).all() and flat.isfinite().all()):
                    raise ValueError(f"The loss is not finite at step {step}. Lower `learning_rate`.")
    weights = {name: part.detach().cpu().numpy().copy() for name, part in unpack().items()}
    return Descent(weights, steps, dict(zip(terms, np.stack(records, axis=1).astype(float), strict=True)))
