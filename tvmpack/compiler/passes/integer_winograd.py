"""Transform the weights of a 3 x 3 convolution of bytes, where that is exact and gains."""

from __future__ import annotations

import math

import numpy as np

from tvmpack import dims
from tvmpack.compiler import choices
from tvmpack.compiler.ir import evaluate, integer_winograd, winograd
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.ir.integer_winograd import INTEGER_PACKINGS
from tvmpack.compiler.ir.steps import Stage
from tvmpack.compiler.passes.pack import in_panels
from tvmpack.compiler.passes.words import as_words, sum_of_words

# In multiply-adds of int16: to fetch a weight, and to transform an input and a sum.
_FETCH_COST, _INPUT_COST, _SUM_COST = 3, 9, 18
# With few patches, the weights cannot arrive any faster than this.
_LEAST_COST = 12
# The weights grow by 3.6 or 8 times, which a smaller gain does not pay for.
_LEAST_GAIN = 1.25


def transformed(product: Contraction, stage: Stage, direct_cost: float) -> Expr | None:
    """The sum for that schedule. `direct_cost` is that of a multiply-add without it."""
    if not winograd.applies(product, "int32") or product.depth[2].extent % 2:
        return None
    best = _best_packing(product, direct_cost)
    packing = choices.of_layer(stage).pick("transform", best, [*INTEGER_PACKINGS, None])
    if packing is None:
        return None
    m, values = (
        INTEGER_PACKINGS[packing],
        evaluate.view(product.right, [*product.depth, product.column]),
    )
    taps, matrix = values.reshape(9, -1, values.shape[-1]), integer_winograd.matrices(m).weights
    # Whole numbers this small are exact in floats, in whatever order they are added.
    planes = np.tensordot(np.kron(matrix, matrix).astype("float32"), taps.astype("float32"), 1)
    most = max(np.maximum(side, 0).sum(axis=(0, 1), dtype="int64").max() for side in (taps, -taps))
    if np.abs(planes).max() >= 2**15 or (255 * most) << integer_winograd.correction(m)[1] >= 2**31:
        return None
    words = as_words(planes.reshape(len(planes), -1, 2, planes.shape[-1]).swapaxes(2, 3))
    plane, depth = ir.new_axes(words.shape[:2])
    stored = in_panels(product.right.data.name, words, [plane], [depth], product.column, packing)
    # The schedule has its own addressing; the load only names the buffer.
    named = ir.node("load", "int32", indices=product.right.indices, data=stored.data)
    return sum_of_words(product, named)


def _best_packing(product: Contraction, direct_cost: float) -> str | None:
    sizes = (*product.rows[-2:], product.depth[2], product.column)
    height, width, channels, filters = (dims.estimate(axis.extent) for axis in sizes)

    def cost(packing: str | None) -> float:
        if packing is None:
            return 9 * height * width * channels * filters * direct_cost / _LEAST_GAIN
        m = INTEGER_PACKINGS[packing]
        patches = math.ceil(height / m) * math.ceil(width / m)
        transforms = patches * (channels * _INPUT_COST + filters * _SUM_COST)
        return (m + 2) ** 2 * (
            max(patches + _FETCH_COST, _LEAST_COST) * channels * filters + transforms
        )

    return min([None, *INTEGER_PACKINGS], key=cost)
