"""A fitted model, as it is stored in `uns`. The manual's page on storage describes each field."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data import Labelling, Schema, as_list
from sc_cirrl._effects import GeneModel
from sc_cirrl._head import Calibration, Heads
from sc_cirrl._predictor import Predictor
from sc_cirrl._utils._messages import suggestion


@dataclass(frozen=True)
class Loadings:
    """The model's best linear approximation: the change in each output for one standard deviation of each gene."""

    of_latents: np.ndarray
    of_scores: np.ndarray
    gene_sd: np.ndarray


@dataclass(frozen=True)
class GeneMeans:
    """The cells beside the model, as groups: a row for each label."""

    labels: np.ndarray
    n_cells: np.ndarray
    #: (labels, genes), levelled by batch.
    means: np.ndarray
    #: (pairs, 2): the row and the column of each gene that a label targets.
    targeted_pairs: np.ndarray

    @property
    def targeted(self) -> np.ndarray:
        is_targeted = np.zeros(self.means.shape, bool)
        is_targeted[tuple(self.targeted_pairs.T)] = True
        return is_targeted


@dataclass(frozen=True)
class Model:
    params: dict
    schema: Schema
    #: Each label's split and number of cells.
    environments: pd.DataFrame
    #: (pairs, 2): each row of `environments` that targets a response, with that response's position.
    own_pairs: np.ndarray
    # Stage 1. `weights` is the encoder of that recipe.
    recipe: str
    weights: Any
    history: pd.DataFrame
    elbow: pd.DataFrame
    # Stage 2, unless no response gains by it.
    predictor: Predictor | None
    predictor_history: pd.DataFrame | None
    # Stages 3 and 4, unless there is no response.
    regression: Heads | None
    calibration: Calibration | None
    gene_model: GeneModel | None
    loadings: Loadings
    # The cells beside the model: how they were read, and whether by `predict` or `adapt` and not by the fit.
    labelling: Labelling
    locations: dict
    gene_means: GeneMeans | None
    #: For each response, what those cells add to the training screen's MSE by being unlike it.
    added_risk: np.ndarray
    applied: bool = False
    adapted: bool = False

    @property
    def responses(self) -> list[str]:
        return list(self.schema.responses)

    @property
    def n_latent(self) -> int:
        return self.loadings.of_latents.shape[1]

    @property
    def heads(self) -> Heads:
        if self.regression is None:
            raise ValueError("This model was fitted without a response. Pass `response=` to `tl.fit`.")
        return self.regression

    @cached_property
    def trained(self) -> pd.Index:
        """The labels of the training environments, the controls first."""
        table = self.environments
        return pd.Index(table["label"][table["split"].isin(["control", "train"])].astype(str), name="perturbation")

    def training_env(self, labels: Any) -> np.ndarray:
        """The training environment with each of these labels, or −1. The controls are 0, whatever they are called."""
        names = pd.Index(labels).astype(str)
        env = self.trained[1:].get_indexer(names)
        return np.where(names == self.labelling.control_name, 0, env + (env >= 0))

    def positions(self, response: Any) -> list[int]:
        """Where the named responses are among the model's; with no name, all of them."""
        n_responses, position = len(self.heads), {name: i for i, name in enumerate(self.responses)}
        for name in (names := as_list(response)):
            if name not in position:
                raise KeyError(f"{name!r} is not a response of this model. {suggestion(name, position)}")
        return [position[name] for name in names] or list(range(n_responses))

    def position(self, response: str | None) -> int:
        """Where one response is. It may be left unnamed if it is the only one."""
        if len(positions := self.positions(response)) > 1:
            raise KeyError(f"Choose one with `response=`. {suggestion('', self.responses)}")
        return positions[0]

    @cached_property
    def linear(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each response, the coefficients of the latents, that of its score, and the intercept."""
        heads = [self.heads[r] for r in range(len(self.responses))]
        coef = np.reshape([head.coef for head in heads], (len(heads), self.n_latent + 1))
        return coef[:, :-1], coef[:, -1], np.array([head.intercept for head in heads])

    def predict(self, latents: np.ndarray, score: np.ndarray) -> np.ndarray:
        """(cells, responses), before any batch's level is added."""
        coef, score_coef, intercept = self.linear
        return latents @ coef.T + score * score_coef + intercept
