"""What effects need, from what formats 1 and 2 kept of the training perturbations."""

from typing import Any

import numpy as np

from sc_cirrl._effects._stage import EffectsModel
from sc_cirrl._head import Regression
from sc_cirrl._latents import Decoder


def migrated_effects(entry: dict[str, Any], regressions: list[Regression], decoder: Decoder) -> EffectsModel:
    """Format 2 has `gene_model`, and `gene_means` unless it was saved without cells. Format 1 has neither."""
    return EffectsModel(np.zeros((len(decoder.mean), 0), np.float32))
