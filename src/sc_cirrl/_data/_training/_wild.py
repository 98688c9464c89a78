"""Refusing a few values of a response that would ruin its model."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from sc_cirrl._utils._messages import listing

#: A wild value lies beyond a gap this many times as wide as the range of the rest, which are at least nine tenths.
_WILD_GAP, _WILD_SHARE = 5, 0.1


def _beyond_a_gap(y: np.ndarray) -> np.ndarray:
    """Mark the values that a wide gap cuts off from the rest, at either end. A long tail has no such gap."""
    ordered = np.sort(y[~np.isnan(y)])
    n_tail, is_wild = max(1, int(_WILD_SHARE * len(ordered))), np.zeros(len(y), bool)
    for sign, values in ((1, ordered), (-1, -ordered[::-1])):
        inner = values[-n_tail - 1 : -1]
        rest = inner - values[min(n_tail // 10, len(values) - 1)]
        gaps = np.flatnonzero((values[-n_tail:] - inner > _WILD_GAP * rest) & (rest > 0))
        if len(gaps) and len(np.unique(values[: len(values) - n_tail + gaps[0]])) > 2:
            is_wild |= sign * y > inner[gaps[0]]
    return is_wild


def refuse_wild(y: np.ndarray, env: np.ndarray, response: str, name_cells: Callable[[np.ndarray], pd.Index]) -> None:
    """Refuse a code for a missing value or a slip of the pen. Most cells of a perturbation may be far out together."""
    if (~np.isnan(y)).sum() < 50 or not (is_wild := _beyond_a_gap(y)).any():
        return
    share = np.bincount(env, is_wild) / np.maximum(np.bincount(env), 1)
    if (is_wild := is_wild & (share[env] < 0.3)).any():
        raise ValueError(
            f"The response {response!r} is far from all its other values in the cells "
            f"{listing(name_cells(is_wild), 5)}, where it is {listing((f'{value:g}' for value in y[is_wild]), 5)}. "
            "Set it to NaN there, or correct it."
        )
