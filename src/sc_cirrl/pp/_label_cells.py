from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._data import UNASSIGNED, copy_of, is_usual_control, modalities, spell_all
from sc_cirrl._utils._messages import listing, logger, suggestion
from sc_cirrl.pp._guides import find_guides


def _control_guides(targets: pd.Series, control: list[str]) -> np.ndarray:
    for name in set(control).difference(targets, targets.index):
        raise KeyError(f"control={name!r} is neither a guide nor a target. {suggestion(name, targets)}")
    named = control or list(filter(is_usual_control, targets.unique()))
    if not named:
        raise ValueError(
            f"No target is a usual name for controls: {listing(targets.unique())}. Give the guides' targets with "
            "`target_key=`, or name the control guides or their targets with `control=`."
        )
    return targets.isin(named).to_numpy() | targets.index.isin(control)


def _check_targets(targets: pd.Series, sep: str) -> None:
    if len(unknown := targets.index[targets.isin(UNASSIGNED)]):
        raise ValueError(
            f"The guides {listing(unknown)} have no target. If they are controls, list them in `control=`."
        )
    if ambiguous := [target for target in targets.unique() if sep in target]:
        raise ValueError(f"The targets {listing(ambiguous)} contain {sep!r}. Choose another `sep=`.")


def _control_label(control_targets: pd.Series) -> str:
    """The screen's own word, where it is one that `tl.fit` finds unasked."""
    return next(filter(is_usual_control, control_targets), "control")


def _join(calls: sparse.csr_array, targets: np.ndarray, is_control: np.ndarray, control: str, sep: str) -> list:
    """Each cell's distinct real targets in alphabetical order; else the control label; else None."""
    names, codes = np.unique(targets[~is_control], return_inverse=True)
    guide_to_target = sparse.csr_array(
        (np.ones(len(codes)), (np.flatnonzero(~is_control), codes)), shape=(len(targets), len(names))
    )
    hits = (calls @ guide_to_target).sorted_indices()
    has_control, hit_names = calls @ is_control > 0, names[hits.indices]
    return [
        sep.join(hit_names[start:stop]) or (control if is_controlled else None)
        for (start, stop), is_controlled in zip(pairwise(hits.indptr), has_control, strict=True)
    ]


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
    guides: str | None = None,
    layer: str | None = None,
    target_key: str | Mapping[str, str] | pd.Series | None = None,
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
        the modality named for guides, or else Cell Ranger's `"CRISPR Guide Capture"` columns.
    layer
        The layer with the calls, if they are not in `X`.
    target_key
        The guides' `var` column with their targets, or a mapping from guides to targets. By default, each guide is
        its own target.
    control
        The control guides, or their targets. By default, targets with a usual spelling such as `"non-targeting"`.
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
    calls, targets = found.calls(), found.targets(target_key).astype(object).map(lambda target: spell_all([target])[0])
    is_control = _control_guides(targets, spell_all(control))
    _check_targets(targets[~is_control], sep)
    control_label = _control_label(targets[is_control])
    joined = _join(calls, targets.to_numpy(object), is_control, control_label, sep)
    labels = pd.Series(joined, found.holder.obs_names, dtype="category")
    _write(data, labels, key_added)
    n_controls, n_several = joined.count(control_label), sum(sep in label for label in joined if label)
    logger.info(
        f"Labelled {labels.count():,} of {len(labels):,} cells: {n_controls:,} are {control_label!r}, "
        f"and {n_several:,} have several targets."
    )
    return data if copy else None
