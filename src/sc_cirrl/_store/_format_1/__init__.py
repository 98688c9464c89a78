"""Reading the models that version 0.1 stored."""

from sc_cirrl._store._format_1._ensemble import EnsembleEncoder
from sc_cirrl._store._format_1._migrate import model_from_format_1

__all__ = ["EnsembleEncoder", "model_from_format_1"]
