"""Winograd's convolution F(m x m, 3 x 3): where it applies, where it pays, and its matrices.

A patch of (m + 2)² inputs gives m² outputs with (m + 2)² multiplications in place of 9 m².
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from tvmpack import dims
from tvmpack.compiler.ir.contraction import Contraction

# The packing of weights that were transformed for each m.
PACKINGS = {"winograd2": 2, "winograd4": 4}
# These points round less than the textbook's ±1 and ±2, and are exact in binary.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# Fetching a weight from memory takes as long as using it for this many patches.
_FETCH_COST = 12
# Transforming one value takes as long as this many multiply-adds.
_TRANSFORM_COST = 8
# So many filters are transformed at a time, which then stay in the CPU's cache.
_BLOCK = 1 << 15


class Matrices(NamedTuple):
    """output = `outputs` (`weights` g ⊙ `inputs` d), along each of the two axes."""

    inputs: NDArray[Any]
    weights: NDArray[Any]
    outputs: NDArray[Any]


def matrices(m: int, finite_points: Sequence[float] = ()) -> Matrices:
    """By Toom-Cook: evaluate at the points and at infinity, multiply, and interpolate."""
    points = np.array(finite_points or _POINTS[m], "float64")
    others = [np.delete(points, i) for i in range(len(points))]
    inputs = [np.append(polynomial.polyfromroots(rest), 0) for rest in others]
    scales = np.array([np.prod(p - rest) for p, rest in zip(points, others, strict=True)])
    return Matrices(
        np.vstack([*inputs, polynomial.polyfromroots(points)]),
        np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], np.eye(3)[-1]]),
        np.vstack([np.vander(points, m, increasing=True), np.eye(m)[-1]]).T,
    )


def applies(product: Contraction, dtype: str = "float32") -> bool:
    """Whether `product` is a dense 3 x 3 convolution of stride 1."""
    extents = [axis.extent for axis in product.depth]
    shaped = len(extents) == 3 and extents[:2] == [3, 3] and len(product.rows) >= 2
    if not shaped or product.batch or product.reduction.dtype != dtype:
        return False
    steps = [product.left_stride(axis) for axis in product.depth]
    return steps == [*(dims.stride(product.left.offset, axis) for axis in product.rows[-2:]), 1]


def best_packing(product: Contraction) -> str | None:
    """The variant that should be fastest, or None for the direct sum."""
    # The batch is left out, so that variants which differ in it share their weights.
    height, width = (dims.estimate(axis.extent) for axis in product.rows[-2:])
    channels, filters = (dims.estimate(a.extent) for a in (product.depth[2], product.column))

    def cost(packing: str | None) -> float:
        if packing is None:
            return 0.8 * 9 * max(height * width, _FETCH_COST) * channels * filters
        m = PACKINGS[packing]
        patches = math.ceil(height / m) * math.ceil(width / m)
        products = max(patches, _FETCH_COST) * channels * filters
        return (m + 2) ** 2 * (products + patches * (channels + filters) * _TRANSFORM_COST)

    return min([None, *PACKINGS], key=cost)


def transformed_weights(filters: NDArray[Any], m: int) -> NDArray[Any]:
    """[3, 3, channels, columns] as [(m + 2)², channels, columns]."""
    matrix, (channels, columns) = matrices(m).weights, filters.shape[2:]
    planes = np.empty((m + 2, m + 2, channels, columns), "float32")
    step = max(_BLOCK // max(columns, 1), 1)
    for start in range(0, channels, step):
        # It is read in its own order first, since a gather from memory would be much slower.
        taps = filters[:, :, start : start + step].copy("K").astype("float64", order="C")
        row, (total, term) = np.empty_like(taps[0]), np.empty_like(taps[0, :2])
        for down, planes_of_row in zip(matrix, planes, strict=True):
            for across in range(3):
                _combine(down, taps[:, across], row[across], term)
            for factors, plane in zip(matrix, planes_of_row, strict=True):
                plane[start : start + step] = _combine(factors, row, total, term)
    return planes.reshape((m + 2) ** 2, channels, columns)


def _combine(
    factors: NDArray[Any], values: NDArray[Any], total: NDArray[Any], term: NDArray[Any]
) -> NDArray[Any]:
    """Not a matrix product: BLAS orders its sums differently on different machines."""
    first, *rest = ((c, value) for c, value in zip(factors, values, strict=True) if c)
    np.multiply(*first, out=total)
    for pair in rest:
        total += np.multiply(*pair, out=term)
    return total
