"""Which sums of products a GPU computes in tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction, any_product
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.ir.nest import Nest
from tvmpack.dims import Axis, Dim

# With fewer results for each batch, or a shorter depth, a tile would be mostly padding.
MIN_AREA, MIN_DEPTH = 64, 4


def tiled_product(nest: Nest) -> Contraction | None:
    """Unlike a CPU's tiles, a GPU's copy their operands, which may so have any indices."""
    product = any_product(nest.expr, nest.loops)
    if product is None or not product.rows or product.reduction.dtype == "bool":
        return None
    area = ir.extent_of([*product.rows, product.column])
    small = dims.at_most(area, MIN_AREA - 1)
    return None if small or dims.at_most(ir.extent_of(product.depth), MIN_DEPTH - 1) else product


class Matrix(NamedTuple):
    """An operand with plain strides, in elements."""

    start: Dim
    batch_stride: Dim
    by_depth: bool  # whether its depth is innermost
    leading: Dim  # the stride of the other axis


def as_matrix(side: Expr, product: Contraction, lines: Sequence[Axis]) -> Matrix | None:
    if side.op != "load":
        return None
    groups = (product.batch, lines, product.depth)
    batch, line, depth = (_joint_stride(side.offset, axes) for axes in groups)
    if batch is None or line is None or depth is None:
        return None
    start = dims.substitute(side.offset, {axis: 0 for axes in groups for axis in axes})
    length, count = ir.extent_of(product.depth), ir.extent_of(lines)
    if depth == 1 and (not lines or dims.at_most(length, line)):
        return Matrix(start, batch, True, line if lines else length)
    return Matrix(start, batch, False, depth) if line == 1 and dims.at_most(count, depth) else None


def _joint_stride(offset: Dim, axes: Sequence[Axis]) -> Dim | None:
    """The stride of `axes` taken as one, if they have one."""
    step = dims.stride(offset, axes[-1]) if axes else 0
    if step is None or any(isinstance(leaf, Axis) for leaf in dims.leaves(step)):
        return None
    rest = offset - step * ir.position(axes)
    return step if dims.leaves(rest).isdisjoint(axes) and dims.at_most(0, step) else None
