"""The trained predictor: a ridge and a small network without each fold of perturbations, and lastly with all.

Arrays have these models first, unless stated. Responses are in standard deviations until the very end.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from sc_cirrl._utils._arrays import narrow_product
from sc_cirrl._utils._networks import Layers, forward

#: Cells times outputs, of the responses and of a hidden layer.
_VALUES_AT_ONCE = 2**17


@dataclass(frozen=True)
class Standardiser:
    """An infinite scale switches a column off."""

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Standardiser":
        """To unit variance, ignoring NaN and any column that varies only by rounding."""
        mean, spread = np.nanmean(values, 0, dtype=float), np.nanstd(values, 0, dtype=float)
        return cls(mean, np.where(spread > 1e-9 * np.abs(mean), spread, np.inf))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        standardised = values - self.mean
        standardised /= self.scale
        return standardised.astype(np.float32, copy=False)


@dataclass(frozen=True)
class Inputs:
    """What a network sees of a cell: the ridge's clearest genes, its prediction from the others, and a context."""

    #: The genes that are shown one by one, the clearest first.
    genes: np.ndarray
    shown: Standardiser
    #: The ridge's coefficients on those genes, standardised.
    shown_coef: np.ndarray
    #: Those on all the other genes as they come, as (genes, models, responses), and their intercepts.
    other_coef: np.ndarray
    other_intercept: np.ndarray
    #: Condenses the predictions from the other genes, where the responses are many.
    summary_axes: np.ndarray
    #: Standardises the context: the first latents, and the summaries of depth.
    context: Standardiser

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """The models share most of their genes: each gene once, and where `genes` are among those."""
        genes = np.unique(self.genes)
        return genes, np.searchsorted(genes, self.genes)

    def split(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shown genes, and the ridge's prediction from the others."""
        genes, position = self._distinct
        shown = x.T[genes][position]  # with the cells along the rows, a gene is quick to copy
        shown -= self.shown.mean[..., None]
        shown /= self.shown.scale[..., None]
        from_others = narrow_product(x, self.other_coef.reshape(x.shape[1], -1))
        from_others = from_others.reshape(len(x), *self.other_intercept.shape) + self.other_intercept
        return shown.mT, from_others.transpose(1, 0, 2)

    def joined(self, shown: np.ndarray, from_others: np.ndarray, context: np.ndarray) -> np.ndarray:
        """(models, cells, inputs), with the shown genes first."""
        n_shown, n_own = shown.shape[2], shown.shape[2] + self.summary_axes.shape[2]
        inputs = np.empty((len(shown), n_own + context.shape[1], len(context)), np.float32).mT
        inputs[..., :n_shown], inputs[..., n_shown:n_own] = shown, from_others @ self.summary_axes
        inputs[..., n_own:] = np.asfortranarray(self.context(context))
        return inputs


@dataclass(frozen=True)
class Novelty:
    """How far a cell lies from the training cells."""

    #: Cluster centres of each fold's cells, as (folds, centres, inputs).
    centres: np.ndarray
    #: The median squared distance of a training cell to its nearest centre.
    typical: float

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Squared distances over the typical one, as (models, cells). A model knows no centre of its own fold."""
        squares = (-2 * self.centres) @ points.T
        squares += np.square(self.centres).sum(2, keepdims=True)
        by_fold = np.maximum(squares.min(1) + np.einsum("ij,ij->i", points, points), 0)
        without_own = [np.delete(by_fold, fold, axis=0).min(0) for fold in range(len(by_fold))]
        return np.array([*without_own, by_fold.min(0)]) / self.typical


@dataclass(frozen=True)
class Models:
    inputs: Inputs
    layers: Layers
    novelty: Novelty

    def __call__(self, x: np.ndarray, context: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The networks' and the ridges' predictions, as (models, cells, responses), and the cells' novelty."""
        shown, from_others = self.inputs.split(x)
        inputs = self.inputs.joined(shown, from_others, context)
        network = forward(self.layers, inputs) + from_others * self.layers["gain"]
        return network, shown @ self.inputs.shown_coef + from_others, self.novelty(inputs[-1])


@dataclass(frozen=True)
class Blend:
    """Follows the networks where they can be trusted, and the ridge elsewhere."""

    #: The controls' mean predictions, as (models, 1, responses).
    network_level: np.ndarray
    ridge_level: np.ndarray
    #: Each response's shares in a cell where the networks are fully trusted.
    network_share: np.ndarray
    ridge_share: np.ndarray
    #: The networks have half the say at this novelty, or when their predictions have this variance.
    half_trust_novelty: np.ndarray
    half_trust_variance: np.ndarray

    def _mix(self, network: np.ndarray, ridge: np.ndarray, novelty: np.ndarray, variance: np.ndarray) -> np.ndarray:
        # A steep power costs the cells that are merely unusual nothing, and leaves the far ones to the ridge alone.
        doubt = np.minimum(novelty[:, None] / self.half_trust_novelty, 1e3) ** 8
        doubt = doubt + (variance / self.half_trust_variance) ** 2
        return (self.network_share + self.ridge_share) * ridge + self.network_share * (network - ridge) / (1 + doubt)

    def __call__(
        self, network: np.ndarray, ridge: np.ndarray, novelty: np.ndarray, fold: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        network, ridge = network - self.network_level, ridge - self.ridge_level
        # The models have equal say, but one that left out the only training cells nearby would spoil the rest.
        say = np.exp((1 - (1 + novelty) / (1 + novelty[-1])) / 2)
        average = partial(np.einsum, "mc,mcr->cr", say / say.sum(0))
        mean = average(network)
        together = self._mix(mean, average(ridge), novelty[-1], average((network - mean) ** 2))
        if (fold < 0).all():
            return together, together
        own = (fold, np.arange(len(fold)))
        alone = self._mix(network[own], ridge[own], novelty[own], np.zeros(1, np.float32))
        return together, np.where(fold[:, None] < 0, together, alone)


@dataclass(frozen=True)
class Predictor:
    models: Models
    blend: Blend
    #: Each response's standard deviation.
    unit: np.ndarray
    #: How many of the latents are in the context.
    n_latent: int

    def __call__(
        self, x: np.ndarray, latents: np.ndarray, depth: np.ndarray, fold: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's scores, which predict its responses less the controls'; and those of its fold's model alone."""
        context = np.column_stack([latents[:, : self.n_latent], depth])
        scores = np.empty((2, len(x), len(self.unit)), np.float32)
        step = max(_VALUES_AT_ONCE // (len(self.unit) + 64), 128)
        for rows in (slice(start, start + step) for start in range(0, len(x), step)):
            scores[:, rows] = self.blend(*self.models(x[rows], context[rows]), fold[rows])
        scores *= self.unit
        return scores[0], scores[1]
