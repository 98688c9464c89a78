"""A screen's fold changes from start to finish: one pass over its matrix, then a table for each context."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from sc_cirrl._comparison import MIN_TESTED_CELLS, Design
from sc_cirrl._data import AllGenes, joined
from sc_cirrl._fold_changes import FDR, Observed, Sums, Tally, observe, padj_differs, shrink
from sc_cirrl._pipeline._comparing import Compared
from sc_cirrl._utils._memory import require_memory
from sc_cirrl._utils._messages import listing


def _tally(tallies: list[Tally], rows: np.ndarray, values: Any, depth: np.ndarray) -> tuple:
    return rows, depth, [tally(rows, values, depth) for tally in tallies]


def _observe(genes: AllGenes, designs: list[Design], compared: Compared) -> Iterator[Observed]:
    """Read the matrix once for all contexts."""
    tallies = [Tally.of(design, len(genes.names)) for design in designs]
    sums, depth = [Sums.empty(tally, len(genes.names)) for tally in tallies], np.zeros(len(compared.labels.codes))
    is_used = np.any([design.is_used for design in designs], axis=0)
    for rows, depths, parts in genes.map(partial(_tally, tallies), None if is_used.all() else np.flatnonzero(is_used)):
        depth[rows] = depths
        for total, part in zip(sums, parts, strict=True):
            total.add(*part)
    for design, whole in zip(designs, compared.designs.values(), strict=True):
        is_empty = (whole.n_cells > 0) & (depth @ whole.carries == 0)
        if is_empty.any() or (design.is_control.any() and not depth[design.is_control].any()):
            cells = listing(compared.perturbations[is_empty]) if is_empty.any() else "the controls"
            raise ValueError(f"The cells of {cells} have no counts in these genes. Drop them, or keep more genes.")
        yield observe(design, sums.pop(0), depth, compared.cells.latents, are_counts=genes.are_counts)


def _own_genes(layers: dict[str, np.ndarray], own: sparse.csr_array) -> pd.DataFrame:
    """What each row does to its target's gene. Of several targets, the one that changes least clearly."""
    pairs = own.nonzero()
    table = pd.DataFrame({name: layers[name][pairs] for name in ("log2_fold_change", "low", "high", "padj")}, pairs[0])
    table = table.sort_values("padj", kind="stable")
    return table[~table.index.duplicated(keep="last")].reindex(range(own.shape[0])).add_prefix("own_")


def fold_change_table(compared: Compared, genes: AllGenes) -> AnnData:
    """The result of `tl.fold_changes`."""
    wholes, is_grouped = list(compared.designs.values()), None not in compared.designs
    rows = [np.flatnonzero(design.n_cells) for design in wholes]
    designs = [replace(design, carries=design.carries[:, kept]) for design, kept in zip(wholes, rows, strict=True)]
    n_rows = sum(map(len, rows))
    n_bytes = (
        4.0 * len(genes.names) * (sum(design.summed.shape[1] for design in designs) + (5 + 6 * is_grouped) * n_rows)
    )
    what = f"A table of {n_rows:,} perturbations × {len(genes.names):,} genes"
    require_memory(n_bytes, what, "Drop the scarcest genes, or take some perturbations at a time with the controls.")

    own = sparse.csr_array(compared.targets @ genes.targeted(compared.labels.target_names), dtype=bool)
    contexts = list(_observe(genes, designs, compared))
    for observed, kept in zip(contexts, rows, strict=True):
        observed.leave_out_of_depth(own[kept], genes.in_depth)
    differs = {"padj_differs": padj_differs(contexts, rows, [d.n_cells for d in wholes])} if is_grouped else {}
    parts = [shrink(observed, own[kept]) for observed, kept in zip(contexts, rows, strict=True)]
    layers = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if is_grouped else parts[0]

    stacked, n_cells = np.concatenate(rows), np.concatenate([design.n_cells for design in designs])
    own, names = own[stacked], compared.perturbations[stacked].astype(str)
    layers["padj"][n_cells < MIN_TESTED_CELLS] = np.nan
    is_hit = layers["padj"] < FDR
    is_hit[own.nonzero()] = False
    obs = pd.DataFrame({"perturbation": pd.Categorical(names, names.unique())})
    if is_grouped:
        obs["group"] = pd.Categorical(np.repeat(list(map(str, compared.designs)), list(map(len, rows))))
        names = names + " (" + obs["group"].to_numpy(object) + ")"
    obs["target"] = pd.Categorical(joined(compared.targets[stacked], compared.labels.target_names, "+"))
    obs = obs.assign(n_cells=n_cells, n_hits=is_hit.sum(axis=1), **_own_genes(layers, own))
    var = pd.DataFrame({"symbol": pd.Categorical(genes.symbols)}, pd.Index(genes.names, dtype=object))
    return AnnData(
        layers.pop("log2_fold_change"),
        obs=obs.set_axis(pd.Index(list(names), dtype=object)),
        var=var,
        layers=layers | differs | {"is_own_gene": sparse.csr_matrix(own)},
    )
