"""The checks that the training sample must pass."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sc_cirrl._data._annotations import Annotations, evenly_spaced
from sc_cirrl._data._genes import other_genes
from sc_cirrl._data._problem import Problem
from sc_cirrl._data._storage._blocks import dense
from sc_cirrl._data._training._leaks import refuse_embedded, refuse_own_genes, refuse_shared_total, regressions
from sc_cirrl._data._training._normalising import Normaliser
from sc_cirrl._data._training._readers import Readers
from sc_cirrl._data._training._sampling import Sample
from sc_cirrl._data._training._wild import refuse_wild
from sc_cirrl._data._values._reader import Reader
from sc_cirrl._utils._cells import Cells

_AUDITED_CELLS = 4000
_GENES_BESIDE_EMBEDDING = 1000


def audit_responses(problem: Problem, readers: Readers, sample: Sample, y: np.ndarray) -> None:
    """Look for wild values: in every training cell where the response is at hand, or else in the sample."""
    env, is_in_block = sample.split.env, readers.responses.is_in_block
    training, names = np.flatnonzero(env >= 0), np.array(problem.responses, dtype=object)
    for name, values in zip(names[~is_in_block], readers.cells.values.T, strict=True):
        refuse_wild(values[training], env[training], name, lambda cells: problem.cell_names[training[cells]])
    if readers.responses.genes is not None and readers.responses.genes.transform.is_identity:
        for name, values in zip(names[is_in_block], y.T[is_in_block], strict=True):
            refuse_wild(values, sample.env, name, lambda cells: problem.cell_names[sample.cells.rows[cells]])


def _variable_genes(normaliser: Normaliser, reader: Reader, cells: Annotations) -> np.ndarray:
    """Some cells' values of the most variable genes that are not responses."""
    survey, others = normaliser.survey, np.flatnonzero(other_genes(normaliser.columns, list(normaliser.responses)))
    variance = (np.log1p(survey.values) if survey.scale.curve == "counts" else survey.values).var(axis=0)[others]
    columns = np.sort(others[np.argsort(-variance, kind="stable")[:_GENES_BESIDE_EMBEDDING]])
    return np.vstack([dense(x) for x, _ in normaliser.matrix.map(replace(reader, columns=columns).predictors, cells)])


def _usual_views(values: np.ndarray, reader: Reader) -> Iterator[np.ndarray]:
    """What a score or an embedding may have been computed from. For counts, that is often logs per 10,000."""
    yield values
    if reader.transform.stored.curve == "counts" and (target_sum := reader.transform.target_sum) is not None:
        yield np.log1p(np.expm1(values) * np.float32(1e4 / target_sum))


def _audited(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some cells with responses, and a mark on the responses that they nearly all have: gaps would look like noise."""
    n_known = (~np.isnan(y)).sum(axis=1)
    measured = np.flatnonzero(n_known >= max(1, n_known.max() / 2))
    few = measured[evenly_spaced(len(measured), _AUDITED_CELLS)]
    return few, (~np.isnan(y[few])).sum(axis=0) >= max(0.98 * len(few), 100)


def audit_leaks(problem: Problem, readers: Readers, sample: Sample, cells: Cells, gene_names: np.ndarray) -> None:
    """Refuse what normalising could not close: a shared total, a score's own genes, a response's own embedding."""
    names, selection, survey = np.array(problem.responses, dtype=object), problem.selection, readers.normaliser.survey
    few, is_audited = _audited(cells.y)
    genes, others = is_audited & (readers.kinds == "gene"), is_audited & (readers.kinds != "gene")
    x, y = cells.x[few], cells.y[few]
    if selection.obsm is not None:
        if genes.any() and readers.response_normaliser is not None:
            reader = readers.response_normaliser.gene_responses()
            beside = _variable_genes(readers.response_normaliser, reader, sample.cells[few])
            for others_seen, y_seen in zip(
                _usual_views(beside, reader), _usual_views(y[:, genes], reader), strict=True
            ):
                refuse_embedded(x, others_seen, y_seen, names[genes], selection.obsm)
        return
    # With `transform="none"`, the user vouches for the values.
    if genes.any() and survey.scale.curve == "unknown" and selection.transform == "auto":
        refuse_shared_total(x, y[:, genes], names[genes])
    for x_seen in _usual_views(x, readers.predictors) if others.any() else []:
        for name, fit in zip(names[others], regressions(x_seen, y[:, others]), strict=True):
            refuse_own_genes(fit, name, gene_names, is_sequencing=survey.is_sequencing)
