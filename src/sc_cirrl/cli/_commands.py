"""The commands that read a user's screen: each is a few calls to the public functions."""

from pathlib import Path
from typing import Any

import pandas as pd

from sc_cirrl import get, pp, tl
from sc_cirrl._utils._messages import logger
from sc_cirrl.cli._arguments import GuideCalls, Locations, Names, Run, Settings
from sc_cirrl.cli._findings import Findings
from sc_cirrl.cli._open import opened
from sc_cirrl.cli._session import CELL_FILES, COMPARISON_FILES, FIT_FILES, session

KEY = "cirrl"
_FIT_FOLDS = 3
#: Baselines are trained for one response at a time, so for more than this many they would dwarf the fit.
_FEW_RESPONSES = 5


def _locate(data: Any, locations: Locations | None, calls: GuideCalls | None) -> dict[str, Any]:
    """The arguments that say where things are, after labelling the cells from their guide calls if asked to."""
    arguments = (locations or Locations()).arguments()
    if calls is None:
        return arguments
    if "env_key" in arguments or "target_key" in arguments:
        raise ValueError("Labels come from --env-key and --target-key, or from guide calls; not from both.")
    control = arguments.pop("control", None)  # it names guides or targets; their cells get a usual spelling
    pp.label_cells(data, guides=calls.guides, layer=calls.guide_layer, target_key=calls.guide_targets, control=control)
    return arguments | {"env_key": "perturbation"}


def _fit_arguments(data: Any, settings: Settings, locations: Locations | None, calls: GuideCalls | None) -> dict:
    if calls and settings.sep not in (None, "+"):
        raise ValueError("Labels from guide calls are joined by '+'. Leave out --sep.")
    arguments = settings.arguments() | _locate(data, locations, calls) | ({"sep": "+"} if calls else {})
    if "env_key" not in arguments:
        raise ValueError("Name the obs column of perturbations with --env-key, or the guide calls with --guides.")
    return arguments


def _fit_and_compare(data: Any, arguments: dict[str, Any], n_folds: int | None) -> pd.DataFrame | None:
    """Fit, and return the comparison with baselines if there is one. A comparison that fails does not lose the fit."""
    is_compared = "response" in arguments and n_folds != 0
    if is_compared and "holdout" in arguments:
        try:
            return tl.compare(data, **arguments, key_added=KEY)
        except ValueError as reason:
            tl.fit(data, **arguments)  # a fault in the input is raised again here
            logger.warning(f"No comparison with baselines: {reason}")
            return None
    tl.fit(data, **arguments)
    if not is_compared:
        return None
    if n_folds is None and len(get.responses(data, key=KEY)) > _FEW_RESPONSES:
        logger.info("Baselines are slow for this many responses. Pass --n-folds to compare with them.")
        return None
    try:
        return tl.cross_validate(data, **arguments, n_folds=n_folds or _FIT_FOLDS)
    except ValueError as reason:
        logger.warning(f"No comparison with baselines: {reason}")
        return None


def fit(
    screen: Path,
    /,
    *,
    run: Run,
    settings: Settings | None = None,
    locations: Locations | None = None,
    calls: GuideCalls | None = None,
    n_folds: int | None = None,
) -> None:
    """Fit a model, and write it with each perturbation's effects, the predictions and a report.

    Parameters
    ----------
    screen
        An h5ad, zarr or h5mu file. It is only read.
    n_folds
        Folds for the comparison with baselines, which uses the held-out perturbations if there are any. 0 skips it.
        By default 3, or 0 for more than five responses.
    """
    if n_folds is not None and n_folds != 0 and n_folds < 2:
        raise ValueError("--n-folds must be 2 or more, or 0 to skip the comparison.")
    with session(run, FIT_FILES, [screen]) as work, opened(screen) as data:
        arguments = _fit_arguments(data, settings or Settings(), locations, calls)
        comparison = _fit_and_compare(data, arguments | {"client": work.client}, n_folds)
        get.model(data, key=KEY).write_h5ad(work.folder / "model.h5ad")
        work.write(f"Fit to {screen.name}", [Findings.of(data, KEY)], comparison)


def predict(
    screen: Path,
    /,
    *,
    model: Path,
    run: Run,
    key: str | None = None,
    locations: Locations | None = None,
    calls: GuideCalls | None = None,
) -> None:
    """Apply a model to another screen, and write each perturbation's effects, the predictions and a report.

    Parameters
    ----------
    screen
        An h5ad, zarr or h5mu file. It is only read.
    model
        The model.h5ad that fit wrote, or any fitted file.
    key
        The model to apply, if the file has several. By default, all.
    """
    with session(run, CELL_FILES, [screen, model]) as work, opened(screen) as data, opened(model) as fitted:
        reference = get.model(fitted, key=key)
        tl.predict(data, reference, **_locate(data, locations, calls), client=work.client)
        work.write(f"Predictions for {screen.name}", [Findings.of(data, name) for name in reference.uns])


def cross_validate(
    screen: Path,
    /,
    *,
    settings: Settings | None = None,
    run: Run,
    locations: Locations | None = None,
    calls: GuideCalls | None = None,
    n_folds: int = 5,
    baselines: Names = None,
) -> None:
    """Score the model against baselines on folds of whole perturbations, and write tables and a report.

    Parameters
    ----------
    screen
        An h5ad, zarr or h5mu file. It is only read.
    n_folds
        The number of folds.
    baselines
        Further methods: erm, irm, linear_drig or anchor.
    """
    if not (settings and settings.response):
        raise ValueError("Name what to score with --response.")
    with session(run, COMPARISON_FILES, [screen]) as work, opened(screen) as data:
        arguments = _fit_arguments(data, settings, locations, calls)
        comparison = tl.cross_validate(data, **arguments, n_folds=n_folds, baselines=baselines, client=work.client)
        work.write(f"Cross-validation on {screen.name}", [], comparison)
    print(get.verdict(comparison))
