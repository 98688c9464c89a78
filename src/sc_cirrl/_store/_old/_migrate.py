"""From a stored model of format 1 or 2, and its cells, to a `Model` and a `Result` that say the same."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data import Labelling, Screen
from sc_cirrl._head import Calibration, Drig, Head, Regression
from sc_cirrl._store._model import Genes, Model, Reading, Result
from sc_cirrl._store._old._effects import migrated_effects
from sc_cirrl._store._old._latents import migrated_representation
from sc_cirrl._store._old._predictor import stored_predictor
from sc_cirrl._store._old._preprocessor import migrated_preprocessor
from sc_cirrl._store._plain import checked, from_plain
from sc_cirrl._utils._cells import Folds

_MAX_FOLDS_OF_FORMAT_1 = 256


@dataclass(frozen=True)
class _Sums:
    """Each environment's sums of products of (1, latents), for each set of cells; and the rows of (score, response)."""

    of_latents: np.ndarray
    cell_set: np.ndarray
    of_responses: np.ndarray

    @classmethod
    def without_score(cls, sums: np.ndarray) -> "_Sums":
        last = np.insert(sums[:, -1], -1, 0, axis=1)
        return cls(sums[None, :, :-1, :-1], np.zeros(1, int), np.stack([0 * last, last], axis=1)[None])

    def __getitem__(self, response: int) -> np.ndarray:
        rows = self.of_responses[response]
        return np.block([[self.of_latents[self.cell_set[response]], rows[..., :-2].mT], [rows]])


@dataclass(frozen=True)
class _Heads:
    """Format 2's heads. Each had a ridge penalty towards one input, and format 1's were fitted to other sums."""

    sums: _Sums
    fitted_sums: _Sums | None
    folds: Folds
    env_weights: str
    is_own: np.ndarray
    min_cells: int
    uses_score: np.ndarray
    is_cautious: np.ndarray
    gamma: np.ndarray
    cautious_shrinkage: float
    shrinkage: float
    anchor: int
    follows_perturbed: bool

    @classmethod
    def of_format_1(cls, entry: dict[str, Any]) -> "_Heads":
        """It left out one group of targets at a time, and held the head to its first latent at every γ."""
        for name in {"sums", "cross_fitted", "group", "env_weights", "shrinkage"}.difference(head := entry["head"]):
            raise KeyError(f"head/{name}")
        fold = np.append(-1, np.unique(head["group"][1:], return_inverse=True)[1] % _MAX_FOLDS_OF_FORMAT_1)
        return cls(
            sums=_Sums.without_score(head["cross_fitted"]),
            fitted_sums=_Sums.without_score(head["sums"]),
            folds=Folds(fold == np.arange(fold.max() + 1)[:, None], fold, head["group"]),
            env_weights=str(head["env_weights"]),
            is_own=np.zeros((1, len(fold)), bool),
            min_cells=0,
            uses_score=np.array([False]),
            is_cautious=np.array([False]),
            gamma=np.array([entry["gamma"]]),
            cautious_shrinkage=0.0,
            shrinkage=float(head["shrinkage"]),
            anchor=0,
            follows_perturbed=False,
        )

    def regression(self, response: int, sums: _Sums) -> Regression:
        found = Regression(sums[response], self.folds, self.is_own[response], self.env_weights, self.min_cells)
        return found if self.uses_score[response] else found.without_score()

    def _penalised(self, moments: np.ndarray, shrinkage: float) -> np.ndarray:
        """The penalty, as pseudo-observations in both of DRIG's moments."""
        n_inputs = moments.shape[-1] - 1
        away = np.column_stack([np.eye(n_inputs), np.eye(n_inputs)[self.anchor]])
        weights = shrinkage * np.diagonal(moments[:, 1], axis1=1, axis2=2)[:, :-1]
        return moments + np.einsum("fi,ij,ik->fjk", weights, away, away)[:, None]

    def head(self, response: int) -> Head:
        scored, fitted = (self.regression(response, sums) for sums in (self.sums, self.fitted_sums or self.sums))
        is_held, gamma = self.uses_score[response], float(self.gamma[response])
        cautious = self._penalised(
            fitted.moments(with_own=False), self.cautious_shrinkage if is_held else self.shrinkage
        )
        coef = np.array([Drig(*moments).coef(1) for moments in cautious])
        level = scored.shared_levels(coef) * (is_held and self.follows_perturbed)
        head = scored.head_of(self._penalised(fitted.moments(with_own=True), self.shrinkage), coef, level, gamma)
        if self.fitted_sums is not None:
            shifts = fitted.head_of(fitted.moments(with_own=True), coef, level, gamma)
            head = replace(head, origin=shifts.origin, shift_axes=shifts.shift_axes, shift_growth=shifts.shift_growth)
        return replace(head, gamma=gamma, is_default=bool(self.is_cautious[response]))


