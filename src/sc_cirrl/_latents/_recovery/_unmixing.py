"""Turning a chart of the cells' surface into latents that are Gaussian in every environment."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from sc_cirrl._latents._encoders import soft_kinks
from sc_cirrl._latents._recovery._decoder import KINK_ROUNDING, residuals
from sc_cirrl._latents._recovery._gaussianity import Gaussianity, equal_groups, standardise
from sc_cirrl._latents._recovery._manifold import lbfgs
from sc_cirrl._utils._linear import principal_axes
from sc_cirrl._utils._settings import Training
from sc_cirrl._utils._training import Losses, Weights, descend, tensor, threads

_N_RESTARTS, _N_POLISHED = 16, 3
#: Charts whose least canonical correlation is above this count as one.
_SAME_CHART = 0.97
_CELLS_PER_STEP = 750
_RECONSTRUCTION_WEIGHT = 3.0
_BENDS_PER_LATENT, _MAX_BENDS = 12, 48
_BEND_PENALTY, _BEND_STEPS = 0.1, 120


@dataclass(frozen=True)
class Bends:
    """Smooth nonlinear features of whitened cells, uncorrelated with the cells' own coordinates."""

    kink_weight: np.ndarray
    kink_bias: np.ndarray
    #: Maps (kinks, coordinates, 1) to the features.
    mixing: np.ndarray
    #: How sharply each feature bends, from 1.
    roughness: np.ndarray

    @classmethod
    def along(cls, u: np.ndarray, chart: np.ndarray, rng: np.random.Generator) -> "Bends":
        n_bends = int(np.clip(_BENDS_PER_LATENT * chart.shape[1], 2 * _BENDS_PER_LATENT, _MAX_BENDS))
        n_kinks = 4 * n_bends
        weight = chart @ rng.normal(size=(chart.shape[1], n_kinks))
        weight /= np.linalg.norm(weight, axis=0)
        bias = rng.normal(0, 0.8, n_kinks)
        kinks, linear = soft_kinks(u @ weight + bias, KINK_ROUNDING), np.column_stack([u, np.ones(len(u))])
        projection = linear.T @ kinks / len(u)
        values, axes = principal_axes(np.cov(kinks - linear @ projection, rowvar=False), n_bends)
        keep = values > 1e-5 * values[0]
        mixing = np.vstack([np.eye(n_kinks), -projection]) @ (axes[:, keep] / np.sqrt(values[keep]))
        return cls(weight, bias, mixing, values[0] / values[keep])

    def __call__(self, u: np.ndarray) -> np.ndarray:
        kinks = soft_kinks(u @ self.kink_weight + self.kink_bias, KINK_ROUNDING)
        return np.column_stack([kinks, u, np.ones(len(u))]) @ self.mixing


@dataclass(frozen=True)
class Bent:
    """Latents u @ linear + bends(u) @ nonlinear, the non-Gaussianity on the way there, and the final loss."""

    bends: Bends
    linear: np.ndarray
    nonlinear: np.ndarray
    trace: list[float]
    loss: float


