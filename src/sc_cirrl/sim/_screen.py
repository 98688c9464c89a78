from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import brentq

from sc_cirrl._utils._files import replacing
from sc_cirrl._utils._memory import require_memory
from sc_cirrl.sim._scm import random_dag

_N_DRIVERS = 5
_KNOCKDOWN = 0.15
_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class _Genes:
    """Each gene's log rate is `base` + programs @ `loadings` + its batch's effect + the cell's log size."""

    base: np.ndarray
    loadings: np.ndarray
    batch_effects: np.ndarray

    @classmethod
    def draw(cls, n_genes: int, n_programs: int, n_batches: int, density: float, rng: np.random.Generator) -> "_Genes":
        loadings = rng.normal(0, 0.35, (n_programs, n_genes)) * (rng.random((n_programs, n_genes)) < 0.25)
        base = np.sort(rng.normal(0, 1.5, n_genes))[::-1]
        typical = base + rng.normal(size=(200, n_programs)) @ loadings + rng.normal(0, 0.35, (200, 1))
        level = brentq(lambda level: -np.expm1(-np.exp(typical + level)).mean() - density, -30, 15)
        effects = rng.normal(0, 0.15, (n_batches, n_genes)) * (n_batches > 1)
        return cls(*(part.astype(np.float32) for part in (base + level, loadings, effects)))

    def counts(
        self,
        programs: np.ndarray,
        log_size: np.ndarray,
        batch: np.ndarray,
        target: np.ndarray,
        rng: np.random.Generator,
    ) -> Iterator[sparse.csr_matrix]:
        n_genes = len(self.base)
        for start in range(0, len(batch), step := max(1, _BLOCK_VALUES // n_genes)):
            rows = slice(start, start + step)
            rate = programs[rows].astype(np.float32) @ self.loadings + (self.base + self.batch_effects)[batch[rows]]
            rate += log_size[rows, None].astype(np.float32)
            np.exp(np.minimum(rate, 12, out=rate), out=rate)
            hit = np.flatnonzero((target[rows] >= 0) & (target[rows] < n_genes))
            rate[hit, target[rows][hit]] *= _KNOCKDOWN
            # A Poisson count is 0 unless its first arrival comes in time, so only the non-zero ones need a full draw.
            rate -= rng.standard_exponential(rate.shape, np.float32)
            flat = np.flatnonzero(rate > 0)
            data = (1 + rng.poisson(rate.ravel()[flat])).astype(np.float32)
            pointers = np.searchsorted(flat, np.arange(len(rate) + 1) * n_genes)
            yield sparse.csr_matrix((data, flat % n_genes, pointers), shape=rate.shape)


def _write_counts(blocks: Iterator[sparse.csr_matrix], file: h5py.File) -> Iterator[sparse.csr_matrix]:
    for block in blocks:
        if "X" in file:
            ad.io.sparse_dataset(file["X"]).append(block)
        else:
            ad.io.write_elem(file, "X", block, dataset_kwargs={"indptr_dtype": np.int64, "chunks": (2**17,)})
        yield block


def screen(
    *,
    n_cells: int = 10_000,
    n_genes: int = 500,
    n_perturbations: int = 40,
    n_guides: int = 3,
    n_batches: int = 1,
    n_programs: int = 8,
    density: float = 0.3,
    control_fraction: float = 0.15,
    path: str | PathLike | None = None,
    rng: int | np.random.Generator | None = 0,
) -> ad.AnnData:
    """A Perturb-seq screen of sparse counts.

    Expression programs follow a linear causal model. A perturbation knocks down its target gene and shifts a few
    programs, by an amount that varies with the guide and the cell. Counts are Poisson, at a depth that varies by cell.

    Parameters
    ----------
    n_cells, n_genes
        The size of the matrix. Genes are numbered from the most expressed.
    n_perturbations
        Targets, from `"gene0"` on. Those beyond `n_genes` are not measured.
    n_guides
        Guides for each target, and for the controls.
    n_batches
        Batches, which shift every gene a little.
    n_programs
        Expression programs.
    density
        The approximate share of non-zero counts.
    control_fraction
        The share of cells that are `"non-targeting"`.
    path
        Write the counts block by block to this h5ad file, for a screen too large for memory.
    rng
        The seed.

    Returns
    -------
    An AnnData, backed if `path` is given, with `target`, `guide`, `batch` and `depth` in `obs`, the programs in
    `obsm["X_true"]`, and two responses:

    `obs["fitness"]`
        Depends on the programs. A tenth of the targets also move it directly, by `obs["direct_effect"]`.
    `obs["score"]`
        A noisy sum of five genes' log-normalised counts, with the weights in `var["score_weight"]`.

    Examples
    --------
    >>> import sc_cirrl
    >>> sc_cirrl.sim.screen(n_cells=500, n_genes=50, n_perturbations=5).shape
    (500, 50)
    """
    if min(n_cells, n_genes, n_perturbations, n_guides, n_batches, n_programs) < 1:
        raise ValueError("Every size must be 1 or more.")
    if not (0 < density < 1 and 0 < control_fraction < 1):
        raise ValueError("`density` and `control_fraction` must be between 0 and 1.")
    n_bytes = n_cells * (300 + (0 if path else 16 * density * n_genes))
    require_memory(n_bytes, "This simulation", "Pass `path=` to write it to a file.")
    truth, rng = np.random.default_rng(rng).spawn(2)

    genes = _Genes.draw(n_genes, n_programs, n_batches, density, truth)
    spread = np.linalg.inv(np.eye(n_programs) - 0.3 * random_dag(n_programs, truth))
    spread /= np.linalg.norm(spread, axis=1, keepdims=True)
    shifts = truth.normal(size=(n_perturbations + 1, n_programs)) * (
        truth.random((n_perturbations + 1, n_programs)) < 0.3
    )
    direct = truth.choice([-1.0, 1.0], n_perturbations + 1) * (np.arange(n_perturbations + 1) % 10 == 4)
    shifts[-1], direct[-1] = 0, 0
    efficacy = truth.uniform(0.6, 1.4, (n_perturbations + 1) * n_guides)
    fitness_weights = truth.normal(size=n_programs)
    drivers = truth.permutation(max(min(n_genes, _N_DRIVERS), n_genes // 5))[:_N_DRIVERS]
    score_weight = np.zeros(n_genes)
    score_weight[drivers] = truth.choice([-1, 1], len(drivers)) * truth.uniform(0.5, 1, len(drivers))

    n_controls = round(n_cells * control_fraction)
    target = rng.permutation(np.append(np.full(n_controls, -1), np.arange(n_cells - n_controls) % n_perturbations))
    guide = target % (n_perturbations + 1) * n_guides + rng.integers(n_guides, size=n_cells)
    strength = efficacy[guide] * rng.gamma(4, 1 / 4, n_cells)
    programs = (rng.normal(size=(n_cells, n_programs)) + shifts[target] * strength[:, None]) @ spread.T
    batch = rng.integers(n_batches, size=n_cells)
    blocks = genes.counts(programs, rng.normal(0, 0.35, n_cells), batch, target, rng)

    def annotate(blocks: Iterator[sparse.csr_matrix]) -> dict:
        totals = np.vstack(
            [np.column_stack([block @ np.ones(n_genes), block[:, drivers].toarray()]) for block in blocks]
        )
        depth = totals[:, 0]
        logged = np.log1p(totals[:, 1:] * (np.median(depth) / np.maximum(depth, 1))[:, None])
        drive = programs @ fitness_weights / np.linalg.norm(fitness_weights)
        targets = pd.Index([*(f"gene{i}" for i in range(n_perturbations)), "non-targeting"])
        obs = {
            "target": pd.Categorical.from_codes(target % (n_perturbations + 1), targets),
            "guide": pd.Categorical.from_codes(
                guide, pd.Index([f"{t}_g{i + 1}" for t in targets for i in range(n_guides)])
            ),
            "batch": pd.Categorical.from_codes(batch, pd.Index([f"batch{i + 1}" for i in range(n_batches)])),
            "depth": depth,
            "fitness": drive
            + 0.5 * np.tanh(programs[:, 0] * programs[:, -1])
            + direct[target]
            + rng.normal(0, 0.5, n_cells),
            "direct_effect": direct[target],
            "score": logged @ score_weight[drivers] + rng.normal(0, 0.5, n_cells),
        }
        return {
            "obs": pd.DataFrame(obs, [f"cell{i}" for i in range(n_cells)]),
            "var": pd.DataFrame({"score_weight": score_weight}, [f"gene{i}" for i in range(n_genes)]),
            "obsm": {"X_true": programs.astype(np.float32)},
        }

    if path is None:
        kept = list(blocks)
        return ad.AnnData(sparse.vstack(kept, format="csr"), **annotate(iter(kept)))
    with replacing(Path(path)) as draft, h5py.File(draft, "w") as file:
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        for name, element in annotate(_write_counts(blocks, file)).items():
            ad.io.write_elem(file, name, element)
    return ad.read_h5ad(path, backed="r")
