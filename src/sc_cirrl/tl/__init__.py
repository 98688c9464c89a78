"""Tools: they fit models, annotate an AnnData, or test a fitted model."""

from sc_cirrl.tl._compare import compare, cross_validate
from sc_cirrl.tl._fit import fit
from sc_cirrl.tl._predict import predict
from sc_cirrl.tl._set_gamma import set_gamma

__all__ = ["adapt", "compare", "cross_validate", "fit", "predict", "rank_perturbations", "set_gamma"]
