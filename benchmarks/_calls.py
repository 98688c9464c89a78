"""The seconds of every public function that reads a fit, and of the commands."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from _common import clocked, timed

import sc_cirrl
from sc_cirrl import get, pl, tl

#: These read a comparison with baselines, which `speed.py` makes.
OF_COMPARISONS = ("summary", "verdict", "compare")


def draw(plot: Callable[..., Any], data: object, **arguments: str) -> None:
    import matplotlib.pyplot as plt

    plot(data, **arguments, return_fig=True).canvas.draw()
    plt.close("all")


def after_a_fit(adata: ad.AnnData, new: ad.AnnData) -> pd.Series:
    """`new` is another copy of the fitted cells. Functions that need one response get the first."""
    results, seconds = {}, {}
    calls: dict[str, Callable[..., object]] = {
        "predict": partial(tl.predict, new),
        "adapt": partial(tl.adapt, new, env_key="target", labelled=np.arange(new.n_obs) % 50 == 0),
        "set_gamma": partial(tl.set_gamma, gamma="auto"),
    }
    for name in sorted(set(tl.__all__) - {"fit", "compare", "cross_validate"}):
        results[name], seconds[f"tl.{name}"] = clocked(calls.get(name, getattr(tl, name)), adata)
    one = {"response": get.predictions(adata).columns[0]}
    for name in sorted(set(get.__all__).difference(OF_COMPARISONS)):
        arguments = one if name == "risk_bound" else {}
        seconds[f"get.{name}"] = timed(getattr(get, name), results.get(name, adata), **arguments)
    for name in sorted(set(pl.__all__).difference(OF_COMPARISONS)):
        plot, data = getattr(pl, name), results[name] if name in ("effects", "fold_changes") else adata
        arguments = one if data is adata and "response" in signature(plot).parameters else {}
        seconds[f"pl.{name}"] = timed(draw, plot, data, **arguments)
    return pd.Series(seconds)


def command(*arguments: object) -> float:
    """`sc-cirrl`, from the source that this process imported, and compiled as an installed package is."""
    environment = os.environ | {"PYTHONPATH": str(Path(sc_cirrl.__file__).parents[1]), "PYTHONDONTWRITEBYTECODE": ""}
    program = [sys.executable, "-c", "import sys; from sc_cirrl.cli import main; sys.exit(main())"]
    return timed(subprocess.run, [*program, *map(str, arguments)], env=environment, check=True, capture_output=True)
