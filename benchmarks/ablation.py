"""What each part of the default contributes: the held-out MSE without it, over the default's.

python benchmarks/ablation.py
"""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
from _common import SCREENS, Task, in_parallel, ratios, show, tasks

from sc_cirrl import tl
from sc_cirrl._store._slots import model_entry, read_model

SEED = 7
#: Variants that need their own fit: constants to patch, and arguments.
REFITS = {
    "no swapped inputs": ({"_supervised.MAX_SWAP_RATE": 0}, {}),
    "no input penalty": ({"_supervised.INPUT_PENALTY": 0}, {}),
    "no side outputs": ({"_supervised.SHIFT_WEIGHT": 0}, {}),
    'objective="paper"': ({}, {"objective": "paper", "n_latent": 3}),
}


def run(task: Task) -> pd.DataFrame:
    def fit(**arguments: object) -> None:
        tl.fit(task.train, **{"env_key": "env", "response": task.response, "rng": SEED} | arguments)

    def predict() -> np.ndarray:
        return tl.predict(task.test, task.train, copy=True).obs["cirrl_pred"].to_numpy()

    fit()
    predictions, model = {"default": predict()}, read_model(task.train, None)
    with patch.multiple("sc_cirrl._predictor._ensemble", HALF_TRUST_DISTANCE=np.inf, HALF_TRUST_DISAGREEMENT=np.inf):
        predictions["no fallback to the ridge"] = predict()
    edits = {
        "the ridge alone": replace(model, weights=replace(model.weights, shares=np.array([0.0, 1.0]))),
        "no shrinkage of the head": replace(model, head=replace(model.head, shrinkage=0.0)).at_gamma(1),
        "head on cross-fitted latents": replace(model, head=replace(model.head, sums=model.head.cross_fitted)).at_gamma(
            1
        ),
    }
    for name, edited in edits.items():
        task.train.uns["cirrl"] = model_entry(edited)
        predictions[name] = predict()

    predictions["training on the response's own perturbation"] = predictions["default"]
    if (is_own := task.train.obs["env"] == task.response).any():
        task.train.obs["renamed"] = task.train.obs["env"].astype(str).mask(is_own, "another")
        fit(env_key="renamed")
        predictions["training on the response's own perturbation"] = predict()
    for name, (constants, arguments) in REFITS.items():
        with ExitStack() as patches:
            for constant, value in constants.items():
                patches.enter_context(patch(f"sc_cirrl._model.{constant}", value))
            fit(**arguments)
        predictions[name] = predict()
    return task.errors(predictions)


if __name__ == "__main__":
    errors = pd.concat(in_parallel(run, tasks(list(SCREENS), seed=SEED, all_folds=False)))
    means = errors.groupby(["screen", "response"], sort=False).mean()
    table = ratios(means, "default").assign(worst=means.div(means["default"], axis=0).max())
    show("Mean MSE over the default's, one fold for each response", table.drop("default"))
