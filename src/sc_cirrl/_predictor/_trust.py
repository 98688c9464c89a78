"""How far to trust the networks beside the ridge, from their predictions in left-out cells."""

import numpy as np
from scipy.optimize import nnls

from sc_cirrl._predictor._ensemble import Blend, Opinions
from sc_cirrl._utils._groups import balanced_sample, group_means

#: The networks have half the say at this many times the typical squared distance from the training cells, or when
#: their predictions vary by this many times the ridge's squared error.
_HALF_TRUST_NOVELTY, _HALF_TRUST_VARIANCE = 15.0, 2.0
_FEW_CELLS = 2500
_CELLS_FOR_BLEND = 4000


def _weigh(left_out: np.ndarray, env: np.ndarray, novelty: np.ndarray, n_cells: int) -> tuple[float, float, float]:
    """The networks' and the ridge's shares, and the ridge's error, from columns of (network, ridge, response).

    On few cells the networks overfit, and their left-out fit within environments decides. On many it misleads,
    since it judges one network where five will predict, and the networks get the whole share.
    """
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


def fit_blend(opinions: Opinions, y: np.ndarray, env: np.ndarray, fold: np.ndarray, n_cells: np.ndarray) -> Blend:
    """`n_cells` is how many training cells have each response."""
    own = (fold, np.arange(len(y)))
    left_out = np.stack([opinions.network[own], opinions.ridge[own], y], axis=2)
    is_scored = ~np.isnan(y) & (fold >= 0)[:, None]
    novelty = opinions.novelty[own]
    weighed = [_weigh(left_out[rows, r], env[rows], novelty[rows], n_cells[r]) for r, rows in enumerate(is_scored.T)]
    network_share, ridge_share, ridge_error = np.array(weighed, np.float32).T
    network_level, ridge_level = (
        part[:, env == 0].mean(1, keepdims=True) for part in (opinions.network, opinions.ridge)
    )
    half_trust_novelty = np.full(y.shape[1], _HALF_TRUST_NOVELTY, np.float32)
    return Blend(
        network_level, ridge_level, network_share, ridge_share, half_trust_novelty, _HALF_TRUST_VARIANCE * ridge_error
    )


def blend_sample(env: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Some cells, a quarter of them controls where there are that many."""
    return balanced_sample(np.where(env == 0, 0, 1 + env % 3), _CELLS_FOR_BLEND, rng)
