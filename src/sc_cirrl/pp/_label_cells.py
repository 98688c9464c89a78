from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data import (
    UNASSIGNED,
    copy_of,
    incidence,
    is_usual_control,
    joined,
    modalities,
    spell_all,
    without_control_number,
)
from sc_cirrl._utils._messages import listing, logger, suggestion
from sc_cirrl.pp._guides import Guides, find_guides


def _is_control(table: pd.DataFrame, control: list[str]) -> pd.Series:
    for name in set(control).difference(table["target"], table["guide"]):
        raise KeyError(f"control={name!r} is neither a guide nor a target. {suggestion(name, table['target'])}")
    if control:
        return table["target"].isin(control) | table["guide"].isin(control)
    return table["target"].map(is_usual_control).astype(bool)


def _labels(found: Guides, table: pd.DataFrame, control: list[str], sep: str) -> tuple[list[str | None], str]:
    """Each cell's distinct real targets in alphabetical order; else the controls' label, which is returned too."""
    control = list(map(without_control_number, control))
    table = table.assign(target=table["target"].map(without_control_number))
    is_control = _is_control(table, control)
    controls, real = table[is_control], table[~is_control & (table["target"] != "Ignore")]
    if len(unknown := real["guide"][real["target"].isin(UNASSIGNED)]):
        raise ValueError(
            f"The guides {listing(unknown)} have no target. If they are controls, list them in `control=`."
        )
    names, codes = np.unique(real["target"].to_numpy(object), return_inverse=True)
    if ambiguous := [name for name in names if sep in name]:
        raise ValueError(f"The targets {listing(ambiguous)} contain {sep!r}. Choose another `sep=`.")
    carries = found.calls @ incidence(real["position"], codes, (len(found.names), len(names)))
    n_targets = np.diff(carries.indptr)
    # Where most cells carry several targets, having no target is the reference.
    if not len(controls) and 2 * (n_targets > 1).sum() <= (n_targets > 0).sum():
        raise ValueError(
            f"No target is a usual name for controls: {listing(names)}. Give the guides' targets with "
            "`target_key=`, or name the control guides or their targets with `control=`."
        )
    # The screen's own word, where it is one that `tl.fit` finds unasked.
    word = next(filter(is_usual_control, controls["target"]), "control")
    has_control = found.calls @ np.isin(np.arange(len(found.names)), controls["position"])
    pairs = zip(joined(carries, names, sep), has_control, strict=True)
    return [label or (word if is_controlled else None) for label, is_controlled in pairs], word


def _write(data: Any, labels: pd.Series, key: str) -> None:
    """Modalities get the column too, so that each can be used alone and none keeps an older one of this name."""
    holders = [data, *(adata for name, adata in modalities(data).items() if name)]
    if not labels.index.is_unique and not all(holder.obs_names.equals(labels.index) for holder in holders):
        raise ValueError("The modalities hold different cells under repeated names, so they cannot be matched.")
    for holder in holders:
        obs = holder.obs if isinstance(holder.obs, pd.DataFrame) else holder.obs.to_memory()
        # A new frame, assigned once, turns a view into a copy and spares its parent.
        holder.obs = pd.DataFrame(obs).assign(**{key: labels.reindex(holder.obs_names).array})


def label_cells(
    adata: Any,
    *,
    guides: str | Path | None = None,
    layer: str | None = None,
    target_key: str | Mapping[str, str | Sequence[str]] | pd.Series | None = None,
    control: str | Sequence[str] | None = None,
    sep: str = "+",
    key_added: str = "perturbation",
    copy: bool = False,
) -> Any:
    """Turn a cells × guides matrix of calls into each cell's perturbation.

    To call guides from their counts, see `pertpy.pp.GuideAssignment`.

    Parameters
    ----------
    adata
        An AnnData or a MuData.
    guides
        Where the calls are, as 0 and 1: a modality, an `obsm` entry, or a value of `var["feature_types"]`. By default,
        the modality named for guides, or else the `"CRISPR Guide Capture"` columns. Cell Ranger leaves UMI counts in
        those, so give the path of its `protospacer_calls_per_cell.csv`.
    layer
        The layer with the calls, if they are not in `X`.
    target_key
        The guides' `var` column with their targets, or a mapping from guides to targets. A guide with two targets
        maps to a list, or comes twice in a Series. By default, each guide is its own target.
    control
        The control guides, or their targets. By default, targets with a usual spelling such as `"non-targeting"`.
        There need be none if most cells carry several targets.
    sep
        What joins the targets of a cell with several. Pass the same `sep` to :func:`sc_cirrl.tl.fit`.
    key_added
        The column to write.
    copy
        Return a copy instead of writing to `adata`.

    Returns
    -------
    `obs[key_added]`
        The cell's targets, such as `"IRF1+JAK2"`. Control guides count only in a cell with no other; its label is
        their usual spelling, or else `"control"`. A cell without a guide has NaN. A MuData and each of its modalities
        get the column.

    Examples
    --------
    >>> import anndata, pandas as pd, sc_cirrl
    >>> calls = pd.DataFrame({"JAK2": [1, 1, 0, 0], "IRF1": [1, 0, 0, 0], "NT": [0, 1, 1, 0]}, index=list("abcd"))
    >>> adata = anndata.AnnData(obs=calls[[]], obsm={"guides": calls})
    >>> sc_cirrl.pp.label_cells(adata, guides="guides")
    >>> adata.obs["perturbation"].tolist()
    ['IRF1+JAK2', 'JAK2', 'NT', nan]
    """
    if not sep:
        raise ValueError("`sep` must not be empty.")
    data = copy_of(adata) if copy else adata
    found = find_guides(data, guides, layer)
    labels, word = _labels(found, found.targets(target_key), spell_all(control), sep)
    _write(data, pd.Series(labels, found.cell_names, dtype="category"), key_added)
    logger.info(
        f"Labelled {len(labels) - labels.count(None):,} of {len(labels):,} cells: {labels.count(word):,} are {word!r}, "
        f"and {sum(sep in label for label in labels if label):,} have several targets."
    )
    return data if copy else None
