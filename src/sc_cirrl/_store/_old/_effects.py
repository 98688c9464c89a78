"""What effects need, from what formats 1 and 2 kept of the training perturbations."""

from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data import Labelling
from sc_cirrl._effects import EffectsModel, Readouts, Trained
from sc_cirrl._head import Regression
from sc_cirrl._latents import Decoder
from sc_cirrl._utils._arrays import group_sums


def _readouts(entry: dict[str, Any], n_genes: int, n_envs: int, n_responses: int) -> tuple[Readouts, dict[str, Any]]:
    """Format 2's programs serve, with its slopes on them and each environment's shift in them. Format 1 has none."""
    if (genes := entry.get("gene_model")) is None:
        readouts = Readouts(np.zeros((n_genes, 0), np.float32), np.zeros(0), np.zeros(0))
        return readouts, {"slopes": np.zeros((0, n_responses)), "origin": np.zeros(0), "shifts": np.zeros((n_envs, 0))}
    programs, training = genes["basis"]["programs"], genes["training"]
    axes = (programs["axes"] / programs["noise_sd"][:, None]).astype(np.float32)
    readouts = Readouts(axes, programs["signal"], np.ones(axes.shape[1]))
    shifts = readouts.denoised(training["scores"], readouts.sampling(training["sampling"]))
    return readouts, {
        "slopes": genes["basis"]["program_slopes"],
        "origin": genes["control_mean"] @ axes,
        "shifts": shifts,
    }


def _residual_variance(sums: np.ndarray) -> float:
    """What the latents and the score leave of the response's variance within environments."""
    totals = sums[:, 0, 1:]
    within = (sums[:, 1:, 1:].sum(axis=0) - totals.T / np.maximum(sums[:, 0, 0], 1) @ totals) / sums[:, 0, 0].sum()
    explained = within[-1, :-1] @ np.linalg.pinv(within[:-1, :-1], hermitian=True) @ within[-1, :-1]
    return max(within[-1, -1] - explained, 1e-8 * within[-1, -1])


def migrated_effects(entry: dict[str, Any], regressions: list[Regression], decoder: Decoder) -> EffectsModel:
    """The old formats kept no predictions of the models that saw a perturbation, so the left-out ones stand in."""
    folds, table = regressions[0].folds, entry["environments"]
    readouts, kept = _readouts(entry, len(decoder.mean), len(folds.target), len(regressions))
    _, first, row = np.unique(folds.target, return_index=True, return_inverse=True)  # the controls come first
    sums = np.stack([group_sums(each.sums[:, 0], row, len(first)) for each in regressions], axis=2)
    n_cells, means = sums[:, 0], sums[:, 1:] / np.maximum(sums[:, :1], 1)
    shifts, fullest = means[1:] - means[0], n_cells.sum(axis=0).argmax()
    env_cells = regressions[fullest].n_cells[:, None]

    labelling = entry["labelling"]
    names = pd.Series(table["label"][table["split"].isin(["control", "train"])].astype(str).to_numpy()[first[1:]])
    labels = Labelling("", [], [], labelling.get("sep")).parse(names)
    trained = Trained(
        target_names=labels.target_names,
        target_pairs=np.column_stack(labels.carries[labels.codes].nonzero()),
        # Guides' targets were not kept. A perturbation that cannot be found among its fold's must not learn from them.
        fold=np.where(labelling.get("target_key") is None, folds.scored_in[first[1:]], -1),
        readouts=(group_sums(kept["shifts"] * env_cells, row, len(first)) / np.maximum(n_cells[:, [fullest]], 1))[1:],
        latents=shifts[:, :-2, fullest],
        left_out_score=shifts[:, -2],
        score=shifts[:, -2],
        effect=shifts[:, -1],
        n_measured=n_cells[1:],
        is_own=np.column_stack([each.is_own[first[1:]] for each in regressions]),
    )
    return EffectsModel(
        readouts=readouts,
        slopes=kept["slopes"],
        origin=kept["origin"],
        n_controls=int(n_cells[0, fullest]),
        cell_variance=np.array([_residual_variance(each.sums) for each in regressions]),
        trained=trained,
        calibration=np.ones(len(regressions)),
    )
