"""From a screen's cells to what the effects' stage learns from, and to each perturbation's effect on each response."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._comparison import MIN_TESTED_CELLS, Contrast, Design, adjusted, compare, pvalue_of_differing
from sc_cirrl._data import Preprocessor
from sc_cirrl._effects import (
    EffectsModel,
    Estimate,
    Forecast,
    Process,
    Readouts,
    Shifts,
    Trained,
    best_estimate,
    choose_axes,
)
from sc_cirrl._head import Head, stacked_coef
from sc_cirrl._latents import Representation
from sc_cirrl._pipeline._comparing import Compared
from sc_cirrl._store import Encoded, Model, Result
from sc_cirrl._utils._cells import Cells


def summary_axes(cells: Cells, representation: Representation) -> np.ndarray:
    """(genes, read-outs), in float32."""
    decoder = representation.decoder
    return choose_axes(cells.x, cells.env, decoder.loadings, decoder.own_variance)


def _moved(readouts: Readouts, design: Design, summary: np.ndarray, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shifts in the read-outs, and their sampling variances."""
    return coef[: design.n_perturbations], readouts.sampling_in(design, summary, coef, design.noise)


def _learnt_by_seeing(design: Design, cells: Encoded, reliability: np.ndarray) -> np.ndarray:
    """What the models that saw a perturbation add to its score.

    It is not free of artefacts, so it counts only as far as the perturbation truly moves the genes.
    """
    return reliability * design.shift(cells.score - cells.left_out_score)


def _by_targets(training: Compared) -> tuple[Design, sparse.csr_array]:
    """The comparison with the guides of each target merged, and each row's targets."""
    targets = training.targets.sorted_indices()
    target_sets = [part.tobytes() for part in np.split(targets.indices, targets.indptr[1:-1])]
    row = pd.factorize(np.array(target_sets, object))[0]
    merged = sparse.csr_array((np.ones(len(row)), (np.arange(len(row)), row)))
    design = replace(training.design, carries=training.design.carries @ merged)
    return design, targets[np.unique(row, return_index=True)[1]]


def learn_effects(
    training: Compared,
    axes: np.ndarray,
    heads: list[Head],
    preprocessor: Preprocessor,
    representation: Representation,
) -> EffectsModel:
    """`training` compares the training cells alone."""
    decoder, cells, (design, targets) = representation.decoder, training.cells, _by_targets(training)
    readouts, left_out_score = Readouts.of(axes, decoder.loadings, decoder.own_variance), design.shift(training.score)
    blind, observed = training.blind(heads), training.observed
    residual = compare(design, observed - blind)
    moved = _moved(readouts, design, cells.summary, coef := design.fit(cells.summary))
    shifts = {
        "readouts": readouts.denoised(*moved),
        "latents": design.shift(training.latents),
        "left_out_score": left_out_score,
        "score": left_out_score + _learnt_by_seeing(design, cells, readouts.reliability(*moved)),
        "effect": design.shift(blind) + residual.shift,
        "n_measured": residual.n_cells,
    }
    trained = Trained(
        target_names=training.labels.target_names,
        target_pairs=np.column_stack(targets.nonzero()),
        fold=design.shared(cells.fold),
        is_own=(targets @ preprocessor.targets_response(training.labels.target_names)).toarray().astype(bool),
        **{name: values.astype(np.float32) for name, values in shifts.items()},
    )
    np.copyto(observed, blind, where=np.isnan(observed))
    is_reference = design.is_control if design.is_control.any() else design.is_used
    model = EffectsModel(
        readouts=readouts,
        slopes=readouts.slopes(design.within(cells.summary, coef), design.within(observed, design.fit(observed))),
        origin=cells.summary[is_reference].mean(axis=0, dtype=float),
        n_controls=int(is_reference.sum()),
        trained=trained,
        cell_variance=np.maximum(residual.pooled_variance, [1e-8 * head.spread()[1] for head in heads]),
        calibration=np.ones(len(heads)),
    )
    return replace(model, calibration=Process(model, stacked_coef(heads)).calibration())


def process_of(model: Model) -> Process:
    assert model.effects is not None
    return Process(model.effects, stacked_coef(model.heads))


