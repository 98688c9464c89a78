"""What the tables share: one part for each response, and what the fit knew of each label."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from sc_cirrl._store import Model, Result

Responses = str | Sequence[str] | None


def by_response(model: Model, response: Responses, table_of: Callable[[int], pd.DataFrame]) -> pd.DataFrame:
    """The table of the response named, or of the model's only one. Otherwise `response` is the outer index level."""
    positions = model.positions(response)
    if isinstance(response, str) or len(model.responses) == 1:
        return table_of(positions[0])
    return pd.concat({model.responses[r]: table_of(r) for r in positions}, names=["response"])


def require_labels(result: Result) -> None:
    if (result.env.codes < 0).all():
        env_key = result.model.labelling.env_key
        raise ValueError(f"These cells have no labels in {env_key!r}. Pass `env_key=` to `predict`.")


def describe(model: Model, labels: pd.Index, response: int | None = None) -> pd.DataFrame:
    """The `split` of each label, and whether it targets the response. Labels that the fit never met are held out."""
    known = model.environments.astype({"label": str, "split": str}).set_index("label")
    split = known["split"].reindex(labels, fill_value="holdout")
    if model.applied:
        split = split.mask(split == "unused", "holdout").mask(labels == model.labelling.control_name, "control")
    if response is None:
        return split.to_frame()
    env = model.training_env(labels)
    split = split.mask((env > 0) & (model.heads[response].weights[env] == 0), "holdout" if model.applied else "unused")
    is_named = np.array([model.responses[response] in model.labelling.split(label) for label in labels], bool)
    is_own = known.index[model.own_pairs[model.own_pairs[:, 1] == response, 0]]
    return pd.DataFrame({"split": split, "targets_response": is_named | labels.isin(is_own)})