@dataclass(frozen=True)
class Unmixing:
    """The search for latents of one size, on cells cut into equal groups."""

    u: torch.Tensor
    y: torch.Tensor
    env: np.ndarray
    rows: np.ndarray
    gaussianity: Gaussianity
    decoder_weight: torch.Tensor
    decoder_bias: torch.Tensor

    @classmethod
    def of(cls, u: np.ndarray, y: np.ndarray, env: np.ndarray, n_latent: int, rng: np.random.Generator) -> "Unmixing":
        rows = equal_groups(env, rng)
        n_features = min(16 * n_latent, 64)
        weight = rng.normal(0, 1.5 / n_latent**0.5, (n_latent, n_features))
        gaussianity = Gaussianity.of(n_latent + y.shape[1], rows.shape[1], rng)
        y = (y - y.mean(0)) / y.std(0)
        return cls(
            tensor(u[rows]),
            tensor(y[rows]),
            env[rows[:, 0]],
            rows,
            gaussianity,
            tensor(weight),
            tensor(rng.normal(size=n_features)),
        )

    def _non_gaussianity(self, z: torch.Tensor, groups: np.ndarray | slice = slice(None)) -> torch.Tensor:
        return self.gaussianity(torch.cat([z, self.y[groups].expand(len(z), -1, -1, -1)], 3), self.env[groups])

    def non_gaussianity(self, z: np.ndarray) -> float:
        with threads(1):
            return self._non_gaussianity(tensor(z[self.rows])[None]).item()

    def _losses(self, charts: torch.Tensor, groups: np.ndarray | slice = slice(None)) -> Losses:
        """Non-Gaussianity, and the error of a closed-form decoder, which stops a chart from folding the surface."""
        u = self.u[groups]
        z = u.flatten(0, 1) @ charts
        white = standardise(z)
        features = torch.cat(
            [white, (white @ self.decoder_weight + self.decoder_bias).abs(), torch.ones_like(z[..., :1])], 2
        )
        with torch.no_grad():  # at its optimum the decoder passes no gradient
            gram = (features.mT @ features).double() + 1e-3 * z.shape[1] * torch.eye(features.shape[2])
            decoder = torch.linalg.solve(gram, (features.mT @ u.flatten(0, 1)).double()).float()
        reconstruction = (features @ decoder - u.flatten(0, 1)).square().mean((1, 2))
        gaussianity = self._non_gaussianity(z.view(len(z), *u.shape[:2], -1), groups)
        return {"loss": gaussianity.log() + _RECONSTRUCTION_WEIGHT * reconstruction, "gaussianity": gaussianity}

    def search(self, chart: np.ndarray, training: Training, rng: np.random.Generator) -> list[np.ndarray]:
        """The best few linear charts, best first, from many starts trained together on a few groups a step."""
        rank, n_latent = chart.shape
        starts = rng.normal(size=(_N_RESTARTS, rank, n_latent)) * np.exp(-np.arange(rank) / (2 * n_latent))[:, None]
        starts[0], starts[1] = chart, np.eye(rank, n_latent)
        n_groups = min(len(self.env), -(-_CELLS_PER_STEP // self.u.shape[1]))

        def losses(weights: Weights) -> Losses:
            return self._losses(weights["chart"], rng.choice(len(self.env), n_groups, replace=False))

        training = Training()
        found = descend(
            {"chart": np.linalg.qr(starts).Q},
            losses,
            n_steps=150,
            learning_rate=0.1,
            training=training,
            device=torch.device("cpu"),
        )
        candidates = np.linalg.qr(np.concatenate([chart[None], found.weights["chart"]])).Q
        distinct: list[np.ndarray] = []
        for candidate in self._ranked(list(candidates)):
            if all(np.linalg.norm(candidate.T @ other, -2) < _SAME_CHART for other in distinct):
                distinct.append(candidate)
        return self._ranked([self.polish(candidate, 25) for candidate in distinct[:_N_POLISHED]])

    def _ranked(self, charts: list[np.ndarray]) -> list[np.ndarray]:
        with threads(1):
            return sorted(charts, key=lambda chart: self._losses(tensor(chart[None]))["loss"].item())

    def polish(
        self, chart: np.ndarray, n_steps: int, penalty: np.ndarray | float = 0.0, trace: list[float] | None = None
    ) -> np.ndarray:
        """Minimise non-Gaussianity on all the cells, with a ridge `penalty` on each coordinate's weight."""
        penalties = tensor(np.reshape(penalty, (-1, 1)))

        def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            weights = tensor(values).requires_grad_()
            score = self._non_gaussianity((self.u @ weights)[None])[0]
            loss = (score + torch.linalg.solve(weights.T @ weights, weights.T @ (penalties * weights)).trace()).log()
            if trace is not None:
                trace.append(score.item())
            return loss.item(), torch.autograd.grad(loss, weights)[0].double().numpy()

        with threads(1):
            return np.linalg.qr(lbfgs(objective, chart, n_steps)).Q

    def bend(self, u: np.ndarray, chart: np.ndarray, rng: np.random.Generator) -> "Bent":
        """Let the latents depend on nonlinear features too."""
        bends = Bends.along(u, chart, rng)
        features = np.hstack([u, bends(u)])
        start = np.vstack([chart, np.zeros((len(bends.roughness), chart.shape[1]))])
        penalty = np.append(np.zeros(len(chart)), _BEND_PENALTY * bends.roughness * 10_000 / self.rows.size)
        trace: list[float] = []
        wide = replace(self, u=tensor(features[self.rows])).polish(start, _BEND_STEPS, penalty, trace)
        left = residuals(features @ wide, u, rng)
        loss = (
            np.log(self.non_gaussianity(features @ wide) + (penalty @ wide**2).sum())
            + _RECONSTRUCTION_WEIGHT * left.var()
        )
        return Bent(bends, wide[: len(chart)], wide[len(chart) :], trace, loss)

    def best_bent(self, u: np.ndarray, charts: list[np.ndarray], rng: np.random.Generator) -> "Bent":
        """Bend each chart, as the best linear one need not bend best; then bend the winner's linear part afresh."""
        best = min((self.bend(u, chart, rng) for chart in charts), key=lambda bent: bent.loss)
        return min(best, self.bend(u, np.linalg.qr(best.linear).Q, rng), key=lambda bent: bent.loss)
