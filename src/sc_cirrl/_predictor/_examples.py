"""What the networks learn from."""

import numpy as np

from sc_cirrl._predictor._inputs import Inputs
from sc_cirrl._predictor._networks import Examples
from sc_cirrl._predictor._ridge import Ridges
from sc_cirrl._predictor._standardising import Standardised
from sc_cirrl._utils._cluster import in_blocks
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._linear import principal_axes

#: A side target's variance, beside 1 for a response.
SIDE_WEIGHT, _N_SIDE_TARGETS = 0.1, 7


def make_examples(
    x: Standardised, context: np.ndarray, y: np.ndarray, weights: np.ndarray, ridges: Ridges, inputs: Inputs
) -> Examples:
    """Take each cell's own response back out of the ridge's prediction, or the networks would over-trust it."""
    shown_dof = np.take_along_axis(ridges.dof, inputs.genes[..., None], 1) * inputs.is_shown[..., None]
    dof_per_weight = (ridges.dof.sum(1) - shown_dof.sum(1)) / np.maximum(weights @ ~np.isnan(y), 1e-9)
    n_inputs = inputs.genes.shape[1] + inputs.summary_axes.shape[2] + context.shape[1]
    examples = Examples(
        np.empty((*weights.shape, n_inputs), np.float32), np.empty((len(weights), *y.shape), np.float32), y
    )

    def fill(rows: np.ndarray) -> None:
        genes = x[rows]
        shown, from_others = inputs.shown(genes), inputs.from_others(genes)
        leverage = np.minimum(weights[:, rows, None] * dof_per_weight[:, None], 0.5)
        residual = np.nan_to_num(y[rows] - from_others - shown @ inputs.shown_coef)
        from_others -= leverage / (1 - leverage) * residual
        examples.inputs[:, rows] = inputs.for_networks(shown, from_others, context[rows])
        examples.from_others[:, rows] = from_others

    list(in_blocks(fill, np.arange(len(y)), 1024))
    return examples


def side_targets(latents: np.ndarray, y: np.ndarray, env: np.ndarray) -> np.ndarray:
    """Where each cell's environment lies on average, along the main axes on which the environments differ.

    Learning these too gives the networks features that tell a shifted cell from a noisy one. A response counts twice
    as much as a latent.
    """
    codes = np.unique(env, return_inverse=True)[1]
    means = group_means(np.column_stack([latents, 2 * np.nan_to_num(y)]), codes, codes.max() + 1)
    means -= means.mean(0)
    values, axes = principal_axes(means.T @ means / len(means), min(_N_SIDE_TARGETS, len(means) - 1))
    return (means @ axes * np.sqrt(SIDE_WEIGHT / np.maximum(values, 1e-6)))[codes].astype(np.float32)
