"""Fold a per-channel scale and shift, such as a batch norm, into the weights and bias before it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tvmpack import dims
from tvmpack.arrays import converted
from tvmpack.compiler.ir import evaluate
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import factors
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Stage
from tvmpack.dims import Axis
from tvmpack.dtypes import is_float


def fold_scales_into_weights(graph: Graph, widen: bool = False) -> None:
    """With `widen`, scaled 16-bit weights become float32, and so are not rounded again."""
    for stage in graph.stages:
        for reduction in ir.find(stage.expr, "reduce"):
            pair = factors(reduction)
            if pair and is_float(reduction.dtype) and is_tabulable(pair[1]):
                _fold(stage, reduction, *pair, reduction.dtype if widen else pair[1].dtype)


def is_tabulable(load: Expr) -> bool:
    """Whether `load` reads a constant, over axes whose extents are known at build time."""
    static = not any(dims.leaves(axis.extent) for axis in ir.free_axes(load))
    return load.op == "load" and static and evaluate.is_constant(load)


def stored(name: str, expr: Expr, axes: Sequence[Axis]) -> Expr:
    """A load of a new constant that holds `expr`, laid out in the order of `axes`."""
    used = [axis for axis in axes if axis in expr.leaves]
    buffer = ir.constant_buffer(name, evaluate.tabulate(expr, used))
    return ir.node("load", expr.dtype, indices=(ir.position(used),), data=buffer)


def _fits(values: Expr, axes: Sequence[Axis], dtype: str) -> bool:
    """Whether the values neither overflow in `dtype`, nor are all so small as to lose digits."""
    largest = np.abs(evaluate.tabulate(values, axes)).max(initial=0)
    least_normal = 2.0**-14 if dtype == "float16" else 2.0**-126
    return bool(largest >= least_normal and np.isfinite(converted(largest, dtype)))


def _fold(stage: Stage, reduction: Expr, source: Expr, weights: Expr, dtype: str) -> None:
    channels = [axis for axis in stage.loops if axis in weights.leaves]
    parents: dict[Expr, list[Expr]] = {}
    for part in ir.walk(stage.expr):
        for child in part.children:
            parents.setdefault(child, []).append(part)

    # Grow `top`, which equals `reduction * scale + shift`.
    top, scale, shift = reduction, ir.const(1, reduction.dtype), ir.const(0, reduction.dtype)
    while len(parents.get(top, [])) == 1 and parents[top][0].op in ("add", "sub", "mul", "div"):
        parent = parents[top][0]
        first = parent.args[0] is top
        other = parent.args[first]
        per_channel = other.leaves and other.leaves.issubset(channels)
        if not (
            per_channel and evaluate.is_constant(other) and (first or parent.op in ("add", "mul"))
        ):
            break
        top, shift = parent, ir.apply(parent.op, shift, other)
        if parent.op in ("mul", "div"):
            scale = ir.apply(parent.op, scale, other)
    if scale.op == "const" or not np.isfinite(evaluate.tabulate(scale, channels)).all():
        return
    name, axes = weights.data.name, [*channels, *reduction.axes]
    if not _fits(weights * scale, axes, dtype):
        return
    scaled = stored(name, ir.cast(weights * scale, dtype), axes)
    product = ir.reduce_over("add", reduction.axes, source * scaled)
    stage.expr = ir.replace(stage.expr, {top: product + stored(f"{name}.bias", shift, channels)})
