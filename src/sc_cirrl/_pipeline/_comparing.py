"""A screen's cells, set up for the comparison with its controls. Every table of hits starts here."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._comparison import Design
from sc_cirrl._data import Labels, Screen, groups_in
from sc_cirrl._head import Head, linear_by_fit, stacked_coef
from sc_cirrl._store import Artefacts, Encoded, Result, find
from sc_cirrl._utils._messages import listing

By = Literal["label", "target"] | None
_MIN_CONTROLS = 2


def require_labels(cells: Encoded) -> None:
    if (cells.env.codes < 0).all():
        raise ValueError(
            f"These cells have no labels in {cells.reading.labelling.env_key!r}. Pass `env_key=` to `predict`."
        )


def stored_labels(cells: Encoded) -> Labels:
    targets = None if cells.target is None else pd.Series(cells.target)
    return cells.reading.labelling.parse(pd.Series(cells.env), targets)


def _refuse_edits(screen: Screen, result: Result) -> None:
    """The stored results follow from the labels and the responses as they were."""
    labelling, is_read, edited = result.reading.labelling, result.env.codes >= 0, []
    if {labelling.env_key, labelling.target_key or labelling.env_key}.issubset(screen.obs_keys):
        now = labelling.read(screen)
        codes = np.append(pd.Index(result.env.categories).get_indexer(pd.Index(now.names)), -1)[now.codes]
        edited += [labelling.env_key] * bool((codes != result.env.codes)[is_read].any())
    for name, kind, stored in zip(
        result.model.responses, result.model.preprocessor.kinds, result.observed.T, strict=True
    ):
        if kind == "obs" and (key := name.removeprefix("obs:")) in screen.obs_keys and not result.reading.is_adapted:
            values = pd.to_numeric(screen.obs(key, "response"), errors="coerce").to_numpy(float, na_value=np.nan)
            edited += [key] * (not np.allclose(values[is_read], stored[is_read], atol=0, equal_nan=True))
    if edited:
        raise ValueError(
            f"{listing(edited)} changed since these cells were predicted. "
            "Run `sc_cirrl.tl.predict(adata, adata)` to bring the results up to date."
        )


@dataclass(frozen=True)
class Compared:
    """The perturbations to report, a design for each context, and each cell's values without their artefacts."""

    cells: Encoded
    labels: Labels
    by: Literal["label", "target"]
    #: The labels other than the controls', or the targets.
    perturbations: pd.Index
    #: (perturbations, labels.target_names): the targets of each.
    targets: sparse.csr_array
    #: One for each value of `groupby`, or under the key None for all cells. They share their perturbations.
    designs: dict[str | None, Design]

    @classmethod
    def of(
        cls,
        cells: Encoded,
        min_cells: int,
        *,
        by: By = None,
        is_used: np.ndarray | bool = True,
        contexts: tuple[np.ndarray, np.ndarray] | None = None,
        replicate: np.ndarray | None = None,
    ) -> "Compared":
        """`contexts` are each cell's code and the codes' names."""
        if by not in ("label", "target", None):
            raise ValueError(f"`by` must be 'label' or 'target', not {by!r}.")
        require_labels(cells)
        labels = stored_labels(cells)
        is_used = (labels.codes >= 0) & is_used
        if not labels.codes[is_used].any():
            raise ValueError(f"These cells are all controls ({cells.control!r}), so there is nothing to compare.")
        needs_targets = labels.are_too_rare(min_cells, is_used) or not cells.reading.labelling.control
        by = by or ("target" if needs_targets else "label")
        n_labels, n_targets = labels.carries.shape
        if by == "target":
            names, of_label, targets = labels.target_names, labels.carries, sparse.eye_array(n_targets, format="csr")
        else:
            names, targets = labels.names[1:], labels.carries[1:]
            of_label = sparse.eye_array(n_labels, n_labels - 1, k=-1, format="csr")
        present = np.flatnonzero(labels.sizes(is_used) @ of_label)
        batch = None if cells.batch is None else cells.batch.codes
        carries = of_label[:, present][np.maximum(labels.codes, 0)]
        parts: dict[str | None, np.ndarray] = {None: is_used}
        if contexts is not None:
            parts = {contexts[1][code]: is_used & (contexts[0] == code) for code in np.unique(contexts[0][is_used])}
        designs = {name: Design.of(carries, part, batch, replicate) for name, part in parts.items()}
        for name, design in designs.items():
            _require_reference(design, cells.control, "These cells" if name is None else f"The cells of {name!r}")
        index = pd.Index(names[present], dtype=object, name="perturbation")
        return cls(cells, labels, by, index, sparse.csr_array(targets[present], dtype=bool), designs)

    @classmethod
    def read(
        cls,
        data: Any,
        key: str | None,
        result: Result,
        *,
        by: By = None,
        groupby: str | None = None,
        replicate_key: str | None = None,
    ) -> "Compared":
        """For the `result` that `read_result(data, key)` gave, with the arguments of `tl.effects`."""
        screen, is_used = screen_of(data, key), result.env.codes >= 0
        _refuse_edits(screen, result)
        contexts = None if groupby is None else groups_in(screen, groupby, "groupby", is_used)
        replicate = None if replicate_key is None else groups_in(screen, replicate_key, "replicate_key", is_used)[0]
        return cls.of(result, result.model.preprocessor.min_cells, by=by, contexts=contexts, replicate=replicate)

    @property
    def design(self) -> Design:
        """The only one, without `groupby`."""
        (design,) = self.designs.values()
        return design

    def hits_own(self, targeted: sparse.csr_array) -> np.ndarray:
        """(perturbations, features), from (labels.target_names, features): whether it targets the feature itself."""
        return (self.targets @ targeted).toarray().astype(bool)

    @property
    def _artefacts(self) -> Artefacts:
        return Artefacts.of(self.cells.artefacts, self.cells.score.shape[1])

    @cached_property
    def latents(self) -> np.ndarray:
        return self.cells.latents - self._artefacts.latents

    @property
    def score(self) -> np.ndarray:
        """That of the models that never saw the cell's perturbation."""
        return self.cells.left_out_score - self._artefacts.left_out_score

    @property
    def observed(self) -> np.ndarray:
        """Less the level of the cell's batch."""
        return self.cells.observed - (self.cells.offset + self._artefacts.observed)

    def blind(self, heads: list[Head]) -> np.ndarray:
        """(cells, responses): predictions by the models that never saw each cell's perturbation, less any level."""
        fold, intercept = self.cells.fold, np.array([head.centring_by_fit for head in heads]).T
        return linear_by_fit(stacked_coef(heads), fold, self.latents, self.score) + intercept[fold]


def screen_of(data: Any, key: str | None) -> Screen:
    """The AnnData that holds the model, within the MuData around it."""
    adata = find(data, key)[0]
    return Screen(adata, None if adata is data else data)


def _require_reference(design: Design, control: str, cells: str) -> None:
    if (n_controls := design.is_control.sum()) < _MIN_CONTROLS and not design.has_many_targets:
        raise ValueError(
            f"An effect is a difference from the controls. {cells} include {n_controls} ({control!r}). "
            "Predict the controls together with the perturbed cells, and name them with `control=` if need be."
        )
    if not design.replicate_dof:
        raise ValueError(f"{cells} have no perturbation in two replicates, so `replicate_key` shows no spread.")
