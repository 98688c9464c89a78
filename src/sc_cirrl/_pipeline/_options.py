"""The arguments of `tl.fit`, checked once and passed around together."""

from dataclasses import asdict, dataclass, fields
from typing import Any, get_args

import numpy as np

from sc_cirrl._data._labels import spell_all
from sc_cirrl._data._reader import TransformName
from sc_cirrl._data._screen import as_list
from sc_cirrl._head._head import check_gamma
from sc_cirrl._utils._messages import is_verbose, suggestion
from sc_cirrl._utils._settings import Training
from sc_cirrl._utils._types import MAX_LATENTS, EnvWeights, Objective


@dataclass(frozen=True)
class Options:
    """See `tl.fit`."""

    env_key: str
    response: list[str]
    control: list[str]
    holdout: list[str]
    gamma: Any
    n_latent: Any
    objective: Objective
    layer: str | None
    obsm: str | None
    mask_var: Any
    exclude: list[str]
    gene_symbols: str | None
    transform: TransformName
    depth_key: str | None
    batch_key: str | None
    target_key: str | None
    sep: str | None
    ignore: list[str]
    min_cells: int
    max_cells: int
    env_weights: EnvWeights
    modality: str | None
    rng: int
    training: Training

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Options":
        """Build from keyword arguments, every one of which must be known."""
        rest = dict(arguments)
        settings = {field.name: rest.pop(field.name) for field in fields(Training) if field.name in rest}
        for name in set(rest).difference(known := [field.name for field in fields(cls)]):
            raise TypeError(f"`{name}` is not an option here. {suggestion(name, [*known, *settings])}")
        rest |= {name: spell_all(rest[name]) for name in ("control", "holdout", "ignore", "exclude")}
        rest["response"] = list(dict.fromkeys(as_list(rest["response"])))
        if not isinstance(rest["rng"], int | np.integer):
            rest["rng"] = int(np.random.default_rng(rest["rng"]).integers(2**62))
        return cls(**rest, training=Training(**settings, progress=is_verbose()))

    def __post_init__(self) -> None:
        check_gamma(self.gamma)
        for name, kind in (("objective", Objective), ("env_weights", EnvWeights), ("transform", TransformName)):
            if getattr(self, name) not in get_args(kind):
                raise ValueError(f"`{name}` must be one of {get_args(kind)}, not {getattr(self, name)!r}.")
        if self.n_latent != "auto" and not (
            isinstance(self.n_latent, int | np.integer) and 0 < self.n_latent <= MAX_LATENTS
        ):
            raise ValueError(
                f"`n_latent` must be 'auto' or a whole number from 1 to {MAX_LATENTS}, not {self.n_latent!r}."
            )
        if not self.response:
            raise ValueError("`response` names nothing to predict.")
        if self.sep == "":
            raise ValueError("`sep` cannot be empty. Leave it as None if the labels are not combinations.")

    def as_params(self) -> dict[str, Any]:
        """The record to store. A mask given as an array shows in the stored predictors instead."""
        params = {field.name: getattr(self, field.name) for field in fields(self)}
        params |= asdict(params.pop("training"))
        del params["progress"]
        return params | {"mask_var": self.mask_var if isinstance(self.mask_var, str) else None}
