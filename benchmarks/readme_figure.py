"""Draw the README's picture from the Papalexi screen: the map of knockouts, and their effects on eight genes.

    python benchmarks/readme_figure.py

The eight are among the genes that the knockouts change most. None of them is a predictor, and each knockout's
predicted effects come from models that never saw its values of them.
"""

from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
from _common import DATA

import sc_cirrl

PANEL = ["PSMB9", "STAT1", "TNFRSF14", "FN1", "CLDN23", "LST1", "SKI", "CD37"]

if __name__ == "__main__":
    adata = ad.read_h5ad(DATA / "papalexi2021_thp1.h5ad")
    sc_cirrl.tl.fit(adata, env_key="grna_target", batch_key="bio_rep", response=PANEL)
    effects = sc_cirrl.tl.effects(adata).query("~targets_response")

    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.9), layout="constrained")
    sc_cirrl.pl.perturbations(adata, ax=left, show=False)
    sc_cirrl.pl.effects(effects, kind="scatter", ax=right, show=False)
    left.set_title("Which knockouts are alike")
    right.set_title(f"Their effects on {len(PANEL)} genes, each knockout left out")
    figure.savefig(Path(__file__).parents[1] / "docs" / "figures" / "papalexi.png", dpi=110)
