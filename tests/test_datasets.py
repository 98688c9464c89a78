import hashlib
import shutil

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import SHARED, needs_shared

from sc_cirrl import datasets
from sc_cirrl.datasets import _download, _replogle


@pytest.fixture
def offline(monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise ConnectionError

    monkeypatch.setenv("SC_CIRRL_DATA", str(tmp_path))
    monkeypatch.setattr("pooch.HTTPDownloader.__call__", refuse)


@needs_shared
def test_papalexi_from_the_cache_matches_the_prepared_file(offline, tmp_path):
    shutil.copy(SHARED / "originals" / "lowmoi_example_data.rda", tmp_path)
    loaded, prepared = datasets.papalexi_2021(), ad.read_h5ad(SHARED / "papalexi2021_thp1.h5ad")
    assert (loaded.X != prepared.X).nnz == 0
    assert list(loaded.var_names) == list(prepared.var_names)
    for column in loaded.obs:
        assert list(loaded.obs[column]) == list(prepared.obs[column])


@needs_shared
def test_rpe1_derives_the_papers_split(tmp_path):
    table, prepared = pd.read_csv(SHARED / "replogle2022_rpe1.csv"), ad.read_h5ad(SHARED / "replogle2022_rpe1.h5ad")
    controls = table[table["interventions"] == "non-targeting"]
    easy = controls.iloc[:1].assign(interventions="easy", **controls.iloc[:, :10].mean())
    mixed = controls.iloc[:50].assign(interventions="excluded", ENSG00000173812=50.0)
    pd.concat([table, easy, mixed]).to_csv(tmp_path / "all.csv", index=False)
    loaded = datasets.replogle_rpe1(path=tmp_path / "all.csv")
    np.testing.assert_allclose(loaded.X, prepared.X, atol=1e-6)
    assert loaded.obs.to_numpy().tolist() == prepared.obs.to_numpy().tolist()
    assert datasets.replogle_rpe1(path=tmp_path / "all.csv", paper_only=False).n_obs == prepared.n_obs + 51


def test_offline_the_error_says_what_to_do(offline, tmp_path):
    with pytest.raises(OSError, match="Could not download") as caught:
        datasets.replogle_rpe1()
    assert _replogle._URL in str(caught.value)
    assert str(tmp_path / "dataset_rpe1.csv") in str(caught.value)


def test_a_download_is_checked_against_its_hash(offline, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "pooch.HTTPDownloader.__call__", lambda _, url, path, pooch: tmp_path.joinpath(path).write_text("data")
    )
    with pytest.raises(ValueError, match="hash"):
        _download.fetch("https://example.invalid/a.csv", "md5:0", None)
    assert not (tmp_path / "a.csv").exists()
    assert (
        _download.fetch("https://example.invalid/a.csv", hashlib.sha256(b"data").hexdigest(), None).read_text()
        == "data"
    )
