import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sc_cirrl
from sc_cirrl._utils._cells import Cells, Folds

SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the real screens are not beside this checkout")
QUICK = {"env_key": "target", "response": "fitness", "n_steps": 25}


def fit(adata, **arguments):
    """Fit a simulated screen in place, with little training, and return it."""
    sc_cirrl.tl.fit(adata, **QUICK | arguments)
    return adata


def predicted(new, reference, **arguments):
    return sc_cirrl.tl.predict(new, reference, copy=True, **arguments).obs["cirrl_pred"].to_numpy()


def one_fold_each(n_envs):
    fold = np.arange(n_envs) - 1
    return Folds(fold == np.arange(n_envs - 1)[:, None], fold, fold)


def cells_of(x, y, env):
    """Arrays as the stages take them, with a fold for each perturbation."""
    folds = one_fold_each(env.max() + 1)
    fold = np.where(env > 0, env - 1, np.arange(len(env)) % folds.n_folds)
    return Cells(x, np.empty((len(x), 0), np.float32), y.reshape(len(x), -1), env, fold, folds, 0 * env)


def relabel(adata, mapping, column="target"):
    adata.obs[column] = adata.obs[column].astype(object).map(lambda label: mapping.get(label, label)).astype(object)
    return adata


def assert_same_predictions(first, second):
    first, second = (getattr(a, "obs", {"cirrl_pred": a})["cirrl_pred"] for a in (first, second))
    np.testing.assert_allclose(np.asarray(first), np.asarray(second), atol=1e-4)


def assert_same_model(first, second):
    for stage in ("encoder", "decoder"):
        np.testing.assert_equal(*(adata.uns["cirrl"]["representation"][stage] for adata in (first, second)))
    np.testing.assert_equal(first.uns["cirrl"]["predictor"], second.uns["cirrl"]["predictor"])
    np.testing.assert_allclose(first.uns["cirrl"]["coef"], second.uns["cirrl"]["coef"], atol=1e-5)
    assert first.uns["cirrl"]["gamma"] == second.uns["cirrl"]["gamma"]


def assert_refused(adata, match, call=fit, **arguments):
    """The call fails with this message, and leaves the AnnData as it was."""
    obs, keys, latents = adata.obs.copy(), list(adata.uns), copy.deepcopy(dict(adata.obsm))
    with pytest.raises((ValueError, KeyError), match=match):
        call(adata, **arguments)
    pd.testing.assert_frame_equal(adata.obs, obs)
    assert list(adata.uns) == keys
    assert list(adata.obsm) == list(latents)
