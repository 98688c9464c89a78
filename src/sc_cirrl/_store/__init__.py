"""What is in `uns`, `obs` and `obsm`, and how older formats are read."""

from sc_cirrl._store._entry import to_entry
from sc_cirrl._store._model import GeneMeans, Loadings, Model
from sc_cirrl._store._result import Result
from sc_cirrl._store._slots import (
    DEFAULT_KEY,
    check_writable,
    find,
    find_all,
    model_keys,
    read_model,
    read_result,
    write,
    write_model,
)

__all__ = [
    "DEFAULT_KEY",
    "GeneMeans",
    "Loadings",
    "Model",
    "Result",
    "check_writable",
    "find",
    "find_all",
    "model_keys",
    "read_model",
    "read_result",
    "to_entry",
    "write",
    "write_model",
]
