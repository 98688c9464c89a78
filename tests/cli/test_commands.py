import re
import signal
import subprocess
import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import SHARED, needs_shared, predicted, relabel

from sc_cirrl import cli, get, pl, sim, tl
from sc_cirrl._pipeline import _fitting
from sc_cirrl.cli import _commands, _report, _results

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr.*")
FIT = ["--env-key", "target", "--response", "fitness"]


def run(*arguments):
    return cli.main([str(argument) for argument in arguments])


def report(folder):
    return (folder / "report.html").read_text(encoding="utf-8")


def headings(folder):
    return re.findall("<h2>(.*?)</h2>", report(folder))


@pytest.fixture
def screen(counts, tmp_path):
    counts.obs.loc[counts.obs["target"] == "gene4", "fitness"] += 5  # so that its label is among the hits
    relabel(counts, {"gene4": "<b>", "gene1": "$x^^$", "gene2": "=A1"}).write_h5ad(tmp_path / "screen.h5ad")
    return tmp_path / "screen.h5ad"


@pytest.fixture
def trainings(monkeypatch):
    """A list that grows each time a representation is learnt."""
    calls, learn = [], _fitting.learn_representation
    monkeypatch.setattr(_fitting, "learn_representation", lambda *a, **k: calls.append(1) or learn(*a, **k))
    return calls


def test_fit_then_predict_a_screen_without_the_response(screen, counts, tmp_path, trainings):
    before, out = screen.read_bytes(), tmp_path / "out"
    assert run("fit", screen, *FIT, "--holdout", "<b>", "=A1", "--out", out) == 0
    assert screen.read_bytes() == before
    assert len(trainings) == 1
    assert {"<b>", "$x^^$", "'=A1"} < set(pd.read_csv(out / "errors.csv")["perturbation"])
    assert "&lt;b&gt;" in report(out)
    assert "<b>" not in report(out)
    assert "Against baselines" in headings(out)
    assert report(out).count("src=") == report(out).count('src="data:image/png') == 6
    model = ad.read_h5ad(out / "model.h5ad")
    np.testing.assert_allclose(pd.read_csv(out / "predictions.csv")["pred"], predicted(counts, model), atol=1e-5)

    (new := ad.AnnData(counts.X, obs=counts.obs[["target"]], var=counts.var)).write_zarr(tmp_path / "new.zarr")
    assert run("predict", tmp_path / "new.zarr", "--model", out / "model.h5ad", "--out", out, "--overwrite") == 0
    assert (out / "model.h5ad").exists()
    assert not (out / "errors.csv").exists()
    assert headings(out)[0] == "Which perturbations change fitness"
    written, expected = pd.read_csv(out / "effects.csv"), tl.effects(tl.predict(new, model, copy=True))
    np.testing.assert_allclose(written[["effect", "effect_low"]], expected[["effect", "effect_low"]], atol=1e-5)


def test_a_fit_without_a_response_embeds_cells_without_labels(screen, counts, tmp_path):
    counts.obs["kept"] = np.arange(counts.n_obs) % 2 == 0
    counts.write_h5ad(screen)
    fit = tmp_path / "fit"
    assert run("fit", screen, "--env-key", "target", "--mask-obs", "kept", "--out", fit) == 0
    assert headings(fit)[:2] == ["Which genes each perturbation changes", "Through which programs"]
    assert report(fit).count("<img") == 3
    assert len(pd.read_csv(fit / "perturbations.csv")) == 13
    ad.AnnData(counts.X, var=counts.var).write_h5ad(bare := tmp_path / "bare.h5ad")
    assert run("predict", bare, "--model", fit / "model.h5ad", "--out", tmp_path / "new") == 0
    tl.fit(counts, env_key="target", mask_obs="kept")
    latents = ad.read_h5ad(tmp_path / "new" / "cells.h5ad").obsm["X_cirrl"]
    np.testing.assert_allclose(latents, counts.obsm["X_cirrl"], atol=1e-3)


def test_a_fit_without_a_response_writes_what_the_functions_give(counts, tmp_path):
    counts.obs["culture"] = np.where(np.arange(counts.n_obs) % 2, "ifn", "plain")
    counts.obs["well"] = (np.arange(counts.n_obs) % 3).astype(str)
    counts.write_h5ad(path := tmp_path / "a.h5ad")
    labels = ["--env-key", "guide", "--target-key", "target", "--batch-key", "batch", "culture"]
    design, out = ["--by", "target", "--groupby", "culture", "--replicate-key", "well"], tmp_path / "out"
    assert run("fit", path, *labels, *design, "--out", out) == 0
    tl.fit(counts, env_key="guide", target_key="target", batch_key=["batch", "culture"])
    changes = tl.fold_changes(counts, by="target", groupby="culture", replicate_key="well")
    tl.escapes(counts, by="target", groupby="culture")
    np.testing.assert_allclose(ad.read_h5ad(out / "fold_changes.h5ad").X, changes.X, atol=1e-3)
    table, hits = pd.read_csv(out / "fold_changes.csv"), pd.read_csv(out / "hits.csv")
    assert len(table) == 12 * 2 * 60
    assert len(hits) == (table["padj"] < 0.05).sum() > 0
    np.testing.assert_allclose(pd.read_csv(out / "programs.csv", index_col=0), get.programs(counts), atol=1e-3)
    np.testing.assert_allclose(pd.read_csv(out / "escapes.csv")["escape"], counts.obs["cirrl_escape"], atol=1e-3)
    assert "could not" not in report(out)


