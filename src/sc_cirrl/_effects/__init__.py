"""Stage 4: from a perturbation's cells as a group to its effect on a response."""

from sc_cirrl._effects._adaptation import own_corrections
from sc_cirrl._effects._correction import Corrected, LeftOut, correct
from sc_cirrl._effects._design import Design
from sc_cirrl._effects._estimate import Effects, Estimate
from sc_cirrl._effects._gene_model import GeneModel, Shifts
from sc_cirrl._effects._groups import Grouping

__all__ = [
    "Corrected",
    "Design",
    "Effects",
    "Estimate",
    "GeneModel",
    "Grouping",
    "LeftOut",
    "Shifts",
    "correct",
    "own_corrections",
]
