"""Operators that write where their indices say. Each element looks for the updates that hit it."""

from __future__ import annotations

import numpy as np

from tvmpack import dims
from tvmpack.compiler.frontends.onnx.elementwise import clamp
from tvmpack.compiler.frontends.onnx.movement import reshaped
from tvmpack.compiler.frontends.onnx.node import Node, axis_in, broadcast, converts, expect, put
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr, apply, select
from tvmpack.compiler.ir.graph import Unsupported
from tvmpack.dims import Dim
from tvmpack.dtypes import is_float

MAX_COMPARISONS = 1 << 28


def limit_comparisons(n: Node, count: Dim) -> None:
    if dims.at_most(MAX_COMPARISONS + 1, count):
        raise Unsupported("more than 2^28 comparisons along its axis")
    n.graph.require(count, MAX_COMPARISONS, "it would need more than 2^28 comparisons")


def _checked(value: Expr, extent: Dim, from_end: bool = True) -> Expr:
    return ir.index(ir.lookup(value, extent, from_end=from_end))


def _scattered(n: Node, x: Buffer, targets: Buffer, updates: Buffer, axis: int) -> Buffer:
    """`targets` are positions along `axis`. They and `updates` broadcast over the other axes."""
    reduction = n.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    count = targets.shape[axis]
    if count == 0:
        return x
    n.graph.require(dims.minimum(count, 1), x.shape[axis], "it cannot index an empty axis")
    if reduction == "none":
        return _replaced(n, x, _last_updates(n, targets, axis, x.shape[axis]), updates, axis)
    if x.dtype == "bool" or (reduction == "mean" and not is_float(x.dtype)):
        raise Unsupported(f"reduction={reduction} on {x.dtype}")
    limit_comparisons(n, count * x.shape[axis])
    op = "add" if reduction == "mean" else reduction

    def element(i: list[Dim]) -> Expr:
        def hits(k: list[Dim]) -> Expr:
            return apply("eq", broadcast(targets, put(i, [axis], k)), ir.index(i[axis]))

        def term(k: list[Dim]) -> Expr:
            return select(hits(k), updates[put(i, [axis], k)], ir.identity_of(op, x.dtype))

        result = apply(op, x[i], ir.reduce(op, [count], term))
        if reduction != "mean":
            return result
        return result / (ir.reduce("add", [count], lambda k: ir.cast(hits(k), result.dtype)) + 1)

    return n.compute(x.shape, element)


def _last_updates(n: Node, targets: Buffer, axis: int, length: Dim) -> Buffer:
    """For each position, the number of the last update that hits it, or -1."""
    shape, count = put(targets.shape, [axis], [length]), targets.shape[axis]
    if targets.data is not None and isinstance(length, int):
        table = np.full([dims.estimate(size) for size in shape], -1, "int64")
        at = np.indices(targets.data.shape)
        np.maximum.at(table, (*at[:axis], targets.data, *at[axis + 1 :]), at[axis])
        return n.constant(table, "int64")
    limit_comparisons(n, count * length)

    def element(i: list[Dim]) -> Expr:
        def number(k: list[Dim]) -> Expr:
            hits = apply("eq", targets[put(i, [axis], k)], ir.index(i[axis]))
            return select(hits, ir.index(k[0]), -1)

        return ir.reduce("max", [count], number)

    return n.compute(shape, element)


def _replaced(n: Node, x: Buffer, last: Buffer, updates: Buffer, axis: int) -> Buffer:
    count = updates.shape[axis]

    def element(i: list[Dim]) -> Expr:
        number = broadcast(last, i)
        at = ir.lookup(apply("max", number, 0), count, from_end=False)
        chosen = select(apply("lt", number, 0), x[i], updates[put(i, [axis], [at])])
        return select(ir.inside(0, count), chosen, x[i], lazy=True)

    return n.compute(x.shape, element)


