"""What is in `uns`, `obs` and `obsm`, and how older formats are read."""

from sc_cirrl._store._model import Artefacts, Encoded, Genes, Model, Reading, Result
from sc_cirrl._store._plain import categorical
from sc_cirrl._store._slots import (
    DEFAULT_KEY,
    check_writable,
    find,
    find_all,
    has_cells,
    model_keys,
    read_model,
    read_result,
    to_entry,
    write,
)