@dataclass(frozen=True)
class Evidence:
    """All that one context's cells say about its perturbations. Arrays are (perturbations, responses)."""

    result: Result
    compared: Compared
    design: Design
    process: Process
    #: Each cell's prediction by the models that never saw its perturbation.
    cell_predictions: np.ndarray

    @classmethod
    def of_contexts(cls, result: Result, compared: Compared) -> dict[str | None, "Evidence"]:
        if result.reading.is_adapted:
            raise ValueError("Adapting absorbs the residuals that this needs. Use `predict` instead of `adapt`.")
        process, blind = process_of(result.model), compared.blind(result.model.heads)
        return {name: cls(result, compared, design, process, blind) for name, design in compared.designs.items()}

    @cached_property
    def blind(self) -> Contrast:
        return compare(self.design, self.cell_predictions)

    @cached_property
    def observed(self) -> Contrast:
        return compare(self.design, self.compared.observed)

    @cached_property
    def residual(self) -> Contrast:
        if not self.observed.n_cells.any():
            return self.observed
        return compare(self.design, self.compared.observed - self.cell_predictions)

    @cached_property
    def shifts(self) -> Shifts:
        compared, design, effects = self.compared, self.design, self.process.model
        names = compared.labels.target_names
        return Shifts(
            *_moved(effects.readouts, design, self.result.summary, design.fit(self.result.summary)),
            is_own=compared.hits_own(self.result.model.preprocessor.targets_response(names)),
            overlap=effects.trained.overlap(compared.targets, names),
            added_variance=self.result.added_variance[design.some_cells].mean(axis=0) * self.result.reading.is_new,
        )

    @property
    def is_unlike_training(self) -> np.ndarray:
        return self.process.model.far_variance(self.shifts.readouts, self.shifts.variances)[:, 0] > 0

    @cached_property
    def predicted(self) -> Forecast:
        return self.process.blind(self.shifts, self.blind.shift, self.design.shared(self.result.fold))

    @cached_property
    def estimate(self) -> Estimate:
        """In the fit's own cells, what training measured is what these cells measure, so it counts only once."""
        result, design, shifts, forecast = self.result, self.design, self.shifts, self.predicted
        if result.reading.is_new and shifts.overlap.nnz:
            reliability = self.process.model.readouts.reliability(shifts.readouts, shifts.variances)
            score = design.shift(self.compared.score) + _learnt_by_seeing(design, result, reliability)
            latents, coef = design.shift(self.compared.latents), self.process.coef[-1]
            forecast = self.process.informed(shifts, latents @ coef[:-1] + score * coef[-1])
        return best_estimate(forecast, self.blind, self.observed, self.residual)

    def has_reference(self, min_cells: int) -> np.ndarray:
        """Whether each response is measured in so many controls, if any are needed."""
        return (self.observed.n_controls >= min_cells) | self.design.has_many_targets

    def columns(self, level: float) -> dict[str, np.ndarray]:
        estimate, observed, predicted = self.estimate, self.observed, self.predicted.value
        is_measured, (low, high) = observed.n_cells > 0, estimate.interval(level)
        if_null = np.where(is_measured, observed.tail(estimate.z), self.blind.tail(estimate.z))
        if_null[self.blind.n_cells < MIN_TESTED_CELLS] = np.nan
        return {
            "n_cells": self.blind.n_cells,
            "n_measured": observed.n_cells,
            "effect": estimate.value,
            "effect_low": low,
            "effect_high": high,
            "pvalue": np.nan_to_num(np.maximum(if_null, estimate.wrong_sign), nan=1),
            "padj": np.nan_to_num(np.maximum(adjusted(if_null), estimate.wrong_sign), nan=1),
            "predicted": predicted,
            "observed": np.where(is_measured & self.has_reference(1), observed.shift, np.nan),
            "explained": np.where(is_measured, predicted, np.nan),
            "unexplained": np.where(is_measured, estimate.value - predicted, np.nan),
            "targets_response": self.shifts.is_own,
            "unlike_training": self.is_unlike_training[:, None],
        }


def effects_table(result: Result, compared: Compared, responses: list[int], level: float) -> pd.DataFrame:
    """See `tl.effects`."""
    contexts = Evidence.of_contexts(result, compared)
    parts = [evidence.columns(level) for evidence in contexts.values()]
    shape = len(parts), *parts[0]["effect"].shape
    columns = {name: np.broadcast_to([part[name] for part in parts], shape) for name in parts[0]}
    names = {"response": np.array(result.model.responses, object)}
    if None not in contexts:
        names["group"] = np.array(list(contexts), object)[:, None, None]
        variances = np.array([evidence.estimate.variance for evidence in contexts.values()])
        variances[columns["n_cells"] < MIN_TESTED_CELLS] = np.inf
        columns["padj_differs"] = adjusted(pvalue_of_differing(columns["effect"], variances))
    names["perturbation"] = compared.perturbations.to_numpy()[:, None]
    clarity = np.abs(columns["effect"]) / np.maximum(columns["effect_high"] - columns["effect_low"], 1e-300)
    order = np.lexsort((-clarity, columns["pvalue"]), axis=1)[..., responses]

    def listed(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(np.broadcast_to(values, shape)[..., responses], order, 1).transpose(2, 0, 1).ravel()

    table = pd.DataFrame({name: listed(values) for name, values in (names | columns).items()})
    return table[table["n_cells"] > 0].reset_index(drop=True)


def blind_effects(result: Result) -> pd.DataFrame:
    """Perturbations × responses: the effects from no measured cell."""
    compared = Compared.of(result, result.model.preprocessor.min_cells, by="label")
    (evidence,) = Evidence.of_contexts(result, compared).values()
    responses = pd.Index(result.model.responses, name="response")
    return pd.DataFrame(evidence.predicted.value, compared.perturbations, responses)
