"""The predictor of format 2. Format 1 had none beside its encoder."""

from typing import Any

from sc_cirrl._predictor import Predictor
from sc_cirrl._store._plain import from_plain


def migrated_predictor(entry: dict[str, Any]) -> Predictor | None:
    return None if entry.get("predictor") is None else from_plain(Predictor, entry["predictor"], "predictor/")