def test_effects_are_given_in_each_context(screen, tmp_path):
    assert run("fit", screen, *FIT, "--groupby", "batch", "--n-folds", 0, "--out", tmp_path) == 0
    assert pd.read_csv(tmp_path / "effects.csv").groupby("group").size().tolist() == [12, 12]
    assert "could not" not in report(tmp_path)
    assert "group" in pd.read_csv(tmp_path / "ranking.csv")


@pytest.mark.parametrize(("module", "name"), [(pl, "perturbations"), (_report, "_parts_of"), (get, "gene_effects")])
def test_a_plot_report_or_table_that_fails_costs_nothing_else(screen, tmp_path, monkeypatch, module, name, caplog):
    def fail(*_, **__):
        raise MemoryError("no room")

    monkeypatch.setattr(module, name, fail)
    assert run("fit", screen, *FIT, "--n-folds", 0, "--out", tmp_path) == 0
    assert {"model.h5ad", "effects.csv", "cells.h5ad"} < {path.name for path in tmp_path.iterdir()}
    assert "no room" in caplog.text


def test_the_results_are_in_place_before_any_plot_is_drawn(screen, tmp_path, monkeypatch):
    """So a process that is killed for a plot's memory leaves them behind."""
    monkeypatch.setattr(pl, "effects", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    assert run("fit", screen, *FIT, "--n-folds", 0, "--out", tmp_path) == 130
    assert (tmp_path / "model.h5ad").exists()
    assert headings(tmp_path)[0] == "Which perturbations change fitness"


def test_a_comparison_is_not_left_beside_another_responses_effects(screen, tmp_path):
    for name in ("effects.csv", "model.h5ad", "summary.csv"):
        (tmp_path / name).write_text("of fitness")
    options = ["--env-key", "target", "--response", "score", "--n-folds", 2, "--out", tmp_path, "--overwrite"]
    assert run("cross-validate", screen, *options) == 0
    assert {path.name for path in tmp_path.glob("before-*/*")} == {"effects.csv", "model.h5ad"}
    assert not (tmp_path / "effects.csv").exists()


def test_a_panel_has_a_short_report(tmp_path, monkeypatch):
    monkeypatch.setattr(_results, "_MAX_CSV_ROWS", 10_000)
    adata = sim.screen(n_cells=1000, n_genes=40, n_perturbations=8, n_proteins=40)
    adata.write_h5ad(path := tmp_path / "a.h5ad")
    out = tmp_path / "out"
    assert run("fit", path, "--env-key", "target", "--response", "protein", "--out", out) == 0
    assert len(pd.read_csv(out / "effects.csv")) == 8 * 40
    assert report(out).count("<img") == 2
    assert report(out).count("<tr") <= 62
    assert not (out / "predictions.csv").exists()
    cells = ad.read_h5ad(out / "cells.h5ad")
    expected = get.predictions(tl.predict(adata, ad.read_h5ad(out / "model.h5ad"), copy=True))
    np.testing.assert_allclose(cells.to_df()[expected.columns], expected, atol=1e-4)
    np.testing.assert_allclose(cells.layers["observed"], adata.obsm["protein"], atol=1e-5)


def test_a_file_of_format_1_with_a_model_for_each_response(tmp_path):
    path = Path(__file__).parents[1] / "store" / "format_1" / "responses.h5ad"
    assert run("predict", path, "--model", path, "--out", tmp_path) == 0
    old, written = ad.read_h5ad(path), pd.read_csv(tmp_path / "predictions.csv")
    assert written["model"].nunique() == 2
    for key, rows in written.groupby("model"):
        np.testing.assert_allclose(rows["pred"], old.obs[f"{key}_pred"], atol=1e-4)


def test_cross_validate_from_guide_calls_and_a_layer_of_an_h5mu_file(counts, mudata, tmp_path, capsys):
    rna = ad.AnnData(np.zeros(counts.shape), obs=counts.obs[[]], var=counts.var[[]], layers={"counts": counts.X})
    calls = ad.AnnData(pd.get_dummies(counts.obs["guide"].astype(str), dtype="float32"))
    calls.var["gene"] = [name.rpartition("_")[0] for name in calls.var_names]
    adt = ad.AnnData(counts.obs[["score"]].set_axis(["CD86"], axis=1))
    mudata.MuData({"rna": rna, "adt": adt, "gdo": calls}).write(tmp_path / "a.h5mu")
    options = ["--guides", "gdo", "--guide-targets", "gene", "--response", "adt:CD86", "--layer", "counts"]
    assert run("cross-validate", tmp_path / "a.h5mu", *options, "--n-folds", 2, "--out", tmp_path / "out") == 0
    assert "over 12 unseen perturbations" in capsys.readouterr().out
    summary = pd.read_csv(tmp_path / "out" / "summary.csv", index_col="method")
    assert summary.loc["control_mean", "verdict"] == "worse than cirrl"


@needs_shared
def test_igvfs_file_goes_to_effects_in_one_command(mudata, tmp_path):
    calls = ["--guides", "guide", "--guide-layer", "guide_assignment", "--guide-targets", "intended_target_name"]
    path = SHARED / "originals" / "igvf_papalexi.h5mu"
    assert run("fit", path, *calls, "--response", "UBE2L6", "--n-folds", 0, "--out", tmp_path) == 0
    lowest = pd.read_csv(tmp_path / "effects.csv").query("~targets_response").nsmallest(4, "effect")["perturbation"]
    assert set(lowest) == {"IFNGR1", "IFNGR2", "JAK2", "STAT1"}


def test_the_demo_trains_once_and_is_short(tmp_path, capsys, trainings):
    assert run("demo", "--out", tmp_path) == 0
    printed = capsys.readouterr()
    assert len(trainings) == 1
    assert len((printed.out + printed.err).splitlines()) < 16
    rows = np.array([line.split()[1:] for line in printed.out.splitlines() if line.startswith("gene")], float)
    assert np.corrcoef(rows[:, 0], rows[:, 3])[0, 1] > 0.9
    assert (tmp_path / "effects.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_does_not_replace_a_real_fit(tmp_path):
    for name in ("report.html", "model.h5ad", "ood_mse.png"):
        (tmp_path / name).write_text("mine")
    assert run("demo", "--out", tmp_path) == 1
    assert (tmp_path / "model.h5ad").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing.h5ad", *FIT], 1, "no file"),
        (["truncated.h5ad", *FIT], 1, "truncated"),
        (["screen.h5ad", *FIT, "fitnes"], 1, "Did you mean 'fitness'"),
        (["screen.h5ad", *FIT, "--holdout", "gene99"], 1, "gene99"),
        (["screen.h5ad", "--response", "fitness"], 1, "--env-key"),
        (["screen.h5ad", *FIT, "--guides", "gdo"], 1, "not from both"),
        (["screen.h5ad", *FIT, "--n-folds", "1"], 1, "--n-folds"),
        (["screen.h5ad", *FIT, "--groupby", "bach"], 1, "Did you mean 'batch'"),
        (["screen.h5ad", *FIT, "--bogus"], 2, "--bogus"),
    ],
)
def test_faults_give_one_line_and_write_nothing(screen, tmp_path, monkeypatch, arguments, status, message, capsys):
    monkeypatch.chdir(tmp_path)
    Path("truncated.h5ad").write_bytes(screen.read_bytes()[:50_000])
    before = sorted(tmp_path.rglob("*"))
    assert run("fit", *arguments, "--out", "out") == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(tmp_path.rglob("*")) == before


