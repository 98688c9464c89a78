"""Which cells a fit may learn from, divided so that a model is scored only on targets that it has not seen."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._data._labels import Labelling, Labels, incidence
from sc_cirrl._utils._arrays import balanced_sample
from sc_cirrl._utils._cells import Folds
from sc_cirrl._utils._messages import listing, logger, suggestion

N_INNER_FOLDS = 4
#: A fold's model should keep at least this share of the perturbations to learn from.
_LEAST_VISIBLE = 1 / 3
#: The share of the sample that is kept for the controls, or that a formed reference takes.
_REFERENCE_SHARE = 0.2


def held_out(labels: Labels, labelling: Labelling, holdout: list[str]) -> np.ndarray:
    """Mark every label that has the targets of a held-out one: all its guides and combinations."""
    is_held = np.zeros(len(labels.names), bool)
    names, target_names = pd.Index(labels.names, dtype=object), pd.Index(labels.target_names, dtype=object)
    for label in holdout:
        if label in labelling.control:
            raise ValueError(f"The controls ({label!r}) cannot be held out: every fit is centred on them.")
        if (name := labelling.canonical(label)) in names:
            wanted = labels.carries[[names.get_loc(name)]].indices
        else:
            wanted = target_names.get_indexer(list(labelling.split(label)))
        has_all = labels.carries @ np.isin(np.arange(len(target_names)), wanted).astype(np.int32) == len(wanted)
        if not len(wanted) or not has_all.any():
            options = labels.names[1:] if len(names) < 2 * len(target_names) else labels.target_names
            near = suggestion(label, options)
            raise KeyError(f"holdout={label!r} is not a perturbation in {labelling.env_key!r}. {near}")
        is_held |= has_all
    return is_held


def _distinct(carries: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
    """The distinct sets of targets in a fixed order, and which of them each row has."""
    rows = [tuple(row) for row in np.split(carries.sorted_indices().indices, carries.indptr[1:-1])]
    number = {row: i for i, row in enumerate(sorted(set(rows)))}
    which = np.array([number[row] for row in rows], np.intp)
    return carries[np.unique(which, return_index=True)[1]], which


def _sharing_a_target(carries: sparse.csr_array, scored: sparse.csr_array) -> np.ndarray:
    return carries @ (np.bincount(scored.indices, minlength=carries.shape[1]) > 0)


def _affordable(sets: sparse.csr_array, candidates: np.ndarray) -> np.ndarray:
    """As many of the candidates as one fold can score, and still have perturbations to learn from."""
    needed, chosen = int(_LEAST_VISIBLE * sets.shape[0]), candidates
    ordered = candidates[np.argsort(np.diff(sets.indptr)[candidates], kind="stable")]
    while len(chosen) > 1 and (~_sharing_a_target(sets, sets[chosen])).sum() < needed:
        chosen = ordered[: len(chosen) * 3 // 4]
    return chosen


def _deal(sets: sparse.csr_array, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Each set's fold. Sets that common targets link cost the other folds nothing, so they stay together if few."""
    from scipy.sparse.csgraph import connected_components

    sets = sets[:, np.unique(sets.indices)]
    family = connected_components(sets.T @ sets, directed=False)[1][sets.indices[sets.indptr[:-1]]]
    if family.max() + 1 >= n_folds and np.bincount(family).max() <= 1.5 * len(family) / n_folds:
        return (rng.permutation(family.max() + 1) % n_folds)[family]
    # Otherwise each goes to the fold of its most used target, or of its least used.
    uses, deals = np.bincount(sets.indices), []
    for sign in (-1, 1):
        rank = np.argsort(np.lexsort((rng.permutation(len(uses)), sign * uses)))
        leading = np.minimum.reduceat(rank[sets.indices], sets.indptr[:-1])
        deals.append(np.unique(leading, return_inverse=True)[1] % n_folds)
    return max(deals, key=lambda deal: sum(len(_affordable(sets, np.flatnonzero(deal == k))) for k in range(n_folds)))


def inner_folds(carries: sparse.csr_array, rng: np.random.Generator) -> Folds:
    """Cross-fitting folds for the controls and for perturbations with these targets."""
    sets, which = _distinct(carries)
    dealt, scored_in = _deal(sets, N_INNER_FOLDS, rng), np.full(sets.shape[0], -1)
    is_hidden = np.zeros((N_INNER_FOLDS, sets.shape[0]), bool)
    for fold in range(N_INNER_FOLDS):
        scored = _affordable(sets, np.flatnonzero(dealt == fold))
        scored_in[scored], is_hidden[fold] = fold, _sharing_a_target(sets, sets[scored])
    if n_unscored := (scored_in[which] < 0).sum():
        logger.info(f"{n_unscored:,} perturbations get no left-out error: hiding their targets leaves too few others.")
    return Folds(
        is_hidden=np.column_stack([np.zeros(N_INNER_FOLDS, bool), is_hidden[:, which]]),
        scored_in=np.append(-1, scored_in[which]),
        target=np.append(-1, which),
    )


