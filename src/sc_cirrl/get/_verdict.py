import pandas as pd

from sc_cirrl._baselines import MEANS
from sc_cirrl._pipeline._scoring import NOISE_FLOOR, OURS, OURS_POOLED
from sc_cirrl._utils._messages import listing
from sc_cirrl.get._summary import CLOSE, check_comparison, errors_by_method, summary

_NOT_BEATEN = ("better than cirrl", "not clearly better", "as good as cirrl")
_UNSURE = "not clearly worse"
_WORDS = {verdict: verdict.capitalize() for verdict in (*_NOT_BEATEN, "failed")} | {_UNSURE: "Worse, perhaps by chance"}
_MAX_LINES = 5


def _finding(subject: str, verdicts: pd.Series, errors: pd.Series) -> str:
    """Our error, and how it stands beside the baselines'. Those that are clearly worse go unnamed."""
    verdicts = verdicts.drop([OURS, OURS_POOLED, NOISE_FLOOR], errors="ignore")
    names = {
        name: f"{name} ({ratio:.2g} times the error)" if abs(ratio - 1) > CLOSE else name
        for name, ratio in (errors / errors[OURS]).items()
    }
    named = {verdict: ", ".join(str(names[name]) for name in own.index) for verdict, own in verdicts.groupby(verdicts)}
    finding = f"{subject}, cirrl's mean squared error is {errors[OURS]:.3g}"
    if named and named.keys() <= {"worse than cirrl", _UNSURE}:
        finding += ", lower than every baseline's."
        if _UNSURE in named:
            finding += f" Its lead over {named[_UNSURE]} varies too much between perturbations to be sure of."
        return finding
    return " ".join([f"{finding}.", *(f"{words}: {named[kind]}." for kind, words in _WORDS.items() if kind in named)])


def _beats_mean(result: pd.DataFrame) -> bool:
    return not result["verdict"][result.index.isin(MEANS)].isin(_NOT_BEATEN).any()


def _line(response: str, rows: pd.DataFrame) -> str:
    result, n_targets = summary(rows), len(errors_by_method(rows))
    parts = [
        f"{response}, over {n_targets:,} unseen perturbation{'s' * (n_targets != 1)}.",
        "" if _beats_mean(result) else "The mean is not beaten: predicting a constant does as well.",
        _finding("For single cells", result["verdict"], result["mean_mse"]),
    ]
    if "effect_mse" in result:
        parts.append(_finding("For whole perturbations' effects", result["effect_verdict"], result["effect_mse"]))
    return " ".join(filter(None, parts))


def _line_for_many(table: pd.DataFrame) -> str:
    results = summary(table)
    failed = [name for name, rows in results.groupby("response", sort=False) if not _beats_mean(rows.loc[name])]
    parts = [f"{table['response'].nunique():,} responses."] + [
        f"The mean is not beaten for {listing(failed, 5)}."
    ] * bool(failed)
    for column, subject in (("mean_mse", "cells"), ("effect_mse", "effects")):
        errors = results[column].unstack().drop(columns=[OURS_POOLED, NOISE_FLOOR], errors="ignore")
        ratios = errors.drop(columns=OURS).rdiv(errors[OURS], axis=0)
        if (medians := ratios.median().dropna()).size:
            best = medians.idxmax()
            parts.append(
                f"On {subject}, cirrl's median error is {medians[best]:.2f} times that of the best baseline, {best}, "
                f"and is lower for {(ratios[best] < 1).sum():,} responses."
            )
    return " ".join(parts)


def verdict(table: pd.DataFrame) -> str:
    """Say in plain words whether a baseline is as good as the model.

    Parameters
    ----------
    table
        From :func:`sc_cirrl.tl.cross_validate` or :func:`sc_cirrl.tl.compare`.

    Returns
    -------
    A line for each response, on cells and on effects. Beyond five responses, one line for them all.

    Examples
    --------
    >>> import numpy as np, sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=1500, n_genes=60, n_perturbations=8)
    >>> adata.obs["noise"] = np.random.default_rng(0).normal(size=adata.n_obs)
    >>> table = sc_cirrl.tl.cross_validate(adata, env_key="target", response="noise", n_folds=2)
    >>> "The mean is not beaten" in sc_cirrl.get.verdict(table)
    True
    """
    check_comparison(table)
    if table["response"].nunique() > _MAX_LINES:
        return _line_for_many(table)
    return "\n".join(_line(str(response), rows) for response, rows in table.groupby("response", sort=False))
