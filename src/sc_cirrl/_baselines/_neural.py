"""The paper's neural baselines: ERM, and IRM (Arjovsky et al. 2019)."""

import numpy as np
import torch

from sc_cirrl._baselines._methods import Fitted, Task, left_out_mse
from sc_cirrl._utils._arrays import column_scale
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._networks import Training, default_steps, forward, new_layers, select
from sc_cirrl._utils._training import Losses, Weights, choose_device, descend, tensor, torch_defaults

#: The (weight decay, invariance penalty) settings to choose among.
_SETTINGS = {
    "erm": [(0.01, 0), (0.1, 0), (1, 0), (4, 0)],
    "irm": [(0.1, 1), (0.1, 10), (2, 1), (2, 10)],
}
_ENVS_PER_STEP, _CELLS_PER_ENV = 8, 32


def _draws(cells: Cells, fold: int, n_steps: int, by_env: bool, rng: np.random.Generator) -> np.ndarray:
    """Cells from outside `fold`, as (steps, groups, cells). With `by_env`, each group is from one environment."""
    allowed = np.flatnonzero(cells.visible_to(fold) if fold < cells.folds.n_folds else cells.env >= 0)
    shape = (n_steps, _ENVS_PER_STEP, _CELLS_PER_ENV)
    if not by_env:
        return rng.choice(allowed, shape)
    allowed = allowed[np.argsort(cells.env[allowed], kind="stable")]
    _, starts, sizes = np.unique(cells.env[allowed], return_index=True, return_counts=True)
    envs = rng.integers(len(sizes), size=(*shape[:2], 1))
    return allowed[starts[envs] + (rng.random(shape) * sizes[envs]).astype(int)]


@torch_defaults()
def neural_baseline(method: str, task: Task) -> Fitted:
    """Train every setting on every fold and on all cells, as one batch; average the networks of the best setting."""
    cells, training, rng = task.cells, task.training, np.random.default_rng(task.seed)
    centre, spread = task.y.mean(), task.y.std()
    mean, scale = cells.x.mean(0), column_scale(cells.x.var(0)).astype(np.float32)
    x, y = (cells.x - mean) / scale, (task.y - centre) / spread
    n_folds, settings = cells.folds.n_folds, np.array(_SETTINGS[method], float)
    folds = np.tile(np.arange(n_folds + 1), len(settings))
    decay, penalty = np.repeat(settings, n_folds + 1, axis=0).T
    layers = new_layers(len(folds), [x.shape[1], training.units, max(1, training.units // 2), 1], rng)
    n_steps = default_steps(len(y))
    device = choose_device(training.device, 3 * _ENVS_PER_STEP * _CELLS_PER_ENV * sum(a.size for a in layers.values()))
    draws = np.stack([_draws(cells, fold, n_steps, method == "irm", rng) for fold in folds], axis=1)
    steps = enumerate(torch.as_tensor(draws, device=device).flatten(2))
    inputs, targets, penalties = tensor(x, device), tensor(y, device), tensor(penalty, device)

    def losses(weights: Weights) -> Losses:
        step, rows = next(steps)
        predicted = forward(weights, inputs[rows])[..., 0]
        errors = predicted - targets[rows]
        # The gradient of each environment's risk in a dummy scale; two halves give its square without bias.
        halves = (2 * errors * predicted).view(len(folds), _ENVS_PER_STEP, 2, -1).mean(3)
        weight = penalties * min(1, 2 * step / n_steps)
        return {"loss": (errors.square().mean(1) + weight * halves.prod(2).mean(1)) / (1 + weight)}

    trained = descend(
        layers, losses, n_steps=n_steps, learning_rate=0.01, training=Training(), device=device, weight_decay=decay
    ).weights
    left_out = np.zeros((len(y), len(settings)))
    for fold in range(n_folds):
        left_out[cells.fold == fold] = forward(select(trained, folds == fold), x[cells.fold == fold])[..., 0].T
    best = left_out_mse(left_out * spread + centre, cells).argmin()
    chosen = select(trained, slice(best * (n_folds + 1), (best + 1) * (n_folds + 1)))
    return {None: lambda new: forward(chosen, (new - mean) / scale).mean(0)[:, 0] * spread + centre}