def _calibration(entry: dict[str, Any], old: _Heads, heads: list[Head]) -> Calibration:
    if entry["format_version"] == 1:
        table = entry["calibration"]
        env, latents, score, y = table[:, 0].astype(int), table[:, 1:-1], np.zeros((len(table), 1)), table[:, -1:]
    else:
        env, latents, score, y = (entry["calibration"][name] for name in ("env", "latents", "score", "y"))
    if old.fitted_sums is not None:  # format 1's left-out latents had an origin of their own
        latents = latents + (heads[0].origin - old.regression(0, old.sums).means[0])[:-2]
    return Calibration(env, old.folds.scored_in[env], latents, score, y)


def _checked(entry: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no list of contents, and format 2's left out an empty `locations`."""
    if entry["format_version"] == 1:
        return entry
    return {"format_version": 2, "locations": {}} | checked(entry, entry["contents"])


def migrated_model(entry: dict[str, Any]) -> Model:
    entry = _checked(entry)
    preprocessor, environments = migrated_preprocessor(entry), entry["environments"][["label", "split", "n_cells"]]
    representation = migrated_representation(entry, len(preprocessor.genes))
    decoder, loadings = representation.decoder, entry["loadings"]
    if entry["format_version"] == 1:
        old, profile = _Heads.of_format_1(entry), None
        loadings = {"of_latents": loadings, "of_scores": 0 * loadings[:, :1], "gene_sd": np.ones(len(loadings))}
    else:
        old, profile = from_plain(_Heads | None, entry["regression"], "regression/"), entry["schema"]["profile"]
    responses, n_envs = range(len(preprocessor.responses)), environments["split"].isin(["control", "train"]).sum()
    heads = [old.head(response) for response in responses]
    return Model(
        params=dict(entry["params"]),
        preprocessor=preprocessor,
        environments=environments,
        folds=old.folds if heads else Folds(np.zeros((1, n_envs), bool), np.full(n_envs, -1), np.arange(n_envs) - 1),
        representation=representation,
        predictor=stored_predictor(entry.get("predictor")),
        predictor_history=entry.get("predictor_history"),
        heads=heads,
        calibration=_calibration(entry, old, heads) if heads else None,
        effects=migrated_effects(entry, [old.regression(r, old.sums) for r in responses], decoder) if heads else None,
        genes=Genes(
            on_latents=loadings["of_latents"],
            on_scores=loadings["of_scores"],
            sd=loadings["gene_sd"],
            control_mean=decoder.mean if profile is None else profile["control_x"],
            control_error=1 / decoder.precision_diagonal,
        ),
    )


def _by_label(entry: dict[str, Any], model: Model, env: pd.Categorical, control: str) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's summary and artefacts. Format 2 kept only each label's mean genes, which stand in for its cells'."""
    genes, decoder = model.genes, model.representation.decoder
    axes = np.zeros((len(genes.sd), 0)) if model.effects is None else model.effects.axes
    slopes = np.hstack([genes.on_latents, genes.on_scores, 0 * genes.on_scores]) / genes.sd[:, None]
    if (kept := entry.get("gene_means")) is None:
        return np.zeros((len(env), axes.shape[1]), np.float32), np.zeros((len(env), slopes.shape[1]), np.float32)
    labels, means, own = pd.Index(kept["labels"]), kept["means"], np.zeros(kept["means"].shape)
    origin = means[labels == control][0] if control in labels else genes.control_mean
    targeted = tuple(kept["targeted_pairs"].T)
    own[targeted] = replace(decoder, mean=origin).some_residuals(means, *targeted)
    rows = np.append(labels.get_indexer(env.categories), 0)[env.codes]
    return ((means - own) @ axes).astype(np.float32)[rows], (own @ slopes).astype(np.float32)[rows]


def migrated_result(entry: dict[str, Any], model: Model, found: dict[str, Any], screen: Screen) -> Result:
    """`found` has the slots that were stored. The others were worked out from them, or read from `obs`, when needed."""
    entry, env = _checked(entry), found["env"]
    labelling = from_plain(Labelling, {"sep": None, "target_key": None} | entry["labelling"])
    reading = Reading(labelling, dict(entry.get("locations", {})), bool(entry["applied"]), bool(entry["adapted"]))
    batch_key = reading.locations.get("batch_key", model.params.get("batch_key"))
    target, batch = (
        pd.Categorical(screen.obs(key, "").astype(str)) if key in screen.obs_keys else None
        for key in (labelling.target_key, batch_key)
    )
    training_env = np.append(model.training_env(env.categories, labelling.control_name), -1)[env.codes]
    summary, artefacts = _by_label(entry, model, env, labelling.control_name)
    arrays = {name: found[name] for name in ("latents", "score", "left_out_score", "observed", "predicted")}
    return Result(
        model=model,
        reading=reading,
        env=env,
        target=target,
        batch=batch,
        fold=model.blind_folds(training_env),
        summary=summary,
        offset=found["predicted"] - model.predict(found["latents"], found["score"]),
        added_variance=found.get("added_variance", np.zeros_like(found["score"])),
        artefacts=artefacts,
        **arrays,
    )
