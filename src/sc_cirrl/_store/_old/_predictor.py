"""The predictor of format 2, for prediction only. Format 1 had none beside its encoder.

Its networks' inputs were clipped to the training range.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sc_cirrl._predictor import Blend, Novelty, Predictor, Standardiser
from sc_cirrl._store._plain import from_plain
from sc_cirrl._utils._networks import forward


@dataclass(frozen=True)
class _OldModels:
    genes: Standardiser
    context: Standardiser
    inputs: dict
    layers: dict
    low: np.ndarray
    high: np.ndarray
    novelty: Novelty

    def __call__(self, x: np.ndarray, context: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        x, inputs = self.genes(x), self.inputs
        shown = x.take(inputs["genes"], axis=1).transpose(1, 0, 2) * inputs["is_shown"][:, None]
        from_others = np.tensordot(x, inputs["other_coef"], 1).transpose(1, 0, 2)
        shared = np.broadcast_to(self.context(context), (len(shown), *context.shape))
        seen = np.concatenate([shown, from_others @ inputs["summary_axes"], shared], axis=2)
        inside = np.clip(seen, self.low, self.high)
        beyond = (shown - inside[..., : shown.shape[2]]) @ inputs["shown_coef"]
        network = forward(self.layers, inside) + from_others * self.layers["gain"] + beyond
        return network, shown @ inputs["shown_coef"] + from_others, self.novelty(seen[-1])


def stored_predictor(stored: dict[str, Any] | None) -> Predictor | None:
    """A predictor of format 2, also one that has been saved again since; or one of the present format."""
    if stored is None or "low" not in stored["models"]:
        return from_plain(Predictor | None, stored, "predictor/")
    models = from_plain(_OldModels, stored["models"], "predictor/models/")
    blend = from_plain(Blend, stored["blend"], "predictor/blend/")
    return Predictor(models, blend, stored["unit"], int(stored["n_latent"]))
