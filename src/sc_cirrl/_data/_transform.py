"""From stored values to those that the model sees."""

from dataclasses import dataclass, replace

import numpy as np

from sc_cirrl._data._blocks import Block, dense, stored_values


@dataclass(frozen=True)
class Scale:
    """How stored values relate to linear ones, which are in proportion to a cell's counts.

    stored = floor + curve(linear) / (slope · spread), where `floor` and `spread` describe a scaling of each gene.
    """

    #: "linear", "log" for log1p, or "root" for the square root.
    curve: str = "linear"
    #: For logs, the natural logarithm of their base.
    slope: float = 1.0
    floor: np.ndarray | None = None
    spread: np.ndarray | None = None

    @property
    def is_linear(self) -> bool:
        return self.curve == "linear" and self.floor is None

    def __getitem__(self, columns: np.ndarray) -> "Scale":
        if self.floor is None or self.spread is None:
            return self
        return replace(self, floor=self.floor[columns], spread=self.spread[columns])

    def __str__(self) -> str:
        base = "log1p" if abs(self.slope - 1) < 1e-3 else f"log{np.exp(self.slope):.3g}"
        curve = {"linear": "linear", "log": base, "root": "square-root"}[self.curve]
        return f"{curve} values" if self.floor is None else f"{curve} values, scaled gene by gene"

    def undo(self, block: Block) -> Block:
        """Linear values from stored ones, in place where that is possible."""
        if self.floor is not None and self.spread is not None:
            block = (dense(block) - self.floor.astype(np.float32)) * self.spread.astype(np.float32)
            block[block < 1e-4] = 0  # what rounding left of a zero
        values = stored_values(block)
        if self.slope != 1:
            values *= np.float32(self.slope)
        with np.errstate(over="ignore"):
            if self.curve != "linear":
                (np.expm1 if self.curve == "log" else np.square)(values, out=values)
        return block

    def apply(self, block: Block) -> Block:
        """The inverse of `undo`."""
        values = stored_values(block)
        with np.errstate(invalid="ignore", divide="ignore"):
            if self.curve != "linear":
                (np.log1p if self.curve == "log" else np.sqrt)(values, out=values)
        if self.slope != 1:
            values /= np.float32(self.slope)
        if self.floor is None or self.spread is None:
            return block
        return (dense(block) / self.spread + self.floor).astype(np.float32)


LINEAR, LOG = Scale(), Scale("log")


@dataclass(frozen=True)
class Transform:
    """Undo the stored scale, bring every cell to one depth, and put the result on the model's scale."""

    stored: Scale = LINEAR
    #: The depth that cells are brought to, or `None` to leave them.
    target_sum: float | None = None
    #: Whether a cell's depth comes from `obs`, not from a sum of its genes.
    uses_depth_key: bool = False
    output: Scale = LINEAR

    @property
    def takes_counts(self) -> bool:
        return self.target_sum is not None and self.stored.is_linear

    def __getitem__(self, columns: np.ndarray) -> "Transform":
        return replace(self, stored=self.stored[columns], output=self.output[columns])

    def __str__(self) -> str:
        if self.target_sum is None:
            return "the values as they are" if self.output.is_linear else f"as {self.output}"
        source = "`depth_key`" if self.uses_depth_key else "their total"
        return f"{self.stored}, brought to a depth of {self.target_sum:,.0f} by {source}, as {self.output}"
