"""The memory that a fit will take, known before anything is read."""

from sc_cirrl._data._problem import Problem
from sc_cirrl._data._storage._matrix import Matrix
from sc_cirrl._data._training._census import HELD_BYTES
from sc_cirrl._data._training._screening import MAX_PREDICTORS
from sc_cirrl._utils._cluster import n_threads
from sc_cirrl._utils._memory import require_memory

#: The stages hold the sample, a standardised copy and parts of a third.
_COPIES_OF_SAMPLE = 3
#: For each cell of the screen: its labels, latents and results. For each in the sample, the networks' inputs.
_BYTES_PER_CELL, _BYTES_PER_SAMPLED_CELL, _BYTES_PER_RESPONSE = 500, 4000, 48
#: torch and the other libraries that a fit loads.
_LIBRARIES = 3e8


def _reading_bytes(matrix: Matrix, n_cells: int) -> float:
    """Each thread's block as read, converted and transformed, and what is held of a file."""
    row_bytes = 4 * matrix.n_columns
    blocks = min((n_threads() + 1) * matrix.block_rows, n_cells) * row_bytes * 4
    return blocks + (0 if matrix.in_memory else min(1.25 * HELD_BYTES, n_cells * row_bytes))


def peak_bytes(problem: Problem) -> float:
    """An upper estimate of what a fit adds to the process."""
    n_cells, n_responses = len(problem.cells), len(problem.responses)
    n_sampled, n_genes = min(n_cells, problem.selection.max_cells), min(len(problem.candidates), MAX_PREDICTORS)
    sample = n_sampled * (4 * _COPIES_OF_SAMPLE * n_genes + _BYTES_PER_SAMPLED_CELL)
    screening = 0 if n_genes == len(problem.candidates) else 100 * len(problem.candidates) * (n_responses + 100)
    results = n_cells * (_BYTES_PER_CELL + _BYTES_PER_RESPONSE * n_responses)
    return _LIBRARIES + _reading_bytes(problem.source.matrix, n_cells) + sample + screening + results


def require_room(problem: Problem) -> None:
    require_memory(peak_bytes(problem), "This fit", "Lower `max_cells`.")
