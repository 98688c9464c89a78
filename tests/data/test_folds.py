from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from sc_cirrl._data import Labelling, outer_folds
from sc_cirrl._data._split import inner_folds

DESIGNS = {
    "single genes": [{f"g{i}"} for i in range(20)],
    "three guides each": [{f"g{i // 3}"} for i in range(30)],
    "two genes": [{"a"}, {"b"}],
    "some pairs": [{f"g{i}"} for i in range(30)] + [{f"g{i}", f"g{(7 * i + 1) % 30}"} for i in range(30)],
    "all pairs": [set(pair) for pair in combinations("abcdefghij", 2)],
    "a hub": [{f"g{i}"} for i in range(12)] + [{"hub", f"g{i}"} for i in range(12)],
}


def labels_of(targets):
    guides = pd.Series([f"{i:03}" if i else "0" for i in range(len(targets))])
    return Labelling("guide", ["0"], [], "+").parse(guides, pd.Series(map("+".join, targets)))


def union(targets, mask):
    return set().union(*(members for members, marked in zip(targets, mask, strict=True) if marked))


@pytest.mark.parametrize("design", DESIGNS)
def test_inner_folds_score_only_unseen_targets(design):
    targets = list(map(frozenset, DESIGNS[design]))
    folds = inner_folds(labels_of([frozenset(), *targets]).carries[1:], np.random.default_rng(0))
    for fold, is_hidden in enumerate(folds.is_hidden):
        assert not union(targets, folds.scored_in[1:] == fold) & union(targets, ~is_hidden[1:])
        assert not is_hidden[0]
        assert (~is_hidden[1:]).sum() >= len(targets) // 3
    assert (folds.scored_in[1:] >= 0).mean() >= (0.2 if design == "all pairs" else 0.6)
    assert len(set(folds.target[1:])) == len(set(targets))


@pytest.mark.parametrize("design", DESIGNS)
def test_outer_folds_score_each_label_once_and_unseen(design):
    targets = [frozenset(), *map(frozenset, DESIGNS[design])]
    labels = labels_of(targets)
    folds = outer_folds(labels, np.ones(len(targets), bool), 5, np.random.default_rng(0), min_cells=1)
    for is_held, is_scored in folds:
        assert not union(targets, is_scored) & union(targets, ~is_held)
    np.testing.assert_array_equal(sum(is_scored for _, is_scored in folds), np.arange(len(targets)) > 0)
