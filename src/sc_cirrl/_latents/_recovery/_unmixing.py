"""Turning a chart of the cells' surface into latents that are Gaussian in every environment."""

from dataclasses import dataclass

import numpy as np
import torch

from sc_cirrl._latents._recovery._gaussianity import Gaussianity, equal_groups, standardise
from sc_cirrl._latents._recovery._lbfgs import Minimum, lbfgs
from sc_cirrl._utils._settings import Training
from sc_cirrl._utils._training import Losses, Weights, descend, tensor, threads

_N_RESTARTS, _N_POLISHED = 16, 3
#: Charts whose least canonical correlation is above this count as one.
_SAME_CHART = 0.97
_CELLS_PER_STEP = 750
RECONSTRUCTION_WEIGHT = 3.0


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
        return {"loss": gaussianity.log() + RECONSTRUCTION_WEIGHT * reconstruction, "gaussianity": gaussianity}

    def search(self, chart: np.ndarray, rng: np.random.Generator) -> list[Minimum]:
        """The best few linear charts, best first, from many starts trained together on a few groups a step."""
        rank, n_latent = chart.shape
        starts = rng.normal(size=(_N_RESTARTS, rank, n_latent)) * np.exp(-np.arange(rank) / (2 * n_latent))[:, None]
        starts[0], starts[1] = chart, np.eye(rank, n_latent)
        n_groups = min(len(self.env), -(-_CELLS_PER_STEP // self.u.shape[1]))

        def losses(weights: Weights) -> Losses:
            return self._losses(weights["chart"], rng.choice(len(self.env), n_groups, replace=False))

        found = descend(
            {"chart": np.linalg.qr(starts).Q},
            losses,
            n_steps=150,
            learning_rate=0.1,
            training=Training(),
            device=torch.device("cpu"),
        )
        candidates = np.linalg.qr(np.concatenate([chart[None], found.weights["chart"]])).Q
        distinct: list[np.ndarray] = []
        for candidate in sorted(candidates, key=self._loss):
            if all(np.linalg.norm(candidate.T @ other, -2) < _SAME_CHART for other in distinct):
                distinct.append(candidate)
        polished = [self.polish(candidate, 25) for candidate in distinct[:_N_POLISHED]]
        return sorted(polished, key=lambda minimum: self._loss(minimum.point))

    def _loss(self, chart: np.ndarray) -> float:
        with threads(1):
            return self._losses(tensor(chart[None]))["loss"].item()

    def polish(self, chart: np.ndarray, n_steps: int, penalty: np.ndarray | float = 0.0) -> Minimum:
        """Minimise non-Gaussianity on all the cells, with a ridge `penalty` on each coordinate's weight."""
        penalties = tensor(np.reshape(penalty, (-1, 1)))

        def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            weights = tensor(values).requires_grad_()
            score = self._non_gaussianity((self.u @ weights)[None])[0]
            loss = (score + torch.linalg.solve(weights.T @ weights, weights.T @ (penalties * weights)).trace()).log()
            return loss.item(), torch.autograd.grad(loss, weights)[0].double().numpy()

        with threads(1):
            found = lbfgs(objective, chart, n_steps)
        return Minimum(np.linalg.qr(found.point).Q, np.exp(found.losses))
