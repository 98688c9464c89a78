"""Finding the low-dimensional surface that the cells lie on, if they lie on one."""

from collections.abc import Callable

import numpy as np
from scipy import linalg
from scipy.optimize import minimize

from sc_cirrl._latents._recovery._decoder import polynomial_error, residuals
from sc_cirrl._utils._linear import column_scale, principal_axes

_MAX_RANK = 256
_MIN_SIGNAL_TO_NOISE = 4
_N_STARTS = 12


def signal_whitening(x: np.ndarray) -> np.ndarray | None:
    """The map from centred `x` to its whitened directions above the noise, or `None` if the features are mostly noise.

    A feature's noise is what the other features cannot predict of it.
    """
    n, d = x.shape
    if n < 2 * d or d < 2:
        return None
    covariance = x.T @ x / n
    scale = column_scale(np.diag(covariance))
    correlation = covariance / np.outer(scale, scale)
    noise = 1 / np.diag(linalg.cho_solve(linalg.cho_factor(correlation + 1e-10 * np.eye(d)), np.eye(d))) * n / (n - d)
    varies = np.diag(covariance) > 0
    if not varies.any() or np.median(noise[varies]) > 0.5:
        return None
    values, axes = principal_axes(correlation / np.sqrt(np.outer(noise, noise)), d)
    # In these units noise has variance 1 or less; sampling spreads it between the Marchenko-Pastur edges.
    lower_edge, upper_edge = (1 - (d / n) ** 0.5) ** 2, (1 + (d / n) ** 0.5) ** 2
    level = np.clip(values[varies.sum() - 1] / lower_edge, 0.1, 1)
    rank = int((values > level * max(_MIN_SIGNAL_TO_NOISE, 1.4 * upper_edge)).sum())
    if not 0 < rank <= _MAX_RANK:
        return None
    return axes[:, :rank] / np.sqrt(values[:rank]) / (scale * np.sqrt(noise))[:, None]


def unexplained(u: np.ndarray, chart: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """The share of each direction of the whitened `u` that the latents `u @ chart` leave unexplained, ascending."""
    left = residuals(u @ chart, u, rng)
    return np.linalg.eigvalsh(left.T @ left / len(u))


def lbfgs(objective: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, n_steps: int) -> np.ndarray:
    def flat(vector: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(vector.reshape(start.shape))
        return value, gradient.ravel()

    options = {"maxiter": n_steps, "maxfun": n_steps + 20, "ftol": 1e-15, "gtol": 1e-10}
    return minimize(flat, start.ravel(), jac=True, method="L-BFGS-B", options=options).x.reshape(start.shape)


def next_direction(u: np.ndarray, chart: np.ndarray, rng: np.random.Generator) -> np.ndarray:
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
    found = lbfgs(lambda directions: objective(rough, directions), starts / np.linalg.norm(starts, axis=0), 60)
    best = found[:, [leftovers(rough, found)[0].argmin()]]
    best = lbfgs(lambda directions: objective(u, directions), best / np.linalg.norm(best), 200)
    return np.hstack([chart, free @ best / np.linalg.norm(best)])


def polynomial_chart(u: np.ndarray, chart: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """The chart near this one from which the cells are a polynomial up to noise, if there is one.

    Such a decoder fixes the latents up to an affine map (Ahuja et al. 2023), more precisely than Gaussianity can.
    """

    def objective(chart: np.ndarray) -> tuple[float, np.ndarray]:
        error, gradient = polynomial_error(u @ chart, u)
        return np.sqrt(error + 1e-6), u.T @ gradient / (2 * np.sqrt(error + 1e-6))

    chart = np.linalg.qr(lbfgs(objective, chart, 50)).Q
    return chart if unexplained(u, chart, None).mean() < 1.1 * unexplained(u, chart, rng).mean() + 1e-4 else None
