import numpy as np
import pandas as pd
from scipy.special import stdtrit

from sc_cirrl._head import NEGLIGIBLE_GAIN, check_level
from sc_cirrl._pipeline._scoring import NOISE_FLOOR, OURS
from sc_cirrl._utils._messages import listing

#: Within this share of our error, a method that is not clearly different counts as being as good.
CLOSE = 0.05


def check_comparison(table: pd.DataFrame) -> None:
    if not isinstance(table, pd.DataFrame) or not {"response", "perturbation", "method", "gamma", "mse"} <= set(table):
        raise TypeError("Expected the table that `tl.cross_validate` or `tl.compare` returns.")


def one_response(table: pd.DataFrame, response: str | None) -> pd.DataFrame:
    """The rows of a comparison that belong to `response`, which may be left out if there is only one."""
    check_comparison(table)
    names = table["response"].unique()
    if response not in names and (response is not None or len(names) > 1):
        raise KeyError(f"Choose one with `response=`: {listing(names)}.")
    return table if response is None else table[table["response"] == response]


def errors_by_method(rows: pd.DataFrame, gamma: float | None = None, *, of_effects: bool = False) -> pd.DataFrame:
    """Targets × methods, as fitted or at one of the comparison's `gammas`. A target's guides are weighed by cells."""
    rows = rows[rows["gamma"].isna() if gamma is None else rows["gamma"] == gamma]
    error = (rows["effect"] - rows["observed_effect"]) ** 2 if of_effects else rows["mse"]
    keys, sizes = [rows.get("target", rows["perturbation"]), rows["method"]], rows.get("n_cells", 1)
    sums = pd.DataFrame({"error": error * sizes, "size": sizes, "failures": error.isna()}).groupby(keys).sum()
    return (sums["error"] / sums["size"]).mask(sums["failures"] > 0).unstack()


def _against_ours(errors: pd.DataFrame, level: float) -> pd.DataFrame:
    gaps, ours = errors.sub(errors[OURS], axis=0), errors[OURS].mean()
    difference, margin = gaps.mean(skipna=False), stdtrit(gaps.count() - 1, (1 + level) / 2) * gaps.sem()
    is_clear = (difference.abs() > NEGLIGIBLE_GAIN * ours) & (difference.abs() > margin)
    verdicts = {
        "": difference.index.isin([OURS, NOISE_FLOOR]),
        "failed": difference.isna(),
        "worse than cirrl": is_clear & (difference > 0),
        "better than cirrl": is_clear,
        "not clearly worse": difference > CLOSE * ours,
        "not clearly better": difference < -CLOSE * ours,
    }
    columns = {"difference": difference, "difference_low": difference - margin, "difference_high": difference + margin}
    return pd.DataFrame(columns).assign(verdict=np.select(list(verdicts.values()), list(verdicts), "as good as cirrl"))


def _summary(rows: pd.DataFrame, level: float) -> pd.DataFrame:
    mse = errors_by_method(rows)
    worst = np.sort(mse, axis=0)[-max(1, round(len(mse) / 5)) :].mean(0)
    table = pd.DataFrame({"mean_mse": mse.mean(skipna=False), "worst_fifth_mse": worst}).join(_against_ours(mse, level))
    if "effect" in rows:
        squares = errors_by_method(rows, of_effects=True)
        table = table.assign(
            effect_mse=squares.mean(skipna=False), effect_verdict=_against_ours(squares, level)["verdict"]
        )
    return table.iloc[np.lexsort((table["mean_mse"], table.index == NOISE_FLOOR))]


def summary(table: pd.DataFrame, *, response: str | None = None, level: float = 0.95) -> pd.DataFrame:
    """Summarise a comparison over its targets, whose guides count as one perturbation.

    Parameters
    ----------
    table
        From :func:`sc_cirrl.tl.cross_validate` or :func:`sc_cirrl.tl.compare`.
    response
        The response to summarise. By default all, which are then the outer index level if there are several.
    level
        The confidence of the interval.

    Returns
    -------
    A row per method, the best first and the noise floor last:

    `mean_mse`, `worst_fifth_mse`
        Over all targets, and over the worst fifth of them.
    `difference`, `difference_low`, `difference_high`
        The method's MSE less ours, with a paired t-interval over targets.
    `verdict`
        `"worse than cirrl"` or `"better than cirrl"` where the interval excludes zero. Otherwise `"as good as cirrl"`,
        or `"not clearly worse"` or `"not clearly better"` if the means are over 5% apart. `"failed"` if the method
        gave no prediction for some target.
    `effect_mse`, `effect_verdict`
        The same for the squared error of each perturbation's estimated effect.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=1500, n_genes=60, n_perturbations=8)
    >>> table = sc_cirrl.tl.cross_validate(adata, env_key="target", response="score", n_folds=2)
    >>> sc_cirrl.get.summary(table).loc["control_mean", "verdict"]
    'worse than cirrl'
    """
    check_level(level)
    check_comparison(table)
    if response is not None or table["response"].nunique() == 1:
        return _summary(one_response(table, response), level)
    parts = {name: _summary(rows, level) for name, rows in table.groupby("response", sort=False)}
    return pd.concat(parts, names=["response"])
