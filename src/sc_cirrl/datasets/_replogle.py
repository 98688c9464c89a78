from os import PathLike

import numpy as np
import pandas as pd
from anndata import AnnData

from sc_cirrl._utils._messages import listing
from sc_cirrl.datasets._download import fetch

_URL = "https://raw.githubusercontent.com/xwshen51/DRIG/278d3ea74ddd1f37302a06ed609c7169d8772564/data/dataset_rpe1.csv"
_HASH = "md5:79ded4e226c6613d40d0999d38f46e8e"
_CITATION = (
    "Replogle et al. (2022), Mapping information-rich genotype-phenotype landscapes with genome-scale Perturb-seq, "
    "Cell 185. Preprocessed by Chevalley et al. (CausalBench) and cut to ten genes by Shen, Bühlmann and Taeb (BSD-3)."
)
_SYMBOLS = {
    "ENSG00000187514": "PTMA",
    "ENSG00000075624": "ACTB",
    "ENSG00000147604": "RPL7",
    "ENSG00000110700": "RPS13",
    "ENSG00000172757": "CFL1",
    "ENSG00000133112": "TPT1",
    "ENSG00000067225": "PKM",
    "ENSG00000108518": "PFN1",
    "ENSG00000125691": "RPL23",
    "ENSG00000173812": "EIF1",
}
_CONTROL, _MIXED_BIN, _RESPONSE, _N_TEST = "non-targeting", "excluded", "EIF1", 50


def _split(values: pd.DataFrame, gene: pd.Series) -> np.ndarray:
    """Train on the controls and the ten genes' knockdowns; test on the 50 others that the controls predict worst."""
    design, y = np.column_stack([values.drop(columns=_RESPONSE), np.ones(len(gene))]), values[_RESPONSE]
    coef = np.linalg.lstsq(design[gene == _CONTROL], y[gene == _CONTROL])[0]
    is_train = gene.isin([_CONTROL, *values.columns])
    mse = ((y - design @ coef) ** 2)[~is_train & (gene != _MIXED_BIN)].groupby(gene).mean()
    return np.select([is_train, gene.isin(mse.nlargest(_N_TEST).index)], ["train", "test"], "other")


def replogle_rpe1(*, path: str | PathLike | None = None, paper_only: bool = True) -> AnnData:
    """CRISPRi in RPE1 cells, cut to ten highly expressed genes and log-normalised: the CIRRL paper's screen.

    The test set is the 50 perturbations on which a controls-only regression predicts EIF1 worst, so it favours a
    large γ for that one gene. The download is cached in `$SC_CIRRL_DATA`, if that is set.

    Parameters
    ----------
    path
        Read this copy of `dataset_rpe1.csv` instead of downloading it.
    paper_only
        Keep only the paper's training and test cells. Otherwise the rest have the split `"other"`; among them,
        `"excluded"` is a mixed bin to pass to `ignore=`.

    Returns
    -------
    An AnnData with `gene` (controls are `"non-targeting"`) and `split` in `obs`, and `uns["citation"]`.
    """
    table = pd.read_csv(fetch(_URL, _HASH, path))
    if missing := sorted({*_SYMBOLS, "interventions"}.difference(table)):
        raise ValueError(f"This is not the RPE1 table: it lacks the columns {listing(missing)}.")
    values, gene = table[list(_SYMBOLS)].rename(columns=_SYMBOLS), table["interventions"].replace(_SYMBOLS)
    obs = pd.DataFrame({"gene": gene, "split": _split(values, gene)}).rename(index="cell{}".format)
    keep = (obs["split"] != "other").to_numpy() | (not paper_only)
    var = pd.DataFrame({"gene_id": list(_SYMBOLS)}, list(_SYMBOLS.values()))
    return AnnData(
        values.to_numpy(np.float32)[keep], obs=obs[keep].astype("category"), var=var, uns={"citation": _CITATION}
    )
