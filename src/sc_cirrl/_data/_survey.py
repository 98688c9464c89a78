"""What kind of values the training cells hold, and so how to normalise them."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data._matrix import Block, Matrix, dense, take_columns
from sc_cirrl._data._reader import Reader, Transform, TransformName, is_whole, refuse_values, row_totals
from sc_cirrl._data._screening import MAX_PREDICTORS
from sc_cirrl._utils._messages import logger


def _survey_block(reader: Reader, cells: pd.DataFrame, block: Block) -> pd.DataFrame:
    panel = take_columns(block, reader.panel)
    refuse_values(panel, reader.names[reader.panel])
    facts: dict[str, Any] = {
        "is_whole": is_whole(panel),
        "has_response": True,
        "panel": row_totals(block, reader.panel),
    }
    if reader.response_column is not None:
        facts["has_response"] = np.isfinite(dense(block[:, [reader.response_column]])[:, 0])
        if block.shape[1] <= MAX_PREDICTORS + 1:  # in a wider matrix the model cannot see the whole of the total
            everything = np.arange(block.shape[1])
            facts["total"] = row_totals(block, everything)
            facts["unlogged_total"] = row_totals(block, everything, unlog=True)
            facts["unlogged_panel"] = row_totals(block, reader.panel, unlog=True)
    return cells.assign(**facts)


def survey(matrix: Matrix, reader: Reader, cells: pd.DataFrame, client: Any) -> pd.DataFrame:
    """Add to `cells` some facts about their values as stored."""
    return pd.concat(matrix.map(partial(_survey_block, reader), cells, client))


def _is_constant(totals: pd.Series | None) -> bool:
    """Whether nearly all cells have the same positive total, to the precision of values saved with a few digits."""
    if totals is None or not 0 < (typical := totals.median()) < np.inf:
        return False
    return bool(((totals / typical - 1).abs() < 2e-3).mean() > 0.9)


def _median_depth(depth: pd.Series) -> float:
    return float(np.float32(np.median(depth[depth > 0]))) if (depth > 0).any() else 1.0


def choose_transform(reader: Reader, facts: pd.DataFrame, name: TransformName) -> Reader:
    """Give `reader` the transform that the surveyed cells call for.

    Where each cell's total includes the response and was made constant, the response is that constant less the
    predictors. Normalising the predictors again, among themselves, removes the leak.
    """
    counts = bool(facts["is_whole"].all())
    depth = facts.get("depth")
    if name == "log_normalize" or (name == "auto" and counts):
        if depth is not None and "total" in facts and _is_constant(facts["total"] / depth):
            logger.info("`depth_key` is this panel's own total, which would give the response away; not using it.")
            depth = None
        target = _median_depth(facts["panel"] if depth is None else depth)
        source = "the predictors' total" if depth is None else "`depth_key`"
        logger.info(f"Treating the values as counts: scaled to a depth of {target:,.0f} by {source}, then log1p.")
        transform = Transform(target_sum=target, log=True, expects_counts=counts or None)
        return replace(reader, transform=transform, uses_depth_key=depth is not None)
    transform = Transform(log=name == "log1p", expects_counts=counts)
    for prefix, logged in (("", False), ("unlogged_", True)):
        if name == "auto" and _is_constant(facts.get(f"{prefix}total")):
            logger.info("Cells were normalised to a total that includes the response; renormalising without it.")
            target = _median_depth(facts[f"{prefix}panel"])
            transform = Transform(logged, target, logged, expects_counts=False, applies_to_response=False)
            break
    else:
        logger.info("Taking log1p of the values." if transform.log else "Using the values as they are.")
    return replace(reader, transform=transform)
