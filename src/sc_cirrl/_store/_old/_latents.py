"""The representations of formats 1 and 2, with format 1's default encoder, whose first latent is a prediction."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sc_cirrl._latents import ENCODERS, Decoder, Gaussians, Representation
from sc_cirrl._predictor import Novelty
from sc_cirrl._store._plain import from_plain
from sc_cirrl._utils._networks import Layers, forward, select

#: What format 1 left to the code, and the present format stores.
CONSTANTS = {
    "half_trust_novelty": 4.5**2,
    "half_trust_disagreement": 1.0,
    "max_gene_inputs": 48,
    "max_component_inputs": 8,
    "max_least_value": 10.0,
}
_CELLS_AT_ONCE = 2048
#: Format 1 kept nothing of the genes' distribution. With this variance, a missing gene cannot be filled in.
UNKNOWN_VARIANCE = 1e30


@dataclass(frozen=True)
class _EnsembleInputs:
    """What the networks see. `genes`, `gene_is_used` and `other_genes_coef` have a row for each fold, then for all."""

    mean: np.ndarray
    scale: np.ndarray
    genes: np.ndarray
    gene_is_used: np.ndarray
    other_genes_coef: np.ndarray
    components: np.ndarray
    summary_mean: np.ndarray
    summary_scale: np.ndarray


@dataclass(frozen=True)
class EnsembleEncoder:
    """Follows the networks where they can be trusted, and a ridge elsewhere."""

    inputs: _EnsembleInputs
    layers: Layers
    network_fold: np.ndarray
    ridge: np.ndarray
    low: np.ndarray
    high: np.ndarray
    novelty: Novelty
    n_latent: int
    y_scale: float
    residual_variance: float
    #: Of the networks and of the ridge.
    shares: np.ndarray
    control_mean: np.ndarray
    half_trust_novelty: float
    half_trust_disagreement: float
    max_gene_inputs: int
    max_component_inputs: int
    max_least_value: float

    def _read(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The networks' inputs as (folds + 1, cells, inputs), and the principal components."""
        inputs, centred = self.inputs, x - self.inputs.mean
        projected = centred @ (np.hstack([inputs.other_genes_coef.T, inputs.components]) / inputs.scale[:, None])
        others, components = np.split(projected, [len(inputs.genes)], axis=1)
        by_fold = [
            centred[:, genes] * (is_used / inputs.scale[genes])
            for genes, is_used in zip(inputs.genes, inputs.gene_is_used, strict=True)
        ]
        if x.shape[1] > self.max_gene_inputs:
            least = np.where(x > 0, x, np.inf).min(axis=1)
            depth = np.column_stack([x.mean(axis=1), (x > 0).mean(axis=1), np.minimum(least, self.max_least_value)])
            shared = [components[:, : self.max_component_inputs], (depth - inputs.summary_mean) / inputs.summary_scale]
            by_fold = [np.column_stack([genes, others[:, i], *shared]) for i, genes in enumerate(by_fold)]
        return np.array(by_fold, dtype=np.float32), components

    def _encode(self, x: np.ndarray) -> np.ndarray:
        inputs, components = self._read(x)
        inside = np.clip(inputs, self.low, self.high)
        outputs = [forward(select(self.layers, self.network_fold == i), own).mean(0) for i, own in enumerate(inside)]
        networks = (outputs + (inputs - inside) @ self.ridge)[..., 0] - self.control_mean[0]
        weights = np.bincount(self.network_fold) / len(self.network_fold)
        ridge = weights @ ((inputs @ self.ridge)[..., 0] - self.control_mean[1])
        doubt = (self.novelty(inputs[-1])[-1].astype(float) / self.half_trust_novelty) ** 2
        doubt += networks.var(0) / self.residual_variance / self.half_trust_disagreement**2
        score = self.shares.sum() * ridge + self.shares[0] * (weights @ networks - ridge) / (1 + doubt)
        return np.column_stack([self.y_scale * score, components[:, : self.n_latent - 1]])

    def __call__(self, x: np.ndarray, depth: np.ndarray) -> np.ndarray:
        return np.vstack(
            [self._encode(x[start : start + _CELLS_AT_ONCE]) for start in range(0, len(x), _CELLS_AT_ONCE)]
        )


OLD_ENCODERS: dict[str, type] = {"ensemble": EnsembleEncoder}


def _encoder_of_format_1(entry: dict[str, Any]) -> Any:
    recipe, weights, params = entry["recipe"], entry["weights"], entry["params"]
    if recipe == "recovered":
        return from_plain(ENCODERS[recipe], weights | {"kink_rounding": 0.06}, "weights/")
    is_ensemble = recipe == "ensemble"
    layers = [f"{kind}{i}" for i in range(1 + (params["depth"] or 1 + is_ensemble)) for kind in ("weight", "bias")]
    for name in {*layers, *["skip"] * bool(is_ensemble or params["skip"])}.difference(weights["layers"]):
        raise KeyError(f"weights/layers/{name}")
    return from_plain(EnsembleEncoder if is_ensemble else ENCODERS[recipe], weights | CONSTANTS, "weights/")


def migrated_representation(entry: dict[str, Any], n_genes: int) -> Representation:
    """A format 2 entry may itself hold a model of format 1, and then has no profile."""
    loadings = entry["loadings"]
    if entry["format_version"] == 1:
        encoder, profile = _encoder_of_format_1(entry), None
    else:
        encoder = from_plain((ENCODERS | OLD_ENCODERS)[entry["recipe"]], entry["weights"], "weights/")
        profile = entry["schema"]["profile"]
    if profile is None:
        decoder = Decoder(np.zeros(n_genes), np.zeros((n_genes, 1)), np.full(n_genes, UNKNOWN_VARIANCE))
        programs = np.full(np.shape(loadings if isinstance(loadings, np.ndarray) else loadings["of_latents"]), np.nan)
    else:
        decoder = from_plain(Decoder, profile["factors"], "schema/profile/factors/")
        programs = decoder.programs(loadings["of_latents"] / loadings["gene_sd"][:, None])
    # Neither format kept the Gaussians.
    unknown = np.full((entry["environments"]["split"].isin(["control", "train"]).sum(), programs.shape[1]), np.nan)
    return Representation(
        str(entry["recipe"]), encoder, decoder, programs, Gaussians(unknown, unknown), entry["history"], entry["elbow"]
    )
