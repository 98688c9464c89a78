import inspect
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import MISSING, fields

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_refused, assert_same_model, assert_same_predictions, fit, predicted
from threadpoolctl import threadpool_info

import sc_cirrl
from sc_cirrl import get, pl, tl
from sc_cirrl._data import Selection, _screening
from sc_cirrl._pipeline._options import Options
from sc_cirrl._utils._networks import Training


def test_the_slots_agree(fitted):
    model = fitted.uns["cirrl"]
    by_score = fitted.obsm["cirrl_score"][:, 0] * model["score_coef"]
    assert_same_predictions(fitted.obsm["X_cirrl"] @ model["coef"] + by_score + model["intercept"], fitted)
    errors = get.errors(fitted)
    assert errors.loc[["gene1", "gene2"], "mse"].mean() < 0.7 * fitted.obs["fitness"].var()


@pytest.mark.parametrize("objective", ["auto", "paper"])
def test_held_out_cells_influence_nothing(counts, objective, monkeypatch):
    monkeypatch.setattr(_screening, "SMALL_PANEL", 20)
    arguments = {"response": "gene20", "objective": objective, "batch_key": "batch", "max_cells": 900}
    is_held = counts.obs["target"].isin(["gene1", "gene2"]).to_numpy()
    changed = counts.copy()
    changed.X = changed.X.toarray()
    changed.X[is_held] = np.random.default_rng(0).gamma(1, 100, (is_held.sum(), 60))
    without = fit(counts[~is_held].copy(), **arguments)
    for adata in (counts, changed):
        assert_same_model(fit(adata, holdout=["gene1", "gene2"], **arguments), without)
        assert get.risk_bound(get.model(adata), level=0.5) == pytest.approx(
            get.risk_bound(without, level=0.5), rel=1e-5
        )


def test_a_seed_gives_the_same_model_in_another_process_with_other_threads(counts, tmp_path, monkeypatch):
    counts.write_h5ad(path := tmp_path / "a.h5ad")
    monkeypatch.setenv("OMP_NUM_THREADS", "2" if torch.get_num_threads() == 1 else "1")
    script = (
        f"import anndata, sc_cirrl; a = anndata.read_h5ad({str(path)!r});"
        f"sc_cirrl.tl.fit(a, env_key='target', response='fitness', n_steps=25); a.write_h5ad({str(path)!r})"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert_same_model(fit(counts), ad.read_h5ad(path))
    assert not np.allclose(fit(counts.copy(), rng=1).obs["cirrl_pred"], counts.obs["cirrl_pred"])


@pytest.mark.parametrize("objective", ["auto", "paper"])
def test_global_state_is_left_alone(fitted, objective):
    def state():
        numpy_state = np.random.get_state()[1].tolist()  # noqa: NPY002
        blas = [pool["num_threads"] for pool in threadpool_info()]
        return random.getstate(), numpy_state, torch.get_rng_state().tolist(), torch.get_num_threads(), blas

    before = state()
    with torch.no_grad():
        fit(fitted, objective=objective)
    assert state() == before


def test_any_chunking_predicts_alike(fitted):
    pieces = [predicted(fitted[rows].copy(), fitted) for rows in (slice(1), slice(1, 8), slice(8, None))]
    assert_same_predictions(np.concatenate(pieces), fitted)


def test_gamma_never_moves_the_latents(counts):
    at_zero, other = fit(counts.copy(), gamma=0), fit(counts, gamma=2)
    np.testing.assert_array_equal(at_zero.obsm["X_cirrl"], other.obsm["X_cirrl"])
    assert not np.allclose(at_zero.obs["cirrl_pred"], other.obs["cirrl_pred"])
    tl.set_gamma(model := get.model(other), 0)
    tl.set_gamma(other, 0)
    assert_same_predictions(other, at_zero)
    assert_same_predictions(predicted(counts, model), at_zero)
    assert other.uns["cirrl"]["worst_case_risk"] == at_zero.uns["cirrl"]["worst_case_risk"]


def test_too_large_a_gamma_is_refused(logged):
    logged.X[(logged.obs["target"] == "non-targeting").to_numpy()] *= 2
    arguments = {"objective": "paper", "n_latent": 3}
    assert_refused(logged, "largest stable value", gamma=100, **arguments)
    limit = fit(logged, **arguments).uns["cirrl"]["max_gamma"]
    assert_refused(logged, f"{limit:g}", tl.set_gamma, gamma=100)
    assert get.gamma_path(logged)["gamma"].max() <= limit


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gamma", -1),
        ("gamma", np.nan),
        ("gamma", "big"),
        ("n_latent", 0),
        ("n_latent", 2.5),
        ("objective", "best"),
        ("width", 0),
        ("transform", "log"),
        ("device", "abacus"),
        ("max_cells", 5),
        ("env_weights", "odd"),
        ("batch_norm", True),
        ("skip", False),
        ("modality", "rna"),
    ],
)
def test_bad_settings_are_named(counts, name, value):
    assert_refused(counts, name, **{name: value})


def test_comparisons_have_the_defaults_of_fit():
    defaults = {name: parameter.default for name, parameter in inspect.signature(tl.fit).parameters.items()}
    for field in (*fields(Options), *fields(Selection), *fields(Training)):
        assert field.default is MISSING or field.default == defaults[field.name]


