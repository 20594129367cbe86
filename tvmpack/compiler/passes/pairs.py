"""Store both sides of a quantised product as pairs of int16, which x86 multiplies in one step.

Each int32 holds two points of the depth that lie half of its innermost axis apart, so that the
pairs of a row are made from two contiguous runs.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping

import numpy as np

from tvmpack import dims
from tvmpack.compiler.ir import evaluate
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import PAIRS, Contraction
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Stage, Step
from tvmpack.compiler.passes.pack import in_panels
from tvmpack.dims import Interval

_INT32 = (-(2**31), 2**31 - 1)


def pair_integers(graph: Graph) -> None:
    producers = {stage.out: stage for stage in graph.stages}
    paired: dict[tuple[Buffer, int], Buffer] = {}
    steps: list[Step] = []
    for step in graph.steps:
        product = step.nest.contraction if isinstance(step, Stage) else None
        if isinstance(step, Stage) and product and _suits(product, producers):
            new = on_pairs(product, step, steps, paired)
            step.expr = ir.replace(step.expr, {product.reduction: new})
        steps.append(step)
    graph.steps = steps


def on_pairs(
    product: Contraction, user: Stage, steps: list[Step], paired: dict[tuple[Buffer, int], Buffer]
) -> Expr:
    """The sum on pairs. Unless `paired` has its left-hand side, a step for that is added."""
    key = product.left.data, dims.estimate(product.depth[-1].extent)
    if key not in paired:
        steps.append(_pairing(*key, user))
        paired[key] = steps[-1].writes[0]
    return _on_pairs(product, paired[key])


def has_shape_for_pairs(product: Contraction) -> bool:
    inner = product.depth[-1]
    row_start = product.left.offset - inner.dim
    return (
        product.left_stride(inner) == 1
        and dims.at_most(4, inner.extent)
        and inner.extent % 2 == row_start % inner.extent == 0
        and product.left.data.size % inner.extent == 0
    )


def _suits(product: Contraction, producers: Mapping[Buffer, Stage]) -> bool:
    if product.reduction.dtype != "int32" or not product.has_weights or product.left.op != "load":
        return False
    if product.packing or not has_shape_for_pairs(product):
        return False
    sides = product.left, product.right
    return all(-(2**15) <= bound < 2**15 for side in sides for bound in _bounds(side, producers))


def _bounds(expr: Expr, producers: Mapping[Buffer, Stage]) -> Interval:
    """Numbers that an int32 expression is sure to lie between."""
    match expr.op:
        case "const":
            return expr.data, expr.data
        case "load" if expr.data.data is not None:
            return int(expr.data.data.min(initial=0)), int(expr.data.data.max(initial=0))
        case "load" if expr.data in producers:
            return _bounds(producers[expr.data].expr, producers)
        case "cast" if expr.args[0].dtype in ("int8", "uint8", "int16"):
            limits = np.iinfo(expr.args[0].dtype)
            return limits.min, limits.max
        case "guard" | "select":
            ends = [end for branch in expr.args[1:] for end in _bounds(branch, producers)]
            return min(ends), max(ends)
        case "sub" if all(arg.op != "load" or arg.data not in producers for arg in expr.args):
            sides = [_bounds(arg, producers) for arg in expr.args]
            ends = list(itertools.starmap(operator.sub, itertools.product(*sides)))
            return min(ends), max(ends)
    return _INT32


def _pair(low: Expr, high: Expr) -> Expr:
    return ir.apply("and", ir.cast(low, "int32"), 0xFFFF) + ir.cast(high, "int32") * 0x10000


def _pairing(source: Buffer, length: int, user: Stage) -> Stage:
    shape = (source.size // length, length // 2)
    row, point = axes = ir.new_axes(shape)
    start = row.dim * length + point.dim
    places = start, start + length // 2
    halves = [ir.node("load", source.dtype, indices=(at,), data=source) for at in places]
    return Stage(Buffer(source.name, "int32", shape), axes, _pair(*halves), user.origins, flat=True)


def _on_pairs(product: Contraction, pairs: Buffer) -> Expr:
    *outer, inner = product.depth
    (point,) = ir.new_axes([inner.extent // 2])
    offset = (product.left.offset - inner.dim) // 2 + point.dim
    left = ir.node("load", "int32", indices=(offset,), data=pairs)
    halves = [ir.substitute(product.right, {inner: point.dim + s}) for s in (0, point.extent)]
    batch, depth, column = product.batch, (*outer, point), product.column
    values = evaluate.tabulate(_pair(*halves), [*batch, *depth, column])
    right = in_panels(product.right.data.name, values, batch, depth, column, PAIRS)
    return ir.reduce_over("add", depth, left * right)
