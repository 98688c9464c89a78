"""Stage 4: from a perturbation's cells as a group to its effect on a response."""

from sc_cirrl._effects._gene_model import GeneModel

__all__ = ["GeneModel"]
