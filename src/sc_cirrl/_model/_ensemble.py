"""The response-aware recipe: small networks that predict the response, each blind to one fold of perturbations."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from sc_cirrl._groups import group_means
from sc_cirrl._model._linear import AdaptiveRidge, column_scale, principal_axes, weighted_gram
from sc_cirrl._model._network import Layers, forward, new_layers, select
from sc_cirrl._model._types import Cells, Training

if TYPE_CHECKING:
    from sc_cirrl._model._training import Descent

N_GENE_INPUTS = 48
_N_COMPONENT_INPUTS = 8
_NETWORKS_PER_FOLD, _NETWORKS_ON_ALL = 2, 4
_WEIGHT_DECAY = 0.1
#: The group-lasso penalty on each input, times the square root of the number of cells.
INPUT_PENALTY = 0.2
#: The chance that an input gene is swapped for another cell's. A perturbation hits a few genes directly.
MAX_SWAP_RATE, _SWAPS_PER_CELL = 0.15, 3
#: The weight on each of the side outputs, which predict where the cell's perturbation lies on average.
SHIFT_WEIGHT, _N_SHIFT_OUTPUTS = 0.1, 7
RIDGE_SHARE, _FEW_CELLS = 0.1, 2500
_ROWS_AT_ONCE = 2048


def _summaries(x: np.ndarray) -> np.ndarray:
    """Each cell's mean, share of genes detected and least positive value, which between them reveal its depth."""
    detected = x > 0
    least = np.where(detected, x, np.inf).min(axis=1)
    return np.column_stack([x.mean(axis=1), np.count_nonzero(detected, axis=1) / x.shape[1], np.minimum(least, 10)])


