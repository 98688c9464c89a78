import pytest

from sc_cirrl.pl._canvas import short, short_labels

GUIDE = "ENSG00000162434_JAK1_chr1_64833229_{}_minus_P1P2_hCRISPRi_v2_library"


@pytest.mark.parametrize(
    "labels",
    [
        [GUIDE.format(i) for i in range(12)],
        [f"{GUIDE}_{i}" for i in range(12)],
        [f"{i}_{GUIDE}" for i in range(12)],
    ],
)
def test_long_labels_are_cut_and_stay_distinct_wherever_they_differ(labels):
    shown = short_labels(labels)
    assert len(set(shown)) == len(labels)
    assert max(map(len, shown)) < 30


def test_labels_that_differ_in_two_far_places_stay_distinct():
    labels = [GUIDE.format(i) + j + GUIDE for i in "ab" for j in "ab"]
    assert len(set(short_labels(labels))) == 4


def test_short_and_repeated_labels_are_left_alone():
    assert short_labels(["JAK1", 2, GUIDE, GUIDE]) == ["JAK1", "2", short(GUIDE), short(GUIDE)]
