"""Which perturbation each cell received."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data._screen import Screen, as_list
from sc_cirrl._utils._messages import listing, logger, suggestion

_USUAL_CONTROLS = {"nontargeting", "nt", "ntc", "ctrl", "control", "dmso", "vehicle"}
_LIKE_A_CONTROL = (
    "intergenic|safe.?(harbo|target)|scrambl|no[nt]?.?target|control|untreated|vehicle|luciferase|no.?site"
    "|(?<![a-z])(sg)?(ntc?|ctrl|neg|negctrl|dmso|aavs1|e?gfp|lacz|mock)(g?[0-9]+)?(?![a-z0-9])"
)
UNASSIGNED = {"", "nan", "NaN", "None", "<NA>", "*"}


def spell(label: Any) -> str:
    """A label as text. 3 and 3.0 are one label, because a missing value turns a column of integers into floats."""
    if pd.isna(label):
        return "nan"
    return str(int(label)) if isinstance(label, float | np.floating) and label.is_integer() else str(label)


def spell_all(labels: Any) -> list[str]:
    return list(dict.fromkeys(spell(label) for label in as_list(labels)))


def is_usual_control(label: str) -> bool:
    return re.sub(r"[-_ ]", "", label).casefold() in _USUAL_CONTROLS


def factorise(values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's code, and the sorted labels that occur. Missing values are the label "nan"."""
    codes, uniques = pd.factorize(values, use_na_sentinel=False)
    labels, merged = np.unique(np.array([spell(label) for label in uniques], dtype=object), return_inverse=True)
    return merged[codes], labels


def targeting(targets: Sequence[Iterable[str]], aliases: Sequence[Iterable[str]]) -> np.ndarray:
    """(labels, features): whether one of a label's targets is one of the names of a feature."""
    features_called = defaultdict(list)
    for feature, names in enumerate(aliases):
        for name in names:
            features_called[name].append(feature)
    is_targeted = np.zeros((len(targets), len(aliases)), bool)
    for label, names in enumerate(targets):
        is_targeted[label, [feature for name in names for feature in features_called.get(name, ())]] = True
    return is_targeted


@dataclass(frozen=True)
class Labels:
    """Each cell's environment: 0 for a control, −1 for a cell that is unassigned or ignored."""

    codes: np.ndarray
    names: np.ndarray
    targets: list[frozenset[str]]

    def sizes(self, usable: np.ndarray) -> np.ndarray:
        return np.bincount(self.codes[usable & (self.codes >= 0)], minlength=len(self.names))

    def log_oddities(self) -> None:
        if n_unassigned := (self.codes < 0).sum():
            logger.info(f"Left out {n_unassigned:,} unassigned or ignored cells.")
        if alike := [name for name in self.names[1:] if re.search(_LIKE_A_CONTROL, name, re.IGNORECASE)]:
            logger.info(
                f"These look like controls, but are perturbations unless `control=` lists them: {listing(alike)}."
            )

    def categorical(self) -> pd.Categorical:
        return pd.Categorical.from_codes(self.codes, pd.Index(self.names)).remove_unused_categories()


@dataclass(frozen=True)
class Labelling:
    """How to read the labels of a screen."""

    env_key: str
    control: list[str]
    ignore: list[str]
    sep: str | None = None
    target_key: str | None = None

    @property
    def control_name(self) -> str:
        return ", ".join(self.control)

    def split(self, label: str) -> frozenset[str]:
        """The targets that a label names."""
        parts = label.split(self.sep) if self.sep and label not in self.control else [label]
        return frozenset(parts).difference(self.control, [""])

    def canonical(self, label: str) -> str:
        return self.sep.join(sorted(self.split(label))) if self.sep else label

    def _names_controls(self, label: str) -> bool:
        """Whether a label is a control's, or that of several control guides in one cell."""
        return label in self.control or (label not in UNASSIGNED and not self.split(label))

    def _present(self, screen: Screen) -> list[list[str]]:
        """The labels in each label column, with a word that is only repeated (`ctrl+ctrl`) counted as that word."""
        keys = {"env_key": self.env_key} | ({"target_key": self.target_key} if self.target_key else {})
        columns = [factorise(screen.obs(key, argument))[1] for argument, key in keys.items()]
        bare = replace(self, control=[])
        return [sorted({*labels, *(min(s) for s in map(bare.split, labels) if len(s) == 1)}) for labels in columns]

    def usual_controls(self, screen: Screen) -> list[str]:
        """The labels present that are usual spellings of a control."""
        found = [list(filter(is_usual_control, labels)) for labels in self._present(screen)]
        return [label for label in next(filter(None, found), []) if label not in self.ignore]

    def has_controls(self, screen: Screen) -> bool:
        return any(label in labels for labels in self._present(screen) for label in self.control)

    def checked(self, screen: Screen) -> "Labelling":
        """Confirm that the labels given exist, and find the controls if they were not named."""
        present = [label for labels in self._present(screen) for label in labels]
        for argument, labels in (("control", self.control), ("ignore", self.ignore)):
            for label in set(labels).difference(present):
                raise KeyError(f"{argument}={label!r} is not a label in {self.env_key!r}. {suggestion(label, present)}")
        if self.control:
            return self
        candidates = self.usual_controls(screen)
        if len(candidates) == 1:
            return replace(self, control=candidates)
        if candidates:
            raise ValueError(f"Several labels could be the controls: {listing(candidates)}. Name them with `control=`.")
        largest = screen.obs(self.env_key, "env_key").value_counts().index
        raise ValueError(
            f"No label in {self.env_key!r} is a usual name for controls. Name them with `control=`. "
            f"The largest groups are {listing(map(spell, largest))}."
        )

    def read(self, screen: Screen) -> Labels:
        codes, labels = factorise(screen.obs(self.env_key, "env_key"))
        target_codes, target_labels = (
            factorise(screen.obs(self.target_key, "target_key")) if self.target_key else (codes, labels)
        )
        pairs, pair_codes = np.unique(codes * len(target_labels) + target_codes, return_inverse=True)
        control_name = self.control_name
        names: list[str | None] = []
        targets: dict[str, frozenset[str]] = {}
        for label, target in zip(
            labels[pairs // len(target_labels)], target_labels[pairs % len(target_labels)], strict=True
        ):
            if label in self.control or (self._names_controls(target) and label not in self.ignore):
                names.append(control_name)
            elif label in UNASSIGNED or label in self.ignore or target in self.ignore:
                names.append(None)
            elif not self.split(label):
                names.append(control_name)
            else:
                names.append(name := self.canonical(label))
                targets[name] = targets.get(name, frozenset()) | self.split(label if target in UNASSIGNED else target)
        order = sorted(targets)
        position = {None: -1, control_name: 0} | {name: i for i, name in enumerate(order, start=1)}
        return Labels(
            np.array([position[name] for name in names], dtype=np.intp)[pair_codes],
            np.array([control_name, *order], dtype=object),
            [frozenset(), *(targets[name] for name in order)],
        )
