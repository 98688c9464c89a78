from collections.abc import Sequence
from itertools import combinations_with_replacement
from math import comb
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from sc_cirrl._utils._memory import require_memory


def random_dag(size: int, rng: np.random.Generator) -> np.ndarray:
    """B, with B[i, j] the effect of j on i: each earlier variable is a parent of each later one with chance ½."""
    return np.tril(rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.5), -1)


def _covariance(is_active: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    root = rng.normal(size=(len(is_active),) * 2) * is_active[:, None]
    return root @ root.T / np.linalg.norm(root, 2) ** 2


def _root(covariance: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(covariance)
    if values[0] < -1e-9 * max(values[-1], 1):
        raise ValueError("`test_mean` is too large for this `eta`: the test shift would have no valid covariance.")
    return (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T


def _mix(
    z: np.ndarray, n_features: int, mixing: str, degree: int, width: int, depth: int, rng: np.random.Generator
) -> np.ndarray:
    if mixing == "polynomial":
        terms = [t for order in range(1, degree + 1) for t in combinations_with_replacement(range(z.shape[1]), order)]
        return np.column_stack([z[:, term].prod(1) for term in terms]) @ rng.normal(size=(len(terms), n_features))
    for _ in range(depth):
        z = z @ rng.normal(0, z.shape[1] ** -0.5, (z.shape[1], width)) + rng.normal(0, 0.5, width)
        z = np.maximum(z, 0.2 * z)  # leaky, so that the mixing stays injective
    return z @ rng.normal(0, z.shape[1] ** -0.5, (z.shape[1], n_features))


def _test_noise(
    kind: str, n: int, noise: np.ndarray, mean: np.ndarray, covariance: np.ndarray, dof: float, rng: np.random.Generator
) -> np.ndarray:
    """ε + v for a test environment."""
    shape = (n, len(mean))
    own, standard = rng.normal(size=shape) @ _root(noise), rng.normal(size=shape)
    if kind == "chi2":
        dof = max(1, round(np.abs(mean).sum()))
        standard = (rng.chisquare(dof, shape) - dof) / np.sqrt(2 * dof)
    centred = own + standard @ _root(covariance)
    return mean + (centred * np.sqrt(dof / rng.chisquare(dof, (n, 1))) if kind == "student" else centred)


def scm(
    *,
    n_latent: int = 2,
    n_features: int = 10,
    n_envs: int = 5,
    n_cells: int = 2000,
    mixing: Literal["polynomial", "relu"] = "polynomial",
    degree: int = 2,
    width: int = 16,
    depth: int = 2,
    eta: float | Sequence[float] = 10.0,
    test_shift: Literal["gaussian", "student", "chi2"] = "gaussian",
    test_mean: ArrayLike | None = None,
    dof: float = 5.0,
    n_test_cells: int = 2000,
    intervene_on_response: bool = True,
    noise: float = 0.0,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """The simulation of Sola, Bühlmann and Shen (Appendix E).

    In environment e, (Z, Y) = B (Z, Y) + ε + δᵉ, and the features are a nonlinear mixing of Z. The test shift has η
    times the training shifts' average second moment.

    Parameters
    ----------
    n_latent, n_features
        The sizes of Z and of X.
    n_envs
        Training environments, the controls included.
    n_cells
        Cells in each of them.
    mixing
        A random polynomial, or a random network of leaky ReLUs.
    degree
        The polynomial's degree. `n_features` must be at least its number of terms.
    width, depth
        The network's hidden layers.
    eta
        The test shift's strength. A list gives a test environment for each, named `"test_5"` and so on.
    test_shift
        Gaussian; Student's t for ε + v; or χ², with the Gaussian's first two moments and as many degrees of freedom
        as its mean's 1-norm.
    test_mean
        The test shift's mean. By default, √η times the training shifts' average.
    dof
        The degrees of freedom of Student's t.
    n_test_cells
        Cells in each test environment.
    intervene_on_response
        Whether shifts also act on Y directly.
    noise
        Measurement noise, as a share of each feature's standard deviation in training.
    rng
        The seed.

    Returns
    -------
    An AnnData with `obs["env"]` (`"control"`, `"env1"`, …, `"test"`), `obs["y"]`, `obs["split"]`, the true latents
    in `obsm["X_true"]`, and B and the moments of ε and δ in `uns["scm"]`.

    Examples
    --------
    >>> import sc_cirrl
    >>> sc_cirrl.sim.scm(mixing="relu", eta=[1, 10]).obs["env"].cat.categories.tolist()
    ['control', 'env1', 'env2', 'env3', 'env4', 'test_1', 'test_10']
    """
    etas = np.atleast_1d(eta).astype(float)
    if mixing not in ("polynomial", "relu") or test_shift not in ("gaussian", "student", "chi2"):
        raise ValueError("`mixing` must be 'polynomial' or 'relu', and `test_shift` 'gaussian', 'student' or 'chi2'.")
    if min(n_latent, n_cells, degree, width, depth, n_envs - 1) < 1 or min(*etas, noise, n_test_cells) < 0:
        raise ValueError("Sizes must be positive, `n_envs` 2 or more, and `eta` and `noise` 0 or more.")
    if n_features < (needed := comb(n_latent + degree, degree) - 1 if mixing == "polynomial" else n_latent):
        raise ValueError(f"This mixing of {n_latent} latents needs n_features of {needed} or more to be invertible.")
    n_train = n_envs * n_cells
    require_memory(24 * (n_train + len(etas) * n_test_cells) * n_features, "This simulation", "Ask for fewer cells.")

    structure, mixing_rng, train_rng, test_rng, noise_rng = np.random.default_rng(rng).spawn(5)
    size = n_latent + 1
    dag, own = random_dag(size, structure), _covariance(np.ones(size), structure)
    is_shifted = np.append(np.ones(n_latent), intervene_on_response)
    means = structure.normal(size=(n_envs, size)) * is_shifted
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    covariances = np.array([_covariance(is_shifted, structure) for _ in range(n_envs)])
    means[0], covariances[0] = 0, 0

    drives = [
        m + train_rng.normal(size=(n_cells, size)) @ _root(own + c) for m, c in zip(means, covariances, strict=True)
    ]
    for strength in etas:
        mean = strength**0.5 * means.mean(0) if test_mean is None else np.asarray(test_mean, float)
        covariance = strength * (covariances.mean(0) + means.T @ means / n_envs) - np.outer(mean, mean)
        drives.append(_test_noise(test_shift, n_test_cells, own, mean, covariance, dof, test_rng))
    values = np.vstack(drives) @ np.linalg.inv(np.eye(size) - dag).T
    x = _mix(values[:, :-1], n_features, mixing, degree, width, depth, mixing_rng)
    x += noise * x[:n_train].std(0) * noise_rng.normal(size=x.shape)

    tests = ["test"] if np.ndim(eta) == 0 else [f"test_{strength:g}" for strength in etas]
    names = ["control", *(f"env{i}" for i in range(1, n_envs)), *tests]
    env = pd.Categorical.from_codes(np.repeat(np.arange(len(names)), [len(drive) for drive in drives]), pd.Index(names))
    split = pd.Categorical(np.where(np.arange(len(x)) < n_train, "train", "test"))
    return AnnData(
        x.astype(np.float32),
        obs=pd.DataFrame({"env": env, "y": values[:, -1], "split": split}, [f"cell{i}" for i in range(len(x))]),
        var=pd.DataFrame(index=[f"x{i}" for i in range(n_features)]),
        obsm={"X_true": values[:, :-1].copy()},
        uns={"scm": {"dag": dag, "noise_covariance": own, "shift_means": means, "shift_covariances": covariances}},
    )
