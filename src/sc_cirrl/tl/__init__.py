"""Tools: they fit models, annotate an AnnData, or test a fitted model."""

from sc_cirrl.tl._adapt import adapt
from sc_cirrl.tl._compare import compare, cross_validate
from sc_cirrl.tl._effects import effects
from sc_cirrl.tl._escapes import escapes
from sc_cirrl.tl._fit import fit
from sc_cirrl.tl._fold_changes import fold_changes
from sc_cirrl.tl._predict import predict
from sc_cirrl.tl._rank_perturbations import rank_perturbations
from sc_cirrl.tl._set_gamma import set_gamma

__all__ = [
    "adapt",
    "compare",
    "cross_validate",
    "effects",
    "escapes",
    "fit",
    "fold_changes",
    "predict",
    "rank_perturbations",
    "set_gamma",
]
