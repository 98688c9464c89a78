"""Training with torch's automatic gradients, on the device that the user chose."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from threading import RLock

import numpy as np
import torch

from sc_cirrl._utils._networks import Descent, Training, adamw, flatten, unflatten

Weights = dict[str, torch.Tensor]
Losses = dict[str, torch.Tensor]

# Below this many multiply-adds a step, launching CUDA kernels is expected to cost more than they save.
_CUDA_WORK = 2e8
# Up to this many activations in a layer, a second thread costs more in waiting than it saves.
_SMALL_LAYER = 2**17
_in_use = RLock()


def _failure(device: str) -> Exception | None:
    """Why nothing can be computed on `device`. A GPU may be visible to a torch that has no kernels for it."""
    try:
        (torch.ones(1, device=device) + 1).item()
    except (AssertionError, RuntimeError) as error:
        return error
    return None


def choose_device(device: str, work: float) -> torch.device:
    """Resolve `device` for a model that takes `work` multiply-adds a step."""
    if device == "auto":
        is_worth_it = work >= _CUDA_WORK and torch.cuda.is_available()
        return torch.device("cuda" if is_worth_it and _failure("cuda") is None else "cpu")
    if (error := _failure(device)) is not None:
        raise ValueError(f"device={device!r} cannot be used here ({error}). Use 'auto' or 'cpu'.") from error
    return torch.device(device)


def tensor(array: np.ndarray, device: torch.device | None = None) -> torch.Tensor:
    return torch.as_tensor(np.require(array, np.float32, ["C", "W"]), device=device)


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Set aside the caller's inference mode, default type and device. Threads share these, so they take turns."""
    # Before torch 2.10, `get_default_device` raises once a default has been cleared; a new tensor always knows.
    on_cpu = nullcontext() if torch.empty(0).device.type == "cpu" else torch.device("cpu")
    with _in_use, on_cpu, torch.inference_mode(False):
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)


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


def descend(
    start: dict[str, np.ndarray],
    losses: Callable[[Weights], Losses],
    *,
    n_steps: int,
    learning_rate: float,
    training: Training,
    device: torch.device,
    weight_decay: np.ndarray | None = None,
) -> Descent:
    """Minimise each model's `"loss"`. Weights, losses and `weight_decay` have the models along their first axis."""
    flat, sizes = tensor(flatten(start), device), [array.size for array in start.values()]
    decay: torch.Tensor | float = 0.0
    if weight_decay is not None:
        decay = tensor(np.concatenate([np.repeat(weight_decay, array[0].size) for array in start.values()]), device)

    def gradient_and_losses() -> tuple[torch.Tensor, Losses]:
        leaf = flat.detach().requires_grad_()
        terms = losses(
            {name: part.view(start[name].shape) for name, part in zip(start, leaf.split(sizes), strict=True)}
        )
        return torch.autograd.grad(terms["loss"].sum(), leaf)[0], {name: term.detach() for name, term in terms.items()}

    with threads(1 if training.batch_size * training.units <= _SMALL_LAYER else None):
        steps, records = adamw(
            flat,
            gradient_and_losses,
            n_steps=n_steps,
            learning_rate=learning_rate,
            weight_decay=decay,
            training=training,
        )
    return Descent(unflatten(flat.cpu().numpy(), start), steps, records)