@converts("ScatterElements", "Scatter")
def scatter_elements(n: Node) -> Buffer:
    x, indices, updates = n[0], n[1], n[2]
    axis = axis_in(n.attr("axis", 0), len(x.shape))
    expect(len(x.shape) == len(indices.shape) == len(updates.shape), "its inputs' ranks differ")
    for other, (size, given) in enumerate(zip(x.shape, indices.shape, strict=True)):
        n.graph.unify(given, updates.shape[other], "the sizes of indices and updates")
        if other != axis:
            n.graph.require(given, size, f"indices are larger than the data on axis {other}")
    targets = n.map(lambda index: _checked(index, x.shape[axis]), indices)
    # Indices may cover only a corner of the other axes.
    corner = put(indices.shape, [axis], [x.shape[axis]])
    part = x if tuple(corner) == x.shape else n.compute(corner, x.__getitem__)
    changed = _scattered(n, part, targets, updates, axis)

    def element(i: list[Dim]) -> Expr:
        return select(ir.both(*map(ir.inside, i, corner)), changed[i], x[i], lazy=True)

    return changed if part is x else n.compute(x.shape, element)


@converts("ScatterND")
def scatter_nd(n: Node) -> Buffer:
    x, indices, updates = n[0], n[1], n[2]
    depth = indices.shape[-1] if indices.shape else None
    expect(isinstance(depth, int) and depth <= len(x.shape), "its indices are too long")
    assert isinstance(depth, int)
    wanted = (*indices.shape[:-1], *x.shape[depth:])
    expect(len(updates.shape) == len(wanted), "its updates have the wrong rank")
    for given, size in zip(updates.shape, wanted, strict=True):
        n.graph.unify(given, size, "the sizes of its updates and of what they replace")
    count, width = dims.product(indices.shape[:-1]), dims.product(x.shape[depth:])
    tuples, sizes = reshaped(n, indices, [count, depth]), x.shape[:depth]

    def target(i: list[Dim]) -> Expr:
        parts = [ir.lookup(tuples[[i[0], k]], size) for k, size in enumerate(sizes)]
        return ir.index(ir.flatten(parts, sizes))

    rows, new = reshaped(n, x, [dims.product(sizes), width]), reshaped(n, updates, [count, width])
    return reshaped(n, _scattered(n, rows, n.compute([count, 1], target), new, 0), x.shape)


@converts("MaxUnpool")
def max_unpool(n: Node) -> Buffer:
    x, kernel = n[0], n.attr("kernel_shape")
    rank = len(kernel)
    strides, pads = n.attr("strides") or [1] * rank, n.attr("pads") or [0] * 2 * rank
    fits = len(x.shape) - 2 == len(strides) == len(pads) / 2 == rank
    expect(fits, "its attributes do not fit the rank of its input")
    shape = list(x.shape[:2])
    for a, size in enumerate(x.shape[2:]):
        shape.append((size - 1) * strides[a] + kernel[a] - pads[a] - pads[rank + a])
    shape = n.sizes(2, "output_shape") if n.optional(2) else shape
    size, indices = dims.product(shape), reshaped(n, n[1], [x.size])
    targets = n.map(lambda index: _checked(index, size, from_end=False), indices)
    zeros = n.compute([size], lambda i: ir.const(0, x.dtype))
    return reshaped(n, _scattered(n, zeros, targets, reshaped(n, x, [x.size]), 0), shape)


@converts("TensorScatter")
def write_to_cache(n: Node) -> Buffer:
    cache, update, starts = n[0], n[1], n.optional(2)
    circular = n.choice("mode", "linear", "circular") == "circular"
    axis = axis_in(n.attr("axis", -2), len(cache.shape))
    expect(axis > 0 and len(update.shape) == len(cache.shape), "its axis or update does not fit")
    room, count = cache.shape[axis], update.shape[axis]
    for given, size in zip(update.shape, put(cache.shape, [axis], [count]), strict=True):
        n.graph.unify(given, size, "the other sizes of cache and update")
    n.graph.require(count, room, "its update must fit into the cache")
    if count == 0:
        return cache
    n.graph.require(1, count, "its update must not be empty")
    first = n.compute(cache.shape[:1], lambda i: ir.const(0, "int64"))
    if starts is not None:
        first = reshaped(n, starts, cache.shape[:1])
    if not circular:
        first = n.map(lambda start: _checked(start, room - count + 1, from_end=False), first)

    def element(i: list[Dim]) -> Expr:
        offset = ir.index(i[axis]) - first[i[:1]]
        offset = apply("mod", offset, ir.index(room)) if circular else offset
        nearest = clamp(offset, 0, ir.index(count - 1))
        new = update[put(i, [axis], [ir.lookup(nearest, count, from_end=False)])]
        return select(apply("eq", offset, nearest), new, cache[i])

    return n.compute(cache.shape, element)
