"""Winograd's convolution on bytes, exactly: both transforms fit int16, and the sums wrap around.

The weights' matrix is scaled to whole numbers, so the result is a known multiple of the true one.
Its odd factor has an inverse modulo 2³², and its power of two costs as many of the top bits.
"""

from __future__ import annotations

import numpy as np

from tvmpack.compiler.ir import winograd

INTEGER_PACKINGS = {"integer_winograd2": 2, "integer_winograd4": 4}
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
# What makes the weights' matrix whole, as an odd number and a power of two.
_SCALES = {2: (1, 1), 4: (3, 3)}


def matrices(m: int) -> winograd.Matrices:
    inputs, weights, outputs = winograd.matrices(m, _POINTS[m])
    odd, power = _SCALES[m]
    weights = np.rint(weights * (odd << power))
    # The point at infinity leaves its odd factor to the outputs, or its weights would not fit.
    weights[-1] /= odd
    outputs[:, -1] *= odd
    return winograd.Matrices(inputs, weights, outputs)


def correction(m: int) -> tuple[int, int]:
    """Multiplying a result by the first, and shifting it right by the second, makes it true."""
    odd, power = _SCALES[m]
    return pow(odd**2, -1, 2**32), 2 * power
