"""NumPy arrays of every element type, including bfloat16, which NumPy itself lacks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack.errors import ArgumentError


def numpy_type(dtype: str) -> np.dtype[Any]:
    if dtype != "bfloat16":
        return np.dtype(dtype)
    try:
        # Imported here, because calling a bundle without bfloat16 must need only NumPy.
        import ml_dtypes
    except ImportError:
        remedy = 'Run "pip install ml_dtypes".'
        raise ArgumentError("NumPy has no bfloat16 without ml_dtypes", remedy=remedy) from None
    found: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return found


def converted(values: Any, dtype: str) -> NDArray[Any]:
    """`values` as `dtype`. Floats are rounded once, to the nearest even, and may overflow."""
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if dtype == "bfloat16" and array.itemsize >= 4 and array.dtype != "float32":
            array = _rounded_to_odd(array)
        return array.astype(numpy_type(dtype), copy=False)


def _rounded_to_odd(array: NDArray[Any]) -> NDArray[Any]:
    """As float32, with the last bit set if that is inexact, so that a second rounding is right."""
    if array.dtype.kind in "iu" and array.itemsize == 8:
        sticky = (array | ((array & 0x7FF) + 0x7FF)) >> 11 << 11
        array = np.where(np.abs(array.astype("float64")) >= 2.0**53, sticky, array)
    exact = array.astype("float64")
    near = exact.astype("float32")
    towards_zero = near.view("uint32") - (np.abs(near) > np.abs(exact))
    return np.asarray(towards_zero | (near != exact)).view("float32")
