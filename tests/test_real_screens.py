import anndata as ad
import numpy as np
import pytest
from helpers import SHARED, assert_refused, needs_shared

from sc_cirrl import get, tl

pytestmark = needs_shared


def test_papalexi_counts_as_they_are_on_disk():
    adata = ad.read_h5ad(SHARED / "papalexi2021_thp1.h5ad")
    tl.fit(adata, env_key="grna_target", response="STAT1")
    assert get.errors(adata)["left_out_mse"].mean() < 0.7 * adata.obs["cirrl_observed"].var()
    tl.fit(adata, env_key="grna_target", response="CMTM6", batch_key="bio_rep")
    ranking = tl.rank_perturbations(adata)
    assert ranking.index[0] == "CMTM6"
    assert ranking["effect_high"].iloc[0] < 0


def test_the_papers_split():
    adata = ad.read_h5ad(SHARED / "replogle2022_rpe1.h5ad")
    test = adata.obs.loc[adata.obs["split"] == "test", "gene"].unique()
    tl.fit(adata, env_key="gene", response="EIF1", holdout=test, objective="paper", n_latent=3, gamma=10)
    assert get.errors(adata).query("split == 'holdout'")["mse"].mean() < 0.34


def test_combinations_in_four_cell_lines():
    adata = ad.read_h5ad(SHARED / "originals" / "norman_mcfaline_perturbench_devel.h5ad")
    tl.fit(adata, env_key="condition", response="HBG2", sep="+", batch_key="cell_type", holdout="KLF1")
    held = get.errors(adata).query("split == 'holdout'")
    assert set(held.index) == {"KLF1", "KLF1+MAP2K6", "KLF1+TGFBR2", "KLF1+SET"}
    assert np.isfinite(held["mse"]).all()


@pytest.mark.filterwarnings("ignore")
def test_an_old_file_with_no_controls():
    adata = ad.read_h5ad(SHARED / "originals" / "pbmc68k_reduced_oldest.h5ad")
    assert_refused(adata, "usual name for controls", env_key="bulk_labels", response="CD52")
    tl.fit(adata, env_key="bulk_labels", response="CD52", control="Dendritic")
    assert get.errors(adata).loc["CD4+/CD45RA+/CD25- Naive T", "split"] == "unused"
