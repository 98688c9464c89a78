"""The default recipe: take out depth, find programs in closed form, choose how many, and train them by equation 4."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import chdtrc, ndtri

from sc_cirrl._comparison import Design, adjusted, compare
from sc_cirrl._latents._decoder import Decoder, some_cells
from sc_cirrl._latents._map import HIT
from sc_cirrl._latents._representation import MAX_LATENTS, Gaussians, LinearEncoder, Representation
from sc_cirrl._latents._training import Objective, train
from sc_cirrl._utils._arrays import group_means, members, principal_axes, some_columns
from sc_cirrl._utils._cells import Cells

#: A depth this many standard deviations from the median is a misreading, or too rare to extrapolate to.
_MAX_DEVIATIONS = 4
_COVARIANCE_CELLS = 30_000
#: Axes are whitened only beyond this many typical genes' variance. Whitening the rest would magnify rare genes' noise.
_RIDGE = 3
_EVIDENCE_LEVEL = 0.001
#: α weighs the perturbations against the cells in the start as it does in equation 4. At 0 the start is PCA.
_EMPHASIS_PER_ALPHA = 400
_MIN_AUTO_LATENTS = 2
#: Equation 4 may draw on this many programs beyond the latents.
_N_SPARE = 16


@dataclass(frozen=True)
class _DepthTrend:
    """Each gene as a line in log depth. There is one depth, or none."""

    #: (2, depths): the least and the greatest log depth that the line follows.
    limits: np.ndarray
    #: (cells, depths): the log depth within those limits.
    depth: np.ndarray
    #: (depths, genes).
    slope: np.ndarray
    mean: np.ndarray

    @classmethod
    def of(cls, cells: Cells) -> "_DepthTrend":
        """Fit within environments, so that a perturbation that also moves depth does not bias the slope."""
        low, median, high = np.quantile(cells.depth[:, :1], [0.1, 0.5, 0.9], axis=0).reshape(3, -1)
        limits = median + np.outer([-1, 1], _MAX_DEVIATIONS * (high - low) / (2 * ndtri(0.9)))
        depth = np.clip(cells.depth[:, :1], *limits)
        within = depth - group_means(depth, cells.env, cells.n_envs)[cells.env]
        # The floor leaves a constant depth with no slope, whatever its rounding errors.
        weights = within / ((within**2).sum(0) + 1e-6 * len(depth))
        slope = weights.T.astype(np.float32) @ cells.x
        return cls(limits.astype(np.float32), depth, slope, cells.x.mean(0, dtype=float))

    def residuals(self, x: np.ndarray, rows: np.ndarray | slice, genes: np.ndarray | slice) -> np.ndarray:
        """What the lines leave of `x`, which holds these cells and genes."""
        terms = np.column_stack([self.depth[rows] - self.depth.mean(0), np.ones(len(x))]).astype(np.float32)
        expected = terms @ np.vstack([self.slope, self.mean], dtype=np.float32)[:, genes]
        return np.subtract(x, expected, out=expected)


def _centre_batches(x: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """Centre `x` in place on all of each batch's cells.

    Levelling by the controls alone gives a batch's other cells their sampling noise, which would pass for a program.
    """
    if np.ptp(batch):
        for rows in members(batch, batch.max() + 1):
            x[rows] -= x[rows].sum(0) / max(len(rows), 1)
    return x


@dataclass(frozen=True)
class Axes:
    """The cells' principal axes, scaled so that the strongest do not drown the others. They know no labels."""

    #: Of the genes.
    covariance: np.ndarray
    n_cells: int
    #: (genes, axes): from genes to coordinates.
    weight: np.ndarray
    #: The cells' variance along each axis, in units of a typical gene's.
    strength: np.ndarray
    #: The variance of each coordinate.
    variance: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, rng: np.random.Generator) -> "Axes":
        """The axes along which centred `x` varies at all."""
        if len(x) > _COVARIANCE_CELLS:
            x = x[np.sort(rng.choice(len(x), _COVARIANCE_CELLS, replace=False))]
        covariance = (x.T @ x).astype(float) / len(x)
        # Weighted by the variances themselves, so that a crowd of nearly silent genes does not set the unit.
        typical = np.average(np.diag(covariance), weights=np.diag(covariance))
        strength, vectors = np.linalg.eigh(covariance / typical)
        varies = strength > 1e-6 * strength[-1]
        damping = (1 + _RIDGE) / (strength[varies] + _RIDGE)
        weight = vectors[:, varies] * np.sqrt(damping / typical)
        return cls(covariance, len(x), weight, strength[varies], strength[varies] * damping)

    def are_long(self, shifts: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Mark the shifts along the axes that are beyond chance. `noise` is their variance, if a cell's is 1."""
        # Without a true shift, the squared length is nearly a χ² with the same first three moments.
        first, second, third = ((self.variance**power).sum() for power in (1, 2, 3))
        dof, lengths = second**3 / third**2, (shifts**2).sum(1) / noise
        pvalues = chdtrc(dof, np.maximum(dof + (lengths - first) * second / third, 0))
        # Among thousands of idle perturbations a few pass any fixed level, and the latents would make hits of them.
        return (pvalues < _EVIDENCE_LEVEL) & (adjusted(pvalues) < HIT)


def _moved_by_depth(trend: _DepthTrend, genes: np.ndarray, axes: Axes) -> np.ndarray:
    """(directions, axes): where shallower cells may still differ from the others once the lines are taken out.

    The slopes include biology that goes with depth. Depth alone moves a gene by a smooth function of its moments.
    """
    mean, variance = trend.mean[genes], np.diag(axes.covariance)
    smooth = np.vander(np.argsort(np.argsort(mean)) / len(mean), 4).T * np.sqrt(np.abs(mean))
    return np.vstack([trend.slope[:, genes], smooth, variance]) @ axes.weight


@dataclass(frozen=True)
class _Guidance:
    """What the labels may tell the encoder.

    Only a shift that is far beyond chance shapes it, and the controls' mean does not. Other perturbations then look no
    further from the controls in the latents than they are, so a test of their distance holds in training cells too.
    """

    #: Marks the environments that have left the controls by more than their targets' transcripts and their depth.
    is_evident: np.ndarray
    #: (shifts, axes): the means of those; and of a mere knockdown, only the shift of the target's own transcript.
    means: np.ndarray
    #: The sampling variance of each, as a multiple of one cell's.
    noise: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, cells: Cells, is_own: np.ndarray, axes: Axes, of_depth: np.ndarray) -> "_Guidance":
        """`is_own` is (environments, genes), and `of_depth` has the directions in which depth may move cells."""
        n_cells, sizes = len(x), np.bincount(cells.env, minlength=cells.n_envs).clip(min=1)
        carries = sparse.csr_array((np.ones(n_cells), cells.env, np.arange(n_cells + 1)), (n_cells, cells.n_envs))
        design = Design.of(carries[:, 1:], np.ones(n_cells, bool), cells.batch)
        shifts = design.solve(design.summed.astype(np.float32).T @ x)[: cells.n_envs - 1]
        means = group_means(x, cells.env, cells.n_envs)
        spread = group_means(np.einsum("ij,ij->i", x, x), cells.env, cells.n_envs) - (means**2).sum(1)
        # A few wild cells make their environment's mean noisier.
        excess = np.maximum(spread * sizes / np.maximum(sizes - 1, 1) / np.trace(axes.covariance), 1)
        noise = excess[1:] * design.noise

        own, others = shifts * is_own[1:] @ axes.weight, shifts * ~is_own[1:] @ axes.weight
        if cells.depth.shape[1]:
            differs = compare(design, cells.depth[:, :1]).pvalue[:, 0] < _EVIDENCE_LEVEL
            others[differs] -= others[differs] @ np.linalg.pinv(of_depth) @ of_depth
        is_evident = np.append(False, axes.are_long(others, noise))
        is_knockdown = axes.are_long(own + others, noise) & ~is_evident[1:] & is_own[1:].any(1)
        noise = np.append((excess * (1 / sizes - 1 / n_cells))[is_evident], np.zeros(is_knockdown.sum()))
        return cls(is_evident, np.vstack([means[is_evident] @ axes.weight, own[is_knockdown]]), noise)


