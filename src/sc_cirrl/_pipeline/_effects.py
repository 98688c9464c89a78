"""From a result to each perturbation's effect on each response."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._effects import Effects, Estimate, Grouping, Shifts
from sc_cirrl._pipeline._batches import batch_codes
from sc_cirrl._pipeline._correcting import Spread, corrected, summarised_shifts
from sc_cirrl._pipeline._predicting import current_result
from sc_cirrl._store import Result
from sc_cirrl._utils._groups import group_means

_MIN_CONTROLS = 2


@dataclass(frozen=True)
class Contrasts:
    """A screen's cells by perturbation, to be compared with its controls."""

    result: Result
    #: The controls first.
    labels: pd.Index
    grouping: Grouping
    shifts: Shifts | None

    @classmethod
    def read(cls, data: Any, key: str | None) -> "Contrasts":
        result = current_result(data, key)
        return cls.of(result, batch_codes(data, key, result.model))

    @classmethod
    def of(cls, result: Result, batch: np.ndarray) -> "Contrasts":
        """`result` must be current: no label without cells, and `gene_means` of the cells that it has."""
        model, present = result.model, result.env.categories.astype(str)
        control, env_key = model.labelling.control_name, model.labelling.env_key
        if model.adapted:
            raise ValueError("Adapting absorbs the residuals that this needs. Use `predict` instead of `adapt`.")
        if not len(present):
            raise ValueError(f"These cells have no labels in {env_key!r}. Pass `env_key=` to `predict`.")
        if (n_controls := (result.env == control).sum() if control in present else 0) < _MIN_CONTROLS:
            raise ValueError(
                f"An effect is a difference from the controls, and these cells include {n_controls} ({control!r}). "
                "Predict the controls together with the perturbed cells, and name them with `control=` if need be."
            )
        if len(present) < 2:
            raise ValueError(f"These cells are all controls ({control!r}), so there is no effect to estimate.")
        labels = present.drop(control).insert(0, control).rename("perturbation")
        group = np.append(labels.get_indexer(present), -1)[result.env.codes]
        grouping = Grouping(group, batch, len(labels))
        return cls(result.centred_on_controls(), labels, grouping, summarised_shifts(model, labels))

    @cached_property
    def _training_env(self) -> np.ndarray:
        return self.result.model.training_env(self.labels)

    @cached_property
    def _targets(self) -> list[frozenset[str]]:
        return [self.result.model.labelling.split(label) for label in self.labels]

    def targets_response(self, response: int) -> np.ndarray:
        model = self.result.model
        own = model.environments["label"].iloc[model.own_pairs[model.own_pairs[:, 1] == response, 0]]
        name = model.responses[response]
        return self.labels.isin(own) | [name in targets for targets in self._targets]

    def effects(self, response: int) -> Effects:
        result, env, group = self.result, self._training_env, self.grouping.group
        head = result.model.heads[response]
        spread, offset = Spread.of(head), result.offset[:, response]
        predictions, observations = result.left_out[:, response] - offset, result.observed[:, response] - offset
        predicted = self.grouping.means(predictions, max(spread.response - spread.residual, 0))
        fold = np.where(env > 0, head.folds.scored_in[env], -1)
        correction = corrected(result.model, response, head, predicted.shift, self.shifts, fold)
        return Effects(
            predicted=predicted,
            observed=self.grouping.means(observations, spread.response),
            residual=self.grouping.means(observations - predictions, spread.residual),
            corrected=correction,
            added=group_means(result.added_variance[group >= 0, response], group[group >= 0], len(env)),
            response_variance=spread.response,
            is_own=self.targets_response(response),
            target=np.where(env > 0, head.folds.target[env], -1 - np.arange(len(env))),
        )


def blind_effects(result: Result) -> pd.DataFrame:
    """Perturbations × responses: the effects from no measured cell, with batches as the fit levelled them."""
    contrasts, responses = Contrasts.of(result, np.zeros(len(result.env), int)), result.model.responses
    values = {name: contrasts.effects(r).blind.value for r, name in enumerate(responses)}
    return pd.DataFrame(values, contrasts.labels).iloc[1:]


def significance_table(estimate: Estimate, labels: pd.Index, is_tested: np.ndarray, level: float) -> pd.DataFrame:
    """The estimates with their intervals and p-values, the clearest first."""
    from scipy.stats import false_discovery_control

    (low, high), pvalue = estimate.interval(level), estimate.pvalue
    columns = {"effect": estimate.value, "effect_low": low, "effect_high": high, "pvalue": pvalue}
    table = pd.DataFrame(columns, labels).iloc[np.lexsort((-np.abs(estimate.value) / (high - low), pvalue))]
    table = table[table.index.isin(labels[is_tested])]
    return table.assign(padj=false_discovery_control(table["pvalue"]))
