"""Which perturbation each cell received, and which genes a perturbation targets."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._data._screen import Screen, as_list
from sc_cirrl._utils._messages import listing, logger, suggestion

#: What other tools write for a cell without a guide, beside the spellings of a missing value.
_MISSING = {"", "nan", "NaN", "None", "<NA>", "*"}
UNASSIGNED = _MISSING | {"Negative", "negative", "Ignore", "unassigned", "Unassigned"}
_USUAL_CONTROLS = {"nontargeting", "nt", "ntc", "ctrl", "control", "dmso", "vehicle"}
_LIKE_A_CONTROL = re.compile(
    "intergenic|safe.?(harbo|target)|scrambl|no[nt]?.?target|control|untreated|vehicle|luciferase|no.?site"
    "|(?<![a-z])(sg)?(ntc?|ctrl|neg|negctrl|dmso|aavs1|e?gfp|lacz|mock)(g?[0-9]+)?(?![a-z0-9])",
    re.IGNORECASE,
)
#: IGVF numbers its control targets, as in `non-targeting|12`.
_NUMBERED = re.compile(r"([\w-]+)\|\d+\b")
#: What a guide's name puts before and after that of its gene. Unless set off, it is in lower case.
_MARKS = "sg|sh|si|g|s?grna|guide|ko|kd|oe|crispr[ia]?"
_WORD = re.compile(r"(?:[^\W_]|[.-])+")
_PREFIX = re.compile(rf"^((?i:{_MARKS})\d*[-.]|sg|sh|si|g)")
_SUFFIX = re.compile(rf"([-.](?i:{_MARKS})\d*|[-.]\d+|s?g\d+|KO|KD)$")


def spell(label: Any) -> str:
    """A label as text. 3 and 3.0 are one label, because a missing value turns a column of integers into floats."""
    if isinstance(label, str):
        return str(label)
    if pd.isna(label):
        return "nan"
    return str(int(label)) if isinstance(label, float | np.floating) and label.is_integer() else str(label)


def spell_all(labels: Any) -> list[str]:
    return list(dict.fromkeys(spell(label) for label in as_list(labels)))


def is_usual_control(label: str) -> bool:
    return re.sub(r"[-_ ]", "", label).casefold() in _USUAL_CONTROLS


def without_control_number(label: str) -> str:
    if "|" not in label:
        return label
    return _NUMBERED.sub(lambda match: match[1] if is_usual_control(match[1]) else match[0], label)


def _sorted_codes(text: Sequence[str] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's position among the distinct ones, and those in order."""
    names = sorted(set(text))
    position = dict(zip(names, count()))
    return np.array([position[name] for name in text], np.intp), np.array(names, dtype=object)


