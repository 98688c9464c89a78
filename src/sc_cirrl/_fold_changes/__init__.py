"""Every perturbation's change in every gene: observed from sums over the cells, then shrunk. Arrays in, arrays out."""

from sc_cirrl._fold_changes._rates import Observed, Sums, Tally, observe
from sc_cirrl._fold_changes._shrinkage import FDR, shrink

__all__ = ["FDR", "Observed", "Sums", "Tally", "observe", "shrink"]
