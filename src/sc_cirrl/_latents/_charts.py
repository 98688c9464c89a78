"""Whether the cells lie on a surface, how many latents it has, and a first guess at them. Real screens stop here.

A chart is a (directions, latents) matrix that turns the whitened cells into candidate latents. A decoder in closed
form, a cubic with or without kinks, judges how much of the cells a chart explains.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import comb

import numpy as np
from scipy import linalg

from sc_cirrl._latents._representation import soft_kinks
from sc_cirrl._utils._arrays import column_scale, principal_axes, random_ranks, some_columns
from sc_cirrl._utils._cells import Cells

_MAX_CELLS, _MIN_CELLS = 12_000, 500
#: Noise that is this share of the latents' variance or more makes them Gaussian whatever the truth.
_MAX_LATENT_NOISE = 0.02
_MAX_RANK = 256
_MIN_SIGNAL_TO_NOISE = 4
#: Features are mostly noise if the others cannot predict this share of a typical one.
_MAX_NOISE = 0.5
_CELLS_FOR_A_GLANCE = 1000
_MAX_TERMS = 500
KINK_ROUNDING = 0.06
#: A missing latent leaves some direction almost wholly unexplained; noise and a rough decoder leave far less.
MAX_UNEXPLAINED = 0.75
_MAX_AUTO_LATENTS = 12
_N_STARTS = 12


@dataclass(frozen=True)
class _Features:
    """The features that vary, with what the others cannot predict of each: its noise."""

    varies: np.ndarray
    scale: np.ndarray
    correlation: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> "_Features":
        covariance = np.cov(x, rowvar=False, bias=True)
        (n, d), scale = x.shape, column_scale(np.diag(covariance))
        correlation = covariance / np.outer(scale, scale)
        inverse_root = linalg.lapack.dtrtri(linalg.cholesky(correlation + 1e-10 * np.eye(d)))[0]
        return cls(np.diag(covariance) > 0, scale, correlation, n / (n - d) / (inverse_root**2).sum(1))

    @property
    def are_noisy(self) -> bool:
        return not self.varies.any() or bool(np.median(self.noise[self.varies]) > _MAX_NOISE)


@dataclass(frozen=True)
class Surface:
    mean: np.ndarray
    #: (features, directions).
    whitening: np.ndarray
    #: (cells, directions): the cells in those directions, with unit covariance.
    u: np.ndarray
    #: Roughly the share of noise that a single latent would have: the features' own, averaged over them all.
    noise_per_latent: float

    @classmethod
    def of(cls, x: np.ndarray) -> "Surface | None":
        """`None` if the features are mostly noise, or the cells too few to tell."""
        n, d = x.shape
        if n < 2 * d or d < 2 or _Features.of(x[:: max(1, n // max(2 * d, _CELLS_FOR_A_GLANCE))]).are_noisy:
            return None
        if (features := _Features.of(x)).are_noisy:
            return None
        noise, varies = features.noise, features.varies
        values, axes = principal_axes(features.correlation / np.sqrt(np.outer(noise, noise)), d)
        # In these units noise has variance 1 or less; sampling spreads it between the Marchenko-Pastur edges.
        lower_edge, upper_edge = (1 - (d / n) ** 0.5) ** 2, (1 + (d / n) ** 0.5) ** 2
        level = np.clip(values[varies.sum() - 1] / lower_edge, 0.1, 1)
        rank = int((values > level * max(_MIN_SIGNAL_TO_NOISE, 1.4 * upper_edge)).sum())
        if not 0 < rank <= _MAX_RANK:
            return None
        mean, axes, values = x.mean(0, dtype=float), axes[:, :rank], values[:rank]
        whitening = axes / np.sqrt(values) / (features.scale * np.sqrt(noise))[:, None]
        explained = (axes**2 @ values * noise)[varies].mean()
        return cls(mean, whitening, (x - mean) @ whitening, (1 - explained) / explained / varies.sum())


def _terms(n_cells: int, n_latent: int) -> list[tuple[int, ...]]:
    """The monomials up to degree 3, or less if they would be too many, each after the one that it extends."""
    budget = min(_MAX_TERMS, n_cells // 8)
    degree = max([1, *(degree for degree in (2, 3) if comb(n_latent + degree, degree) <= budget)])
    return [term for order in range(degree + 1) for term in combinations_with_replacement(range(n_latent), order)]


def _monomials(z: np.ndarray) -> dict[tuple[int, ...], np.ndarray]:
    columns: dict[tuple[int, ...], np.ndarray] = {}
    by_latent = z.T.copy()
    for term in _terms(*z.shape):
        columns[term] = columns[term[:-1]] * by_latent[term[-1]] if term else np.ones(len(z))
    return columns


def _least_squares(design: np.ndarray, x: np.ndarray) -> np.ndarray:
    gram = design.T @ design
    gram += 1e-9 * np.diag(np.diag(gram) + 1)
    return linalg.cho_solve(linalg.cho_factor(gram), design.T @ x)


def polynomial_error(z: np.ndarray, x: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean squared error of the best polynomial from `z` to `x`, and its gradient in `z`."""
    columns = _monomials(z)
    design = np.array(list(columns.values())).T
    coef = _least_squares(design, x)
    left = design @ coef - x
    pulls = dict(zip(columns, 2 / left.size * coef @ left.T, strict=True))
    gradient = np.zeros(z.shape[::-1])
    for term in reversed(list(columns)[1:]):
        gradient[term[-1]] += pulls[term] * columns[term[:-1]]
        pulls[term[:-1]] += pulls[term] * columns[term[-1:]]
    return float((left * left).mean()), gradient.T


