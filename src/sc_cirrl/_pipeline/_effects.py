"""From a result to each perturbation's effect on each response."""

import numpy as np
import pandas as pd

from sc_cirrl._comparison import adjusted, compare
from sc_cirrl._data import Preprocessor
from sc_cirrl._effects._stage import EffectsModel
from sc_cirrl._head import Head
from sc_cirrl._latents import Representation
from sc_cirrl._pipeline._comparing import Compared
from sc_cirrl._store import Genes, Result
from sc_cirrl._utils._cells import Cells, Folds


def summary_axes(cells: Cells, representation: Representation, genes: Genes) -> np.ndarray:
    """(genes, read-outs), in float32."""
    decoder = representation.decoder
    return decoder.precision_times(decoder.loadings.T).T.astype(np.float32)


def learn_effects(
    training: Compared,
    axes: np.ndarray,
    heads: list[Head],
    preprocessor: Preprocessor,
    representation: Representation,
    folds: Folds,
) -> EffectsModel:
    """`training` compares the training cells alone."""
    return EffectsModel(axes)


def effects_table(result: Result, compared: Compared, responses: list[int], level: float) -> pd.DataFrame:
    """The measured difference where there is one, and else that of the averaged predictions."""
    from scipy.special import ndtri

    model, tables = result.model, []
    is_own = compared.hits_own(model.preprocessor.targets_response(compared.labels.target_names))
    for group, design in compared.designs.items():
        observed, blind = compare(design, compared.observed), compare(design, compared.blind(model.heads))
        for r in responses:
            is_measured = (observed.n_cells[:, r] > 0) & (observed.n_controls[r] > 0)
            effect, variance, pvalue = (
                np.where(is_measured, getattr(observed, name)[:, r], getattr(blind, name)[:, r])
                for name in ("shift", "variance", "pvalue")
            )
            margin = ndtri((1 + level) / 2) * np.sqrt(variance)
            columns = {
                "response": model.responses[r],
                **({} if group is None else {"group": group}),
                "perturbation": compared.perturbations,
                "n_cells": blind.n_cells[:, r],
                "n_measured": observed.n_cells[:, r],
                "effect": effect,
                "effect_low": effect - margin,
                "effect_high": effect + margin,
                "pvalue": pvalue,
                "padj": adjusted(pvalue),
                "predicted": blind.shift[:, r],
                "observed": np.where(is_measured, observed.shift[:, r], np.nan),
                "explained": np.where(is_measured, blind.shift[:, r], np.nan),
                "unexplained": np.where(is_measured, effect - blind.shift[:, r], np.nan),
                "targets_response": is_own[:, r],
            }
            tables.append(pd.DataFrame(columns).sort_values("pvalue"))
    return pd.concat(tables, ignore_index=True)


def blind_effects(result: Result) -> pd.DataFrame:
    """Perturbations × responses: the effects from no measured cell."""
    compared = Compared.of(result, result.model.preprocessor.min_cells, by="label")
    table = effects_table(result, compared, result.model.positions(None), 0.9)
    return table.pivot(index="perturbation", columns="response", values="predicted")
