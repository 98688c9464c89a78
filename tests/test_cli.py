import signal
import subprocess
import sys

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import predicted, relabel

from sc_cirrl import cli
from sc_cirrl.cli import _output

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr.*")
FIT = ["--env-key", "target", "--response", "fitness"]


def run(*arguments):
    return cli.main([str(argument) for argument in arguments])


@pytest.fixture
def screen(counts, tmp_path):
    relabel(counts, {"gene0": "<b>", "gene1": "$x^^$", "gene2": "=A1"}).write_h5ad(tmp_path / "screen.h5ad")
    return tmp_path / "screen.h5ad"


def test_fit_then_predict(screen, counts, tmp_path):
    before, fit, new = screen.read_bytes(), tmp_path / "fit", tmp_path / "new"
    assert run("fit", screen, *FIT, "--holdout", "<b>", "=A1", "--out", fit) == 0
    assert screen.read_bytes() == before
    assert {"<b>", "$x^^$", "'=A1"} < set(pd.read_csv(fit / "errors.csv")["perturbation"])
    report = (fit / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;" in report
    assert "<b>" not in report
    assert "Against baselines" in report
    assert report.count("src=") == report.count('src="data:image/png') > 5

    ad.AnnData(counts.X, var=counts.var).write_zarr(tmp_path / "bare.zarr")
    assert run("predict", tmp_path / "bare.zarr", "--model", fit / "model.h5ad", "--out", new) == 0
    for folder in (fit, new):
        np.testing.assert_allclose(
            pd.read_csv(folder / "predictions.csv")["pred"],
            predicted(counts, ad.read_h5ad(fit / "model.h5ad")),
            atol=1e-5,
        )


def test_cross_validate_reads_a_layer_of_an_h5mu_file(counts, mudata, tmp_path, capsys):
    rna = ad.AnnData(np.zeros(counts.shape), obs=counts.obs[[]], var=counts.var[[]], layers={"counts": counts.X})
    mdata = mudata.MuData({"rna": rna, "adt": ad.AnnData(counts.obs[["score"]].set_axis(["CD86"], axis=1))})
    mdata.obs["target"] = counts.obs["target"]
    mdata.write(tmp_path / "a.h5mu")
    options = ["--env-key", "target", "--response", "adt:CD86", "--layer", "counts", "--n-folds", 2]
    assert run("cross-validate", tmp_path / "a.h5mu", *options, "--out", tmp_path / "out") == 0
    assert "adt:CD86: cirrl's mean MSE" in capsys.readouterr().out
    summary = pd.read_csv(tmp_path / "out" / "summary.csv", index_col="method")
    assert summary.loc["control_mean", "verdict"] == "worse than cirrl"


def test_demo(tmp_path, capsys):
    assert run("demo", "--out", tmp_path / "demo") == 0
    assert capsys.readouterr().out.count("holdout") == 8
    assert (tmp_path / "demo" / "ood_mse.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "no file"),
        ("truncated", "truncated"),
        ("response", "Did you mean 'fitness'"),
        ("option", "--bogus"),
        ("inside", "would change the input"),
        ("foreign", "holds something other"),
        ("earlier", "--overwrite"),
    ],
)
def test_faults_give_one_line_and_write_nothing(screen, tmp_path, fault, message, capsys):
    out = tmp_path if fault == "inside" else tmp_path / "out"
    extra = {"response": ["fitnes"], "option": ["--bogus"], "inside": ["--overwrite"], "foreign": ["--overwrite"]}
    if fault == "missing":
        screen.unlink()
    if fault == "truncated":
        screen.write_bytes(screen.read_bytes()[:50_000])
    if fault in ("foreign", "earlier"):
        out.mkdir()
        (out / ("thesis.tex" if fault == "foreign" else "report.html")).touch()
    before = sorted(tmp_path.rglob("*"))
    assert run("fit", screen, *FIT, *extra.get(fault, []), "--out", out) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(tmp_path.rglob("*")) == before


def test_a_run_stopped_while_writing_keeps_the_earlier_results(screen, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    (out / "report.html").write_text("earlier")
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(_output, "render", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert run("fit", screen, *FIT, "--n-folds", 0, "--out", out, "--overwrite") == 130
    assert sorted(tmp_path.rglob("*")) == before
    assert (out / "report.html").read_text() == "earlier"


def test_the_installed_command_has_help():
    command = [sys.executable, "-c", "import sys, sc_cirrl.cli; sys.exit(sc_cirrl.cli.main())", "fit", "--help"]
    assert "--env-key" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_damaged_zarr_store_is_refused(counts, tmp_path, damage, capsys):
    counts.write_zarr(store := tmp_path / "a.zarr")
    chunk = max(
        (path for path in (store / "X" / "data").rglob("[0-9]") if path.is_file()), key=lambda path: path.stat().st_size
    )
    chunk.unlink() if damage == "missing" else chunk.write_bytes(chunk.read_bytes()[:100])
    assert run("fit", store, *FIT, "--out", tmp_path / "out") == 1
    assert "truncated" in capsys.readouterr().err