@dataclass(frozen=True)
class Inputs:
    """What the networks see, for each fold and lastly for all cells.

    A small panel is seen whole. Of a larger one they see the ridge's clearest genes, the ridge's prediction from
    the other genes, the leading principal components and the summaries.
    """

    mean: np.ndarray
    scale: np.ndarray
    genes: np.ndarray
    gene_is_used: np.ndarray
    other_genes_coef: np.ndarray
    components: np.ndarray
    summary_mean: np.ndarray
    summary_scale: np.ndarray

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs as (folds + 1, cells, inputs), and the principal components."""
        centred = x - self.mean
        projected = centred @ (np.hstack([self.other_genes_coef.T, self.components]) / self.scale[:, None])
        others, components = np.split(projected, [len(self.genes)], axis=1)
        inputs = [
            centred[:, genes] * (used / self.scale[genes])
            for genes, used in zip(self.genes, self.gene_is_used, strict=True)
        ]
        if x.shape[1] > N_GENE_INPUTS:
            shared = [components[:, :_N_COMPONENT_INPUTS], (_summaries(x) - self.summary_mean) / self.summary_scale]
            inputs = [np.column_stack([genes, others[:, i], *shared]) for i, genes in enumerate(inputs)]
        return np.array(inputs, dtype=np.float32), components


@dataclass(frozen=True)
class EnsembleEncoder:
    """Latent 1 is the networks' prediction of the response; the others are principal components."""

    inputs: Inputs
    layers: Layers
    network_fold: np.ndarray
    ridge: np.ndarray
    #: The training range of the inputs. Beyond it only the ridge extrapolates.
    low: np.ndarray
    high: np.ndarray
    #: The shares of the networks and of the ridge, in the response's units.
    shares: np.ndarray
    control_mean: np.ndarray
    n_latent: int

    def parts(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Predictions as (folds + 1, cells, networks or ridge), zero in the mean control; and the components."""
        parts, components = [], []
        for start in range(0, len(x), _ROWS_AT_ONCE):
            inputs, block_components = self.inputs(x[start : start + _ROWS_AT_ONCE])
            inside = np.clip(inputs, self.low, self.high)
            networks = np.array(
                [forward(select(self.layers, self.network_fold == i), seen).mean(0) for i, seen in enumerate(inside)]
            )
            parts.append(np.concatenate([networks + (inputs - inside) @ self.ridge, inputs @ self.ridge], axis=2))
            components.append(block_components[:, : self.n_latent - 1])
        return np.concatenate(parts, axis=1) - self.control_mean, np.concatenate(components)

    def cross_fitted(self, x: np.ndarray, fold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.combine(*self.parts(x), fold)

    def combine(self, parts: np.ndarray, components: np.ndarray, fold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        by_fold = parts @ self.shares
        pooled = np.average(by_fold, axis=0, weights=np.bincount(self.network_fold))
        unseen = np.where(fold < 0, pooled, by_fold[fold, np.arange(len(fold))])
        return np.column_stack([pooled, components]), np.column_stack([unseen, components])

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.cross_fitted(x, np.full(len(x), -1))[0]


def _fold_ridges(
    joint: np.ndarray, fold_weights: np.ndarray, fold: np.ndarray
) -> tuple[list[AdaptiveRidge], np.ndarray]:
    """A ridge without each fold and one on all cells, by subtracting Gram matrices; and the predictors' covariance."""
    grams = [weighted_gram(joint[fold == i], fold_weights[-1, fold == i]) for i in range(len(fold_weights) - 1)]
    total, ridges = np.sum(grams, axis=0), []
    for gram, weights in zip([*grams, 0], fold_weights, strict=True):
        mean = (weights.astype(np.float32) @ joint).astype(float) / weights.sum()
        moments = (total - gram) / weights.sum() - np.outer(mean, mean)
        ridges.append(AdaptiveRidge.fit(moments, weights.sum() ** 2 / (weights**2).sum()))
    return ridges, moments[:-1, :-1]


def _fit_inputs(
    cells: Cells, y: np.ndarray, fold_weights: np.ndarray, n_components: int
) -> tuple[Inputs, np.ndarray, np.ndarray]:
    """The inputs, the ridge in terms of them, and the degrees of freedom that it spends on the other genes."""
    n, d = cells.x.shape
    weights = (fold_weights[-1] / n).astype(np.float32)
    mean = np.where(np.ptp(cells.x, axis=0) > 0, weights @ cells.x, cells.x[0])
    joint = np.empty((n, d + 1), np.float32)
    x = np.subtract(cells.x, mean, out=joint[:, :-1])
    variance = np.einsum("i,ij,ij->j", weights, x, x, dtype=float)
    # Halfway to unit variance, so that rarely detected genes are not blown up; but no gene is lost to its units.
    scale = np.minimum(column_scale(np.sqrt(variance * variance.mean())), 5 * column_scale(variance)).astype(np.float32)
    x /= scale
    joint[:, -1] = y
    ridges, covariance = _fold_ridges(joint, fold_weights, cells.fold)
    values, axes = principal_axes(covariance, n_components)
    coef, z, dof = (np.array([getattr(ridge, name) for ridge in ridges]) for name in ("coef", "z", "dof"))
    genes = np.argsort(-np.abs(z), axis=1, kind="stable")[:, :N_GENE_INPUTS]
    is_used = (np.abs(np.take_along_axis(z, genes, 1)) > 1.5) | (d <= N_GENE_INPUTS)
    is_other = np.ones(coef.shape, bool)
    np.put_along_axis(is_other, genes, ~is_used, 1)
    summaries = _summaries(cells.x[:: max(1, n // 10_000)])
    spread = summaries.std(0)
    inputs = Inputs(
        mean,
        scale,
        genes,
        is_used,
        (coef * is_other).astype(np.float32),
        (axes / np.sqrt(np.maximum(values, 1e-6 * values[0] + 1e-12))).astype(np.float32),
        summaries.mean(0),
        np.where(spread > 1e-4 * np.abs(summaries).mean(0), spread, np.inf),
    )
    ridge = np.zeros((len(coef), inputs(cells.x[:1])[0].shape[2], 1), np.float32)
    ridge[:, : genes.shape[1], 0] = np.take_along_axis(coef, genes, 1)
    ridge[:, N_GENE_INPUTS : N_GENE_INPUTS + 1] = 1
    return inputs, ridge, (dof * is_other).sum(1)


def _shift_targets(cells: Cells, inputs: Inputs, y: np.ndarray) -> np.ndarray:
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


def _train(
    seen: np.ndarray,
    targets: np.ndarray,
    fold_weights: np.ndarray,
    network_fold: np.ndarray,
    training: Training,
    rng: np.random.Generator,
) -> "Descent":
    import torch

    from sc_cirrl._model._training import Losses, Weights, choose_device, descend, tensor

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


def _response_output(layers: Layers) -> Layers:
    """Drop the side outputs, which only shape the training."""
    last = sum(name.startswith("weight") for name in layers) - 1
    return layers | {name: layers[name][..., :1].copy() for name in ("skip", f"weight{last}", f"bias{last}")}


def _shares(parts: np.ndarray, y: np.ndarray, cells: Cells) -> np.ndarray:
    """Weigh the networks against the ridge.

    On few cells the networks overfit, and their out-of-fold fit within environments decides. On many it misleads,
    since it judges two networks where twelve will predict, and the usual shares take over.
    """
    table = np.column_stack([parts[cells.fold, np.arange(len(y))], y]).astype(float)
    table -= group_means(table, cells.env, cells.env.max() + 1)[cells.env]
    fitted = nnls(table[:, :2], table[:, 2])[0]
    trust = 1 / (1 + (len(y) / _FEW_CELLS) ** 2)
    return trust * fitted / max(1, fitted.sum()) + (1 - trust) * np.array([1 - RIDGE_SHARE, RIDGE_SHARE])


def fit_ensemble(
    cells: Cells, n_latent: int, training: Training, rng: np.random.Generator
) -> tuple[EnsembleEncoder, pd.DataFrame, tuple[np.ndarray, np.ndarray]]:
    """Train the encoder. Also return its history, and the cells' latents as fitted and as cross-fitted."""
    n_folds = cells.fold.max() + 1
    fold_weights = cells.weights * (cells.fold != np.arange(n_folds + 1)[:, None])
    y = (cells.y - np.average(cells.y, weights=fold_weights[-1])) / cells.y.std()
    inputs, ridge, others_dof = _fit_inputs(cells, y, fold_weights, max(_N_COMPONENT_INPUTS, n_latent - 1))
    seen = np.concatenate([inputs(cells.x[i : i + _ROWS_AT_ONCE])[0] for i in range(0, len(y), _ROWS_AT_ONCE)], axis=1)
    low, high = seen.min(1, keepdims=True), seen.max(1, keepdims=True)
    if seen.shape[2] > N_GENE_INPUTS:
        # Take each cell's own response back out of the ridge's prediction, or the networks would over-trust it.
        leverage = np.minimum(others_dof[:, None] * fold_weights / fold_weights.sum(1, keepdims=True), 0.5)
        seen[:, :, N_GENE_INPUTS] -= leverage / (1 - leverage) * (y - (seen @ ridge)[..., 0])
    network_fold = np.repeat(np.arange(n_folds + 1), [_NETWORKS_PER_FOLD] * n_folds + [_NETWORKS_ON_ALL])
    descent = _train(
        seen, np.column_stack([y, _shift_targets(cells, inputs, y)]), fold_weights, network_fold, training, rng
    )
    layers = _response_output(descent.weights)
    encoder = EnsembleEncoder(inputs, layers, network_fold, ridge, low, high, np.ones(2), np.zeros(1), n_latent)
    parts, components = encoder.parts(cells.x)
    control_mean = parts[:, cells.env == 0].mean(1, keepdims=True)
    parts -= control_mean
    encoder = replace(encoder, shares=_shares(parts, y, cells) * cells.y.std(), control_mean=control_mean)
    return encoder, descent.history(), encoder.combine(parts, components, cells.fold)
