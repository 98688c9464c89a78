"""The arguments of a fit that say which cells and columns to read, and how."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from sc_cirrl._data._labels import spell_all
from sc_cirrl._data._screen import as_list

TransformName = Literal["auto", "none", "log1p", "log_normalize"]


@dataclass(frozen=True)
class Selection:
    """See `tl.fit`. Wherever a list is expected, one value or `None` will do."""

    env_key: str
    response: list[str] = field(default_factory=list)
    control: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    sep: str | None = None
    target_key: str | None = None
    layer: str | None = None
    obsm: str | None = None
    mask_var: Any = ...
    mask_obs: Any = None
    gene_symbols: str | None = None
    transform: TransformName = "auto"
    depth_key: str | None = None
    batch_key: str | None = None
    min_cells: int = 10
    max_cells: int = 100_000

    def __post_init__(self) -> None:
        for name in as_list(self.response):
            if not isinstance(name, str):
                raise TypeError(f"`response` takes a name or a list of names, not {type(name).__name__}.")
        for name in ("response", "control", "ignore", "exclude"):
            object.__setattr__(self, name, spell_all(getattr(self, name)))
        if self.transform not in get_args(TransformName):
            raise ValueError(f"`transform` must be one of {get_args(TransformName)}, not {self.transform!r}.")
        if self.sep == "":
            raise ValueError("`sep` cannot be empty. Leave it as None if the labels are not combinations.")
        if self.depth_key is not None and self.transform in ("none", "log1p"):
            raise ValueError(f"`depth_key` does not apply, as transform={self.transform!r} does not divide by depth.")
        if self.obsm is not None and self.mask_var is not ... and self.mask_var is not None:
            raise ValueError(
                "`mask_var` does not apply with `obsm`. Leave columns of the embedding out with `exclude`."
            )
        if both := set(self.control).intersection(self.ignore):
            raise ValueError(f"{min(both)!r} is in both `control` and `ignore`.")
