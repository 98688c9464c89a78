"""From stored values to those that the model sees."""

from dataclasses import dataclass, fields, replace

import numpy as np

from sc_cirrl._data._storage._blocks import Block, dense, scale_rows, stored_values


@dataclass(frozen=True)
class Scale:
    """How stored values relate to linear ones, which are in proportion to a cell's counts.

    stored = floor + curve(linear) / (slope · spread), where `floor` and `spread` describe a scaling of each gene.
    """

    #: "log" for log1p and "root" for the square root. "counts", "linear" and "unknown" values have no curve.
    curve: str = "unknown"
    #: For logs, the natural logarithm of their base.
    slope: float = 1.0
    floor: np.ndarray | None = None
    spread: np.ndarray | None = None
    #: Marks the genes whose floor and spread are exact, not filled in.
    is_exact: np.ndarray | None = None

    @property
    def is_straight(self) -> bool:
        return self.curve not in ("log", "root") and self.floor is None

    def matches(self, other: "Scale") -> bool:
        return all(np.array_equal(getattr(self, field.name), getattr(other, field.name)) for field in fields(self))

    def __getitem__(self, columns: np.ndarray) -> "Scale":
        if self.floor is None or self.spread is None or self.is_exact is None:
            return self
        return replace(self, floor=self.floor[columns], spread=self.spread[columns], is_exact=self.is_exact[columns])

    def __str__(self) -> str:
        name = {
            "counts": "raw counts",
            "linear": "normalised values that are not logged",
            "log": "log1p values" if self.slope == 1 else f"log values to base {np.exp(self.slope):.3g}",
            "root": "square roots",
            "unknown": "values that are not whole numbers",
        }[self.curve]
        return name if self.floor is None else f"{name}, scaled gene by gene"

    def undo(self, block: Block) -> Block:
        """Linear values from stored ones, in place where that is possible."""
        if self.floor is not None and self.spread is not None:
            block = (dense(block) - self.floor.astype(np.float32)) * self.spread.astype(np.float32)
            block[block < 1e-4] = 0  # what rounding left of a zero
        values = stored_values(block)
        with np.errstate(over="ignore"):
            if self.curve == "log":
                np.exp(values if self.slope == 1 else values * np.float32(self.slope), out=values)
                values -= 1
            elif self.curve == "root":
                np.square(values, out=values)
        return block

    def linear(self, values: np.ndarray) -> np.ndarray:
        """`undo`, leaving `values` as they are."""
        return values if self.is_straight else dense(self.undo(values.astype(np.float32)))

    def apply(self, block: Block) -> Block:
        """The inverse of `undo`."""
        values = stored_values(block)
        with np.errstate(invalid="ignore", divide="ignore"):
            if self.curve == "log":  # numpy's log and exp are several times faster than its log1p and expm1
                values += 1
                np.log(values, out=values)
            elif self.curve == "root":
                np.sqrt(values, out=values)
        if self.slope != 1:
            values /= np.float32(self.slope)
        if self.floor is None or self.spread is None:
            return block
        return (dense(block) / self.spread + self.floor).astype(np.float32)


UNKNOWN, COUNTS, LINEAR, LOG, ROOT = (Scale(curve) for curve in ("unknown", "counts", "linear", "log", "root"))


@dataclass(frozen=True)
class Transform:
    """Undo the stored scale, bring every cell to one depth, and put the result on the model's scale."""

    stored: Scale = UNKNOWN
    output: Scale = UNKNOWN
    #: The depth that cells are brought to, or `None` to leave them.
    target_sum: float | None = None
    #: Whether a cell's depth comes from `obs`, not from a sum of its genes.
    uses_depth_key: bool = False

    @property
    def is_identity(self) -> bool:
        return self.target_sum is None and self.stored.matches(self.output)

    @property
    def refuses_negatives(self) -> bool:
        return self.stored.is_straight and not self.output.is_straight

    def __getitem__(self, columns: np.ndarray) -> "Transform":
        return replace(self, stored=self.stored[columns], output=self.output[columns])

    def __call__(self, block: Block, depth: np.ndarray | None) -> Block:
        """Transform a block that the caller owns, in place where that is possible."""
        if self.is_identity:
            return block
        block = self.stored.undo(block)
        if depth is not None and self.target_sum is not None:
            scale_rows(block, self.target_sum / np.where(depth > 0, depth, self.target_sum))
        return self.output.apply(block)

    def __str__(self) -> str:
        stored = "values" if self.stored.curve == "unknown" else str(self.stored)
        if self.is_identity:
            return f"{stored}, as they are"
        if self.target_sum is None:
            return f"{stored}, as {self.output}"
        source = "`depth_key`" if self.uses_depth_key else "their sum"
        return f"{stored}, scaled to a depth of {self.target_sum:,.0f} by {source}, as {self.output}"
