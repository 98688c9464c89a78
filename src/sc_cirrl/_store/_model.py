"""A fitted model, and beside it what it says of one screen's cells. The manual's page on storage describes both."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sc_cirrl._data import Labelling, Preprocessor, as_list
from sc_cirrl._effects import EffectsModel
from sc_cirrl._head import Calibration, Head
from sc_cirrl._latents import Representation
from sc_cirrl._predictor import Predictor
from sc_cirrl._utils._cells import Folds
from sc_cirrl._utils._messages import suggestion


@dataclass(frozen=True)
class Genes:
    """What training showed of each predictor."""

    #: The model's best linear approximation: the change in each output for one standard deviation of each gene.
    on_latents: np.ndarray
    on_scores: np.ndarray
    sd: np.ndarray
    #: In the controls: the gene's mean, and the decoder's squared error in predicting it from the other genes.
    control_mean: np.ndarray
    control_error: np.ndarray

    def on_predictions(self, heads: list[Head]) -> np.ndarray:
        """(genes, responses), for one standard deviation."""
        coef = np.array([head.coef for head in heads])
        return self.on_latents @ coef[:, :-1].T + self.on_scores * coef[:, -1]


@dataclass(frozen=True)
class Model:
    """All that was learnt. It is the same beside any cells."""

    params: dict
    preprocessor: Preprocessor
    #: Each label's split and number of cells.
    environments: pd.DataFrame
    folds: Folds
    representation: Representation
    #: None if no response gains by it.
    predictor: Predictor | None
    predictor_history: pd.DataFrame | None
    #: One for each response. Without any, the next two are None.
    heads: list[Head]
    calibration: Calibration | None
    effects: EffectsModel | None
    genes: Genes

    @property
    def responses(self) -> list[str]:
        return list(self.preprocessor.responses)

    @property
    def n_latent(self) -> int:
        return self.genes.on_latents.shape[1]

    @cached_property
    def trained(self) -> pd.Index:
        """The labels of the training environments, the controls first."""
        table = self.environments
        return pd.Index(table["label"][table["split"].isin(["control", "train"])].astype(str), name="perturbation")

    def training_env(self, labels: Any, control: str | None = None) -> np.ndarray:
        """The training environment with each of these labels, or −1. The label `control` is 0, whatever it is."""
        names = pd.Index(labels).astype(str)
        env = self.trained[1:].get_indexer(names)
        return np.where(names == control, 0, env + (env >= 0))

    def blind_folds(self, training_env: np.ndarray) -> np.ndarray:
        """For cells of these environments, the fold that never saw each. Controls are dealt out as in the fit."""
        fold = np.append(self.folds.scored_in, -1)[training_env]
        fold[training_env == 0] = np.arange((training_env == 0).sum()) % self.folds.n_folds
        return fold.astype(np.int16)

    def positions(self, response: Any) -> list[int]:
        """Where the named responses are among the model's; with no name, all of them."""
        if not self.heads:
            raise ValueError("This model was fitted without a response. Pass `response=` to `tl.fit`.")
        position = {name: i for i, name in enumerate(self.responses)}
        for name in (names := as_list(response)):
            if name not in position:
                raise KeyError(f"{name!r} is not a response of this model. {suggestion(name, position)}")
        return [position[name] for name in names] or list(position.values())

    def position(self, response: str | None) -> int:
        """Where one response is. It may be left unnamed if it is the only one."""
        if len(positions := self.positions(response)) > 1:
            raise KeyError(f"Choose one with `response=`. {suggestion('', self.responses)}")
        return positions[0]

    @cached_property
    def linear(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each response, the coefficients of the latents, that of its score, and the intercept."""
        coef = np.reshape([head.coef for head in self.heads], (len(self.heads), self.n_latent + 1))
        return coef[:, :-1], coef[:, -1], np.array([head.intercept for head in self.heads])

    def predict(self, latents: np.ndarray, score: np.ndarray) -> np.ndarray:
        """(cells, responses), before any batch's level is added."""
        coef, score_coef, intercept = self.linear
        predicted = score * score_coef
        if coef.any():  # the default head has only the score
            predicted += latents @ coef.T
        predicted += intercept
        return predicted


@dataclass(frozen=True)
class Reading:
    """How a screen's cells were read."""

    labelling: Labelling
    #: The arguments that say where its matrix, depths and batches are.
    locations: dict
    #: Whether they came through `predict` or `adapt` and not the fit, and whether through `adapt`.
    is_new: bool = False
    is_adapted: bool = False


class Artefacts(NamedTuple):
    """What the target's own transcript, depth and any background add to three of a cell's arrays."""

    latents: np.ndarray
    left_out_score: np.ndarray
    observed: np.ndarray

    @classmethod
    def of(cls, columns: np.ndarray, n_responses: int) -> "Artefacts":
        """Views of the one array that is stored."""
        return cls(*np.split(columns, columns.shape[1] - np.array([2, 1]) * n_responses, axis=1))


@dataclass(frozen=True)
class Encoded:
    """All that the tables need of a screen. Every array has a row for each cell, so any subset of them stands alone."""

    reading: Reading
    #: The perturbation, which is missing in a cell that is unassigned, empty or masked.
    env: pd.Categorical
    #: Its targets, if they have a column of their own; and its batch, if there are batches.
    target: pd.Categorical | None
    batch: pd.Categorical | None
    #: The fold whose models never saw the cell's perturbation or, for a control, the cell. It is −1 if no model did.
    fold: np.ndarray
    latents: np.ndarray
    #: The read-outs of the genes that effects are estimated from, already free of the artefacts below.
    summary: np.ndarray
    #: These are (cells, responses). The second score is that of the cell's fold, and `offset` its batch's level.
    score: np.ndarray
    left_out_score: np.ndarray
    observed: np.ndarray
    offset: np.ndarray
    #: What the cell adds to the squared error by being unlike the training screen.
    added_variance: np.ndarray
    #: The columns of `Artefacts`, side by side.
    artefacts: np.ndarray

    @property
    def control(self) -> str:
        return self.reading.labelling.control_name

    @property
    def added_risk(self) -> np.ndarray:
        """For each response, what these cells add to the training screen's MSE. In a fit, they are that screen."""
        return self.added_variance.mean(axis=0, dtype=float) * self.reading.is_new


@dataclass(frozen=True)
class Result(Encoded):
    """A screen's cells with their model and its predictions."""

    model: Model
    predicted: np.ndarray

    @classmethod
    def of(cls, model: Model, cells: Encoded) -> "Result":
        predicted = model.predict(cells.latents, cells.score)
        predicted += cells.offset
        arrays = {name: getattr(cells, name) for name in Encoded.__dataclass_fields__}
        return cls(**arrays, model=model, predicted=predicted)
