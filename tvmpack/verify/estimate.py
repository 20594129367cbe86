"""What a model with 16-bit floats should give, and how far a right result may be from that.

Such a model has no single right result, since fusion drops some of its roundings. The reference
therefore runs in float32 twice, without them and with them all, and the gap sets the tolerance.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack.arrays import converted
from tvmpack.dtypes import is_float

# Relative to the largest magnitude: a unit in its last place, and the most that is ever allowed.
HALF_LIMITS = {"float16": (2.0**-10, 0.02), "bfloat16": (2.0**-7, 0.1)}
# For a result of roundings to fewer digits, where no reference tells how much they matter.
UNITS_IN_LAST_PLACE = 8


@dataclass(frozen=True)
class Estimate:
    precise: NDArray[Any]  # rounded by explicit casts only, and at the end
    stepwise: NDArray[Any]  # rounded after every operator
    tolerance: float
    unrounded: NDArray[Any]  # `precise` before its last rounding
    halves: tuple[str, ...]  # the model's 16-bit types

    def nearest(self, actual: NDArray[Any]) -> NDArray[Any]:
        """For each element, the nearer of the two results."""
        if not actual.shape == self.precise.shape == self.stepwise.shape:
            return self.precise
        ours, precise, stepwise = (
            a.astype("float64") for a in (actual, self.precise, self.stepwise)
        )
        with np.errstate(invalid="ignore"):
            nearer = np.abs(ours - stepwise) < np.abs(ours - precise)
        finite = np.isfinite(ours)
        return np.where(nearer | (finite != np.isfinite(precise)), self.stepwise, self.precise)


def estimate(precise: Any, stepwise: Any, dtype: str, halves: Collection[str]) -> Estimate:
    """For an output of type `dtype`, of a model that uses the 16-bit types `halves`."""
    source = np.asarray(precise), tuple(halves)
    precise, stepwise = converted(precise, dtype), converted(stepwise, dtype)
    if not is_float(dtype):
        return Estimate(precise, stepwise, 0, *source)
    finite = np.isfinite(precise) & np.isfinite(stepwise)
    first, second = precise[finite].astype("float64"), stepwise[finite].astype("float64")
    scale = np.abs(first).max(initial=0)
    gap = float(np.abs(first - second).max() / scale) if scale else 0
    unit, most = max(HALF_LIMITS[half] for half in halves)
    return Estimate(precise, stepwise, min(unit + 2 * gap, most), *source)
