"""The trained predictor: a ridge and a small network without each fold of perturbations, and lastly with all."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._predictor._inputs import Inputs
from sc_cirrl._predictor._novelty import Novelty
from sc_cirrl._predictor._standardising import Standardiser
from sc_cirrl._utils._network import Layers, forward

_CELLS_AT_ONCE = 1024


@dataclass(frozen=True)
class Opinions:
    """What each model says of some cells. Predictions are standardised, and (models, cells, responses)."""

    network: np.ndarray
    ridge: np.ndarray
    #: (models, cells): see `Novelty`.
    novelty: np.ndarray


@dataclass(frozen=True)
class Models:
    genes: Standardiser
    #: Standardises the latents and the summaries of depth.
    context: Standardiser
    inputs: Inputs
    layers: Layers
    #: The training range of the networks' inputs. Beyond it only the ridge extrapolates.
    low: np.ndarray
    high: np.ndarray
    novelty: Novelty

    def __call__(self, x: np.ndarray, context: np.ndarray) -> Opinions:
        x = self.genes(x)
        shown, from_others = self.inputs.shown(x), self.inputs.from_others(x)
        inputs = self.inputs.for_networks(shown, from_others, self.context(context))
        inside = np.clip(inputs, self.low, self.high)
        beyond = (shown - inside[..., : shown.shape[2]]) @ self.inputs.shown_coef
        return Opinions(
            forward(self.layers, inside) + from_others * self.layers["gain"] + beyond,
            shown @ self.inputs.shown_coef + from_others,
            self.novelty(inputs[-1]),
        )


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
        doubt += (variance / self.half_trust_variance) ** 2
        return (self.network_share + self.ridge_share) * ridge + self.network_share * (network - ridge) / (1 + doubt)

    @staticmethod
    def _say(novelty: np.ndarray) -> np.ndarray:
        """Each model's weight in each cell: equal, unless its fold held the only training cells that lie near."""
        farther = (1 + novelty) / (1 + novelty[-1])
        say = np.exp((1 - farther) / 2)
        return say / say.sum(0)

    def __call__(self, opinions: Opinions, fold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        network, ridge = opinions.network - self.network_level, opinions.ridge - self.ridge_level
        say = self._say(opinions.novelty)[..., None]
        mean = (say * network).sum(0)
        variance = (say * (network - mean) ** 2).sum(0)
        together = self._mix(mean, (say * ridge).sum(0), opinions.novelty[-1], variance)
        if (fold < 0).all():
            return together, together
        own = (fold, np.arange(len(fold)))
        alone = self._mix(network[own], ridge[own], opinions.novelty[own], np.zeros(1))
        return together, np.where(fold[:, None] < 0, together, alone)


@dataclass(frozen=True)
class Predictor:
    models: Models
    blend: Blend
    #: Each response's standard deviation.
    unit: np.ndarray
    #: How many of the latents are among the context.
    n_latent: int

    def __call__(
        self, x: np.ndarray, latents: np.ndarray, depth: np.ndarray, fold: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's scores, which predict its responses less the controls'; and those of its fold's model alone."""
        context = np.column_stack([latents[:, : self.n_latent], depth])
        scores = np.empty((2, len(x), len(self.unit)), np.float32)
        for rows in (slice(start, start + _CELLS_AT_ONCE) for start in range(0, len(x), _CELLS_AT_ONCE)):
            scores[:, rows] = self.blend(self.models(x[rows], context[rows]), fold[rows])
        scores *= self.unit
        return scores[0], scores[1]
