"""What a fit chose and how well it does, as the log and the tables say it."""

from collections import Counter

import numpy as np
import pandas as pd

from sc_cirrl._head import Head, conformal_bound
from sc_cirrl._store import Model, Result
from sc_cirrl._utils._messages import listing, logger


def _row(head: Head, level: float) -> dict[str, float | bool]:
    ours, of_mean = head.target_mse, head.by_target(head.mse_of_mean)
    mse, mse_of_mean = (errors.mean() if len(errors) else np.nan for errors in (ours, of_mean))
    worst_case, holds = head.worst_case()
    return {
        "left_out_mse": mse,
        "mse_of_mean": mse_of_mean,
        "gain": 1 - mse / mse_of_mean,
        "beats_mean": head.beats_mean,
        "n_targets": len(ours),
        "gamma": head.gamma,
        "risk_bound": conformal_bound(ours, level),
        "worst_case_risk": worst_case if holds else np.nan,
        "uses_score": head.uses_score,
        "uses_gamma": not head.is_score_alone,
    }


def performance(model: Model, level: float = 0.9) -> pd.DataFrame:
    """See `get.responses`."""
    rows = [_row(model.heads[response], level) for response in model.positions(None)]
    return pd.DataFrame(rows, pd.Index(model.responses, name="response"))


def _head_in_words(head: Head) -> str:
    if not head.is_default:
        return f"γ = {head.gamma:g}"
    if head.uses_score:
        return "no γ (the predictor as it is, which is not the model of gamma=1)"
    return "γ = 1"


def gamma_in_words(model: Model) -> str:
    """Which head is in use, and why."""
    counts = Counter(map(_head_in_words, model.heads))
    choice = "; ".join(words + f" for {n:,} responses" * (len(counts) > 1) for words, n in counts.most_common())
    if not isinstance(model.params["gamma"], str):
        return f"{choice}, as given"
    if len(model.heads[0].target_mse) < 3:
        return f"{choice}, as choosing γ takes 3 perturbations"
    if all(head.is_default for head in model.heads):
        return f"{choice}, as no other choice did clearly better on left-out perturbations"
    return f"{choice}, chosen on left-out perturbations"


def log_performance(model: Model) -> None:
    if not model.heads:
        return
    logger.info(f"Using {gamma_in_words(model)}.")
    table = performance(model)
    failed = table.index[~table["beats_mean"]]
    if len(table) == 1:
        logger.info(
            f"MSE on left-out perturbations: {table['left_out_mse'].iloc[0]:.4g}, against "
            f"{table['mse_of_mean'].iloc[0]:.4g} for the mean response.{' The mean is not beaten.' * len(failed)}"
        )
        return
    logger.info(
        f"On left-out perturbations {len(table) - len(failed)} of {len(table)} responses beat their mean; the median "
        f"gain is {table['gain'].median():.0%} of the MSE. See `get.responses`."
        + f" The mean is not beaten for {listing(failed, 5)}."
        * (len(failed) > 0)
    )


def splits(result: Result, labels: pd.Index, responses: list[int] | None = None) -> np.ndarray:
    """The part that each label's cells played in the fit; or as (labels, responses), in each head. See `get.errors`."""
    model = result.model
    split = model.environments.astype({"label": str, "split": str}).set_index("label")["split"].reindex(labels)
    if not result.reading.is_new:  # with many guides in a cell, a label is no environment, and its cells still train
        trained = result.env.categories[np.unique(result.env.codes[(result.fold >= 0) & (result.env.codes >= 0)])]
        split = split.fillna(pd.Series(np.where(labels.isin(trained), "train", "holdout"), labels))
    else:
        split = split.map({"train": "seen", "holdout": "holdout"}).fillna("unseen")
    parts = split.mask(labels == result.control, "control").to_numpy(object)
    if responses is None:
        return parts
    env = model.training_env(labels)
    is_unused = np.column_stack([(env > 0) & ~model.heads[r].is_trained[env] for r in responses])
    return np.where(is_unused, "unseen" if result.reading.is_new else "unused", parts[:, None])
