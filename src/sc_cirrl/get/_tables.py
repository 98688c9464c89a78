"""What the tables share: one part for each response, and what the fit knew of each label."""

from collections.abc import Callable, Sequence

import pandas as pd

from sc_cirrl._pipeline._comparing import stored_labels
from sc_cirrl._pipeline._describing import splits
from sc_cirrl._store import Model, Result

Responses = str | Sequence[str] | None


def by_response(model: Model, response: Responses, table_of: Callable[[int], pd.DataFrame]) -> pd.DataFrame:
    """The table of the response named, or of the model's only one. Otherwise `response` is the outer index level."""
    positions = model.positions(response)
    if isinstance(response, str) or len(model.responses) == 1:
        return table_of(positions[0])
    return pd.concat({model.responses[r]: table_of(r) for r in positions}, names=["response"])


def describe(result: Result, labels: pd.Index, response: int) -> pd.DataFrame:
    """The `split` of each label, and whether it targets the response."""
    found = stored_labels(result)
    is_own = found.carries @ result.model.preprocessor.targets_response(found.target_names)[:, [response]]
    own = found.names[is_own.nonzero()[0]]
    return splits(result, labels, response).to_frame().assign(targets_response=labels.isin(own))
