"""From an AnnData to arrays: `Problem.of` and `prepare` fit a `Preprocessor`, and `open_screen` applies it."""

from sc_cirrl._data._all_genes import AllGenes, all_genes
from sc_cirrl._data._files import computed, in_memory
from sc_cirrl._data._fitting import Prepared, prepare
from sc_cirrl._data._genes import has_feature_type
from sc_cirrl._data._labels import (
    UNASSIGNED,
    Labelling,
    Labels,
    groups_in,
    incidence,
    is_usual_control,
    joined,
    spell,
    spell_all,
    without_control_number,
)
from sc_cirrl._data._matrix import Matrix
from sc_cirrl._data._new_data import open_screen
from sc_cirrl._data._preprocessor import Preprocessor
from sc_cirrl._data._problem import Problem, Selection
from sc_cirrl._data._screen import GUIDES, Screen, as_list, cell_mask, column, copy_of, modalities
from sc_cirrl._data._split import held_out, outer_folds
from sc_cirrl._data._stream import Chunk, Stream
