from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from sc_cirrl.datasets._download import fetch

_URL = (
    "https://raw.githubusercontent.com/Katsevich-Lab/sceptredata/"
    "ec722d5df90dfd34ace6cc9a5745ab6a5c2a6731/data/lowmoi_example_data.rda"
)
_HASH = "sha256:e3f8ad09bb4b1d0deeeec2850a2d96f8f5062fef31a9ab1cc080e60560421b6a"
_CITATION = (
    "Papalexi et al. (2021), Characterizing the molecular regulation of inhibitory immune checkpoints with "
    "multimodal single-cell screens, Nature Genetics 53. Subset from the Katsevich lab's sceptredata (MIT)."
)


def _cells_by_features(triplets: Any, _attributes: Any) -> tuple[sparse.csr_matrix, list[str]]:
    """Convert R's dgTMatrix, which is features × cells."""
    counts = sparse.csr_matrix((triplets.x.astype(np.int32), (triplets.j, triplets.i)), shape=tuple(triplets.Dim[::-1]))
    return counts, [str(name) for name in triplets.Dimnames[0]]


def papalexi_2021(*, path: str | PathLike | None = None) -> AnnData:
    """CRISPR knockouts of interferon-γ regulators in THP-1 cells: 20,729 cells × 299 genes, as raw counts (1.4 MB).

    Each cell is assigned the guide with the most UMIs. The download is cached in `$SC_CIRRL_DATA`, if that is set.

    Parameters
    ----------
    path
        Read this copy of `lowmoi_example_data.rda` instead of downloading it.

    Returns
    -------
    An AnnData with `grna_target` (controls are `"non-targeting"`), `grna_id` and `bio_rep` in `obs`, and
    `uns["citation"]`.
    """
    import rdata

    classes = {**rdata.conversion.DEFAULT_CLASS_MAP, "dgTMatrix": _cells_by_features}
    data = rdata.read_rda(fetch(_URL, _HASH, path), constructor_dict=classes)["lowmoi_example_data"]
    (counts, genes), (guide_counts, guides) = data["response_matrix"], data["grna_matrix"]
    targets = data["grna_target_data_frame"].astype(str).set_index("grna_id")["grna_target"]
    guide = np.array(guides)[guide_counts.toarray().argmax(1)]
    columns = {"grna_target": targets[guide], "grna_id": guide, "bio_rep": data["extra_covariates"]["bio_rep"]}
    obs = pd.DataFrame(
        {name: pd.Categorical([str(value) for value in values]) for name, values in columns.items()},
        [f"cell{i}" for i in range(len(guide))],
    )
    return AnnData(counts, obs=obs, var=pd.DataFrame(index=genes), uns={"citation": _CITATION})
