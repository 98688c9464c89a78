"""What a perturbation's mean shift in the genes says about each response, beyond the mean of its cells' predictions."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._effects._programs import OWN_SHARE, Programs
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._linear import principal_axes

_MAX_PATTERNS = 32
_MAX_VALUES = 2**25
#: The squared z-score from which a gene's own slope counts.
_CLEAR, _N_THRESHOLDINGS = 20, 8


@dataclass(frozen=True)
class Shifts:
    """Perturbations' mean shifts from their controls, summarised. A targeted gene counts as missing."""

    #: Each one's sampling variance over that of one cell: 1 / its cells + 1 / the controls.
    sampling: np.ndarray
    #: (perturbations, programs).
    scores: np.ndarray
    #: (perturbations, programs). See `Programs.gain`.
    gain: np.ndarray
    #: (perturbations, patterns): along the directions in which the training perturbations differ most.
    patterns: np.ndarray
    #: The mean square of the shift, in which a move that single cells never make counts for more...
    size: np.ndarray
    #: ...and how much of that is expected from sampling.
    sampled_size: np.ndarray
    #: The sum of the squared scores, each in standard deviations of a cell.
    program_size: np.ndarray
    #: (perturbations, programs): what the scores gained as the targeted genes were made to follow the others.
    untargeted: np.ndarray


def _within_environments(values: np.ndarray, env: np.ndarray, n_envs: int) -> tuple[np.ndarray, np.ndarray]:
    """Values less their environment's mean, with 0 for NaN; and each column's degrees of freedom."""
    is_known = ~np.isnan(values)
    values = np.where(is_known, values, 0)
    shares = group_means(is_known.astype(np.float32), env, n_envs)
    means = group_means(values, env, n_envs) / np.maximum(shares, 1e-9)
    return ((values - means[env]) * is_known).astype(np.float32), np.maximum(is_known.sum(0) - (shares > 0).sum(0), 1)


def _program_slopes(programs: Programs, x: np.ndarray, y: np.ndarray, dof: np.ndarray) -> np.ndarray:
    """Regress centred responses on the programs, less what they owe to single genes.

    A response that follows a gene's own noise, as a score of a few genes does, has no shrinkage to undo there.
    """
    axes, covariance = programs.axes, x.T @ y / dof / programs.noise_sd[:, None]
    own, by_chance = covariance - axes @ (axes.T @ covariance), (y**2).sum(0) / dof**2
    on_genes = np.zeros(own.shape)
    for _ in range(_N_THRESHOLDINGS):
        on_genes = own + axes @ (axes.T @ on_genes)
        on_genes *= 1 - _CLEAR * by_chance / np.maximum(on_genes**2, _CLEAR * by_chance + 1e-300)
    return axes.T @ covariance / (programs.signal + 1)[:, None] - axes.T @ on_genes


def _main_directions(rows: np.ndarray) -> np.ndarray:
    if len(rows) <= _MAX_PATTERNS:
        return np.linalg.svd(rows, full_matrices=False)[2].T
    return principal_axes(rows.T @ rows, _MAX_PATTERNS)[1]


@dataclass(frozen=True)
class GeneBasis:
    """Turns a shift in the genes into `Shifts`. Slopes are for one unit of each gene's noise."""

    programs: Programs
    program_slopes: np.ndarray
    #: (genes, patterns), orthonormal.
    patterns: np.ndarray

    def summarise(self, shifts: np.ndarray, sampling: np.ndarray, targeted: np.ndarray) -> Shifts:
        programs = self.programs
        measured = (shifts / programs.noise_sd).astype(np.float32)
        imputed = programs.imputed(measured, targeted)
        white, n_genes = programs.whitened(imputed), shifts.shape[1]
        of_one_cell = ((programs.signal + 1) / (programs.signal + OWN_SHARE) - 1 / OWN_SHARE).sum() / n_genes
        scores = imputed @ programs.axes
        return Shifts(
            sampling=sampling,
            scores=scores,
            gain=programs.gain(imputed, sampling).astype(np.float32),
            patterns=white @ self.patterns / np.float32(n_genes**0.5),
            size=(white**2).mean(1, dtype=float),
            sampled_size=sampling * (of_one_cell + 1 / OWN_SHARE),
            program_size=scores**2 @ (1 / (programs.signal + 1)),
            untargeted=(imputed - measured) @ programs.axes,
        )


@dataclass(frozen=True)
class GeneModel:
    """It is learnt within environments, so no perturbation's effect on a response enters it."""

    basis: GeneBasis
    control_mean: np.ndarray
    #: A row for each training environment, the controls first.
    training: Shifts

    @classmethod
    def fit(cls, cells: Cells, gene_means: np.ndarray, n_cells: np.ndarray, targeted: np.ndarray) -> "GeneModel":
        step = -(-cells.x.size // _MAX_VALUES)
        env, x = cells.env[::step], cells.x[::step]
        x = x - group_means(x, env, cells.n_envs).astype(np.float32)[env]
        y, y_dof = _within_environments(cells.y[::step], env, cells.n_envs)
        dof = max(len(x) - len(np.unique(env)), 1)
        programs = Programs.fit(x.T @ x / np.float32(dof), dof)

        shifts, sampling = gene_means - gene_means[0], 1 / np.maximum(n_cells, 1) + 1 / n_cells[0]
        standardised = (shifts / programs.noise_sd / np.sqrt(sampling)[:, None]).astype(np.float32)
        patterns = _main_directions(programs.whitened(programs.imputed(standardised, targeted))[1:])
        basis = GeneBasis(programs, _program_slopes(programs, x, y, y_dof), patterns)
        return cls(basis, gene_means[0], basis.summarise(shifts, sampling, targeted))
