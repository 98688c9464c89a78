"""Linear charts of the cells' surface: how many latents it has, and a first guess at them."""

import numpy as np
from scipy import linalg

from sc_cirrl._latents._recovery._decoder import polynomial_error, residuals
from sc_cirrl._latents._recovery._lbfgs import Minimum, lbfgs

#: A missing latent leaves some direction almost wholly unexplained; noise and a rough decoder leave far less.
MAX_UNEXPLAINED = 0.75
_MAX_AUTO_LATENTS = 12
_N_STARTS = 12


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


def first_charts(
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
