import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import SHARED, assert_refused, needs_shared
from scipy import sparse

from sc_cirrl import pp

TARGETS = {"j1": "JAK2", "j2": "JAK2", "i1": "IRF1", "n1": "NT", "n2": "NT"}
CELLS = {"j1": "JAK2", "j1 j2": "JAK2", "j2 i1": "IRF1+JAK2", "i1 n1": "IRF1", "n1 n2": "NT", "none": None}
CALLS = pd.DataFrame([[guide in cell.split() for guide in TARGETS] for cell in CELLS], list(CELLS), list(TARGETS))


def labels(data):
    return {cell: None if pd.isna(label) else label for cell, label in data.obs["perturbation"].items()}


@pytest.fixture
def cell_ranger():
    var = pd.DataFrame({"target": TARGETS, "feature_types": "CRISPR Guide Capture"})
    var = pd.concat([pd.DataFrame({"feature_types": "Gene Expression"}, ["STAT1"]), var])
    x = sparse.csr_matrix(np.column_stack([np.arange(len(CALLS)), CALLS]), dtype="float32")
    return ad.AnnData(x, obs=CALLS[[]], var=var)


@pytest.mark.parametrize("guides", [None, "CRISPR Guide Capture"])
def test_cell_rangers_columns_on_disk(cell_ranger, tmp_path, guides):
    cell_ranger.write_h5ad(tmp_path / "a.h5ad")
    pp.label_cells(backed := ad.read_h5ad(tmp_path / "a.h5ad", backed="r"), guides=guides, target_key="target")
    assert labels(backed) == CELLS


def test_a_lazy_file(cell_ranger, tmp_path):
    cell_ranger.write_h5ad(tmp_path / "a.h5ad")
    pp.label_cells(lazy := ad.experimental.read_lazy(tmp_path / "a.h5ad"), target_key="target")
    assert labels(lazy) == CELLS


def test_a_view_leaves_its_parent_alone(cell_ranger):
    pp.label_cells(view := cell_ranger[:2], target_key="target")
    assert list(labels(view).values()) == ["JAK2", "JAK2"]
    assert "perturbation" not in cell_ranger.obs


def test_an_obsm_entry_with_targets_matched_by_name():
    adata = ad.AnnData(obs=CALLS[[]], obsm={"calls": CALLS})
    assert labels(pp.label_cells(adata, guides="calls", target_key=pd.Series(TARGETS)[::-1], copy=True)) == CELLS
    assert "perturbation" not in adata.obs


def test_a_modality_with_other_cells_in_another_order(mudata):
    guides = ad.AnnData(np.full((5, 5), 7.0), obs=CALLS[4::-1][[]], var=pd.DataFrame({"target": TARGETS}))
    guides.layers["calls"] = CALLS[4::-1].to_numpy()
    genes = ad.AnnData(np.ones((6, 2)), obs=CALLS[[]].assign(perturbation="older"))
    mdata = mudata.MuData({"rna": genes, "gdo": guides})
    pp.label_cells(mdata, layer="calls", target_key="target")
    assert labels(mdata) == labels(mdata["rna"]) == CELLS


def test_control_guides_without_a_target_must_be_named(cell_ranger):
    cell_ranger.var["target"] = cell_ranger.var["target"].replace("NT", None)
    assert_refused(cell_ranger, "'n2' have no target", pp.label_cells, target_key="target", control="n1")
    pp.label_cells(cell_ranger, target_key="target", control=["n1", "n2"])
    assert labels(cell_ranger) == CELLS | {"n1 n2": "control"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer": "counts", "target_key": "target"}, "protospacer_calls_per_cell.csv"),
        ({"target_key": dict.fromkeys(TARGETS, "JAK2")}, "usual name for controls"),
        ({"target_key": "targt"}, "Did you mean 'target'"),
        ({"target_key": TARGETS | {"i1": "A+B"}}, "another `sep=`"),
        ({"target_key": "target", "control": "safe"}, "neither a guide nor a target"),
        ({"guides": "gdo"}, "No guides were found"),
    ],
)
def test_refusals(cell_ranger, arguments, message):
    cell_ranger.layers["counts"] = 30 * cell_ranger.X
    assert_refused(cell_ranger, message, pp.label_cells, **arguments)


@needs_shared
@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
def test_igvfs_file(mudata):
    mdata = mudata.read_h5mu(SHARED / "originals" / "igvf_papalexi.h5mu")
    pp.label_cells(mdata, guides="guide", layer="guide_assignment", target_key="intended_target_name")
    called = mdata["guide"].layers["guide_assignment"].toarray().argmax(axis=1)
    assert mdata.obs["perturbation"].tolist() == mdata["guide"].var["intended_target_name"].iloc[called].tolist()


def test_cell_rangers_table_of_calls(cell_ranger, tmp_path):
    rows = [(cell, len(cell.split()), cell.replace(" ", "|")) for cell in [*list(CELLS)[-2::-1], "i1 j1 n2"]]
    path = tmp_path / "protospacer_calls_per_cell.csv"
    pd.DataFrame(rows, columns=["cell_barcode", "num_features", "feature_call"]).to_csv(path, index=False)
    pp.label_cells(cell_ranger, guides=str(path), target_key="target")
    assert labels(cell_ranger) == CELLS
    cell_ranger.obs_names += "-1"
    assert_refused(cell_ranger, "must each be one of `obs_names`", pp.label_cells, guides=path)


def test_numbered_controls_ignored_guides_and_a_guide_with_two_targets(cell_ranger):
    targets = {"j1": ["JAK2", "INSL6"], "j2": "Ignore", "i1": "IRF1", "n1": "non-targeting|1", "n2": "non-targeting|2"}
    pp.label_cells(cell_ranger, target_key=targets)
    assert list(labels(cell_ranger).values()) == ["INSL6+JAK2", "INSL6+JAK2", "IRF1", "IRF1", "non-targeting", None]
