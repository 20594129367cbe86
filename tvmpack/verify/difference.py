"""How far a result is from its reference."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack.dtypes import is_float

# Relative to the reference's largest magnitude. Other types must match exactly.
TOLERANCES = {"float32": 1e-4, "float64": 1e-10}
# Models mask scores with numbers from -10,000 down, which lie this many times below all others.
_MASK_VALUE, _MASK_GAP = -9_000.0, 100.0


def relative_error(actual: NDArray[Any], wanted: NDArray[Any]) -> float:
    """The largest difference over the largest magnitude; infinite if they cannot be compared."""
    if actual.shape[:1] == wanted.shape[:1] == (0,) and actual.ndim == wanted.ndim:
        # After a loop of no steps, ONNX Runtime gives 0 for the sizes that it never saw.
        sizes = zip(actual.shape, wanted.shape, strict=True)
        wanted = wanted.reshape([theirs or ours for ours, theirs in sizes])
    if actual.shape != wanted.shape or actual.dtype != wanted.dtype:
        return math.inf
    if np.array_equal(actual, wanted):
        return 0.0
    finite = np.isfinite(wanted)
    if not np.array_equal(np.isfinite(actual), finite):
        return math.inf
    infinite = np.isinf(actual) & np.isinf(wanted)
    if (actual[infinite] != wanted[infinite]).any():
        return math.inf
    ours, theirs = actual[finite].astype("float64"), wanted[finite].astype("float64")
    differences, magnitudes = np.abs(ours - theirs), np.abs(theirs)
    if not differences.any():
        return 0.0 if is_float(wanted.dtype.name) else math.inf
    if not magnitudes.any():
        return math.inf
    error = differences.max() / magnitudes.max()
    # Beside a mask's values, any fault in the rest would be too small to see.
    rest = theirs > _MASK_VALUE
    scale = max(magnitudes[rest].max(initial=0), 1)
    if not rest.all() and magnitudes[~rest].min() > _MASK_GAP * scale:
        error = max(error, differences[rest].max(initial=0) / scale)
    return float(error)


def rms_error(actual: NDArray[Any], wanted: NDArray[Any]) -> float:
    """The differences' root mean square over the reference's, where both are finite."""
    finite = np.isfinite(actual) & np.isfinite(wanted)
    ours, theirs = actual[finite].astype("float64"), wanted[finite].astype("float64")
    difference, scale = np.linalg.norm(ours - theirs), np.linalg.norm(theirs)
    return float(difference / scale) if scale else math.inf if difference else 0.0
