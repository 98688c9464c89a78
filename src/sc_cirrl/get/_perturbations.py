import anndata as ad
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from sc_cirrl._comparison import Design
from sc_cirrl._data import Labels, joined
from sc_cirrl._latents._map import MAX_MAPPED, Departures, LatentFit, blocks, directions
from sc_cirrl._pipeline._comparing import By, Compared, require_labels, screen_of, stored_labels
from sc_cirrl._pipeline._describing import splits
from sc_cirrl._store import Result, categorical, find, read_result
from sc_cirrl._utils._arrays import group_sums
from sc_cirrl._utils._cluster import one_blas_thread
from sc_cirrl.get._programs import latent_names


def _targets(result: Result, labels: Labels, carries: sparse.csr_array) -> list[str]:
    return joined(carries, labels.target_names, result.reading.labelling.sep or "+")


def _described(result: Result, members: sparse.csc_array, names: np.ndarray, escape: np.ndarray | None) -> AnnData:
    """What needs no comparison, for the groups of (cells, groups). None of them is empty."""
    n_cells, n_latent = np.diff(members.indptr), result.model.n_latent
    mean = members.T @ result.latents.astype(float) / n_cells[:, None]
    covariance = np.full((len(names), n_latent, n_latent), np.nan)
    for group in np.flatnonzero(n_cells > 1):
        centred = result.latents[members.indices[members.indptr[group] : members.indptr[group + 1]]] - mean[group]
        covariance[group] = centred.T @ centred / (n_cells[group] - 1)

    # A target's guides may differ in their split, so it takes that of most of its cells.
    code, kinds = pd.factorize(splits(result, pd.Index(result.env.categories)))
    split = np.asarray(kinds)[(members.T @ np.eye(len(kinds), dtype=np.float32)[code[result.env.codes]]).argmax(axis=1)]
    obs = pd.DataFrame({"n_cells": n_cells.astype(int), "split": split}, pd.Index(names, dtype=object))
    if escape is not None:
        n_known = members.T @ ~np.isnan(escape)
        obs["escaped"] = members.T @ np.nan_to_num(escape) / np.where(n_known > 0, n_known, np.nan)
    return AnnData(mean, obs=obs, obsm={"covariance": covariance})


def _compared(result: Result, compared: Compared, design: Design, escape: np.ndarray | None) -> AnnData:
    """The rows of one context, with the controls first."""
    members = sparse.hstack([sparse.csr_array(design.is_control[:, None].astype(float)), design.carries], format="csc")
    kept = np.flatnonzero(np.diff(members.indptr))
    table = _described(result, members[:, kept], np.append(result.control, compared.perturbations)[kept], escape)
    shifts = Departures.of(LatentFit.of(design, compared.latents))
    table.obs["target"] = np.array([None, *_targets(result, compared.labels, compared.targets)])[kept]
    for name, of_controls in {"distance": 0, "pvalue": np.nan, "padj": np.nan}.items():
        table.obs[name] = np.append(of_controls, getattr(shifts, name))[kept]
    for name in ("shift", "direction"):
        table.obsm[name] = np.pad(getattr(shifts, name), [(1, 0), (0, 0)])[kept]
    return table


def _uncompared(result: Result, labels: Labels, escape: np.ndarray | None) -> AnnData:
    """Without controls, or with nothing else, a shift is from the average label and cannot be tested."""
    rows, kept = np.flatnonzero(labels.codes >= 0), np.flatnonzero(labels.sizes())
    members = sparse.csc_array((np.ones(len(rows)), (rows, labels.codes[rows])), (len(labels.codes), len(labels.names)))
    table = _described(result, members[:, kept], labels.names[kept], escape)
    table.obs["target"] = np.array([None, *_targets(result, labels, labels.carries[1:])])[kept]
    table.obs[["distance", "pvalue", "padj"]] = np.nan
    n_cells, spread = table.obs["n_cells"].to_numpy(), np.trace(table.obsm["covariance"], axis1=1, axis2=2)
    table.obsm["shift"] = shift = table.to_df().to_numpy() - result.latents[rows].mean(axis=0, dtype=float)
    table.obsm["direction"] = directions(shift, np.average(np.nan_to_num(spread), weights=n_cells) / n_cells)
    return table


def clearest(table: AnnData) -> np.ndarray:
    """The positions of the perturbations, with the surest shift first."""
    obs = table.obs.reset_index(drop=True).assign(length=np.linalg.norm(table.obsm["direction"], axis=1))
    ranked = obs[obs["split"] != "control"].sort_values(["pvalue", "length"], ascending=[True, False])
    return ranked.index.to_numpy()


