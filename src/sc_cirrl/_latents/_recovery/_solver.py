"""Two ways from a first chart to the true latents: by algebra where the mixing is polynomial, and by search."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._latents._encoders import RecoveredEncoder
from sc_cirrl._latents._recovery._bends import Bent, best_bent
from sc_cirrl._latents._recovery._charts import MAX_UNEXPLAINED, polynomial_chart, unexplained
from sc_cirrl._latents._recovery._decoder import KINK_ROUNDING
from sc_cirrl._latents._recovery._lbfgs import Minimum
from sc_cirrl._latents._recovery._surface import Surface
from sc_cirrl._latents._recovery._unmixing import Unmixing

#: No search mends a chart that leaves this share of some direction unexplained.
_HOPELESS = 0.97
#: Non-Gaussianity is about 1 for Gaussian latents, and grows with the number of cells for any others.
_GAUSSIAN_ENOUGH, _MAX_NON_GAUSSIANITY = 1.5, 2.5


@dataclass(frozen=True)
class Solution:
    encoder: RecoveredEncoder
    #: By step, the loss of the last descent that led here; just the non-Gaussianity if none was needed.
    losses: np.ndarray
    #: By number of latents, the largest share of a direction that the best chart leaves unexplained.
    unexplained: dict[int, float]


@dataclass(frozen=True)
class Solver:
    surface: Surface
    env: np.ndarray
    chart: np.ndarray
    unexplained: dict[int, float]
    may_shrink: bool
    rng: np.random.Generator

    def _linear(self, chart: np.ndarray) -> RecoveredEncoder:
        mean, linear = self.surface.mean, self.surface.whitening @ chart
        no_kinks = np.empty((len(mean), 0)), np.empty(0), np.empty((0, chart.shape[1]))
        return RecoveredEncoder(mean, linear, *no_kinks, KINK_ROUNDING)

    def _bent(self, bent: Bent) -> RecoveredEncoder:
        bends, whitening = bent.bends, self.surface.whitening
        kink_output, through_u, _ = np.split(bends.mixing @ bent.nonlinear, [len(bends.kink_bias), -1])
        kinks = whitening @ bends.kink_weight, bends.kink_bias, kink_output
        return RecoveredEncoder(self.surface.mean, whitening @ (bent.linear + through_u), *kinks, KINK_ROUNDING)

    def by_algebra(self) -> Solution | None:
        """The latents of which the cells are a linear or polynomial function, if they are Gaussian."""
        u, (rank, size) = self.surface.u, self.chart.shape
        unmixing = Unmixing.of(u, u[:, :0], self.env, size, self.rng)
        of_first = unmixing.non_gaussianity(u @ self.chart)
        first = Solution(self._linear(self.chart), np.array([of_first]), self.unexplained)
        if size == rank:
            return first if of_first < _GAUSSIAN_ENOUGH and self.unexplained[size] < MAX_UNEXPLAINED else None
        if (exact := polynomial_chart(u, self.chart, self.rng)) is None or self.unexplained[size] >= MAX_UNEXPLAINED:
            return None
        # Noise biases the polynomial decoder's chart more than the first one, which shows as lost Gaussianity.
        if unmixing.non_gaussianity(u @ exact.point) < min(1.1 * of_first, _GAUSSIAN_ENOUGH):
            return Solution(self._linear(exact.point), exact.losses, self.unexplained)
        return first if of_first < _GAUSSIAN_ENOUGH else None

    def _linear_charts(self, y: np.ndarray) -> tuple[list[Minimum], Unmixing | None, dict[int, float]]:
        """The most Gaussian linear charts of the least size that explains the cells, best first, and their search."""
        u, (rank, largest), by_size = self.surface.u, self.chart.shape, dict(self.unexplained)
        charts, start, accepted = [], self.chart, None
        for size in range(largest, 0 if self.may_shrink else largest - 1, -1):
            if by_size[size] > _HOPELESS:
                break
            unmixing = Unmixing.of(u, y, self.env, size, self.rng)
            as_it_is = [Minimum(start, np.array([unmixing.non_gaussianity(u @ start[:, :size])]))]
            found = unmixing.search(start[:, :size], self.rng) if size < rank else as_it_is
            left = unexplained(u, found[0].point, self.rng)[-1]
            by_size[size] = min(left, by_size[size])
            if left >= MAX_UNEXPLAINED:
                break
            charts, start, accepted = found, found[0].point, unmixing
        return charts, accepted, by_size

    def by_search(self, y: np.ndarray) -> Solution | None:
        """The latents that are most nearly Gaussian together with `y`, if that is near enough."""
        u, (charts, unmixing, by_size) = self.surface.u, self._linear_charts(y)
        if unmixing is None:
            return None
        best = charts[0].point
        score, solution = unmixing.non_gaussianity(u @ best), Solution(self._linear(best), charts[0].losses, by_size)
        if score > _GAUSSIAN_ENOUGH and best.shape[1] < len(best):
            bent = best_bent(unmixing, u, [chart.point for chart in charts], self.rng)
            score, solution = bent.non_gaussianity, Solution(self._bent(bent), bent.losses, by_size)
        return solution if score <= _MAX_NON_GAUSSIANITY else None
