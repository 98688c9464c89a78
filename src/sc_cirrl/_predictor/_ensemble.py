"""The response-aware recipe: small networks that predict the response, each blind to one fold of perturbations."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from sc_cirrl._predictor._inputs import N_COMPONENT_INPUTS, N_GENE_INPUTS, Inputs, fit_inputs
from sc_cirrl._predictor._novelty import Novelty
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._network import Layers, forward, select
from sc_cirrl._utils._settings import Training
from sc_cirrl._utils._types import Cells

_NETWORKS_PER_FOLD, _NETWORKS_ON_ALL = 2, 4
#: The networks have half the say at this many typical distances from the training cells...
HALF_TRUST_DISTANCE = 4.5
#: ...or when the folds' networks disagree by this many standard deviations of their residuals.
HALF_TRUST_DISAGREEMENT = 1.0
_FEW_CELLS = 2500
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Parts:
    """The makings of the latents. The first three are (folds + 1, cells)."""

    networks: np.ndarray
    ridge: np.ndarray
    novelty: np.ndarray
    components: np.ndarray


@dataclass(frozen=True)
class EnsembleEncoder:
    """Latent 1 predicts the response: the networks where they can be trusted, else the ridge. The rest are PCs."""

    inputs: Inputs
    layers: Layers
    network_fold: np.ndarray
    ridge: np.ndarray
    #: The training range of the inputs. Beyond it only the ridge extrapolates.
    low: np.ndarray
    high: np.ndarray
    novelty: Novelty
    n_latent: int
    #: The networks predict in units of `y_scale`, and leave residuals of `residual_variance`.
    y_scale: float
    residual_variance: float = 1.0
    #: The shares of the networks and of the ridge in a cell where the networks are fully trusted.
    shares: np.ndarray = field(default_factory=lambda: np.array([1.0, 0.0]))
    #: The controls' mean predictions by the networks and by the ridge, as (2, folds + 1, 1).
    control_mean: np.ndarray = field(default_factory=lambda: np.zeros((2, 1, 1)))

    def parts(self, x: np.ndarray) -> Parts:
        blocks = []
        for start in range(0, len(x), _ROWS_AT_ONCE):
            inputs, components = self.inputs(x[start : start + _ROWS_AT_ONCE])
            inside = np.clip(inputs, self.low, self.high)
            outputs = [
                forward(select(self.layers, self.network_fold == i), seen).mean(0) for i, seen in enumerate(inside)
            ]
            beyond, ridge = (inputs - inside) @ self.ridge, inputs @ self.ridge
            blocks.append(
                (
                    (outputs + beyond)[..., 0],
                    ridge[..., 0],
                    self.novelty(inputs[-1]),
                    components[:, : self.n_latent - 1].T,
                )
            )
        networks, ridge, novelty, components = (np.hstack(part) for part in zip(*blocks, strict=True))
        return Parts(networks, ridge, novelty, components.T)

    def _blend(
        self, networks: np.ndarray, ridge: np.ndarray, novelty: np.ndarray, disagreement: np.ndarray | float
    ) -> np.ndarray:
        doubt = (novelty.astype(float) / HALF_TRUST_DISTANCE**2) ** 2 + disagreement / HALF_TRUST_DISAGREEMENT**2
        return self.y_scale * (self.shares.sum() * ridge + self.shares[0] * (networks - ridge) / (1 + doubt))

    def combine(self, parts: Parts, fold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        networks, ridge = parts.networks - self.control_mean[0], parts.ridge - self.control_mean[1]
        weights = np.bincount(self.network_fold) / len(self.network_fold)
        pooled = self._blend(
            weights @ networks, weights @ ridge, parts.novelty[-1], networks.var(0) / self.residual_variance
        )
        unseen = np.where(fold < 0, pooled, self._blend(networks, ridge, parts.novelty, 0)[fold, np.arange(len(fold))])
        return np.column_stack([pooled, parts.components]), np.column_stack([unseen, parts.components])

    def cross_fitted(self, x: np.ndarray, fold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.combine(self.parts(x), fold)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.cross_fitted(x, np.full(len(x), -1))[0]


def _shares(parts: Parts, y: np.ndarray, cells: Cells) -> np.ndarray:
    """Weigh the networks against the ridge.

    On few cells the networks overfit, and their out-of-fold fit within environments decides. On many it misleads,
    since it judges two networks where twelve will predict, and the networks get the whole share.
    """
    unseen = (cells.fold, np.arange(len(y)))
    table = np.column_stack([parts.networks[unseen], parts.ridge[unseen], y])
    table -= group_means(table, cells.env, cells.env.max() + 1)[cells.env]
    fitted = nnls(table[:, :2], table[:, 2])[0]
    trust = 1 / (1 + (len(y) / _FEW_CELLS) ** 2)
    return trust * fitted / max(1, fitted.sum()) + (1 - trust) * np.array([1, 0])


def fit_ensemble(
    cells: Cells, n_latent: int, training: Training, rng: np.random.Generator
) -> tuple[EnsembleEncoder, pd.DataFrame, tuple[np.ndarray, np.ndarray]]:
    """Train the encoder. Also return its history, and the cells' latents as fitted and as cross-fitted."""
    from sc_cirrl._predictor._supervised import response_output, shift_targets, train_networks

    n_folds, y_scale = cells.fold.max() + 1, float(cells.y.std())
    fold_weights = cells.weights * (cells.fold != np.arange(n_folds + 1)[:, None])
    y = (cells.y - np.average(cells.y, weights=fold_weights[-1])) / y_scale
    inputs, ridge, others_dof = fit_inputs(cells, y, fold_weights, max(N_COMPONENT_INPUTS, n_latent - 1))
    seen = np.concatenate([inputs(cells.x[i : i + _ROWS_AT_ONCE])[0] for i in range(0, len(y), _ROWS_AT_ONCE)], axis=1)
    low, high = seen.min(1, keepdims=True), seen.max(1, keepdims=True)
    novelty = Novelty.fit(seen[-1], fold_weights[-1], cells.fold, rng)
    if seen.shape[2] > N_GENE_INPUTS:
        # Take each cell's own response back out of the ridge's prediction, or the networks would over-trust it.
        leverage = np.minimum(others_dof[:, None] * fold_weights / fold_weights.sum(1, keepdims=True), 0.5)
        seen[:, :, N_GENE_INPUTS] -= leverage / (1 - leverage) * (y - (seen @ ridge)[..., 0])
    network_fold = np.repeat(np.arange(n_folds + 1), [_NETWORKS_PER_FOLD] * n_folds + [_NETWORKS_ON_ALL])
    targets = np.column_stack([y, shift_targets(cells, inputs, y)])
    descent = train_networks(seen, targets, fold_weights, network_fold, training, rng)

    encoder = EnsembleEncoder(
        inputs, response_output(descent.weights), network_fold, ridge, low, high, novelty, n_latent, y_scale
    )
    parts, controls = encoder.parts(cells.x), cells.env == 0
    encoder = replace(
        encoder,
        residual_variance=max(float((y - parts.networks.mean(0)).var()), 1e-6),
        shares=_shares(parts, y, cells),
        control_mean=np.array([part[:, controls].mean(1, keepdims=True) for part in (parts.networks, parts.ridge)]),
    )
    return encoder, descent.history(), encoder.combine(parts, cells.fold)