def outer_folds(
    labels: Labels, is_eligible: np.ndarray, n_folds: int, rng: np.random.Generator, min_cells: int = 10
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each fold, mark the labels to hold out and those to score.

    A label is scored once, with every label that shares a target with it held out. Where combinations tie a screen
    together, that takes more folds than were asked for.
    """
    if labels.are_too_rare(min_cells):
        raise ValueError(
            f"Cross-validation scores groups of cells, and most cells have a label with fewer than {min_cells}, as "
            "with many guides in a cell. Hold out some targets with `holdout=`, or use the fit's left-out errors."
        )
    eligible = np.flatnonzero(is_eligible & (np.diff(labels.carries.indptr) > 0))
    if not len(eligible) or (distinct := _distinct(labels.carries[eligible]))[0].shape[0] < 2:
        targets = listing(labels.target_names[np.unique(labels.carries[eligible].indices)])
        raise ValueError(f"Cross-validation needs at least 2 targets with enough cells; there is {targets}.")
    sets, which = distinct
    dealt = _deal(sets, n_folds, rng)
    pending = [np.flatnonzero(dealt == fold) for fold in np.unique(dealt)]
    masks: list[tuple[np.ndarray, np.ndarray]] = []
    while pending and len(masks) < 4 * n_folds:
        scored = _affordable(sets, candidates := pending.pop(0))
        if len(scored) < len(candidates):
            pending.append(np.setdiff1d(candidates, scored))
        is_held = _sharing_a_target(labels.carries, sets[scored])
        if not is_held[eligible].all():
            masks.append((is_held, np.isin(np.arange(len(is_held)), eligible[np.isin(which, scored)])))
    if not masks:
        raise ValueError("Every perturbation shares a target with every other, so none can be scored as unseen.")
    n_scored = sum(is_scored.sum() for _, is_scored in masks)
    if len(masks) != n_folds or n_scored < len(eligible):
        logger.info(f"Using {len(masks)} folds, which score {n_scored:,} of {len(eligible):,} perturbations as unseen.")
    return masks


def training_groups(labels: Labels, is_usable: np.ndarray, is_held: np.ndarray, min_cells: int) -> np.ndarray:
    """Each cell's index among the controls and the perturbations to train on, or −1. Refuses if they are too few."""
    sizes = labels.sizes(is_usable)
    if sizes[0] < (needed := max(min_cells, N_INNER_FOLDS)):
        raise ValueError(f"Only {sizes[0]} control cells ({labels.names[0]!r}) can be used; a fit needs {needed}.")
    is_small = sizes < max(min_cells, 1)
    if (trains := ~(is_held | is_small)).sum() < 2:
        reasons = {"held out": is_held, f"under min_cells={min_cells}": is_small}
        detail = "; ".join(f"{why}: {listing(labels.names[mask])}" for why, mask in reasons.items() if mask.any())
        raise ValueError(f"No perturbations are left to train on ({detail or 'the data hold only controls'}).")
    return np.where(is_usable, np.append(np.where(trains, np.cumsum(trains) - 1, -1), -1)[labels.codes], -1)


def training_pool(labels: Labels, is_usable: np.ndarray, is_held: np.ndarray, min_cells: int) -> np.ndarray:
    """Likewise with many guides in a cell: 0 for a control, and 1 for any other cell that is not held out."""
    group = np.where(is_usable & ~np.append(is_held, True)[labels.codes], np.minimum(labels.codes, 1), -1)
    if (n_cells := (group > 0).sum()) < 5 * max(min_cells, N_INNER_FOLDS):
        raise ValueError(f"Only {n_cells} perturbed cells carry no held-out target, which is too few to train on.")
    return group


def _measured_first(group: np.ndarray, is_measured: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """At most `size` positions from every group in turn. Cells without a response only fill the room that is left."""
    measured, others = np.flatnonzero(is_measured), np.flatnonzero(~is_measured)
    # A group with no measured cell still needs some cells, for the representation.
    bare = others[~np.isin(group[others], group[measured])]
    first = np.append(measured, bare[balanced_sample(group[bare], size // 2, rng)])
    first = first[balanced_sample(group[first], size, rng)]
    rest = np.setdiff1d(others, first, assume_unique=True)
    return np.append(first, rest[balanced_sample(group[rest], size - len(first), rng)])


def draw(group: np.ndarray, batch: np.ndarray, is_measured: np.ndarray, max_cells: int, seed: int) -> np.ndarray:
    """At most `max_cells` training cells: some of every group, with room kept for every batch's controls."""
    controls, perturbed = np.flatnonzero(group == 0), np.flatnonzero(group > 0)
    if len(controls) + len(perturbed) <= max_cells:
        return np.flatnonzero(group >= 0)
    n_controls = min(len(controls), max(int(_REFERENCE_SHARE * max_cells), max_cells - len(perturbed)))
    if max_cells - n_controls <= group.max() or n_controls < min(len(controls), 10 * N_INNER_FOLDS):
        raise ValueError(f"max_cells={max_cells} is too few for the controls and {group.max():,} perturbations.")
    rng = np.random.default_rng([seed, 0])
    chosen = [
        rows[_measured_first(within[rows], is_measured[rows], size, rng)]
        for rows, within, size in ((controls, batch, n_controls), (perturbed, group, max_cells - n_controls))
    ]
    return np.sort(np.concatenate(chosen))


@dataclass(frozen=True)
class Split:
    """The part that each cell plays in one fit."""

    #: `label`, `split` (control, train, holdout or unused) and `n_cells` that are usable. There is a row for each
    #: label; or with many guides in a cell, for each environment and then each held-out target.
    table: pd.DataFrame
    #: Each cell's index among the training environments (0 for a control), or −1.
    env: np.ndarray
    #: The fold that scores each cell, or −1.
    fold: np.ndarray
    folds: Folds
    #: (environments, targets).
    carries: sparse.csr_array

    @classmethod
    def _of(cls, table: pd.DataFrame, env: np.ndarray, carries: sparse.csr_array, seed: int) -> "Split":
        folds = inner_folds(carries[1:], np.random.default_rng([seed, 1]))
        fold = np.append(folds.scored_in, -1)[env]
        fold[env == 0] = np.arange((env == 0).sum()) % folds.n_folds
        return cls(table, env, fold, folds, carries)

    @classmethod
    def by_label(
        cls, labels: Labels, env: np.ndarray, is_usable: np.ndarray, is_held: np.ndarray, min_cells: int, seed: int
    ) -> "Split":
        """`env` is from `training_groups`."""
        sizes, trains = labels.sizes(is_usable), labels.sizes(env >= 0) > 0
        part = np.select([np.arange(len(trains)) == 0, trains, is_held], ["control", "train", "holdout"], "unused")
        logger.info(
            f"Training on {sizes[0]:,} controls ({labels.names[0]!r}) and {sizes[trains][1:].sum():,} cells of "
            f"{trains.sum() - 1:,} perturbations; {is_held.sum():,} are held out."
        )
        if len(small := labels.names[(part == "unused") & (sizes > 0)]):
            logger.info(f"Left out, with under {min_cells} cells: {listing(small)}.")
        table = pd.DataFrame({"label": labels.names, "split": part, "n_cells": sizes})
        return cls._of(table, env, labels.carries[np.flatnonzero(trains)], seed)

    @classmethod
    def by_strongest_target(
        cls, labels: Labels, pool: np.ndarray, rows: np.ndarray, state: np.ndarray, min_cells: int, seed: int
    ) -> "Split":
        """With many guides, a cell joins the environment of its target that moves expression most.

        The reference is the controls, and the cells whose targets move it least. `pool` is from `training_pool`, and
        `state` has centred summaries of expression for the sample, which is at `rows`.
        """
        carried, n_targets = labels.carries[labels.codes[rows]].astype(np.float32), len(labels.target_names)
        strength = np.square(carried.T @ state).sum(axis=1) / np.maximum(carried.sum(axis=0), 1)
        order = np.argsort(-np.where(carried.sum(axis=0) >= min_cells, strength, 0), kind="stable")
        ranks = np.argsort(order)[labels.carries.indices]
        leading = np.append(n_targets, np.minimum.reduceat(ranks, labels.carries.indptr[1:-1]))[labels.codes]
        sizes = np.bincount(leading[rows], minlength=n_targets + 1)[:-1]
        sizes[sizes < max(min_cells, 1)] = 0
        kept = np.flatnonzero((sizes > 0) & (np.cumsum(sizes) <= (1 - _REFERENCE_SHARE) * len(rows)))
        if not len(kept):
            raise ValueError(f"No target sets apart min_cells={min_cells} of the training cells. Raise `max_cells`.")
        env_of_rank = np.zeros(n_targets + 1, np.intp)
        env_of_rank[kept] = 1 + np.arange(len(kept))
        env, n_carrying = np.where(pool >= 0, env_of_rank[leading], -1), labels.sizes() @ labels.carries
        held = np.flatnonzero(labels.sizes(pool >= 0) @ labels.carries == 0)
        logger.info(
            f"Most labels are too rare to be groups, so all {(env >= 0).sum():,} cells train the model: in "
            f"{len(kept):,} groups by their strongest target, and {(env == 0).sum():,} with the weakest as reference."
        )
        table = pd.DataFrame(
            {
                "label": [labels.names[0], *labels.target_names[order[kept]], *labels.target_names[held]],
                "split": np.repeat(["control", "train", "holdout"], [1, len(kept), len(held)]),
                "n_cells": np.append(np.bincount(env[env >= 0]), n_carrying[held]),
            }
        )
        carries = incidence(1 + np.arange(len(kept)), order[kept], (len(kept) + 1, n_targets))
        return cls._of(table, env, carries, seed)
