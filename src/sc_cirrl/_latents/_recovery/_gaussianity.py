"""How far (latents, response) are from Gaussian within each environment.

The measure compares characteristic functions after standardising, so unlike the energy score L_G it cannot be
lowered by shrinking or bunching the latents. It is scaled to be about 1 for Gaussian data.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import hyp0f1

from sc_cirrl._utils._groups import random_ranks
from sc_cirrl._utils._training import tensor

_MAX_GROUP_SIZE = 250
_N_FREQUENCIES = 64


def equal_groups(env: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cell positions as (groups, size), each group from one environment. Cells left over are dropped."""
    sizes = np.bincount(env)
    size = int(min(_MAX_GROUP_SIZE, np.median(sizes[sizes > 0])))
    ranks = random_ranks(env, rng)
    kept = np.flatnonzero(ranks < (sizes // size * size)[env])
    return kept[np.lexsort((ranks[kept], env[kept]))].reshape(-1, size)


def standardise(values: torch.Tensor) -> torch.Tensor:
    """Give (..., cells, columns) zero means and unit covariance."""
    values = values - values.mean(-2, keepdim=True)
    covariance = (values.mT @ values).double() / values.shape[-2]
    identity = torch.eye(values.shape[-1], dtype=torch.float64)
    root = torch.linalg.cholesky(covariance + identity * (1e-5 * covariance + 1e-12))
    return values @ torch.linalg.solve_triangular(root.mT, identity, upper=True).float()


@dataclass(frozen=True)
class Gaussianity:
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
        phases = standardise(values) @ self.frequencies
        terms = (torch.cat([phases.cos().mean(2), phases.sin().mean(2)], 2) - self.expected) @ self.whitening
        _, index, counts = np.unique(env, return_inverse=True, return_counts=True)
        by_env = terms.new_zeros(len(terms), len(counts), terms.shape[2]).index_add(1, torch.as_tensor(index), terms)
        separate = (by_env.square().sum(2) / tensor(counts)).mean(1)
        pooled = terms.sum(1).square().sum(1) / len(env)  # small environments only have power together
        return values.shape[2] * (0.8 * separate + 0.2 * pooled)
