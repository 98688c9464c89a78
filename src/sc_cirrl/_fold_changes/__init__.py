"""Every perturbation's change in every gene: observed from sums over the cells, then shrunk. Arrays in, arrays out."""

from sc_cirrl._fold_changes._rates import Observed, Sums, Tally, observe, padj_differs
from sc_cirrl._fold_changes._shrinkage import FDR, shrink
