"""Each perturbation's shift in values that are held in memory, with a test that also holds for a few skewed cells."""

from collections import defaultdict
from dataclasses import dataclass, fields

import numpy as np
from scipy.special import chdtrc, gammaincc, stdtr

from sc_cirrl._comparison._design import Design

#: Fewer cells cannot show whether one of them is merely odd.
MIN_TESTED_CELLS = 3
#: The pooled variance stands in for the controls' with the weight of this many cells.
_POOLED_CELLS = 10
_VALUES_AT_ONCE = 2**21


@dataclass(frozen=True)
class Contrast:
    """Perturbations against their reference. Arrays are (perturbations, columns), the last three (columns,)."""

    #: The cells with a value. Without any, `shift` is 0 and the variances are infinite.
    n_cells: np.ndarray
    shift: np.ndarray
    #: Of `shift`. A perturbation's cells count as varying by no less than the controls do.
    variance: np.ndarray
    #: The part of `variance` that comes from the perturbation's own cells, not from its reference or from replicates.
    own_variance: np.ndarray
    #: Of `shift`, if the perturbation does nothing.
    skewness: np.ndarray
    #: That of an unperturbed cell.
    cell_variance: np.ndarray
    n_controls: np.ndarray
    #: The degrees of freedom of `variance`.
    dof: np.ndarray

    def __getitem__(self, columns: np.ndarray | slice) -> "Contrast":
        return Contrast(*(values[..., columns] for values in vars(self).values()))

    @property
    def pooled_variance(self) -> np.ndarray:
        """That of a cell about its own perturbation's mean, over all the cells."""
        squares = (np.where(self.n_cells > 0, self.own_variance, 0) * self.n_cells**2).sum(axis=0)
        return (squares + self.n_controls * self.cell_variance) / (self.n_cells.sum(axis=0) + self.n_controls)

    @property
    def pvalue(self) -> np.ndarray:
        """Of no shift; NaN for a perturbation with too few cells."""
        pvalue = self.tail(self.shift / np.sqrt(np.maximum(self.variance, 1e-300)))
        return np.where(self.n_cells >= MIN_TESTED_CELLS, pvalue, np.nan)

    def tail(self, z: np.ndarray) -> np.ndarray:
        """The two-sided p-value of a standardised shift: Student's or, towards a long tail, a gamma distribution's."""
        pvalue, skewness = 2 * stdtr(self.dof, -np.abs(z)), self.skewness * np.sign(z)
        is_long = skewness > 0.01
        shape = 4 / skewness[is_long] ** 2
        pvalue[is_long] = np.maximum(pvalue[is_long], 2 * gammaincc(shape, shape + np.abs(z[is_long]) * np.sqrt(shape)))
        return np.minimum(pvalue, 1)


def _contrast(design: Design, values: np.ndarray) -> Contrast:
    """For columns that are known in all of the design's cells."""
    residuals = np.where(design.is_used[:, None], values, 0).astype(float, copy=False)
    coef = design.solve(sums := design.summed.T @ residuals)
    residuals -= design.terms @ coef
    squares, n_cells, n_controls = residuals * residuals, design.n_cells[:, None], design.is_control.sum()

    n_free = max(design.is_used.sum() - np.count_nonzero(n_cells) - max(design.levels.shape[1], 1), 1)
    of_controls = max(n_controls - max(design.levels.shape[1], 1), 0)
    pooled = squares.sum(axis=0) / n_free
    cell_variance = (design.is_control @ squares + _POOLED_CELLS * pooled) / (of_controls + _POOLED_CELLS)
    own = np.maximum(design.carries.T @ squares / np.maximum(n_cells - 1, 1), cell_variance)

    has_cells = n_cells > 0
    own_noise, noise = (np.where(has_cells, part[:, None], 1) for part in (design.own_noise, design.noise))
    reference_noise = np.maximum(noise - own_noise, 0)
    between = design.between_replicates(sums, coef, pooled)
    variance = own * own_noise + cell_variance * reference_noise + between
    cell_skewness = np.einsum("ij,ij->j", squares, residuals) / n_free / np.maximum(pooled**1.5, 1e-300)

    # Satterthwaite's rule. Where the controls are too few to give their variance, all cells do.
    share = (np.ones(variance.shape) * between / np.maximum(variance, 1e-300)).max(axis=0, initial=0)
    cell_dof = min(n_free, (of_controls + _POOLED_CELLS) ** 2 / (of_controls + _POOLED_CELLS**2 / n_free))
    return Contrast(
        n_cells=np.broadcast_to(n_cells, variance.shape),
        shift=coef[: design.n_perturbations],
        variance=np.where(has_cells, variance, np.inf),
        own_variance=np.where(has_cells, own * own_noise, np.inf),
        skewness=cell_skewness * (own_noise**2 - np.minimum(reference_noise, 1) ** 2) / noise**1.5,
        cell_variance=cell_variance,
        n_controls=np.full(len(pooled), n_controls),
        dof=1 / ((1 - share) ** 2 / cell_dof + share**2 / max(design.replicate_dof, 1)),
    )


def compare(design: Design, values: np.ndarray) -> Contrast:
    """Compare the columns of (cells, columns), of which there is at least one. Each skips the cells where it is NaN."""
    is_missing, sharing_cells = np.isnan(values), defaultdict(list)
    is_missing[~design.is_used] = False
    has_gaps = is_missing.any(axis=0)
    for column in range(values.shape[1]):
        sharing_cells[np.packbits(is_missing[:, column]).tobytes() if has_gaps[column] else b""].append(column)
    parts, step = [], max(1, _VALUES_AT_ONCE // len(values))
    for columns in sharing_cells.values():
        among = design.among(~is_missing[:, columns[0]]) if has_gaps[columns[0]] else design
        parts += [_contrast(among, values.take(columns[i : i + step], axis=1)) for i in range(0, len(columns), step)]
    joined = (np.concatenate([getattr(part, field.name) for part in parts], axis=-1) for field in fields(Contrast))
    return Contrast(*joined)[np.argsort(np.concatenate(list(sharing_cells.values())))]


def pvalue_of_differing(values: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Cochran's test that estimates along the first axis have one true value. An infinite variance leaves one out."""
    weights = 1 / np.maximum(variances, 1e-100)
    values = np.where(weights > 0, values, 0)
    common = (weights * values).sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-300)
    dof = (weights > 0).sum(axis=0) - 1
    return np.where(dof > 0, chdtrc(np.maximum(dof, 1), (weights * (values - common) ** 2).sum(axis=0)), np.nan)


def adjusted(pvalues: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's adjustment along the first axis. NaN is no test, which scipy's does not allow for."""
    order = np.argsort(pvalues, axis=0)
    ranks = np.arange(1, len(pvalues) + 1).reshape(-1, *[1] * (pvalues.ndim - 1))
    scaled = np.take_along_axis(pvalues, order, axis=0) * (~np.isnan(pvalues)).sum(axis=0) / ranks
    result = np.empty_like(pvalues)
    np.put_along_axis(result, order, np.fmin.accumulate(scaled[::-1], axis=0)[::-1], axis=0)
    return np.minimum(result, 1)