def _effective_number(parts: np.ndarray) -> np.ndarray:
    """How many equal parts would be as spread out as these."""
    return parts.sum(0) ** 2 / (parts**2).sum(0)


def _edge(n_dimensions: np.ndarray, n_samples: int) -> np.ndarray:
    """The largest eigenvalue of the sample covariance of white noise (Marchenko and Pastur)."""
    return (1 + (n_dimensions / n_samples) ** 0.5) ** 2


@dataclass(frozen=True)
class _Start:
    """Linear programs in closed form, the most important first."""

    #: (genes, programs).
    weight: np.ndarray
    #: The cells' variance in each program, plus the perturbations' with its emphasis.
    importance: np.ndarray
    #: The share of the importance beyond chance that the first 1, 2, … programs miss.
    signal_left_out: np.ndarray

    @classmethod
    def of(cls, axes: Axes, means: np.ndarray, noise: np.ndarray, alpha: float) -> "_Start":
        """The leading eigenvectors of the cells' covariance plus that of the means, less their sampling noise.

        With squared errors for its energy scores, equation 4 would be least for such programs.
        """
        # A long shift counts by its length and not its square, as in an energy score, so that short ones are heard too.
        squared_lengths = np.maximum((means**2).sum(1) - noise * axes.variance.sum(), 0)
        weights = _EMPHASIS_PER_ALPHA * alpha / max(len(means), 1) / np.sqrt(1 + squared_lengths)
        between, of_noise = (means.T * weights) @ means, axes.variance * (weights @ noise)
        importance, vectors = principal_axes(between + np.diag(axes.strength - of_noise), MAX_LATENTS + _N_SPARE)
        weight, squares = axes.weight @ vectors, vectors**2

        # Searching many directions finds some that look strong by chance, in independent genes and in null shifts.
        # A random direction among n genes has n / 3 effective ones; the rest is a margin for programs of few genes.
        by_gene = np.diag(axes.covariance)[:, None] * weight**2
        if_independent = by_gene.sum(0) * _edge(3 * _effective_number(by_gene) + 10, axes.n_cells)
        of_cells = axes.strength @ squares * (1 - if_independent / (axes.variance @ squares))
        if_null = of_noise @ squares * _edge(_effective_number(axes.variance), max(len(means), 1))
        of_shifts = (between @ vectors * vectors).sum(0) - if_null
        signal = of_cells.clip(min=0) + of_shifts.clip(min=0)
        return cls(weight, importance, np.append(np.cumsum(signal[:0:-1])[::-1], 0) / (signal.sum() or 1))

    def size(self, n_latent: int | None) -> int:
        """The size asked for, or the least that leaves out no signal and is still a bottleneck of half the genes."""
        n_genes, available = self.weight.shape
        if n_latent is None:
            supported = 1 + int(np.count_nonzero(self.signal_left_out))
            return min(max(min(supported, n_genes // 2), _MIN_AUTO_LATENTS), MAX_LATENTS, available)
        if n_latent > available:
            raise ValueError(
                f"n_latent={n_latent} is more than the {available} directions in which the cells vary. Lower it."
            )
        return n_latent


def fit_autoencoder(
    cells: Cells,
    latent_genes: np.ndarray,
    is_own: np.ndarray,
    n_latent: int | None,
    alpha: float,
    rng: np.random.Generator,
) -> Representation:
    """Learn latents that describe the cells and tell the perturbations apart. They never see the response."""
    trend = _DepthTrend.of(cells)
    x = _centre_batches(trend.residuals(some_columns(cells.x, latent_genes), slice(None), latent_genes), cells.batch)
    axes = Axes.of(x, rng)
    guidance = _Guidance.of(x, cells, is_own, axes, _moved_by_depth(trend, latent_genes, axes))
    start = _Start.of(axes, guidance.means, guidance.noise, alpha)
    size = start.size(n_latent)

    # Each program loses what the earlier ones predict of it, so that their scores are white.
    weight = start.weight[:, : size + _N_SPARE]
    scores = x @ weight.astype(np.float32)
    whitening = np.linalg.inv(np.linalg.cholesky(np.matmul(scores.T, scores, dtype=float) / len(x))).T
    scores, basis = scores @ whitening.astype(np.float32), np.zeros((cells.x.shape[1], len(whitening)))
    basis[latent_genes] = weight @ whitening

    rows = some_cells(len(x), rng)
    some = _centre_batches(trend.residuals(cells.x[rows], rows, slice(None)), cells.batch[rows])
    decoder = Decoder.fit(some, trend.mean)
    objective = Objective.of(basis[latent_genes], axes.covariance, decoder.subset(latent_genes), size, alpha)
    trained = train(objective, scores, cells.env, guidance.is_evident, rng)

    # Distances between cells should heed a latent by its importance, as they do a principal component by its variance.
    scale = np.sqrt(start.importance[:size])
    weight = basis @ trained.encoder * scale
    depth_weight = -trend.slope @ weight
    bias = -trend.mean @ weight - trend.depth.mean(0) @ depth_weight
    parts = weight[latent_genes], depth_weight, trend.limits, bias
    left_out = start.signal_left_out[:MAX_LATENTS]
    return Representation(
        recipe="autoencoder",
        encoder=LinearEncoder(*(part.astype(np.float32) for part in parts)),
        # Depth is no program, but the genes do move together with it: it is the decoder's last factor.
        decoder=replace(decoder, loadings=np.hstack([decoder.loadings, trend.slope.T * trend.depth.std(0)])),
        programs=decoder.programs(weight),
        gaussians=Gaussians(group_means(scores, cells.env, cells.n_envs) @ trained.encoder * scale, trained.sd * scale),
        history=trained.history,
        elbow=pd.DataFrame({"n_latent": np.arange(len(left_out)) + 1, "loss": left_out}),
    )
