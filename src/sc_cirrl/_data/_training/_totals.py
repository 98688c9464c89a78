"""Whether the cells' totals were made constant with a response among the genes summed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sc_cirrl._data._values._survey import Survey

#: The share of a response's variance that the other genes' sum may give away.
_TOLERATED_LEAK = 0.03
#: The same where the leak cannot be closed, and the price of a false alarm is a refusal.
_CERTAIN_LEAK = 0.2
#: The same for a response that merely falls as that sum rises. Biology alone reaches 0.04 in real screens.
_CROWDING = 0.06
#: From this many genes on, normalising among them costs little, so weaker signs of a leak suffice.
_WIDE_PANEL = 100


def leaked_share(others: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """The share of each response's variance that the sum of the other genes gives away.

    If others + response + unseen is constant, that share is var(response) / var(others), and it is also the share by
    which adding the response steadies the others' sum. Without such a total, adding a gene makes the sum vary more.
    """
    variance = max(others.var(), 1e-300)
    return np.minimum(responses.var(axis=0) / variance, 1 - (others[:, None] + responses).var(axis=0) / variance)


@dataclass(frozen=True)
class Totals:
    """The surveyed cells' responses, and their sum of some other genes."""

    survey: Survey
    others: np.ndarray
    response_columns: np.ndarray

    @cached_property
    def sums(self) -> np.ndarray:
        return self.survey.linear.take(self.others, axis=1).sum(axis=1, dtype=float)

    @cached_property
    def responses(self) -> np.ndarray:
        """Each response, and lastly their sum: responses hide each other only in part."""
        each = self.survey.linear[:, self.response_columns].astype(float)
        return np.column_stack([each, each.sum(axis=1)])

    def leak_by(self, depth: np.ndarray) -> bool:
        """Whether dividing by this depth would make the total constant, as when it is little more than that total."""
        return leaked_share(self.sums / depth, self.responses / depth[:, None]).max() > _TOLERATED_LEAK

    def _crowds_out_the_others(self) -> bool:
        """With many genes dropped, a large response still lowers the sum of those left, by their share of the total."""
        sums, responses = self.sums - self.sums.mean(), (self.responses - self.responses.mean(axis=0))[:, :-1]
        squares = np.maximum((responses**2).sum(axis=0), 1e-300)
        slopes = np.clip(sums @ responses / squares, -1, 0)
        return bool((slopes**2 * squares).max() > _CROWDING * (sums @ sums))

    def leak(self) -> bool:
        if not self.survey.is_normalised:
            return leaked_share(self.sums, self.responses).max() > _TOLERATED_LEAK
        is_wide = len(self.others) >= _WIDE_PANEL
        # The spreads of a few scaled genes are rough, which would hide a constant total from the test.
        if self.survey.scale.floor is not None or (is_wide and self.survey.total is not None):
            return True
        return (
            self._crowds_out_the_others()
            if is_wide
            else leaked_share(self.sums, self.responses).max() > _TOLERATED_LEAK
        )

    def are_downsampled(self) -> bool:
        """Downsampling gives all but the shallow cells exactly one total, or nearly one once genes are dropped."""
        totals = self.sums + self.responses[:, -1]
        n_tied, n_tied_without = (np.unique(sums, return_counts=True)[1].max() for sums in (totals, self.sums))
        is_steady = (
            totals.std() < 0.15 * totals.mean() and leaked_share(self.sums, self.responses).max() > _CERTAIN_LEAK
        )
        return bool(is_steady or n_tied > max(0.2 * len(totals), 1.5 * n_tied_without, 20))

    def are_centred(self) -> bool:
        return len(self.others) >= 20 and leaked_share(self.sums, self.responses).max() > _CERTAIN_LEAK
