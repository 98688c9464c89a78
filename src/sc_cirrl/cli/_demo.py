"""A first run, on a simulated screen whose true effects are known."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData

from sc_cirrl import get, pl, sim, tl
from sc_cirrl.cli._arguments import Run
from sc_cirrl.cli._commands import KEY
from sc_cirrl.cli._findings import Findings
from sc_cirrl.cli._session import FIT_FILES, session

_TITLE = "Demo on a simulated screen"
_HELD_OUT = [f"gene{i}" for i in range(16, 24)]


def _is_demo(folder: Path) -> bool:
    report = folder / "report.html"
    return report.is_file() and f"<title>{_TITLE}</title>".encode() in report.read_bytes()


def _blind_effects(fitted: AnnData) -> pd.DataFrame:
    """The held-out perturbations' effects, from a copy of their cells that lacks the response."""
    new = fitted[fitted.obs["target"].isin([*_HELD_OUT, "non-targeting"])].copy()
    del new.obs["fitness"]
    tl.predict(new, fitted)
    return tl.effects(new)


def _answer(effects: pd.DataFrame, truth: pd.Series) -> str:
    table = effects.set_index("perturbation").sort_values("effect")[["effect", "effect_low", "effect_high"]]
    table = table.set_axis(["predicted", "90% from", "to"], axis=1).assign(true=truth).rename_axis(None)
    question = f"Effects on fitness of {len(table)} perturbations that were never trained on, from their genes alone:"
    return f"{question}\n\n{table.to_string(float_format='{:.2f}'.format, col_space=9)}\n"


def demo(*, out: Path = Path("demo"), overwrite: bool = False) -> None:
    """Fit a simulated screen, print the effects of unseen perturbations beside the truth, and save a report.

    Parameters
    ----------
    out
        The folder for the results. Those of an earlier demo are replaced.
    overwrite
        Replace other results too.
    """
    run = Run(out=out, overwrite=overwrite or _is_demo(out))
    with session(run, FIT_FILES | {"effects.png", "ood_mse.png"}, [], quiet=True) as work:
        adata = sim.screen(n_perturbations=24)
        comparison = tl.compare(adata, env_key="target", response="fitness", holdout=_HELD_OUT, key_added=KEY)
        effects, findings = _blind_effects(adata), Findings.of(adata, KEY)
        get.model(adata).write_h5ad(work.folder / "model.h5ad")
        figures: dict[str, Any] = {
            "effects.png": pl.effects(effects, show=False, return_fig=True),
            "ood_mse.png": pl.ood_mse(adata, show=False, return_fig=True),
        }
        for name, figure in figures.items():
            figure.savefig(work.folder / name, dpi=130)
        work.write(_TITLE, [replace(findings, tables=findings.tables | {"effects": effects})], comparison)
        print(_answer(effects, adata.uns["true_effects"]["fitness"]))
