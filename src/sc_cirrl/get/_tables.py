"""One table from a part for each response."""

from collections.abc import Callable, Iterable, Sequence

import pandas as pd

from sc_cirrl._store import Model

Responses = str | Sequence[str] | None


def by_response(
    model: Model, response: Responses, tables_of: Callable[[list[int]], Iterable[pd.DataFrame]]
) -> pd.DataFrame:
    """The table of the response named, or of the model's only one. Otherwise `response` is the outer index level.

    `tables_of` takes the responses' positions, so that it can do once what they share.
    """
    positions, names = model.positions(response), model.responses
    tables = {names[r]: table for r, table in zip(positions, tables_of(positions), strict=True)}
    if isinstance(response, str) or len(names) == 1:
        return tables[names[positions[0]]]
    return pd.concat(tables, names=["response"])
