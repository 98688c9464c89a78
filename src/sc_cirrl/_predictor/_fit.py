"""Training the predictor, in steps: ridges, then networks on what they chose, then how far to trust the networks."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sc_cirrl._predictor._ensemble import Blend, Inputs, Models, Novelty, Predictor, Standardiser
from sc_cirrl._predictor._networks import Examples, train_networks
from sc_cirrl._predictor._ridge import Ridges, fit_ridges
from sc_cirrl._utils._arrays import balanced_sample, column_scale, group_means, principal_axes
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._cluster import in_slices
from sc_cirrl._utils._networks import Training

#: A network is shown at most this many genes, and a few more for many responses; each must have this |z|.
_SHOWN_GENES, _CLEAR_Z = 48, 1.5
N_LATENT_INPUTS, _MAX_SUMMARIES, _MAX_SIDE_TARGETS = 8, 16, 7
#: A side target's variance for each response, up to that of one response.
SIDE_WEIGHT = 0.1
_CENTRES_PER_FOLD = 32
#: The networks have half the say at this many times the typical squared distance from the training cells, or when
#: their predictions vary by this many times the ridge's squared error.
_HALF_TRUST_NOVELTY, _HALF_TRUST_VARIANCE = 15.0, 2.0
#: With this many cells, the networks' left-out fit decides half of their share.
_FEW_CELLS = 2500
#: Enough cells to place the centres and to weigh the networks.
_SAMPLE = 4000


def _gene_standardiser(x: np.ndarray, weights: np.ndarray) -> Standardiser:
    """Halfway to unit variance, so that rare genes are not blown up; but no gene is lost to its units."""
    shares = (weights / weights.sum()).astype(np.float32)

    def moments(rows: slice) -> np.ndarray:
        from_first = x[rows] - x[0]  # exactly zero for a constant gene
        return np.array([shares[rows] @ from_first, shares[rows] @ from_first**2], float)

    offset, square = np.sum(list(in_slices(moments, len(x), 512)), axis=0)
    variance = np.maximum(square - offset**2, 0)
    scale = np.minimum(column_scale(np.sqrt(variance * variance.mean())), 5 * column_scale(variance))
    return Standardiser((x[0] + offset).astype(np.float32), scale.astype(np.float32))


def _choose_inputs(ridges: Ridges, genes: Standardiser, context: np.ndarray) -> Inputs:
    n_models, n_genes, n_responses = ridges.coef.shape
    n_shown = int(_SHOWN_GENES * n_responses**0.1)
    clearest = np.argsort(-(ridges.z**2).sum(2), axis=1, kind="stable")[:, :n_shown]
    models = np.arange(n_models)[:, None]
    # A model with few clear genes is not handed noise.
    is_shown = (np.abs(ridges.z[models, clearest]).max(2) > _CLEAR_Z) | (n_genes <= n_shown)
    shown = Standardiser(genes.mean[clearest], np.where(is_shown, genes.scale[clearest], np.float32(np.inf)))
    shown_coef, other_coef = ridges.coef[models, clearest] * is_shown[..., None], ridges.coef.copy()
    other_coef[models, clearest] -= shown_coef
    axes = np.array([principal_axes(coef.T @ coef, _MAX_SUMMARIES)[1] for coef in other_coef], np.float32)
    other_coef /= genes.scale[:, None]
    by_gene = other_coef.transpose(1, 0, 2).copy()
    return Inputs(clearest, shown, shown_coef, by_gene, -genes.mean @ other_coef, axes, Standardiser.of(context))


def _examples(
    cells: Cells, context: np.ndarray, y: np.ndarray, weights: np.ndarray, ridges: Ridges, inputs: Inputs
) -> Examples:
    """Take each cell's own response back out of the ridge's prediction, or the networks would over-trust it."""
    shown_dof = np.take_along_axis(ridges.dof, inputs.genes[..., None], 1) * (inputs.shown_coef != 0)
    dof_per_weight = (ridges.dof.sum(1) - shown_dof.sum(1)) / np.maximum(weights @ ~np.isnan(y), 1e-9)
    n_inputs = inputs.genes.shape[1] + inputs.summary_axes.shape[2] + context.shape[1]
    examples = Examples(
        np.empty((*weights.shape, n_inputs), np.float32), np.empty((len(weights), *y.shape), np.float32), y
    )

    def fill(rows: slice) -> None:
        shown, from_others = inputs.split(cells.x[rows])
        leverage = np.minimum(weights[:, rows, None] * dof_per_weight[:, None], 0.5)
        residual = y[rows] - from_others - shown @ inputs.shown_coef
        residual[:, np.isnan(y[rows])] = 0
        from_others -= leverage / (1 - leverage) * residual
        examples.inputs[:, rows] = inputs.joined(shown, from_others, context[rows])
        examples.from_others[:, rows] = from_others

    list(in_slices(fill, len(y), 1024))
    return examples


def _side_targets(latents: np.ndarray, env: np.ndarray, n_responses: int) -> np.ndarray:
    """Where each cell's environment lies on average, along the main axes on which the environments differ.

    Learning these too teaches a network to tell a shifted cell from a noisy one. Single cells' errors hardly show it,
    but strong perturbations' means are shrunk less.
    """
    codes = np.unique(env, return_inverse=True)[1]
    means = group_means(Standardiser.of(latents)(latents), codes, codes.max() + 1)
    means -= means.mean(0)
    values, axes = principal_axes(means.T @ means / len(means), min(_MAX_SIDE_TARGETS, len(means) - 1))
    variance = min(SIDE_WEIGHT * n_responses, 1)
    return (means @ axes * np.sqrt(variance / np.maximum(values, 1e-6)))[codes].astype(np.float32)


def _novelty(points: np.ndarray, cells: Cells, rng: np.random.Generator) -> Novelty:
    from scipy.cluster.vq import kmeans

    def drawn(weights: np.ndarray, size: int) -> np.ndarray:
        return points[rng.choice(len(points), size, p=weights / weights.sum())]

    weights, centres = cells.weights, []
    for fold in range(cells.folds.n_folds):
        is_own = cells.fold == fold
        sample = drawn(weights * is_own if is_own.any() else weights, _SAMPLE // cells.folds.n_folds)
        start = sample[:_CENTRES_PER_FOLD]
        found = kmeans(sample, start, thresh=0.01)[0]
        centres.append(np.resize(found, start.shape))  # repeats take the place of empty clusters
    distances = Novelty(np.array(centres), 1.0)(drawn(weights**2, _SAMPLE))[-1]
    # Where there are about as many centres as distinct cells, the distances say nothing; the floor then rules.
    return Novelty(np.array(centres), float(max(np.median(distances), 0.02 * points.var(0).sum())))


def _weigh(left_out: np.ndarray, env: np.ndarray, novelty: np.ndarray, n_cells: float) -> tuple[float, float, float]:
    """The networks' and the ridge's shares, and the ridge's error, from columns of (network, ridge, response).

    On few cells the networks overfit, and their left-out fit within environments decides. On many it misleads,
    since it judges one network where five will predict, and the networks get the whole share.
    """
    from scipy.optimize import nnls

    if len(env) < 2:
        return 0.0, 1.0, 1.0
    within = left_out - group_means(left_out, env, env.max() + 1)[env]
    near = within / np.maximum(novelty, 2)[:, None]  # a far cell says little of how a network does in near ones
    fitted = nnls(near[:, :2], near[:, 2])[0]
    if (total := fitted.sum()) > 0:
        # Shares that sum to under 1 shrink noise. It matters the less, the more the environments' means differ.
        within_share = np.var(within[:, :2] @ fitted) / np.var(left_out[:, :2] @ fitted)
        fitted *= (1 - max(1 - total, 0) * within_share) / total
    trust = 1 / (1 + (n_cells / _FEW_CELLS) ** 2)
    network, ridge = trust * fitted + (1 - trust) * np.array([1, 0])
    return network, ridge, max(np.var(within[:, 2] - within[:, 1]), 1e-6)


def _blend(models: Models, cells: Cells, context: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Blend:
    some = balanced_sample(np.minimum(cells.env, 1) * (1 + cells.env % 3), _SAMPLE, rng)  # a quarter are controls
    # Where a few cells hold most of a response's variance, the networks have only those to learn from.
    n_cells = (~np.isnan(y)).sum(0) * 3 / np.maximum(np.nanmean(np.square(y * y), axis=0), 3)
    env, fold = cells.env[some], cells.fold[some]
    network, ridge, novelty = models(cells.x[some], context[some])
    own = (fold, np.arange(len(some)))
    left_out, novelty = np.stack([network[own], ridge[own], y[some]], axis=2), novelty[own]
    is_scored = ~np.isnan(y[some]) & (fold >= 0)[:, None]
    weighed = [_weigh(left_out[rows, r], env[rows], novelty[rows], n_cells[r]) for r, rows in enumerate(is_scored.T)]
    network_share, ridge_share, ridge_error = np.array(weighed, np.float32).T
    return Blend(
        network_level=network[:, env == 0].mean(1, keepdims=True),
        ridge_level=ridge[:, env == 0].mean(1, keepdims=True),
        network_share=network_share,
        ridge_share=ridge_share,
        half_trust_novelty=np.array([_HALF_TRUST_NOVELTY], np.float32),
        half_trust_variance=_HALF_TRUST_VARIANCE * ridge_error,
    )


@dataclass(frozen=True)
class LinearStart:
    """The ridges, which need no latents. They and the networks learn from the cells that have a response."""

    has_response: np.ndarray
    cells: Cells
    #: (models, cells).
    weights: np.ndarray
    genes: Standardiser
    responses: Standardiser
    ridges: Ridges

    @classmethod
    def of(cls, cells: Cells, is_allowed: np.ndarray) -> "LinearStart":
        """Each model may use the genes that its row of `is_allowed` marks."""
        has_response = np.asarray(~np.isnan(cells.y).all(1))
        cells = cells if has_response.all() else cells[has_response]
        is_visible = [*(cells.visible_to(fold) for fold in range(cells.folds.n_folds)), np.ones(len(cells.env), bool)]
        weights = (cells.weights * is_visible).astype(np.float32)
        genes, responses = _gene_standardiser(cells.x, weights[-1]), Standardiser.of(cells.y)
        ridges = fit_ridges(cells.x, genes, responses(cells.y), weights, is_allowed)
        return cls(has_response, cells, weights, genes, responses, ridges)


def fit_predictor(
    start: LinearStart, latents: np.ndarray, training: Training, rng: np.random.Generator, *, swaps_genes: bool
) -> tuple[Predictor, pd.DataFrame]:
    """Add the networks. Also return their history."""
    cells, latents, weights = start.cells, latents[start.has_response], start.weights
    # The latents of a panel that is seen whole would add nothing, and would give its swapped genes away.
    n_latent = N_LATENT_INPUTS if cells.x.shape[1] > _SHOWN_GENES else 0
    y, context = start.responses(cells.y), np.column_stack([latents[:, :n_latent], cells.depth])

    inputs = _choose_inputs(start.ridges, start.genes, context)
    examples = _examples(cells, context, y, weights, start.ridges, inputs)
    examples = replace(examples, y=np.hstack([y, _side_targets(latents, cells.env, y.shape[1])]))
    descent = train_networks(examples, weights, inputs.shown_coef, training, rng, swaps_genes=swaps_genes)
    models = Models(inputs, descent.weights, _novelty(examples.inputs[-1], cells, rng))
    blend = _blend(models, cells, context, y, rng)
    return Predictor(models, blend, start.responses.scale, n_latent), descent.history()
