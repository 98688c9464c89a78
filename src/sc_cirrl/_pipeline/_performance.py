"""How each response does on the perturbations that the model has not seen."""

import numpy as np
import pandas as pd

from sc_cirrl._head import Head, clearly_best, conformal_bound
from sc_cirrl._store import Model
from sc_cirrl._utils._messages import listing, logger

#: With too few targets to be sure, the mean counts as beaten by a gain this large.
_EVIDENT_GAIN = 0.1


def _row(head: Head, added_risk: float, level: float) -> dict[str, float | bool]:
    ours, of_mean = head.target_mse, head.target_mse_of_mean
    mse, mse_of_mean = (errors.mean() if len(errors) else np.nan for errors in (ours, of_mean))
    gain, (worst_case, holds) = 1 - mse / mse_of_mean, head.worst_case()
    # Each error as a share of the two, so that one strong perturbation does not hide the rest.
    is_clear = gain > 0 and clearly_best(np.array([of_mean, ours]) / (of_mean + ours)) == 1
    return {
        "left_out_mse": mse,
        "mse_of_mean": mse_of_mean,
        "gain": gain,
        "beats_mean": bool(gain > _EVIDENT_GAIN or is_clear),
        "n_targets": len(ours),
        "gamma": head.gamma,
        "risk_bound": conformal_bound(ours, level) + added_risk,
        "worst_case_risk": worst_case if holds and not added_risk else np.nan,
    }


def performance(model: Model, level: float = 0.9) -> pd.DataFrame:
    """See `get.responses`."""
    rows = [_row(model.heads[r], added, level) for r, added in enumerate(model.added_risk)]
    return pd.DataFrame(rows, pd.Index(model.responses, name="response")).assign(uses_score=model.heads.uses_score)


def _log_one(model: Model, row: pd.Series) -> None:
    how = "as given"
    if model.params["gamma"] == "auto":
        how = "chosen on left-out perturbations"
        if row["n_targets"] < 3:
            how = "as choosing it takes 3 perturbations"
        elif model.heads.is_cautious[0] and model.heads.uses_score[0]:
            how = "held to stage 2's score, as no free head is clearly better"
    limit = model.heads.explicit(0, 1).problem.max_gamma
    logger.info(f"γ = {row['gamma']:g}, {how}{f'; stable up to {limit:g}' if np.isfinite(limit) else ''}.")
    logger.info(
        f"MSE on left-out perturbations: {row['left_out_mse']:.4g}, against {row['mse_of_mean']:.4g} for the mean "
        f"response.{'' if row['beats_mean'] else ' The mean is not beaten.'}"
    )


def log_performance(model: Model) -> None:
    table = performance(model)
    if len(table) == 1:
        _log_one(model, table.iloc[0])
        return
    failed = table.index[~table["beats_mean"]]
    logger.info(
        f"On left-out perturbations {len(table) - len(failed)} of {len(table)} responses beat their mean; the median "
        f"gain is {table['gain'].median():.0%} of the MSE. See `get.responses`."
        + f" The mean is not beaten for {listing(failed, 5)}."
        * (len(failed) > 0)
    )