def test_without_a_response_cells_are_embedded(counts, fitted):
    tl.fit(counts, env_key="target", holdout=["gene1", "gene2"])
    np.testing.assert_array_equal(counts.obsm["X_cirrl"], fitted.obsm["X_cirrl"])
    new = tl.predict(ad.AnnData(counts.X[:50], var=counts.var), get.model(counts), copy=True)
    np.testing.assert_allclose(new.obsm["X_cirrl"], counts.obsm["X_cirrl"][:50], atol=1e-4)
    assert "cirrl_pred" not in counts.obs
    assert_refused(counts, "without a response", get.errors)
    assert_refused(counts, "'gamma' would have no effect", tl.fit, env_key="target", gamma=2)


def test_torchs_modes_and_defaults_do_not_matter(counts):
    expected = fit(counts.copy(), objective="paper", n_latent=2)
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    try:
        with torch.inference_mode():
            fit(counts, objective="paper", n_latent=2)
        assert (torch.get_default_dtype(), torch.get_default_device().type) == (torch.float64, "meta")
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)
    assert_same_model(counts, expected)


def test_a_torch_device_is_stored_as_text(counts, tmp_path):
    fit(counts, device=torch.device("cpu")).write_h5ad(tmp_path / "a.h5ad")
    assert ad.read_h5ad(tmp_path / "a.h5ad").uns["cirrl"]["params"]["device"] == "cpu"


def test_threads_lose_no_model(counts):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: fit(counts, key_added=key), "abcd"))
    for key in "abcd":
        np.testing.assert_allclose(get.predictions(counts, key=key), get.predictions(counts, key="a"), atol=1e-4)


def test_a_diverging_fit_stops(counts):
    assert_refused(counts, "loss is not finite", learning_rate=1e30)


def test_an_interrupted_fit_changes_nothing(fitted, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = fitted.copy()
    monkeypatch.setattr("sc_cirrl._pipeline._fitting.log_performance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(fitted, response="score")
    assert_same_model(fitted, before)
    pd.testing.assert_frame_equal(fitted.obs, before.obs)


def test_a_second_fit_replaces_the_first(fitted, counts):
    for adata in (fitted, counts):
        fit(adata, response="score", objective="paper", n_latent=2)
    assert_same_model(fitted, counts)
    pd.testing.assert_frame_equal(fitted.obs, counts.obs, check_like=True)
    assert set(fitted.obsm) == set(counts.obsm)


def test_keys_and_copies(counts):
    copy = tl.fit(counts, env_key="target", response="fitness", n_steps=5, key_added="mine", copy=True)
    assert {"mine"} == set(copy.uns) - set(counts.uns)
    assert "X_mine" in copy.obsm
    counts.uns["notes"] = "precious"
    assert_refused(counts, "not a model", key_added="notes")


def test_a_sample_trains_the_encoder_and_all_cells_the_head(counts):
    sizes = fit(counts, max_cells=300).uns["cirrl"]["heads"]["n_cells"]
    assert sizes.sum() == 1500


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("recipe", ["autoencoder", "paper", "recovered"])
@pytest.mark.filterwarnings("ignore:.*[Zz]arr.*")
def test_round_trips(counts, recipe, suffix, tmp_path):
    if recipe == "recovered":
        adata = fit(sc_cirrl.sim.scm(n_cells=400), env_key="env", response="y", holdout="test")
    else:
        adata = fit(counts, objective="paper" if recipe == "paper" else "auto", batch_key="batch", holdout="gene1")
    assert adata.uns["cirrl"]["recipe"] == recipe

    def round_trip(data, name):
        getattr(data, f"write_{suffix}")(tmp_path / f"{name}.{suffix}")
        return getattr(ad, f"read_{suffix}")(tmp_path / f"{name}.{suffix}")

    again, model = round_trip(round_trip(adata, "a"), "b"), round_trip(get.model(adata), "model")
    assert_same_predictions(round_trip(tl.predict(adata, model, copy=True), "new"), adata)
    for table in (get.errors, get.intervals, get.shifts, get.gene_effects, get.gamma_path, tl.rank_perturbations):
        pd.testing.assert_frame_equal(table(again), table(adata))
    assert get.risk_bound(model, level=0.5) == get.risk_bound(get.model(adata), level=0.5)
    assert get.risk_bound(again, level=0.5) == get.risk_bound(adata, level=0.5)
    assert pl.elbow(again).get_title() == pl.elbow(adata).get_title()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("objective", ["auto", "paper"])
def test_a_model_fitted_with_cuda_predicts_on_the_cpu(counts, objective):
    on_gpu, on_cpu = (
        fit(counts.copy(), objective=objective, n_steps=None, device=device) for device in ("cuda", "cpu")
    )
    assert_same_predictions(predicted(counts, on_gpu), on_gpu)
    assert get.errors(on_gpu)["mse"].mean() == pytest.approx(get.errors(on_cpu)["mse"].mean(), rel=0.15)


def test_stages_that_run_side_by_side_give_the_same_model(counts, monkeypatch):
    results = []
    for threads in (1, 3):
        monkeypatch.setattr("sc_cirrl._utils._cluster.n_threads", lambda n=threads: n)
        results.append(tl.effects(fit(counts.copy(), holdout="gene1")))
    assert results[0].equals(results[1])


def test_a_response_that_is_on_in_a_few_cells_beats_its_mean():
    adata = sc_cirrl.sim.screen(n_cells=5000, n_genes=100, n_perturbations=20, rng=2)
    adata.obs["reporter"] = 1.0 * (adata.obs["fitness"] > adata.obs["fitness"].quantile(0.965))
    tl.fit(adata, env_key="target", response="reporter")
    assert get.responses(adata).loc["reporter", "gain"] > 0.03
