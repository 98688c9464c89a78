from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Training:
    """The user's training settings. `None` leaves one to the stage."""

    alpha: float = 0.1
    width: int | None = None
    depth: int | None = None
    batch_norm: bool = False
    skip: bool = True
    learning_rate: float | None = None
    schedule: Literal["one_cycle", "constant"] = "one_cycle"
    batch_size: int = 256
    n_steps: int | None = None
    device: str = "auto"

    @property
    def units(self) -> int:
        """The width of a hidden layer, for a stage with no rule of its own."""
        return self.width or 64

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))  # a `torch.device` could not be stored
        for name in ("width", "depth", "learning_rate", "batch_size", "n_steps"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"`{name}` must be positive, not {value!r}.")
        if not self.alpha >= 0:
            raise ValueError(f"`alpha` must be 0 or more, not {self.alpha!r}.")
        if self.schedule not in ("one_cycle", "constant"):
            raise ValueError(f"`schedule` must be 'one_cycle' or 'constant', not {self.schedule!r}.")