def test_a_run_stopped_while_writing_keeps_the_earlier_results(screen, tmp_path, monkeypatch):
    (tmp_path / "report.html").write_text("earlier")
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(_commands, "write_findings", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert run("fit", screen, *FIT, "--n-folds", 0, "--out", tmp_path, "--overwrite") == 130
    assert sorted(tmp_path.rglob("*")) == before
    assert report(tmp_path) == "earlier"


def test_the_installed_command_has_help():
    command = [sys.executable, "-c", "import sys, sc_cirrl.cli; sys.exit(sc_cirrl.cli.main())", "fit", "--help"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "--replicate-key" in printed
    assert "donors" in printed


def test_a_default_fit_imports_nothing_slow(screen, tmp_path):
    program = (
        "import sys, sc_cirrl.cli; sc_cirrl.cli.main(); print({'torch', 'sklearn', 'scipy.stats'} & {*sys.modules})"
    )
    command = [sys.executable, "-c", program, "fit", screen, *FIT, "--n-folds", "0", "--out", tmp_path]
    assert subprocess.run(command, check=True, capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("part", ["X/data", "X/indices", "X/indptr"])
def test_a_lost_zarr_chunk_is_named(counts, tmp_path, part, capsys):
    counts.write_zarr(store := tmp_path / "a.zarr")
    min(path for path in (store / part).rglob("[0-9]") if path.is_file()).unlink()
    assert run("fit", store, *FIT, "--out", tmp_path / "out") == 1
    assert part in capsys.readouterr().err
