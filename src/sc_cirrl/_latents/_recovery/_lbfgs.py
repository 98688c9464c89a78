from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import OptimizeResult, minimize


@dataclass(frozen=True)
class Minimum:
    point: np.ndarray
    #: The loss at the start and after each step.
    losses: np.ndarray


def lbfgs(objective: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, n_steps: int) -> Minimum:
    """Minimise a function of a matrix, which returns its value and its gradient."""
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
