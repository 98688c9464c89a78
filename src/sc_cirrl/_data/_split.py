"""Which cells a fit may learn from, and how they divide into folds."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from sc_cirrl._data._labels import Labelling, Labels
from sc_cirrl._utils._groups import balanced_sample, random_ranks
from sc_cirrl._utils._messages import listing, logger, suggestion

N_INNER_FOLDS = 4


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


def outer_folds(
    labels: Labels, is_eligible: np.ndarray, n_folds: int, rng: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Deal the targets into folds. For each, mark the environments to hold out and those to score.

    A combination is held out in the fold of each of its targets, and scored once, in that of the first.
    """
    targets = sorted(set().union(*(labels.targets[env] for env in np.flatnonzero(is_eligible))))
    if len(targets) < 2:
        raise ValueError(f"Cross-validation needs at least 2 targets with enough cells; there is {listing(targets)}.")
    if len(targets) < n_folds:
        logger.info(f"Using {len(targets)} folds, one for each target.")
    fold_of = dict(zip(targets, rng.permutation(len(targets)) % n_folds, strict=True))
    folds = [[fold_of.get(target, -1) for target in sorted(members)] for members in labels.targets]
    masks = [
        (np.array([fold in own for own in folds]), is_eligible & np.array([own[:1] == [fold] for own in folds]))
        for fold in range(n_folds)
    ]
    return [(is_held, is_scored) for is_held, is_scored in masks if is_scored.any()]


def _target_groups(targets: list[frozenset[str]]) -> np.ndarray:
    """Number the environments so that those with a target in common share a number.

    Where combinations tie most of a screen together, an environment goes with its first target instead.
    """
    linked = DisjointSet(set().union(*targets))
    for members in targets:
        for target in members:
            linked.merge(min(members), target)
    first = np.array([min(members) for members in targets], dtype=object)
    lowest = {target: min(subset) for subset in linked.subsets() for target in subset}
    groups = np.unique(np.array([lowest[target] for target in first], dtype=object), return_inverse=True)[1]
    return groups if np.bincount(groups).max() <= len(groups) / 3 else np.unique(first, return_inverse=True)[1]


@dataclass(frozen=True)
class Split:
    """The part that each environment and cell plays in one fit."""

    #: A row per environment: label, split, n_cells, targets_response.
    table: pd.DataFrame
    #: Each cell's index among the training environments (0 for a control), or −1.
    env: np.ndarray
    #: Each training environment's group of shared targets, with −1 for the controls.
    group: np.ndarray

    @classmethod
    def of(
        cls,
        labels: Labels,
        *,
        usable: np.ndarray,
        is_held: np.ndarray,
        is_own: np.ndarray,
        train_own: bool,
        min_cells: int,
    ) -> "Split":
        sizes = labels.sizes(usable)
        if sizes[0] < (needed := max(min_cells, N_INNER_FOLDS)):
            raise ValueError(
                f"Only {sizes[0]} control cells ({labels.names[0]!r}) have a response; a fit needs {needed}."
            )
        is_small, is_excluded = sizes < max(min_cells, 1), is_own & (not train_own)
        trains = ~(is_held | is_small | is_excluded)
        if trains.sum() < 2:
            reasons = {
                "held out": is_held,
                f"under min_cells={min_cells}": is_small,
                "target the response": is_excluded,
            }
            detail = "; ".join(f"{why}: {listing(labels.names[mask])}" for why, mask in reasons.items() if mask.any())
            raise ValueError(f"No perturbations are left to train on ({detail or 'the data hold only controls'}).")
        split = np.select([np.arange(len(sizes)) == 0, trains, is_held], ["control", "train", "holdout"], "unused")
        table = pd.DataFrame({"label": labels.names, "split": split, "n_cells": sizes, "targets_response": is_own})
        index = np.append(np.where(trains, np.cumsum(trains) - 1, -1), -1)
        groups = _target_groups([labels.targets[env] for env in np.flatnonzero(trains)[1:]])
        return cls(table, np.where(usable, index[labels.codes], -1), np.append(-1, groups))

    def sample(self, max_cells: int, rng: np.random.Generator) -> np.ndarray:
        """At most `max_cells` training cells, with every perturbation among them and a fifth kept for controls."""
        controls, perturbed = np.flatnonzero(self.env == 0), np.flatnonzero(self.env > 0)
        n_controls = min(len(controls), max(max_cells // 5, max_cells - len(perturbed)))
        if max_cells - n_controls < len(self.group) or n_controls < min(len(controls), 10 * N_INNER_FOLDS):
            raise ValueError(
                f"max_cells={max_cells} is too few for the controls and {len(self.group) - 1:,} perturbations."
            )
        chosen = [
            rows[balanced_sample(self.env[rows], size, rng)]
            for rows, size in ((controls, n_controls), (perturbed, max_cells - n_controls))
        ]
        return np.sort(np.concatenate(chosen))

    def folds(self, rng: np.random.Generator) -> np.ndarray:
        """Each cell's cross-fitting fold, or −1. Controls are dealt out too, so that their errors are comparable."""
        of_group = rng.permutation(self.group.max() + 1) % N_INNER_FOLDS
        fold = np.where(self.env > 0, of_group[self.group[self.env]], -1)
        controls = self.env == 0
        fold[controls] = random_ranks(self.env[controls], rng) % N_INNER_FOLDS
        return fold