def _add_likenesses(table: AnnData) -> None:
    direction, ranked = table.obsm["direction"], clearest(table)
    mapped = ranked[:MAX_MAPPED]
    pairs = np.repeat(mapped, len(mapped)), np.tile(mapped, len(mapped))
    similarity = direction[mapped] @ direction[mapped].T
    table.obsp["similarity"] = sparse.csr_matrix((similarity.ravel(), pairs), (table.n_obs, table.n_obs))
    block = blocks(direction, ranked)
    table.obs["block"] = pd.Categorical.from_codes(
        block, pd.Index([str(i + 1) for i in range(block.max() + 1)], object)
    )

    keys = [table.obs[name].to_numpy(object) for name in ("group", "target") if name in table.obs]
    target = table.obs.groupby(keys, dropna=False).ngroup().to_numpy()
    others, n_others = group_sums(direction, target, target.max() + 1)[target] - direction, np.bincount(target) - 1
    table.obs["agreement"] = (direction * others).sum(axis=1) / np.where(n_others > 0, n_others, np.nan)[target]


@one_blas_thread()
def perturbations(
    adata: AnnData,
    *,
    by: By = None,
    groupby: str | None = None,
    replicate_key: str | None = None,
    key: str | None = None,
) -> AnnData:
    """Each perturbation's place in the latents, whether it differs from the controls', and which others it is like.

    Cells are compared with the controls of their own batches. Neither depth nor the target's own transcript counts as
    a difference or a likeness. The test holds for training perturbations too, as only those that are already far from
    chance shape the default latents.

    Parameters
    ----------
    adata
        A fitted or predicted AnnData.
    by, groupby, replicate_key
        As in :func:`~sc_cirrl.tl.effects`: a row for each label or for each target; a column of `obs` with cell lines
        or cultures; and one with wells or donors, whose spread then enters the test.
    key
        The model, if there are several.

    Returns
    -------
    Perturbations × latents for the cells that are present, the controls included. With `groupby`, there is a row such
    as `"JAK1 (ifn)"` for each context, and `obs` has `label` and `group`.

    `X`, `obsm["covariance"]`
        The plain mean of the cells' latents, and their covariance (perturbations × latents × latents).
    `obsm["shift"]`
        The difference from the controls. Without controls among the cells it is from the average cell, and the next
        three figures are NaN.
    `obs["distance"]`
        The length of the shift, in standard deviations of a perturbation's cells. The part that is due to sampling is
        taken out, so large and small perturbations can be compared. For a weak hit that was trained on, it is high.
    `obs["pvalue"]`, `obs["padj"]`
        Hotelling's test of no shift, and its Benjamini-Hochberg adjustment. Fewer than three cells are not tested.
    `obsp["similarity"]`, `obsm["direction"]`
        The cosine of two shifts, which fades to 0 if either is no hit, as in :func:`~sc_cirrl.pl.perturbations`. It is
        sparse, and holds the 300 clearest perturbations. For any pair, it is the product of their rows of `direction`.
    `obs["block"]`
        Perturbations with a mean similarity of 0.5 or more share a block, `"1"` the largest. Others have none.
    `obs["target"]`, `obs["agreement"]`
        What a guide targets, and its mean similarity to the other guides of that target; NaN if it has none.
    `obs["escaped"]`
        After :func:`~sc_cirrl.tl.escapes`, the share of its cells that are like the controls.
    `obs["n_cells"]`, `obs["split"]`
        The number of cells, and their part in the fit, as in :func:`~sc_cirrl.get.errors`.

    Examples
    --------
    >>> import sc_cirrl
    >>> adata = sc_cirrl.sim.screen(n_cells=2000, n_genes=100, n_perturbations=5, n_null=2)
    >>> sc_cirrl.tl.fit(adata, env_key="target")
    >>> sc_cirrl.get.perturbations(adata).obs.query("padj < 0.01").index.tolist()
    ['gene0', 'gene2', 'gene3', 'gene4']
    """
    result, screen, column = read_result(adata, key), screen_of(adata, key), f"{find(adata, key)[1]}_escape"
    require_labels(result)
    escape = screen.obs(column, "key").to_numpy(float) if column in screen.obs_keys else None
    labels = stored_labels(result)
    sizes, are_many = labels.sizes(), by is None and labels.are_too_rare(result.model.preprocessor.min_cells)
    if (sizes[0] > 1 and sizes[1:].any()) or are_many or by not in (None, "label") or groupby or replicate_key:
        compared = Compared.read(adata, key, result, by=by, groupby=groupby, replicate_key=replicate_key)
        parts = {group: _compared(result, compared, design, escape) for group, design in compared.designs.items()}
        by = compared.by
    else:
        parts, by = {None: _uncompared(result, labels, escape)}, "label"
    if groupby is not None:
        for group, part in parts.items():
            part.obs = part.obs.assign(label=part.obs_names, group=group).rename(lambda name, g=group: f"{name} ({g})")
    table = parts[None] if groupby is None else ad.concat(list(parts.values()))
    _add_likenesses(table)
    for name in {"split", "target", "label", "group"}.intersection(table.obs):
        table.obs[name] = categorical(table.obs[name])
    table.obs_names = pd.Index(table.obs_names, dtype=object, name="perturbation")
    table.var_names, table.uns["by"] = latent_names(table.n_vars), by
    return table
