"""What each part of the default contributes: the held-out MSE without it, over the default's.

python benchmarks/ablation.py [SEED_OF_FOLDS [SCREEN ...]]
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
    "no side targets": ({"_examples.SIDE_WEIGHT": 0}, {}),
    "no latents among the inputs": ({"_fit.N_LATENT_INPUTS": 0}, {}),
    'objective="paper", 3 latents': ({}, {"objective": "paper", "n_latent": 3}),
}


def run(task: Task) -> pd.DataFrame:
    def fit(**arguments: object) -> None:
        tl.fit(task.train, env_key="env", response=task.response, rng=SEED, **arguments)

    def predict() -> np.ndarray:
        return tl.predict(task.test, task.train, copy=True).obs["cirrl_pred"].to_numpy()

    fit()
    predictions, model = {"default": predict()}, read_model(task.train, None)
    never, blend = np.array([np.inf]), model.predictor.blend
    blends = {
        "the ridge alone": replace(blend, network_share=np.zeros(1), ridge_share=np.ones(1)),
        "no fallback to the ridge": replace(blend, half_trust_novelty=never, half_trust_variance=never),
    }
    edits = {name: replace(model, predictor=replace(model.predictor, blend=own)) for name, own in blends.items()}
    edits["gamma=1"] = replace(model, regression=model.heads.with_gamma(1, [0]))
    edits["no stage 2"] = replace(model, regression=replace(model.heads, uses_score=np.array([False])))
    for name, edited in edits.items():
        task.train.uns["cirrl"] = to_entry(edited)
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
    errors = pd.concat(in_parallel(run, tasks(names or list(SCREENS), seed=int(seed))))
    means = errors.groupby(["screen", "response"], sort=False).mean()
    table = ratios(means, "default").assign(worst=means.div(means["default"], axis=0).max())
    show("Mean MSE over the default's", table.drop("default"))
