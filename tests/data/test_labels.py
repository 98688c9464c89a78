import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_refused, fit, relabel
from reading import assert_same_sample, prepared

from sc_cirrl import get
from sc_cirrl._data import Labelling


def parts(data):
    return data.split.table.set_index("label")["split"].to_dict()


def splits(adata):
    return get.errors(adata)["split"].to_dict()


@pytest.mark.parametrize(
    "spelling", ["non-targeting", "Non-Targeting", "NT", "NTC", "ctrl", "control", "DMSO", "Vehicle"]
)
def test_usual_control_spellings_are_found_and_logged(counts, spelling, caplog):
    assert parts(prepared(relabel(counts, {"non-targeting": spelling})))[spelling] == "control"
    assert f"225 controls ({spelling!r})" in caplog.text


def test_unclear_controls_are_refused_with_candidates(counts):
    assert_refused(relabel(counts.copy(), {"gene0": "DMSO"}), "'DMSO', 'non-targeting'")
    assert_refused(relabel(counts.copy(), {"non-targeting": "wild"}), "largest groups are 'wild'")
    assert_refused(counts, "Did you mean 'non-targeting'", control="non-targetting")
    assert_refused(counts, "Did you mean 'target'", env_key="targets")


def test_several_control_labels_make_one_environment(counts):
    merged = prepared(relabel(counts.copy(), {"gene0": "non-targeting"}))
    assert_same_sample(prepared(counts, control=["gene0", "non-targeting"]), merged)


@pytest.mark.parametrize("label", [np.nan, None, "", "nan", "None", "*", "Negative", "Ignore", "unassigned"])
@pytest.mark.parametrize("dtype", [object, "category"])
def test_unassigned_cells_are_never_trained_on(counts, label, dtype, caplog):
    without = prepared(counts[counts.obs["target"] != "gene3"].copy())
    counts.obs["target"] = relabel(counts, {"gene3": label}).obs["target"].astype(dtype)
    assert_same_sample(prepared(counts), without)
    assert f"{counts.n_obs - len(without.sample.x)} unassigned" in caplog.text


def test_unassigned_cells_are_still_predicted(counts):
    assert (
        fit(relabel(counts, {"gene3": np.nan, "gene4": "multiple"}), ignore="multiple").obs["cirrl_pred"].notna().all()
    )
    assert len(splits(counts)) == 11


def test_cells_with_several_control_guides_are_controls(counts):
    plain = prepared(counts, env_key="guide", target_key="target")
    counts.obs[["guide", "target"]] = counts.obs[["guide", "target"]].astype(str)
    some = counts.obs_names[counts.obs["target"] == "non-targeting"][:20]
    counts.obs.loc[some, ["guide", "target"]] = "nt_a|nt_b", "non-targeting|non-targeting"
    assert_same_sample(prepared(counts, env_key="guide", target_key="target", sep="|"), plain)


def test_other_control_like_labels_are_named(counts, caplog):
    prepared(
        relabel(
            counts, {"gene0": "INTERGENIC1", "gene1": "sgNT_2", "gene2": "NT5E", "gene3": "NTRK1", "gene4": "NEGR1"}
        )
    )
    assert "`control=` lists them: 'INTERGENIC1', 'sgNT_2'." in caplog.text


@pytest.mark.parametrize("label", [np.nan, "*", ""])
def test_unassigned_cells_can_be_named_as_controls(counts, label):
    assert_same_sample(prepared(relabel(counts.copy(), {"non-targeting": label}), control=label), prepared(counts))


def test_ignored_bins_are_left_out(counts):
    without = prepared(counts[counts.obs["target"] != "gene3"].copy())
    assert_same_sample(prepared(relabel(counts, {"gene3": "multiple"}), ignore=["multiple"]), without)


def test_combinations_are_unordered_sets(counts):
    names = {
        "non-targeting": "ctrl",
        "gene0": "A+ctrl",
        "gene1": "ctrl+A",
        "gene2": "A+B",
        "gene3": "B+A",
        "gene4": "B",
        "gene5": "ctrl+ctrl",
    }
    relabel(counts, names)
    found = parts(prepared(counts, sep="+", holdout=["A"]))
    assert (found["A"], found["A+B"], found["B"], found["ctrl"]) == ("holdout", "holdout", "train", "control")
    assert len(found) == 10
    found = parts(prepared(counts, sep="+", holdout=["B+A"]))
    assert (found["A"], found["A+B"]) == ("train", "holdout")


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.filterwarnings("ignore:.*zarr.*")
def test_odd_labels_are_opaque_and_survive_files(counts, suffix, tmp_path):
    odd = ["OST4_pDS353", "(+)-JQ1", "HLA-A", "drug(+/-)", "IFN-γ", "A+B", "B+A"]
    fit(relabel(counts, {f"gene{i}": label for i, label in enumerate(odd)}), holdout="drug(+/-)")
    getattr(counts, f"write_{suffix}")(tmp_path / f"a.{suffix}")
    found = splits(getattr(ad, f"read_{suffix}")(tmp_path / f"a.{suffix}"))
    assert set(odd) < set(found)
    assert [label for label, split in found.items() if split == "holdout"] == ["drug(+/-)"]


