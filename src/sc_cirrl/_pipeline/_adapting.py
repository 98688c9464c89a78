"""A result whose predictions are corrected for each perturbation."""

from dataclasses import replace

import numpy as np

from sc_cirrl._store import Result
from sc_cirrl._utils._groups import group_sums
from sc_cirrl._utils._messages import listing


def adapted(result: Result, labelled: np.ndarray) -> Result:
    """Use the responses of the `labelled` cells alone. Groups are placed against the training controls."""
    model, group = result.model, result.env.codes + 1
    model.positions(None)
    if n_missing := np.isnan(result.observed[labelled]).all(1).sum():
        raise ValueError(
            f"{n_missing:,} cells are marked as labelled but have no value of {listing(model.responses, 3)}."
        )
    if not group.any():
        env_key = result.reading.labelling.env_key
        raise ValueError(f"No cell has a perturbation in {env_key!r}, so there is nothing to adapt to.")
    residuals = np.where((labelled & (group > 0))[:, None], result.observed - result.predicted, np.nan)
    sums, sizes = (
        group_sums(part, group, group.max() + 1) for part in (np.nan_to_num(residuals), 1.0 * ~np.isnan(residuals))
    )
    predicted, observed = (
        result.predicted + (sums / (sizes + 1))[group],
        np.where(labelled[:, None], np.nan, result.observed),
    )
    return replace(result, reading=replace(result.reading, is_adapted=True), predicted=predicted, observed=observed)
