"""Count a product's depth in 32-bit words, each of which holds several narrow integers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack import dims
from tvmpack.compiler.ir import evaluate
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import PANEL, Contraction
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.steps import Stage, Step
from tvmpack.compiler.passes.pack import in_panels
from tvmpack.dtypes import itemsize


class Words:
    """Adds to `steps` the copies of left-hand sides that some products need."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._copies: dict[tuple[Buffer, str, int], Buffer] = {}

    def with_dense_rows(self, product: Contraction, user: Stage) -> Contraction:
        """`product`, on a left-hand side whose innermost loop of the depth is contiguous."""
        if product.left_stride(product.depth[-1]) == 1:
            return product
        outer = [axis for axis in (*product.batch, *product.rows) if axis in product.left.leaves]
        axes = (*outer, *product.depth)
        copy = Buffer(product.left.data.name, product.left.dtype, tuple(a.extent for a in axes))
        self.steps.append(Stage(copy, axes, product.left, user.origins, flat=True))
        left = ir.node("load", copy.dtype, indices=(ir.position(axes),), data=copy)
        return replace(product, left=left)

    def counted(self, product: Contraction, user: Stage, dtype: str) -> Contraction:
        """With dense rows of `dtype`. Its left-hand load names the first element of each word."""
        (*outer, (length, _)), each = product.depth_loops, 4 // itemsize(dtype)
        source = self._stored(product.left.data, dtype, -dims.estimate(length) % each, user)
        depth = ir.new_axes([*(extent for extent, _ in outer), dims.ceildiv(length, each)])
        steps = zip(depth, [*(stride for _, stride in outer), each], strict=True)
        offset = dims.substitute(product.left.offset, dict.fromkeys(product.depth, 0))
        offset += dims.total(axis.dim * stride for axis, stride in steps)
        left = ir.node("load", dtype, indices=(offset,), data=source)
        return replace(product, left=left, reduction=ir.node("reduce", "int32", axes=depth))

    def _stored(self, source: Buffer, dtype: str, spare: int, user: Stage) -> Buffer:
        """The `spare` elements of a row's last word meet weights of 0, but must be readable."""
        if (source.dtype, 0) == (dtype, spare):
            return source
        if (key := (source, dtype, spare)) not in self._copies:
            copy = self._copies[key] = Buffer(source.name, dtype, (source.size + spare,))
            (axis,) = axes = ir.new_axes(copy.shape)
            element = ir.cast(
                ir.node("load", source.dtype, indices=(axis.dim,), data=source), dtype
            )
            padded = ir.select(ir.inside(axis.dim, source.size), element, 0, lazy=True)
            self.steps.append(Stage(copy, axes, padded, user.origins, flat=True))
        return self._copies[key]


def weights_by_word(product: Contraction, each: int) -> NDArray[Any]:
    """As [batch, column, word, element], with zeros to fill the words and the panels."""
    values = evaluate.view(product.right, [*product.batch, product.column, *product.depth])
    batch, columns = (dims.estimate(ir.extent_of(x)) for x in (product.batch, [product.column]))
    length = dims.estimate(product.depth_loops[-1][0])
    values = values.reshape(batch, columns, -1, length)
    padded: NDArray[Any] = np.pad(
        values, [(0, 0), (0, -columns % PANEL), (0, 0), (0, -length % each)]
    )
    return padded.reshape(*padded.shape[:2], -1, each)


def as_words(values: NDArray[Any]) -> NDArray[Any]:
    """The last axis, of two numbers or four, as one int32."""
    return values.astype(f"<i{4 // values.shape[-1]}", order="C").view("<i4")[..., 0]


def panels_of_words(product: Contraction, values: NDArray[Any], packing: str) -> Expr:
    """For a product from `Words.counted`, a load of what `weights_by_word` gave."""
    matrices = as_words(values)[:, : product.column.extent].transpose(0, 2, 1)
    name = product.right.data.name
    return in_panels(name, matrices, product.batch, product.depth, product.column, packing)


def sum_of_words(product: Contraction, weights: Expr) -> Expr:
    term = ir.node("mul", "int32", (product.left, weights))
    # Even an axis of one step stays, since a product is recognised by its sum.
    return ir.node("reduce", "int32", (term,), axes=product.depth, data="add")
