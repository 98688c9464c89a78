from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._utils._files import replacing
from sc_cirrl._utils._memory import require_memory
from sc_cirrl.sim._truth import DOSE_SHAPE, SIZE_SD, Perturbations, Responses, States, Transcripts, true_effects

_NOISE_SD = 0.5


@dataclass(frozen=True)
class _Experiment:
    """The cells of a screen, before they are sequenced."""

    perturbations: Perturbations
    label: np.ndarray
    guide: np.ndarray
    states: States

    @classmethod
    def draw(
        cls, perturbations: Perturbations, n_cells: int, n_controls: int, n_batches: int, rng: np.random.Generator
    ) -> "_Experiment":
        control = len(perturbations.names) - 1
        label = rng.permutation(np.append(np.full(n_controls, control), np.arange(n_cells - n_controls) % control))
        guide = rng.integers(perturbations.efficacy.shape[1], size=n_cells)
        dose = rng.gamma(DOSE_SHAPE, 1 / DOSE_SHAPE, n_cells)
        programs = perturbations.programs(label, guide, dose, rng.normal(size=(n_cells, len(perturbations.spread))))
        batch = rng.integers(n_batches, size=n_cells)
        states = States(programs, rng.normal(0, SIZE_SD, n_cells), batch, perturbations.knocked[label])
        return cls(perturbations, label, guide, states)

    def labels(self, n_batches: int) -> pd.DataFrame:
        targets, n_guides = self.perturbations.names, self.perturbations.efficacy.shape[1]
        columns = {
            "target": (self.label, targets),
            "guide": (self.label * n_guides + self.guide, [f"{t}_g{i + 1}" for t in targets for i in range(n_guides)]),
            "batch": (self.states.batch, [f"batch{i + 1}" for i in range(n_batches)]),
        }
        return pd.DataFrame(
            {key: pd.Categorical.from_codes(codes, pd.Index(names)) for key, (codes, names) in columns.items()},
            [f"cell{i}" for i in range(len(self.label))],
        )


def _annotations(
    blocks: Iterable[sparse.csr_matrix],
    experiment: _Experiment,
    genes: Transcripts,
    responses: Responses,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Every slot of the AnnData but `X`, from one pass over the counts."""
    programs, n_genes = experiment.states.programs, len(genes.base)
    totals = np.vstack([np.column_stack([b @ np.ones(n_genes), b[:, responses.drivers].toarray()]) for b in blocks])
    depth, driver_counts = totals[:, 0], totals[:, 1:]
    target_sum, direct = float(np.median(depth)), experiment.perturbations.direct[experiment.label]

    def measured(values: np.ndarray) -> np.ndarray:
        return values + rng.normal(0, _NOISE_SD, values.shape).astype(values.dtype)

    obs = experiment.labels(len(genes.batch_effects)).assign(
        depth=depth,
        fitness=measured(responses.fitness(programs) + direct),
        direct_effect=direct,
        score=measured(responses.score(driver_counts, depth, target_sum)),
    )
    score_weight = np.bincount(responses.drivers, responses.score_weights, n_genes)
    obsm: dict[str, Any] = {"X_true": programs.astype(np.float32)}
    if responses.protein_names:
        obsm["protein"] = pd.DataFrame(measured(responses.proteins(programs)), obs.index, responses.protein_names)
    return {
        "obs": obs,
        "var": pd.DataFrame({"score_weight": score_weight}, [f"gene{i}" for i in range(n_genes)]),
        "obsm": obsm,
        "uns": {"true_effects": true_effects(responses, experiment.perturbations, genes, target_sum)},
    }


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
    n_null: int = 0,
    n_guides: int = 3,
    n_batches: int = 1,
    n_programs: int = 8,
    n_proteins: int = 0,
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
    n_null
        Further perturbations, from `"null0"` on, that do nothing: control guides that pose as targets.
    n_guides
        Guides for each target, and for the controls.
    n_batches
        Batches, which shift every gene a little.
    n_programs
        Expression programs.
    n_proteins
        The size of a panel of further responses.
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
    `obsm["X_true"]`, and these responses:

    `obs["fitness"]`
        Depends on the programs. A tenth of the targets also move it directly, by `obs["direct_effect"]`.
    `obs["score"]`
        A noisy sum of five genes' log-normalised counts, with the weights in `var["score_weight"]`.
    `obsm["protein"]`
        With `n_proteins`, a data frame of log abundances, each a noisy curved function of a few programs.

    `uns["true_effects"]`, perturbations × responses, is each one's expected response less the controls', over
    infinitely many cells. It is integrated numerically, to about 0.01.

    Examples
    --------
    >>> import sc_cirrl
    >>> sc_cirrl.sim.screen(n_cells=500, n_genes=50, n_perturbations=5).shape
    (500, 50)
    """
    if min(n_cells, n_genes, n_perturbations, n_guides, n_batches, n_programs) < 1 or min(n_null, n_proteins) < 0:
        raise ValueError("Every size must be 1 or more, and `n_null` and `n_proteins` 0 or more.")
    if not (0 < density < 1 and 0 < control_fraction < 1):
        raise ValueError("`density` and `control_fraction` must be between 0 and 1.")
    n_bytes = n_cells * (300 + 16 * n_proteins + (0 if path else 16 * density * n_genes))
    require_memory(n_bytes, "This simulation", "Pass `path=` to write it to a file.")

    truth, rng = np.random.default_rng(rng).spawn(2)
    genes = Transcripts.draw(n_genes, n_programs, n_batches, density, truth)
    perturbations = Perturbations.draw(n_perturbations, n_null, n_guides, n_programs, n_genes, truth)
    responses = Responses.draw(n_programs, n_genes, n_proteins, truth)
    experiment = _Experiment.draw(perturbations, n_cells, round(n_cells * control_fraction), n_batches, rng)
    blocks = genes.counts(experiment.states, rng)

    if path is None:
        kept = list(blocks)
        return ad.AnnData(sparse.vstack(kept, format="csr"), **_annotations(kept, experiment, genes, responses, rng))
    with replacing(Path(path)) as draft, h5py.File(draft, "w") as file:
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        for name, element in _annotations(_write_counts(blocks, file), experiment, genes, responses, rng).items():
            ad.io.write_elem(file, name, element)
    return ad.read_h5ad(path, backed="r")