@pytest.mark.parametrize("dtype", [int, float, "Int64", "category"])
def test_integer_labels(counts, dtype):
    counts.obs["target"] = counts.obs["target"].cat.codes.astype(dtype)
    found = parts(prepared(counts, control=12, holdout=["0", "3"]))
    assert (found["12"], found["0"], found["3"], found["1"]) == ("control", "holdout", "holdout", "train")


def test_guides_of_one_target_stay_together(counts):
    data = prepared(counts, env_key="guide", target_key="target", holdout=["gene1", "gene2_g1"])
    found = parts(data)
    assert {guide for guide, split in found.items() if split == "holdout"} == {
        f"gene{t}_g{g}" for t in (1, 2) for g in (1, 2, 3)
    }
    assert np.bincount(data.split.folds.target[1:]).tolist() == [3] * 10
    assert (counts.obs.assign(fold=data.split.fold).groupby("target", observed=True)["fold"].nunique() == 1).sum() == 12


def test_small_groups_and_unused_categories(counts, caplog):
    counts.obs["target"] = counts.obs["target"].cat.add_categories(["lonely", "absent"])
    counts.obs.loc["cell0", "target"] = "lonely"
    found = splits(fit(counts))
    assert found["lonely"] == "unused"
    assert "absent" not in found
    assert "under 10 cells: 'lonely'" in caplog.text
    assert_refused(counts, "holdout='absent'", holdout="absent")


def test_too_few_perturbations(counts):
    labels = counts.obs["target"]
    assert_refused(counts[labels == "non-targeting"].copy(), "only controls")
    assert_refused(counts, "No perturbations are left.*held out", holdout=[f"gene{i}" for i in range(12)])
    assert_refused(counts, "cannot be held out", holdout="non-targeting")
    one = fit(counts[labels.isin(["non-targeting", "gene0"])].copy())
    assert one.uns["cirrl"]["gamma"] == 1
    assert get.risk_bound(one) == np.inf


@pytest.mark.parametrize(("objective", "split"), [("auto", "unused"), ("paper", "train")])
def test_the_responses_own_perturbation(counts, objective, split):
    errors = get.errors(fit(counts, response="gene3", objective=objective))
    assert errors.index[errors["targets_response"]].tolist() == ["gene3"]
    assert errors.loc["gene3", "split"] == split


@pytest.mark.parametrize("sep", [None, "+", "|"])
def test_numbered_controls_are_controls(counts, sep):
    plain, labels = prepared(counts), counts.obs["target"].astype(str)
    counts.obs["target"] = labels.mask(labels == "non-targeting", labels + np.resize(["|1", "|12"], len(labels)))
    assert_same_sample(prepared(counts, sep=sep), plain)


def test_names_are_read_back_unchanged():
    labelling = Labelling("label", ["ctrl", "NT"], ["multiple"], "+")
    labels = labelling.parse(pd.Series(["B+A", "ctrl+NT", "A+ctrl", "multiple", None, "A+B+A"]))
    assert (labels.codes.tolist(), list(labels.names)) == ([2, 0, 1, -1, -1, 2], ["ctrl, NT", "A", "A+B"])
    assert labels.carries.toarray().tolist() == [[False, False], [True, False], [True, True]]
    assert labelling.parse(pd.Series(labels.names)).codes.tolist() == [0, 1, 2]


def test_a_target_is_known_under_any_guide_name_or_gene_id(counts):
    counts.var_names = ["STAT1", "HLA-A", "NKX2-1", *counts.var_names[3:]]
    counts.var["gene_ids"] = [f"ENSG{i:011}.3" for i in range(60)]
    found = prepared(counts, response="STAT1").preprocessor
    own = ["STAT1", "sgSTAT1_2", "STAT1g1", "STAT1-3", "CRISPRi-Stat1", "STAT1_pDS353", "ENSG00000000000", "STAT1+JAK2"]
    assert found.targets_response(own).sum() == len(own)
    assert not found.targets_response(["STAT10", "STAT1-AS1", "GSTAT1", "STAT2_1"]).sum()
    genes = found.targeted(["HLA-Ag2", "sg-NKX2-1-2", "ENSG00000000001.7", "HLA", "NKX2-5"])
    assert [list(found.genes[row]) for row in genes.toarray()] == [["HLA-A"], ["NKX2-1"], ["HLA-A"], [], []]
