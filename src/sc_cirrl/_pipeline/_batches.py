from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data import Screen
from sc_cirrl._store import Model, find


def batch_codes(data: Any, key: str | None, model: Model) -> np.ndarray:
    """The batch of each cell beside the model `key`; 0 if it was fitted without batches."""
    holder = find(data, key)[0]
    if (batch_key := model.locations.get("batch_key", model.schema.locations.batch_key)) is None:
        return np.zeros(holder.n_obs, int)
    batches = Screen(holder, None if holder is data else data).obs(batch_key, "batch_key")
    return pd.factorize(batches, use_na_sentinel=False)[0]
