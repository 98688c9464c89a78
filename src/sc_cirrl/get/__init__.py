"""Tables and figures of merit from a fitted model. Nothing here changes its input."""

from sc_cirrl.get._errors import errors
from sc_cirrl.get._fold_changes import fold_changes
from sc_cirrl.get._gamma_path import gamma_path
from sc_cirrl.get._gene_effects import gene_effects
from sc_cirrl.get._model import model
from sc_cirrl.get._perturbations import perturbations
from sc_cirrl.get._programs import programs
from sc_cirrl.get._responses import predictions, responses, settings
from sc_cirrl.get._summary import summary
from sc_cirrl.get._uncertainty import intervals, risk_bound, shifts
from sc_cirrl.get._verdict import verdict

__all__ = [
    "errors",
    "fold_changes",
    "gamma_path",
    "gene_effects",
    "intervals",
    "model",
    "perturbations",
    "predictions",
    "programs",
    "responses",
    "risk_bound",
    "settings",
    "shifts",
    "summary",
    "verdict",
]
