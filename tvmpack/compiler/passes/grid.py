"""Find the integers and the scales that a constant was dequantised from.

Its values tell, whatever was folded into it on the way and whichever exporter did that.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

# The most that 8 bits can be from their zero point.
MAX_STEPS = 255
# The rounding errors of dequantising and of this test, as a share of a filter's largest weight.
_TOLERANCE = 2.0**-21
_FIRST_WITNESSES = 3


def on_grid(filters: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Each row as small integers, and its scale; None if any row is no multiple of such."""
    largest = np.abs(filters).max(axis=1, keepdims=True)
    if not np.isfinite(largest).all():
        return None
    shares = filters / np.where(largest > 0, largest, 1)
    # For each row, the numbers of steps that its largest weight may still be.
    counts = np.arange(1, MAX_STEPS + 1, dtype="float32")
    possible = np.ones((len(filters), MAX_STEPS), bool)
    for witness in shares.T[:: max(shares.shape[1] // _FIRST_WITNESSES, 1)]:
        possible &= _misses(witness[:, None], counts) <= 0
    chosen, rows = np.ones_like(largest), np.arange(len(filters))
    while rows.size:
        if not possible[rows].any(axis=1).all():
            return None
        chosen[rows, 0] = counts[possible[rows].argmax(axis=1)]
        misses = _misses(shares[rows], chosen[rows])
        wrong = misses.max(axis=1) > 0
        rows, worst = rows[wrong], misses[wrong].argmax(axis=1)
        possible[rows] &= _misses(shares[rows, worst, None], counts) <= 0
    return np.rint(shares * chosen).astype("int16"), (largest / chosen)[:, 0]


def _misses(shares: NDArray[Any], counts: NDArray[Any]) -> Any:
    """Positive where a weight is not a whole number of steps."""
    steps = shares * counts
    steps -= np.rint(steps)
    return np.abs(steps, out=steps) - counts * np.float32(_TOLERANCE)
