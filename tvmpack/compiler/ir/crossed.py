"""Winograd's inner product, which moves work from a CPU's multipliers to its idle adders.

    a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1

The last two terms are summed once for each row and once for each column. Of every four steps of
the depth, a register of even number crosses the first two so, and one of odd number the last two.
That leaves three multiplications in place of four.

Adding a to b loses digits unless they are of one size, so both sides are scaled to at most 1.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The packing of such weights.
CROSSED = "crossed"
# The operator of the "reduction" that stores a scaled row of the left-hand side. After the row
# come its terms for even and odd registers, its scale, and padding up to TAIL numbers.
BALANCE = "balance"
SCALE, TAIL = 2, 16
RUN = 4

# A sum's error follows the largest input, even one whose weight is 0. So weights are left alone if
# in some row or column more than this share is negligible beside the largest.
_MOST_NEGLIGIBLE, _NEGLIGIBLE = 1 / 3, 2.0**-9


class Balanced(NamedTuple):
    """The weights are `depth_scales[:, None] * values * column_scales`."""

    values: NDArray[Any]
    depth_scales: NDArray[Any]
    column_scales: NDArray[Any]
    column_terms: NDArray[Any]


def balanced(weights: NDArray[Any], lanes: int) -> Balanced | None:
    """For [depth, columns], unless their sums would lose accuracy."""
    values = np.array(weights, order="K")
    sizes = np.abs(values)
    by_column = sizes.max(axis=0)
    if not (by_column < 2.0**100).all():
        return None
    column_scales = 2 * _power_above(by_column)
    sizes /= column_scales
    by_depth = sizes.max(axis=1)
    depth_scales = _power_above(2 * by_depth).clip(max=1)
    live_rows, live_columns = by_depth > 0, by_column > 0
    counted = sizes >= _NEGLIGIBLE * depth_scales[:, None]
    for axis, own, others in ((0, live_columns, live_rows), (1, live_rows, live_columns)):
        counts = counted.sum(axis=axis, dtype="int32")
        if (counts[own] < (1 - _MOST_NEGLIGIBLE) * others.sum()).any():
            return None
    # Mixed signs keep the terms from piling up where all inputs or all weights are positive.
    depth_scales *= _signs(len(values))
    values /= column_scales
    values /= depth_scales[:, None]
    # A row or a column of zeros stays without effect.
    depth_scales[~live_rows], column_scales[~live_columns] = 0, 0
    return Balanced(values, depth_scales, column_scales, _column_terms(values, lanes))


def _power_above(sizes: NDArray[Any]) -> NDArray[Any]:
    """Scaling by a power of two rounds nothing."""
    powers: NDArray[Any] = np.ldexp(np.float32(1), np.frexp(sizes)[1].clip(min=-100))
    return powers


def _signs(count: int) -> NDArray[Any]:
    mixed = np.arange(count, dtype="uint32") * np.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
    return np.where(mixed >> 31, np.float32(-1), np.float32(1))


def _column_terms(values: NDArray[Any], lanes: int) -> NDArray[Any]:
    # Row after row, since NumPy's order of other sums differs between machines.
    even, odd = (
        np.multiply(values[k::RUN], values[k + 1 :: RUN], order="C").sum(axis=0, dtype="float64")
        for k in (0, 2)
    )
    return np.asarray(np.where(np.arange(values.shape[1]) // lanes % 2, odd, even), "float32")
