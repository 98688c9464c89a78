"""Dividing perturbations so that a model is scored only on targets that it has not seen."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from sc_cirrl._data._labels import Labelling, Labels, sharing
from sc_cirrl._utils._cells import Folds
from sc_cirrl._utils._messages import listing, logger, suggestion

N_INNER_FOLDS = 4
#: A fold's model should keep at least this share of the perturbations to learn from.
_LEAST_VISIBLE = 1 / 3

TargetSets = list[frozenset[str]]


def containing(labels: Labels, target_sets: Collection[frozenset[str]]) -> list[set[int]]:
    """For each set of targets, the environments that have all of them."""
    by_target = defaultdict(set)
    for env, targets in enumerate(labels.targets):
        for target in targets:
            by_target[target].add(env)
    return [set.intersection(*(by_target[t] for t in targets)) if targets else set() for targets in target_sets]


def held_out(labels: Labels, labelling: Labelling, holdout: list[str]) -> np.ndarray:
    """Mark every environment that has the targets of a held-out label: all its guides and combinations."""
    known = dict(zip(labels.names, labels.targets, strict=True))
    wanted = [known.get(labelling.canonical(label), labelling.split(label)) for label in holdout]
    is_held = np.zeros(len(labels.names), bool)
    for label, envs in zip(holdout, containing(labels, wanted), strict=True):
        if label in labelling.control:
            raise ValueError(f"The controls ({label!r}) cannot be held out: every fit is centred on them.")
        if not envs:
            raise KeyError(
                f"holdout={label!r} is not a perturbation in {labelling.env_key!r}. "
                + suggestion(label, labels.names[1:])
            )
        is_held[list(envs)] = True
    return is_held


def _families(sets: TargetSets) -> np.ndarray:
    """Number the target sets so that those linked by common targets share a number."""
    linked = DisjointSet(set().union(*sets))
    for members in sets:
        for target in members:
            linked.merge(min(members), target)
    lowest = {target: min(subset) for subset in linked.subsets() for target in subset}
    return np.unique(np.array([lowest[min(members)] for members in sets], dtype=object), return_inverse=True)[1]


def _sharing_a_target(sets: TargetSets, scored: TargetSets) -> np.ndarray:
    return sharing(sets, [frozenset().union(*scored)])[:, 0]


def _affordable(sets: TargetSets, candidates: np.ndarray) -> np.ndarray:
    """As many of the candidates as one fold can score, and still have perturbations to learn from."""

    def n_visible(chosen: np.ndarray) -> int:
        return int((~_sharing_a_target(sets, [sets[i] for i in chosen])).sum())

    needed = int(_LEAST_VISIBLE * len(sets))
    if n_visible(candidates) >= needed:
        return candidates
    ordered = np.array(sorted(candidates, key=lambda i: len(sets[i])))
    size = len(ordered)
    while size > 1 and n_visible(ordered[:size]) < needed:
        size = size * 3 // 4
    return ordered[:size]


def _by_leading_target(sets: TargetSets, n_folds: int, rng: np.random.Generator, *, most_used: bool) -> np.ndarray:
    """Each set goes to the fold of its most used target, or of its least used."""
    targets, uses = np.unique([target for members in sets for target in members], return_counts=True)
    order = np.lexsort((rng.permutation(len(targets)), -uses if most_used else uses))
    rank = dict(zip(targets[order], range(len(targets)), strict=True))
    return np.unique([min(map(rank.__getitem__, members)) for members in sets], return_inverse=True)[1] % n_folds


def _deal(sets: TargetSets, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Each target set's fold. A whole family costs the other folds nothing, so it stays together unless it is large."""
    family = _families(sets)
    if family.max() + 1 >= n_folds and np.bincount(family).max() <= 1.5 * len(sets) / n_folds:
        return (rng.permutation(family.max() + 1) % n_folds)[family]
    deals = [_by_leading_target(sets, n_folds, rng, most_used=most_used) for most_used in (True, False)]
    return max(
        deals, key=lambda deal: sum(len(_affordable(sets, np.flatnonzero(deal == fold))) for fold in range(n_folds))
    )


def _distinct(targets: TargetSets) -> tuple[TargetSets, np.ndarray]:
    """The distinct sets in a fixed order, and which of them each environment has."""
    sets = sorted(set(targets), key=sorted)
    number = {members: i for i, members in enumerate(sets)}
    return sets, np.array([number[members] for members in targets], np.intp)


def inner_folds(targets: TargetSets, rng: np.random.Generator) -> Folds:
    """Cross-fitting folds for the controls and for perturbations with these targets."""
    sets, which = _distinct(targets)
    dealt, scored_in = _deal(sets, N_INNER_FOLDS, rng), np.full(len(sets), -1)
    is_hidden = np.zeros((N_INNER_FOLDS, len(sets)), bool)
    for fold in range(N_INNER_FOLDS):
        scored = _affordable(sets, np.flatnonzero(dealt == fold))
        scored_in[scored] = fold
        is_hidden[fold] = _sharing_a_target(sets, [sets[i] for i in scored])
    if n_unscored := (scored_in[which] < 0).sum():
        logger.info(
            f"{n_unscored:,} perturbations get no left-out error: hiding all their targets leaves too few others."
        )
    return Folds(
        is_hidden=np.column_stack([np.zeros(N_INNER_FOLDS, bool), is_hidden[:, which]]),
        scored_in=np.append(-1, scored_in[which]),
        target=np.append(-1, which),
    )


def outer_folds(
    labels: Labels, is_eligible: np.ndarray, n_folds: int, rng: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each fold, mark the labels to hold out and those to score.

    A label is scored once, with every label that shares a target with it held out. Where combinations tie a screen
    together, that takes more folds than were asked for.
    """
    eligible = np.flatnonzero(is_eligible & np.array([bool(members) for members in labels.targets]))
    sets, which = _distinct([labels.targets[label] for label in eligible])
    if len(sets) < 2:
        targets = listing(frozenset().union(*sets))
        raise ValueError(f"Cross-validation needs at least 2 targets with enough cells; there is {targets}.")
    dealt = _deal(sets, n_folds, rng)
    pending = [np.flatnonzero(dealt == fold) for fold in np.unique(dealt)]
    masks: list[tuple[np.ndarray, np.ndarray]] = []
    while pending and len(masks) < 4 * n_folds:
        scored = _affordable(sets, candidates := pending.pop(0))
        if len(scored) < len(candidates):
            pending.append(np.setdiff1d(candidates, scored))
        is_held = _sharing_a_target(labels.targets, [sets[i] for i in scored])
        if not is_held[eligible].all():
            masks.append((is_held, np.isin(np.arange(len(is_held)), eligible[np.isin(which, scored)])))
    if not masks:
        raise ValueError("Every perturbation shares a target with every other, so none can be scored as unseen.")
    n_scored = sum(is_scored.sum() for _, is_scored in masks)
    if len(masks) != n_folds or n_scored < len(eligible):
        logger.info(f"Using {len(masks)} folds, which score {n_scored:,} of {len(eligible):,} perturbations as unseen.")
    return masks
