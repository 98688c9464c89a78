"""What each part of the default contributes: the held-out MSE without it, over the default's.

python benchmarks/ablation.py [SEED_OF_FOLDS [SCREEN ...]]

Each response is scored on one fold of perturbations, in rotation.
"""

import sys
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
from _common import SCREENS, Task, in_parallel, ratios, show, tasks

from sc_cirrl import tl
from sc_cirrl._store import read_model, to_entry

SEED = 7
#: Variants that need their own fit: a constant of the predictor to patch, and arguments.
REFITS = {
    "no swapped inputs": ({"_networks.MAX_SWAP_RATE": 0}, {}),
    "no input penalty": ({"_networks.INPUT_PENALTY": 0}, {}),
    "no latents among the inputs": ({"_fit.N_LATENT_INPUTS": 0}, {}),
    "no side targets": ({"_fit.SIDE_WEIGHT": 0}, {}),
    'objective="paper", 3 latents': ({}, {"objective": "paper", "n_latent": 3}),
}
#: Variants that change only how the networks and the ridge are blended.
BLENDS = {
    "the ridge alone": {"network_share": 0, "ridge_share": 1},
    "the networks' share not weighed": {"network_share": 1, "ridge_share": 0},
    "no fallback in far cells": {"half_trust_novelty": np.inf},
    "no fallback where the networks disagree": {"half_trust_variance": np.inf},
}


def run(task: Task) -> pd.DataFrame:
    def fit(**arguments: object) -> None:
        tl.fit(task.train, env_key="env", response=task.response, rng=SEED, **arguments)

    def predict() -> np.ndarray:
        return tl.predict(task.test, task.train, copy=True).obs["cirrl_pred"].to_numpy()

    fit()
    predictions, model = {"default": predict()}, read_model(task.train, None)
    edits = {"gamma=1": replace(model, heads=[model.heads[0].at(1)])}
    for name, values in BLENDS.items():
        blend = replace(model.predictor.blend, **{field: np.float32([value]) for field, value in values.items()})
        edits[name] = replace(model, predictor=replace(model.predictor, blend=blend))
    for name, edited in edits.items():
        task.train.uns["cirrl"] = task.train.uns["cirrl"] | to_entry(edited)
        predictions[name] = predict()
    for name, (constants, arguments) in REFITS.items():
        with ExitStack() as patches:
            for constant, value in constants.items():
                patches.enter_context(patch(f"sc_cirrl._predictor.{constant}", value))
            fit(**arguments)
        predictions[name] = predict()
    return task.errors(predictions)


if __name__ == "__main__":
    seed, *names = sys.argv[1:] or [str(SEED)]
    errors = pd.concat(in_parallel(run, tasks(names or list(SCREENS), seed=int(seed), all_folds=False)))
    means = errors.groupby(["screen", "response"], sort=False).mean()
    table = ratios(means, "default").assign(worst=means.div(means["default"], axis=0).max())
    show("Mean MSE over the default's", table.drop("default"))
