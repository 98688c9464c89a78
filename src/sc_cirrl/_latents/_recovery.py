"""From a first guess to the true latents, which are Gaussian in every environment, if the data have them.

Where the cells are a polynomial in the latents, algebra finds them. Otherwise many linear charts descend together
towards Gaussianity, and the best may then bend.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from scipy.special import hyp0f1

from sc_cirrl._latents._charts import (
    KINK_ROUNDING,
    MAX_UNEXPLAINED,
    Guess,
    Minimum,
    lbfgs,
    polynomial_chart,
    residuals,
    unexplained,
)
from sc_cirrl._latents._representation import Found, RecoveredEncoder, soft_kinks
from sc_cirrl._utils._arrays import principal_axes, random_ranks
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._networks import Training
from sc_cirrl._utils._training import Losses, Weights, descend, tensor, threads, torch_defaults

_MAX_RESPONSES = 2
_MAX_GROUP_SIZE = 250
_N_FREQUENCIES = 64
_N_RESTARTS, _N_POLISHED = 16, 3
#: Charts whose least canonical correlation is above this count as one.
_SAME_CHART = 0.97
_CELLS_PER_STEP = 750
_RECONSTRUCTION_WEIGHT = 3.0
_BENDS_PER_LATENT, _MAX_BENDS = 12, 48
_BEND_PENALTY, _BEND_STEPS = 0.1, 120
#: No search mends a chart that leaves this share of some direction unexplained.
_HOPELESS = 0.97
#: Non-Gaussianity is about 1 for Gaussian latents, and grows with the number of cells for any others.
_GAUSSIAN_ENOUGH, _MAX_NON_GAUSSIANITY = 1.5, 2.5


def _equal_groups(env: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cell positions as (groups, size), each group from one environment. Cells left over are dropped."""
    sizes = np.bincount(env)
    size = int(min(_MAX_GROUP_SIZE, np.median(sizes[sizes > 0])))
    ranks = random_ranks(env, rng)
    kept = np.flatnonzero(ranks < (sizes // size * size)[env])
    return kept[np.lexsort((ranks[kept], env[kept]))].reshape(-1, size)


def _standardise(values: torch.Tensor) -> torch.Tensor:
    """Give (..., cells, columns) zero means and unit covariance."""
    values = values - values.mean(-2, keepdim=True)
    covariance = (values.mT @ values).double() / values.shape[-2]
    identity = torch.eye(values.shape[-1], dtype=torch.float64)
    root = torch.linalg.cholesky(covariance + identity * (1e-5 * covariance + 1e-12))
    return values @ torch.linalg.solve_triangular(root.mT, identity, upper=True).float()


@dataclass(frozen=True)
class Gaussianity:
    """How far (latents, responses) are from Gaussian within each environment; about 1 if they are.

    It compares characteristic functions after standardising, so unlike the energy score L_G it cannot be lowered by
    shrinking or bunching the latents.
    """

    frequencies: torch.Tensor
    expected: torch.Tensor
    #: Maps the deviations of the cosines and sines to nearly independent terms of total variance 1.
    whitening: torch.Tensor

    @classmethod
    def of(cls, n_columns: int, group_size: int, rng: np.random.Generator) -> "Gaussianity":
        frequencies = rng.normal(size=(n_columns, _N_FREQUENCIES))
        # Mixing many columns would hide a departure in one of them behind the central limit theorem.
        frequencies *= rng.random(frequencies.shape).argsort(0) < 3
        lengths = np.linspace(0.7, 3.0, _N_FREQUENCIES)
        frequencies *= lengths / np.linalg.norm(frequencies, axis=0)
        # A standardised Gaussian sample is uniform on a sphere; this is its exact characteristic function.
        expected = hyp0f1((group_size - 1) / 2, -(group_size - 1) * lengths**2 / 4)
        dots, damping = frequencies.T @ frequencies, np.exp(-np.add.outer(lengths**2, lengths**2) / 2)
        covariance = np.zeros((2 * _N_FREQUENCIES,) * 2)
        covariance[:_N_FREQUENCIES, :_N_FREQUENCIES] = damping * (np.cosh(dots) - 1 - dots**2 / 2)
        covariance[_N_FREQUENCIES:, _N_FREQUENCIES:] = damping * (np.sinh(dots) - dots)
        values, vectors = np.linalg.eigh(covariance)
        floored = np.maximum(values, 0) + 0.02 * values[-1]
        whitening = vectors / np.sqrt(floored * (values / floored).sum())
        return cls(tensor(frequencies), tensor(np.append(expected, np.zeros(_N_FREQUENCIES))), tensor(whitening))

    def __call__(self, values: torch.Tensor, env: np.ndarray) -> torch.Tensor:
        """Score (models, groups, cells, columns), where `env` names each group's environment."""
        phases = _standardise(values) @ self.frequencies
        terms = (torch.cat([phases.cos().mean(2), phases.sin().mean(2)], 2) - self.expected) @ self.whitening
        _, index, counts = np.unique(env, return_inverse=True, return_counts=True)
        by_env = terms.new_zeros(len(terms), len(counts), terms.shape[2]).index_add(1, torch.as_tensor(index), terms)
        separate = (by_env.square().sum(2) / tensor(counts)).mean(1)
        pooled = terms.sum(1).square().sum(1) / len(env)  # small environments only have power together
        return values.shape[2] * (0.8 * separate + 0.2 * pooled)


@dataclass(frozen=True)
class _Unmixing:
    """The search for latents of one size, on cells cut into equal groups."""

    u: torch.Tensor
    y: torch.Tensor
    env: np.ndarray
    rows: np.ndarray
    gaussianity: Gaussianity
    decoder_weight: torch.Tensor
    decoder_bias: torch.Tensor

    @classmethod
    def of(cls, u: np.ndarray, y: np.ndarray, env: np.ndarray, n_latent: int, rng: np.random.Generator) -> "_Unmixing":
        rows = _equal_groups(env, rng)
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
        white = _standardise(z)
        features = torch.cat(
            [white, (white @ self.decoder_weight + self.decoder_bias).abs(), torch.ones_like(z[..., :1])], 2
        )
        with torch.no_grad():  # at its optimum the decoder passes no gradient
            gram = (features.mT @ features).double() + 1e-3 * z.shape[1] * torch.eye(features.shape[2])
            decoder = torch.linalg.solve(gram, (features.mT @ u.flatten(0, 1)).double()).float()
        reconstruction = (features @ decoder - u.flatten(0, 1)).square().mean((1, 2))
        gaussianity = self._non_gaussianity(z.view(len(z), *u.shape[:2], -1), groups)
        return {"loss": gaussianity.log() + _RECONSTRUCTION_WEIGHT * reconstruction, "gaussianity": gaussianity}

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


@dataclass(frozen=True)
class _Bends:
    """Smooth nonlinear features of whitened cells, uncorrelated with the cells' own coordinates."""

    kink_weight: np.ndarray
    kink_bias: np.ndarray
    #: Maps (kinks, coordinates, 1) to the features.
    mixing: np.ndarray
    #: How sharply each feature bends, from 1.
    roughness: np.ndarray

    @classmethod
    def along(cls, u: np.ndarray, chart: np.ndarray, rng: np.random.Generator) -> "_Bends":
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
class _Bent:
    """The latents u @ linear + bends(u) @ nonlinear."""

    bends: _Bends
    linear: np.ndarray
    nonlinear: np.ndarray
    #: By step, the non-Gaussianity plus the penalty on bending.
    losses: np.ndarray
    non_gaussianity: float
    #: The decoder's mean squared error.
    reconstruction: float

    @classmethod
    def of(cls, unmixing: _Unmixing, u: np.ndarray, chart: np.ndarray, rng: np.random.Generator) -> "_Bent":
        bends = _Bends.along(u, chart, rng)
        features = np.hstack([u, bends(u)])
        start = np.vstack([chart, np.zeros((len(bends.roughness), chart.shape[1]))])
        penalty = np.append(np.zeros(len(chart)), _BEND_PENALTY * bends.roughness * 10_000 / unmixing.rows.size)
        found = replace(unmixing, u=tensor(features[unmixing.rows])).polish(start, _BEND_STEPS, penalty)
        z, (linear, nonlinear) = features @ found.point, np.split(found.point, [len(chart)])
        return cls(bends, linear, nonlinear, found.losses, unmixing.non_gaussianity(z), residuals(z, u, rng).var())

    def loss(self) -> float:
        return np.log(self.losses[-1]) + _RECONSTRUCTION_WEIGHT * self.reconstruction


def _best_bent(unmixing: _Unmixing, u: np.ndarray, charts: list[np.ndarray], rng: np.random.Generator) -> _Bent:
    """Bend each chart, as the best linear one need not bend best; then bend the winner's linear part afresh."""
    best = min((_Bent.of(unmixing, u, chart, rng) for chart in charts), key=_Bent.loss)
    return min(best, _Bent.of(unmixing, u, np.linalg.qr(best.linear).Q, rng), key=_Bent.loss)


def _found(encoder: RecoveredEncoder, losses: np.ndarray, by_size: dict[int, float]) -> Found:
    """The `losses` are those of the last descent that led here; just the non-Gaussianity if none was needed."""
    history = pd.DataFrame({"step": np.arange(len(losses)), "loss": losses})
    elbow = pd.Series(by_size, name="loss").clip(lower=0).rename_axis("n_latent").reset_index()
    return Found("recovered", encoder, history, elbow)


@dataclass(frozen=True)
class _Recovery:
    guess: Guess
    env: np.ndarray
    may_shrink: bool
    rng: np.random.Generator

    def _linear(self, chart: np.ndarray) -> RecoveredEncoder:
        mean, linear = self.guess.surface.mean, self.guess.surface.whitening @ chart
        no_kinks = np.empty((len(mean), 0)), np.empty(0), np.empty((0, chart.shape[1]))
        return RecoveredEncoder(mean, linear, *no_kinks, KINK_ROUNDING)

    def _bent(self, bent: _Bent) -> RecoveredEncoder:
        bends, whitening = bent.bends, self.guess.surface.whitening
        kink_output, through_u, _ = np.split(bends.mixing @ bent.nonlinear, [len(bends.kink_bias), -1])
        kinks = whitening @ bends.kink_weight, bends.kink_bias, kink_output
        return RecoveredEncoder(self.guess.surface.mean, whitening @ (bent.linear + through_u), *kinks, KINK_ROUNDING)

    def by_algebra(self) -> Found | None:
        """The latents of which the cells are a linear or polynomial function, if they are Gaussian."""
        u, chart, by_size = self.guess.surface.u, self.guess.chart, self.guess.unexplained
        rank, size = chart.shape
        unmixing = _Unmixing.of(u, u[:, :0], self.env, size, self.rng)
        of_first = unmixing.non_gaussianity(u @ chart)
        first = _found(self._linear(chart), np.array([of_first]), by_size)
        if size == rank:
            return first if of_first < _GAUSSIAN_ENOUGH and by_size[size] < MAX_UNEXPLAINED else None
        if (exact := polynomial_chart(u, chart, self.rng)) is None or by_size[size] >= MAX_UNEXPLAINED:
            return None
        # Noise biases the polynomial decoder's chart more than the first one, which shows as lost Gaussianity.
        if unmixing.non_gaussianity(u @ exact.point) < min(1.1 * of_first, _GAUSSIAN_ENOUGH):
            return _found(self._linear(exact.point), exact.losses, by_size)
        return first if of_first < _GAUSSIAN_ENOUGH else None

    def _linear_charts(self, y: np.ndarray) -> tuple[list[Minimum], _Unmixing | None, dict[int, float]]:
        """The most Gaussian linear charts of the least size that explains the cells, best first, and their search."""
        u, start, by_size = self.guess.surface.u, self.guess.chart, dict(self.guess.unexplained)
        (rank, largest), charts, accepted = start.shape, [], None
        for size in range(largest, 0 if self.may_shrink else largest - 1, -1):
            if by_size[size] > _HOPELESS:
                break
            unmixing = _Unmixing.of(u, y, self.env, size, self.rng)
            as_it_is = [Minimum(start, np.array([unmixing.non_gaussianity(u @ start[:, :size])]))]
            found = unmixing.search(start[:, :size], self.rng) if size < rank else as_it_is
            left = unexplained(u, found[0].point, self.rng)[-1]
            by_size[size] = min(left, by_size[size])
            if left >= MAX_UNEXPLAINED:
                break
            charts, start, accepted = found, found[0].point, unmixing
        return charts, accepted, by_size

    def by_search(self, y: np.ndarray) -> Found | None:
        """The latents that are most nearly Gaussian together with `y`, if that is near enough."""
        u, (charts, unmixing, by_size) = self.guess.surface.u, self._linear_charts(y)
        if unmixing is None:
            return None
        best = charts[0].point
        score, solution = unmixing.non_gaussianity(u @ best), _found(self._linear(best), charts[0].losses, by_size)
        if score > _GAUSSIAN_ENOUGH and best.shape[1] < len(best):
            bent = _best_bent(unmixing, u, [chart.point for chart in charts], self.rng)
            score, solution = bent.non_gaussianity, _found(self._bent(bent), bent.losses, by_size)
        return solution if score <= _MAX_NON_GAUSSIANITY else None


@torch_defaults()
def recover(cells: Cells, guess: Guess, n_latent: int | None, rng: np.random.Generator) -> Found | None:
    """Find latents that explain the cells and are Gaussian in each environment, or `None`."""
    solver = _Recovery(guess, cells.env[guess.rows], may_shrink=n_latent is None, rng=rng)
    # In the paper's model the response is Gaussian together with the latents, which guides the search. It may not be.
    y = cells.y[guess.rows]
    y = y[:, np.ptp(y, axis=0) > 0][:, :_MAX_RESPONSES]  # those that vary, and are known in every cell
    return solver.by_algebra() or (solver.by_search(y) if y.size else None) or solver.by_search(y[:, :0])
