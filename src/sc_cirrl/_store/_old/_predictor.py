"""The predictor of format 2, for prediction only. Format 1 had none beside its encoder.

Its networks also saw some latents, and their inputs were clipped to the training range.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sc_cirrl._latents import ENCODERS, Representation
from sc_cirrl._predictor import Blend, Novelty, Predictor, Standardiser
from sc_cirrl._store._old._latents import OLD_ENCODERS
from sc_cirrl._store._plain import from_plain, to_plain
from sc_cirrl._utils._network import forward


@dataclass(frozen=True)
class _OldModels:
    genes: Standardiser
    context: Standardiser
    inputs: dict
    layers: dict
    low: np.ndarray
    high: np.ndarray
    novelty: Novelty
    #: Its own copy of the encoder, the genes that this reads, and how many of its latents are used.
    recipe: str
    encoder: dict
    latent_genes: np.ndarray
    n_latent: int

    def __call__(self, x: np.ndarray, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        latents = from_plain((ENCODERS | OLD_ENCODERS)[self.recipe], self.encoder)(x[:, self.latent_genes], depth)
        context = self.context(np.column_stack([latents[:, : self.n_latent], depth]))
        x, inputs = self.genes(x), self.inputs
        shown = x.take(inputs["genes"], axis=1).transpose(1, 0, 2) * inputs["is_shown"][:, None]
        from_others = np.tensordot(x, inputs["other_coef"], 1).transpose(1, 0, 2)
        shared = np.broadcast_to(context, (len(shown), *context.shape))
        seen = np.concatenate([shown, from_others @ inputs["summary_axes"], shared], axis=2)
        inside = np.clip(seen, self.low, self.high)
        beyond = (shown - inside[..., : shown.shape[2]]) @ inputs["shown_coef"]
        network = forward(self.layers, inside) + from_others * self.layers["gain"] + beyond
        return network, shown @ inputs["shown_coef"] + from_others, self.novelty(seen[-1])


def stored_predictor(stored: dict[str, Any] | None) -> Predictor | None:
    """The predictor of a model in the present format, which may have been migrated."""
    if stored is None or "encoder" not in stored["models"]:
        return from_plain(Predictor | None, stored, "predictor/")
    models = from_plain(_OldModels, stored["models"], "predictor/models/")
    return Predictor(models, from_plain(Blend, stored["blend"], "predictor/blend/"), stored["unit"])


def migrated_predictor(entry: dict[str, Any], representation: Representation) -> Predictor | None:
    if (stored := entry.get("predictor")) is None:
        return None
    models = stored["models"] | {"recipe": representation.recipe, "encoder": to_plain(representation.encoder)}
    models |= {"latent_genes": entry["schema"]["latent_genes"], "n_latent": stored["n_latent"]}
    return stored_predictor(stored | {"models": models})
