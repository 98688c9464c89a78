"""The one comparison of perturbed cells with the controls, which serves effects, the map and fold changes."""

from sc_cirrl._comparison._contrast import MIN_TESTED_CELLS, Contrast, adjusted, compare, pvalue_of_differing
from sc_cirrl._comparison._depth import DepthCurve, n_thinned_cells
from sc_cirrl._comparison._design import Design
