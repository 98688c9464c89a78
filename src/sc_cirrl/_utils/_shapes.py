from typing import Any

import numpy as np


def require_shapes(owner: Any, **shapes: tuple[str | int, ...]) -> None:
    """Refuse a stored part whose arrays do not fit together. Axes with the same name must have the same length."""
    lengths: dict[str | int, int] = {}
    for field, axes in shapes.items():
        if (array := getattr(owner, field)) is None:
            continue
        shape = np.shape(array)
        expected = tuple(
            axis if isinstance(axis, int) else lengths.setdefault(axis, length)
            for axis, length in zip(axes, shape, strict=False)
        )
        if len(shape) != len(axes) or shape != expected:
            wanted = " × ".join(f"{lengths[axis]} {axis}" if axis in lengths else str(axis) for axis in axes)
            raise ValueError(f"`{field}` has shape {shape}, and should be {wanted}.")
