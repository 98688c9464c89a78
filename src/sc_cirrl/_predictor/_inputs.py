"""What the networks see of a cell: the ridge's clearest genes, its prediction from the others, and some context."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._predictor._ridge import Ridges
from sc_cirrl._utils._linear import principal_axes

GENES_FOR_ONE_RESPONSE, _MAX_GENES = 48, 96
_CLEAR_Z = 1.5
_MAX_SUMMARIES = 16


@dataclass(frozen=True)
class Inputs:
    """Each model's view of the standardised genes. Arrays have the models first, unless stated."""

    #: The genes that a model's network sees one by one, the clearest first.
    genes: np.ndarray
    #: Whether each is shown at all, so that a model with few clear genes is not handed noise.
    is_shown: np.ndarray
    #: The ridge's coefficients on the genes that are shown.
    shown_coef: np.ndarray
    #: Those on all the other genes, as (genes, models, responses).
    other_coef: np.ndarray
    #: Condenses the predictions from the other genes, where the responses are many.
    summary_axes: np.ndarray

    @classmethod
    def of(cls, ridges: Ridges) -> "Inputs":
        n_models, n_genes, n_responses = ridges.coef.shape
        n_shown = min(int(GENES_FOR_ONE_RESPONSE * n_responses**0.2), _MAX_GENES)
        genes = np.argsort(-(ridges.z**2).sum(2), axis=1, kind="stable")[:, :n_shown]
        models = np.arange(n_models)[:, None]
        is_shown = (np.abs(ridges.z[models, genes]).max(2) > _CLEAR_Z) | (n_genes <= n_shown)
        shown_coef, other_coef = ridges.coef[models, genes] * is_shown[..., None], ridges.coef.copy()
        other_coef[models, genes] -= shown_coef
        n_summaries = min(n_responses, _MAX_SUMMARIES)
        axes = np.array([principal_axes(coef.T @ coef, n_summaries)[1] for coef in other_coef], np.float32)
        return cls(genes, is_shown, shown_coef, other_coef.transpose(1, 0, 2).copy(), axes)

    def shown(self, x: np.ndarray) -> np.ndarray:
        """(models, cells, shown genes)."""
        return x.take(self.genes, axis=1).transpose(1, 0, 2) * self.is_shown[:, None]

    def from_others(self, x: np.ndarray) -> np.ndarray:
        """The ridge's prediction from the genes that are not shown, as (models, cells, responses)."""
        n_genes, *shape = self.other_coef.shape
        return (x @ self.other_coef.reshape(n_genes, -1)).reshape(len(x), *shape).transpose(1, 0, 2)

    def for_networks(self, shown: np.ndarray, from_others: np.ndarray, context: np.ndarray) -> np.ndarray:
        """(models, cells, inputs), with the shown genes first."""
        shared = np.broadcast_to(context, (len(shown), *context.shape))
        return np.concatenate([shown, from_others @ self.summary_axes, shared], axis=2)