def _factorise(values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's code, and the sorted labels that occur. Missing values are the label "nan"."""
    codes, uniques = pd.factorize(values, use_na_sentinel=False)
    merged, labels = _sorted_codes([spell(label) for label in np.asarray(uniques, dtype=object)])
    return merged[codes], labels


def groups_in(screen: Screen, key: str, argument: str, is_needed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's code in a column of batches, cultures or wells, and their names. The cells marked must have one."""
    codes, names = _factorise(screen.obs(key, argument))
    if n_missing := np.isin(names, list(_MISSING))[codes[is_needed]].sum():
        raise ValueError(f"{n_missing:,} cells have no value of {argument}={key!r}. Label them or drop them.")
    return codes, names


def incidence(rows: Any, columns: Any, shape: tuple[int, int]) -> sparse.csr_array:
    """A boolean matrix that is true at these places."""
    places = np.asarray(rows, np.int32), np.asarray(columns, np.int32)
    return sparse.csr_array((np.ones(len(places[0]), bool), places), shape)


def joined(carries: sparse.csr_array, names: np.ndarray, sep: str) -> list[str]:
    """Each row's names in one string."""
    carries = carries.sorted_indices()
    parts, edges = names[carries.indices].tolist(), carries.indptr.tolist()
    return [sep.join(parts[start:stop]) for start, stop in pairwise(edges)]


def _readings(word: str) -> Iterator[str]:
    """A word, and then what is left of it as the marks of a guide come off."""
    while True:
        yield from (word, _PREFIX.sub("", word))
        if word == (word := _SUFFIX.sub("", word)):
            return


def targeting(target_names: Iterable[str], aliases: np.ndarray) -> sparse.csr_array:
    """(targets, features): whether a target is one of a feature's names, in any case, or is a guide's name for it.

    `sgSTAT1_2`, `STAT1g1` and `ENSG00000115415.12` are all STAT1. `STAT1-AS1` and `STAT10` are not.
    `aliases` has each feature's names with tabs between.
    """
    called = defaultdict(list)
    for feature, names in enumerate(aliases):
        for name in filter(None, names.split("\t")):
            called[re.sub(r"(?<=\d{11})\.\d+$", "", name).casefold()].append(feature)

    def features_of(word: str) -> list[int]:
        return next((called[name] for name in map(str.casefold, _readings(word)) if name in called), [])

    found = [
        features_of(target) or [j for word in _WORD.findall(target) if word != target for j in features_of(word)]
        for target in map(str, target_names)
    ]
    rows = np.repeat(np.arange(len(found)), [len(features) for features in found])
    return incidence(rows, list(chain.from_iterable(found)), (len(found), len(aliases)))


@dataclass(frozen=True)
class Labels:
    """Each cell's label, and each label's targets."""

    #: Positions in `names`: 0 for a control, and −1 for a cell that is unassigned or ignored.
    codes: np.ndarray
    #: The controls' name, and then the others in order.
    names: np.ndarray
    target_names: np.ndarray
    #: (labels, targets), boolean. The controls carry none.
    carries: sparse.csr_array

    def sizes(self, usable: np.ndarray | bool = True) -> np.ndarray:
        return np.bincount(self.codes[usable & (self.codes >= 0)], minlength=len(self.names))

    def are_too_rare(self, min_cells: int, usable: np.ndarray | bool = True) -> bool:
        """Whether most perturbed cells have a label that is too rare to be a group, and a target that is not."""
        sizes = self.sizes(usable)
        has_common_target = self.carries @ (sizes @ self.carries >= min_cells)
        return bool(2 * sizes[(sizes < min_cells) & has_common_target].sum() > sizes[1:].sum())

    def log_oddities(self) -> None:
        if n_unassigned := (self.codes < 0).sum():
            logger.info(f"Left out {n_unassigned:,} unassigned or ignored cells.")
        if alike := list(filter(_LIKE_A_CONTROL.search, self.target_names)):
            logger.info(
                f"These look like controls, but are perturbations unless `control=` lists them: {listing(alike)}."
            )


@dataclass(frozen=True)
class Labelling:
    """How to read the labels of a screen."""

    env_key: str
    #: There may be none, if most cells carry several targets.
    control: list[str]
    ignore: list[str]
    sep: str | None = None
    target_key: str | None = None

    @property
    def control_name(self) -> str:
        return ", ".join(self.control) or "no target"

    def _parts(self, label: str) -> list[str]:
        if label in self.control:
            return [label]
        label = without_control_number(label)
        return label.split(self.sep) if self.sep else [label]

    def split(self, label: str) -> frozenset[str]:
        """The targets that a label names."""
        return frozenset(self._parts(label)).difference(self.control, [""])

    def canonical(self, label: str) -> str:
        return self.sep.join(sorted(self.split(label))) if self.sep else label

    def _split_all(self, labels: Iterable[str]) -> tuple[sparse.csr_array, np.ndarray]:
        """`split` for many labels, as a matrix of labels × parts and the parts' sorted names."""
        number: defaultdict[str, int] = defaultdict(count().__next__)
        numbers: list[int] = []
        lengths = []
        for parts in map(self._parts, labels):
            numbers += map(number.__getitem__, parts)
            lengths.append(len(parts))
        position, names = _sorted_codes(list(number))
        matrix = incidence(np.repeat(np.arange(len(lengths)), lengths), position[numbers], (len(lengths), len(names)))
        kept = np.flatnonzero(~pd.Index(names, dtype=object).isin([*self.control, self.control_name, ""]))
        return matrix[:, kept], names[kept]

    def parse(self, labels: pd.Series, targets: pd.Series | None = None) -> Labels:
        """Read each cell's label, and its targets if they are in a column of their own."""
        codes, names = _factorise(labels)
        target_codes, target_names = (codes, names) if targets is None else _factorise(targets)
        # From here on, a row is a pair of a label and a target that occurs.
        pair_codes, pairs = pd.factorize(codes * len(target_names) + target_codes)
        label = pd.Index(names[pairs // max(len(target_names), 1)], dtype=object)
        target = pd.Index(target_names[pairs % max(len(target_names), 1)], dtype=object)
        has_target = ~target.isin(UNASSIGNED) | target.isin(self.control)
        parts, part_names = self._split_all(label)
        carries, target_names = (
            (parts, part_names) if targets is None else self._split_all(np.where(has_target, target, label))
        )
        is_ignored = label.isin(self.ignore)
        is_control = label.isin([*self.control, self.control_name])
        is_control |= has_target & (np.diff(carries.indptr) == 0) & ~is_ignored
        is_left_out = ~is_control & (label.isin(UNASSIGNED) | is_ignored | target.isin(self.ignore))
        perturbed = np.flatnonzero(~is_control & ~is_left_out & (np.diff(parts.indptr) > 0))

        position, names = _sorted_codes(joined(parts[perturbed], part_names, self.sep or ""))
        code = np.where(is_left_out, -1, 0)
        code[perturbed] = position + 1
        carries = incidence(position + 1, perturbed, (len(names) + 1, len(pairs))) @ carries
        used = np.flatnonzero(np.bincount(carries.indices, minlength=len(target_names)))
        names = np.array([self.control_name, *names], dtype=object)
        return Labels(code[pair_codes], names, target_names[used], carries[:, used].sorted_indices())

    def read(self, screen: Screen, step: int = 1) -> Labels:
        targets = screen.obs(self.target_key, "target_key").iloc[::step] if self.target_key else None
        return self.parse(screen.obs(self.env_key, "env_key").iloc[::step], targets)

    def _present(self, screen: Screen) -> list[set[str]]:
        """The labels in each label column, with a word that is only repeated (`ctrl+ctrl`) counted as that word."""
        keys = {"env_key": self.env_key} | ({"target_key": self.target_key} if self.target_key else {})
        present = []
        for argument, key in keys.items():
            labels = spell_all(np.asarray(screen.obs(key, argument).unique(), dtype=object))
            repeats = (parts[0] for parts in map(self._parts, labels) if parts.count(parts[0]) == len(parts))
            present.append({*labels, *repeats})
        return present

    def usual_controls(self, screen: Screen) -> list[str]:
        """The labels present that are usual spellings of a control."""
        found = [sorted(filter(is_usual_control, labels)) for labels in self._present(screen)]
        return [label for label in next(filter(None, found), []) if label not in self.ignore]

    def has_controls(self, screen: Screen) -> bool:
        return any(label in labels for labels in self._present(screen) for label in self.control)

    def checked(self, screen: Screen) -> "Labelling":
        """Confirm that the labels given exist, and find the controls if they were not named."""
        if self.control or self.ignore:
            present = set().union(*self._present(screen))
            # Where every cell has many guides, a control guide may never come alone.
            if self.sep and not present.issuperset(self.control):
                present.update(replace(self, control=[])._split_all(present)[1])
            for argument, labels in (("control", self.control), ("ignore", self.ignore)):
                for label in set(labels).difference(present):
                    near = suggestion(label, sorted(present, key=len)[:10_000])
                    raise KeyError(f"{argument}={label!r} is not a label in {self.env_key!r}. {near}")
        if self.control:
            return self
        candidates = self.usual_controls(screen)
        if len(candidates) > 1:
            raise ValueError(f"Several labels could be the controls: {listing(candidates)}. Name them with `control=`.")
        if candidates:
            return replace(self, control=candidates)
        found = self.read(screen, step=1 + screen.adata.n_obs // 10_000)
        if 2 * found.sizes()[np.diff(found.carries.indptr) > 1].sum() > found.sizes().sum():
            return replace(self, control=[name for name in found.target_names if is_usual_control(name)])
        largest = screen.obs(self.env_key, "env_key").value_counts().index
        raise ValueError(
            f"No label in {self.env_key!r} is a usual name for controls. Name them with `control=`. "
            f"The largest groups are {listing(map(spell, largest))}."
        )
