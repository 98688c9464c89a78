"""The memory that a fit will take, known before anything is read."""

from sc_cirrl._data._problem import Problem
from sc_cirrl._data._storage._matrix import BLOCK_VALUES, Matrix
from sc_cirrl._data._training._census import HELD_BYTES
from sc_cirrl._data._training._screening import MAX_PREDICTORS
from sc_cirrl._utils._cluster import n_threads
from sc_cirrl._utils._memory import require_memory

#: The stages hold the sample, and for a while most of it again.
_COPIES_OF_SAMPLE = 2
#: For each cell of the screen: its labels, latents and results. For each in the sample, the networks' inputs.
_BYTES_PER_CELL, _BYTES_PER_SAMPLED_CELL, _BYTES_PER_RESPONSE = 500, 3000, 48
#: torch and the other libraries that a fit loads.
_LIBRARIES = 3e8


def _reading_bytes(matrix: Matrix, n_cells: int) -> float:
    """Each thread's block as read, converted and transformed, and what is held of a file."""
    whole = 4.0 * n_cells * matrix.n_columns
    blocks = 3 * min((n_threads() + 1) * 4 * BLOCK_VALUES, whole)
    return blocks + (0 if matrix.in_memory else min(1.25 * HELD_BYTES, whole))


def peak_bytes(problem: Problem) -> float:
    """An upper estimate of what a fit adds to the process."""
    n_cells, n_responses = len(problem.cells), len(problem.responses)
    n_sampled, n_genes = min(n_cells, problem.selection.max_cells), min(len(problem.layout.candidates), MAX_PREDICTORS)
    sample = n_sampled * (4 * _COPIES_OF_SAMPLE * n_genes + _BYTES_PER_SAMPLED_CELL)
    screening = (
        0 if n_genes == len(problem.layout.candidates) else 100 * len(problem.layout.candidates) * (n_responses + 100)
    )
    results = n_cells * (_BYTES_PER_CELL + _BYTES_PER_RESPONSE * n_responses)
    return _LIBRARIES + _reading_bytes(problem.layout.source.matrix, n_cells) + sample + max(screening, results)


def require_room(problem: Problem) -> None:
    require_memory(peak_bytes(problem), "This fit", "Lower `max_cells`.")
