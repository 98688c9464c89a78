"""From an AnnData to arrays: `Problem.of` and `prepare` for a fit, `open_new` for a prediction."""

from sc_cirrl._data._all_genes import AllGenes, all_genes
from sc_cirrl._data._applying._locating import LOCATIONS
from sc_cirrl._data._applying._open import NewData, open_new, open_screen
from sc_cirrl._data._genes import has_feature_type
from sc_cirrl._data._labels import UNASSIGNED, Labelling, Labels, is_usual_control, spell_all
from sc_cirrl._data._problem import Problem
from sc_cirrl._data._schema import Preprocessor, Schema
from sc_cirrl._data._screen import GUIDES, Screen, as_list, cell_mask, column, copy_of, modalities
from sc_cirrl._data._selection import Selection, TransformName
from sc_cirrl._data._storage._files import in_memory
from sc_cirrl._data._storage._matrix import Matrix
from sc_cirrl._data._stream import Chunk, Stream
from sc_cirrl._data._training._folds import held_out, outer_folds
from sc_cirrl._data._training._prepare import Prepared, prepare
from sc_cirrl._data._training._split import Split

__all__ = [
    "GUIDES",
    "LOCATIONS",
    "UNASSIGNED",
    "AllGenes",
    "Chunk",
    "Labelling",
    "Labels",
    "Matrix",
    "NewData",
    "Prepared",
    "Preprocessor",
    "Problem",
    "Schema",
    "Screen",
    "Selection",
    "Split",
    "Stream",
    "TransformName",
    "all_genes",
    "as_list",
    "cell_mask",
    "column",
    "copy_of",
    "has_feature_type",
    "held_out",
    "in_memory",
    "is_usual_control",
    "modalities",
    "open_new",
    "open_screen",
    "outer_folds",
    "prepare",
    "spell_all",
]
