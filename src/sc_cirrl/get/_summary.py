import numpy as np
import pandas as pd
from scipy.special import stdtrit

from sc_cirrl._head._calibration import check_level
from sc_cirrl._head._head import NEGLIGIBLE_GAIN
from sc_cirrl._pipeline._scoring import NOISE_FLOOR, OURS, OURS_POOLED
from sc_cirrl._utils._messages import listing

_MEANS = ("control_mean", "perturbed_mean")
#: Within this share of our error, a method that is not clearly different counts as being as good.
_CLOSE = 0.05


def worst_fifth(mse: pd.Series) -> float:
    return float(mse.nlargest(max(1, round(mse.count() / 5))).mean())


def one_response(table: pd.DataFrame, response: str | None) -> pd.DataFrame:
    """The rows of a comparison that belong to `response`, which may be left out if there is only one."""
    if not isinstance(table, pd.DataFrame) or not {"response", "perturbation", "method", "gamma", "mse"} <= set(table):
        raise TypeError("Expected the table that `tl.cross_validate` or `tl.compare` returns.")
    names = table["response"].unique()
    if response not in names and (response is not None or len(names) > 1):
        raise KeyError(f"Choose one with `response=`: {listing(names)}.")
    return table if response is None else table[table["response"] == response]


def mse_by_method(rows: pd.DataFrame, gamma: float | None = None) -> pd.DataFrame:
    """Perturbations × methods, as fitted or at one of the comparison's `gammas`."""
    chosen = rows["gamma"].isna() if gamma is None else rows["gamma"] == gamma
    return rows[chosen].pivot(index="perturbation", columns="method", values="mse")


def summary(table: pd.DataFrame, *, response: str | None = None, level: float = 0.95) -> pd.DataFrame:
    """Summarise a comparison over its perturbations.

    Parameters
    ----------
    table
        From :func:`sc_cirrl.tl.cross_validate` or :func:`sc_cirrl.tl.compare`.
    response
        The response to summarise, if there are several.
    level
        The confidence of the interval.

    Returns
    -------
    A row per method, the best first and the noise floor last:

    `mean_mse`, `worst_fifth_mse`
        Over all perturbations, and over the worst fifth of them.
    `difference`, `difference_low`, `difference_high`
        The method's MSE less ours, with a paired t-interval over perturbations.
    `verdict`
        `"worse than cirrl"` or `"better than cirrl"` where the interval excludes zero. Otherwise `"as good as cirrl"`,
        or `"not clearly worse"` if the mean is over 5% higher.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=1500, n_genes=60, n_perturbations=8)
    >>> table = sc_cirrl.tl.cross_validate(adata, env_key="target", response="score", n_folds=2)
    >>> sc_cirrl.get.summary(table).loc["control_mean", "verdict"]
    'worse than cirrl'
    """
    check_level(level)
    mse = mse_by_method(one_response(table, response))
    gaps = mse.sub(mse[OURS], axis=0)
    margin = stdtrit(gaps.count() - 1, (1 + level) / 2) * gaps.sem()
    result = pd.DataFrame(
        {"mean_mse": mse.mean(), "worst_fifth_mse": mse.apply(worst_fifth), "difference": gaps.mean()}
    )
    result["difference_low"], result["difference_high"] = result["difference"] - margin, result["difference"] + margin
    matters = result["difference"].abs() > NEGLIGIBLE_GAIN * mse[OURS].mean()
    verdicts = {
        "": result.index.isin([OURS, NOISE_FLOOR]),
        "worse than cirrl": matters & (result["difference_low"] > 0),
        "better than cirrl": matters & (result["difference_high"] < 0),
        "as good as cirrl": result["difference"] <= _CLOSE * mse[OURS].mean(),
    }
    result["verdict"] = np.select(list(verdicts.values()), list(verdicts), "not clearly worse")
    return result.iloc[np.lexsort((result["mean_mse"], result.index == NOISE_FLOOR))]


def _sentence(response: str, result: pd.DataFrame, n_perturbations: int) -> str:
    mse = result.loc[OURS, "mean_mse"]
    start = f"{response}: cirrl's mean MSE is {mse:.4g} over {n_perturbations:,} unseen perturbations."
    verdicts = result["verdict"].drop([OURS, OURS_POOLED, NOISE_FLOOR], errors="ignore")
    if verdicts.empty:
        return start
    if verdicts[verdicts.index.isin(_MEANS)].isin(["as good as cirrl", "better than cirrl"]).any():
        start += " The mean is not beaten: predicting a constant does as well."
    findings = [
        f"{verdict.capitalize()}: {', '.join(names)}."
        for verdict in ("better than cirrl", "as good as cirrl", "not clearly worse")
        if len(names := verdicts.index[verdicts == verdict])
    ]
    return " ".join([start, *(findings or ["It beats every baseline."])])


def verdict(table: pd.DataFrame) -> str:
    """Say in plain words whether a baseline is as good as the model.

    Parameters
    ----------
    table
        From :func:`sc_cirrl.tl.cross_validate` or :func:`sc_cirrl.tl.compare`.

    Returns
    -------
    A line for each response.

    Examples
    --------
    >>> import numpy as np, sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=1500, n_genes=60, n_perturbations=8)
    >>> adata.obs["noise"] = np.random.default_rng(0).normal(size=adata.n_obs)
    >>> table = sc_cirrl.tl.cross_validate(adata, env_key="target", response="noise", n_folds=2)
    >>> "The mean is not beaten" in sc_cirrl.get.verdict(table)
    True
    """
    return "\n".join(
        _sentence(str(response), summary(rows), rows["perturbation"].nunique())
        for response, rows in table.groupby("response", sort=False)
    )
