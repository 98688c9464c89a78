"""The arguments of `tl.fit`, grouped by the stage that reads them."""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

import numpy as np

from sc_cirrl._data import Selection, spell_all
from sc_cirrl._head import check_gamma
from sc_cirrl._latents import MAX_LATENTS
from sc_cirrl._utils._messages import listing, suggestion
from sc_cirrl._utils._networks import Training

Objective = Literal["auto", "paper"]
EnvWeights = Literal["cells", "uniform"]
_ONLY_FOR_PAPER = ("batch_norm", "skip")
_FOR_NETWORKS = ("width", "depth", "learning_rate", "schedule", "batch_size", "n_steps")


def _names(group: Any) -> list[str]:
    return [field.name for field in fields(group)]


def _changed(group: Any, names: tuple[str, ...]) -> list[str]:
    return [
        field.name for field in fields(group) if field.name in names and getattr(group, field.name) != field.default
    ]


@dataclass(frozen=True)
class Options:
    """See `tl.fit`."""

    selection: Selection
    training: Training
    holdout: Any = None
    modality: str | None = None
    objective: Objective = "auto"
    n_latent: Any = "auto"
    gamma: Any = "auto"
    env_weights: EnvWeights = "cells"
    rng: Any = 0

    @classmethod
    def of(cls, **arguments: Any) -> "Options":
        """Sort keyword arguments of `tl.fit` into their groups."""
        groups = {group: _names(group) for group in (Selection, Training)}
        own = [name for name in _names(cls) if name not in ("selection", "training")]
        known = [*own, *groups[Selection], *groups[Training]]
        for name in set(arguments).difference(known):
            raise TypeError(f"`{name}` is not an option here. {suggestion(name, known)}")
        selection, training, rest = (
            {n: arguments[n] for n in names if n in arguments} for names in (*groups.values(), own)
        )
        return cls(Selection(**selection), Training(**training), **rest)

    def __post_init__(self) -> None:
        object.__setattr__(self, "holdout", spell_all(self.holdout))
        if not isinstance(self.rng, int | np.integer):  # one seed serves every use of randomness
            object.__setattr__(self, "rng", int(np.random.default_rng(self.rng).integers(2**62)))
        check_gamma(self.gamma)
        for name, kind in (("objective", Objective), ("env_weights", EnvWeights)):
            if getattr(self, name) not in get_args(kind):
                raise ValueError(f"`{name}` must be one of {get_args(kind)}, not {getattr(self, name)!r}.")
        is_size = isinstance(self.n_latent, int | np.integer) and 0 < self.n_latent <= MAX_LATENTS
        if self.n_latent != "auto" and not is_size:
            raise ValueError(
                f"`n_latent` must be 'auto' or a whole number from 1 to {MAX_LATENTS}, not {self.n_latent!r}."
            )
        self._refuse_idle_settings()

    def _refuse_idle_settings(self) -> None:
        is_paper = self.objective == "paper"
        if not is_paper and (idle := _changed(self.training, _ONLY_FOR_PAPER)):
            raise ValueError(f"{listing(idle)} would have no effect without objective='paper'.")
        idle = _changed(self, ("gamma", "env_weights")) + _changed(self.training, () if is_paper else _FOR_NETWORKS)
        if idle and not self.selection.response:
            raise ValueError(f"{listing(idle)} would have no effect without a `response`.")

    def as_params(self) -> dict[str, Any]:
        """The record to store. A mask given as an array shows in the stored genes and cells instead."""
        params = {
            name: getattr(group, name) for group in (self, self.selection, self.training) for name in _names(group)
        }
        masks = {name: params[name] if isinstance(params[name], str) else None for name in ("mask_var", "mask_obs")}
        return {name: value for name, value in params.items() if name not in ("selection", "training")} | masks