def residuals(z: np.ndarray, x: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """What a cubic in `z` leaves of `x`, scaled up for the degrees of freedom used. `rng` adds random kinks."""
    n, k = z.shape
    z = (z - z.mean(0)) / column_scale(z.var(0))
    features = [np.array(list(_monomials(z).values())).T]
    if rng is not None and (n_kinks := min(64 * k, 320, n // 8)):
        directions = rng.normal(size=(k, n_kinks))
        directions *= max(1, 6 / k**2) / np.linalg.norm(directions, axis=0)  # few latents leave room for sharp kinks
        corners = (z[rng.integers(n, size=n_kinks)] * directions.T).sum(1)
        features.append(soft_kinks(z @ directions - corners, KINK_ROUNDING))
    design = np.hstack(features)
    return (x - design @ _least_squares(design, x)) * np.sqrt(n / max(n - design.shape[1], 1))


@dataclass(frozen=True)
class Minimum:
    point: np.ndarray
    #: The loss at the start and after each step.
    losses: np.ndarray


def lbfgs(objective: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, n_steps: int) -> Minimum:
    """Minimise a function of a matrix, which returns its value and its gradient."""
    from scipy.optimize import OptimizeResult, minimize  # slow to import, and real screens never need it

    losses: list[float] = []

    def flat(vector: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(vector.reshape(start.shape))
        if not losses:
            losses.append(value)
        return value, gradient.ravel()

    def record(intermediate_result: OptimizeResult) -> None:
        losses.append(intermediate_result.fun)

    options = {"maxiter": n_steps, "maxfun": n_steps + 20, "ftol": 1e-15, "gtol": 1e-10}
    found = minimize(flat, start.ravel(), jac=True, method="L-BFGS-B", options=options, callback=record)
    return Minimum(found.x.reshape(start.shape), np.array(losses))


def unexplained(u: np.ndarray, chart: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """The share of each direction of the whitened `u` that the latents `u @ chart` leave unexplained, ascending."""
    left = residuals(u @ chart, u, rng)
    return np.linalg.eigvalsh(left.T @ left / len(u))


def _next_direction(u: np.ndarray, chart: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add to `chart` the direction whose square is best predicted linearly from `u`.

    If the features are polynomials in the latents, only the latents themselves have squares that stay among the
    features, so this finds one exactly. Otherwise it finds a light-tailed direction, which is a fair start.
    """
    free = linalg.null_space(chart.T) if chart.size else np.eye(u.shape[1])

    def leftovers(cells: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.linalg.norm(directions, axis=0)
        units = directions / lengths
        values = cells @ (free @ units).astype(cells.dtype)
        left = values * values - 1
        left -= cells @ (cells.T @ left / len(cells))
        gradient = free.T @ (cells.T @ (values * left)) * 4 / len(cells)
        return (left * left).mean(0, dtype=float), (gradient - units * (gradient * units).sum(0)) / lengths

    def objective(cells: np.ndarray, directions: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = leftovers(cells, directions)
        return np.sqrt(loss + 0.01).sum(), gradient / (2 * np.sqrt(loss + 0.01))

    rough = u.astype(np.float32)
    starts = rng.normal(size=(free.shape[1], _N_STARTS))
    found = lbfgs(lambda directions: objective(rough, directions), starts / np.linalg.norm(starts, axis=0), 60).point
    best = found[:, [leftovers(rough, found)[0].argmin()]]
    best = lbfgs(lambda directions: objective(u, directions), best / np.linalg.norm(best), 200).point
    return np.hstack([chart, free @ best / np.linalg.norm(best)])


def _first_chart(
    u: np.ndarray, n_latent: int | None, rng: np.random.Generator
) -> tuple[np.ndarray | None, dict[int, float]]:
    """Grow a chart until it explains the cells, or to the size given. Also return the loss by size, a little beyond."""
    chart, found, losses = np.empty((u.shape[1], 0)), None, {}
    largest = min(u.shape[1], max(_MAX_AUTO_LATENTS, n_latent or 0))
    while chart.shape[1] < (largest if found is None else min(largest, found.shape[1] + 2)):
        # Past the size found, the next principal direction serves: it only shows that the loss stays flat.
        chart = (
            _next_direction(u, chart, rng)
            if found is None
            else np.linalg.qr(np.hstack([chart, np.eye(len(chart))])).Q[:, : chart.shape[1] + 1]
        )
        losses[chart.shape[1]] = loss = unexplained(u, chart, rng)[-1]
        if found is None and (chart.shape[1] == n_latent if n_latent else loss < MAX_UNEXPLAINED):
            found = chart
    return found, losses


def polynomial_chart(u: np.ndarray, chart: np.ndarray, rng: np.random.Generator) -> Minimum | None:
    """The chart near this one from which the cells are a polynomial up to noise, if there is one.

    Such a decoder fixes the latents up to an affine map (Ahuja et al. 2023), more precisely than Gaussianity can.
    """

    def objective(chart: np.ndarray) -> tuple[float, np.ndarray]:
        error, gradient = polynomial_error(u @ chart, u)
        return np.sqrt(error + 1e-6), u.T @ gradient / (2 * np.sqrt(error + 1e-6))

    found = lbfgs(objective, chart, 50)
    chart = np.linalg.qr(found.point).Q
    is_polynomial = unexplained(u, chart, None).mean() < 1.1 * unexplained(u, chart, rng).mean() + 1e-4
    return Minimum(chart, found.losses) if is_polynomial else None


@dataclass(frozen=True)
class Guess:
    """A chart that explains a sample of the cells. Its latents need not be Gaussian yet."""

    rows: np.ndarray
    surface: Surface
    chart: np.ndarray
    #: By number of latents, the largest share of a direction that the chart leaves unexplained.
    unexplained: dict[int, float]


def _sample(cells: Cells, rng: np.random.Generator) -> np.ndarray:
    """Some cells' positions. Many environments are thinned, not shrunk: each must show its distribution's shape."""
    order = np.append(0, 1 + rng.permutation(cells.n_envs - 1))
    ranks = random_ranks(cells.env, rng)
    cap = max(250, _MAX_CELLS // cells.n_envs)
    priority = np.where(ranks < cap, order[cells.env], cells.n_envs + ranks)
    return np.sort(np.argsort(priority, kind="stable")[:_MAX_CELLS])


def first_guess(cells: Cells, genes: np.ndarray, n_latent: int | None, rng: np.random.Generator) -> Guess | None:
    """`None` where no latents that are nearly free of noise explain the cells, as in counts."""
    rows = _sample(cells, rng)
    surface = Surface.of(some_columns(cells.x, genes)[rows]) if len(rows) >= _MIN_CELLS else None
    if surface is None or surface.noise_per_latent * (n_latent or 1) > _MAX_LATENT_NOISE:
        return None
    chart, by_size = _first_chart(surface.u, n_latent, rng)
    if chart is None or surface.noise_per_latent * chart.shape[1] > _MAX_LATENT_NOISE:
        return None
    if np.median(np.unique(cells.env[rows], return_counts=True)[1]) < chart.shape[1] + 5:
        return None  # environments this small look Gaussian whatever they are
    return Guess(rows, surface, chart, by_size)
