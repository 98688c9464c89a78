import numpy as np
from helpers import assert_refused, assert_same_predictions, fit, predicted

import sc_cirrl


def test_batch_shifts_change_only_the_offset(logged):
    plain = fit(logged.copy(), batch_key="batch", objective="paper", n_latent=2)
    second = (logged.obs["batch"] == "batch2").to_numpy()
    logged.X[second] += np.linspace(-3, 3, logged.n_vars, dtype=np.float32)
    logged.obs["fitness"] += 5 * second
    fit(logged, batch_key="batch", objective="paper", n_latent=2)
    np.testing.assert_allclose(logged.obs["cirrl_pred"], plain.obs["cirrl_pred"] + 5 * second, atol=5e-3)


def test_known_batches_need_no_controls(logged):
    fit(logged, batch_key="batch")
    new = logged[(logged.obs["target"] == "gene0") & (logged.obs["batch"] == "batch2")].copy()
    del new.obs["target"]
    assert_same_predictions(predicted(new, logged), new)


def test_a_new_batch_is_centred_on_its_controls_but_never_on_their_response(logged):
    fit(logged, batch_key="batch")
    new = logged[logged.obs["batch"] == "batch2"].copy()
    expected = new.obs["cirrl_pred"] - logged.uns["cirrl"]["batches"]["y_offset"][1]
    new.obs["batch"], new.obs["fitness"], new.X = "later", 100.0, new.X + 2
    assert_same_predictions(predicted(new, logged), expected)
    assert_refused(new[new.obs["target"] != "non-targeting"].copy(), "'later'", sc_cirrl.tl.predict, reference=logged)


def test_faulty_batches_are_named(logged):
    logged.obs["lane"] = np.where(logged.obs["target"] == "gene0", "bare", "full")
    assert_refused(logged, "fewer than 10: 'bare'", batch_key="lane")
    logged.obs.loc["cell0", "batch"] = np.nan
    assert_refused(logged, "1 cells have no batch", batch_key="batch")
