"""Operators that make constants and shapes, or rearrange elements by their positions alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvmpack import bounds, dims
from tvmpack.compiler.frontends.onnx.node import (
    Node,
    axes_in,
    axis_in,
    broadcast,
    constant_of,
    converts,
    dtype_of,
    expect,
    put,
)
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Unsupported, check_size
from tvmpack.dims import Dim
from tvmpack.dtypes import arithmetic_type, is_float

# A kernel has an argument for each tensor that it joins.
_STACKED_AT_ONCE = 16


@converts("Constant")
def constant(n: Node) -> Buffer:
    if n.attr("value") is not None:
        return constant_of(n.graph.origin.name, n.attr("value"))
    for name in ("value_float", "value_floats", "value_int", "value_ints"):
        if n.attr(name) is not None:
            return n.constant(n.attr(name), "float32" if "float" in name else "int64")
    raise Unsupported("a sparse or text value")


@converts("ConstantOfShape")
def constant_of_shape(n: Node) -> Buffer:
    given = n.attr("value")
    value = n.constant(0, "float32") if given is None else constant_of("value", given)
    return n.compute(n.sizes(0, "shape"), lambda i: scalar(value))


def scalar(buffer: Buffer) -> Expr:
    expect(buffer.size == 1, f'"{buffer.name}" must hold one value')
    return buffer[[0] * len(buffer.shape)]


@converts("Shape")
def shape(n: Node) -> Buffer:
    sizes = n[0].shape[n.attr("start", 0) : n.attr("end")]
    return n.graph.from_dims(sizes, [len(sizes)], "int64")


@converts("Size")
def size(n: Node) -> Buffer:
    return n.graph.from_dims([n[0].size], [], "int64")


@converts("Range")
def range_(n: Node) -> Buffer:
    n.ignore("stash_type")
    step = n.array(2, "delta").item()
    expect(step != 0, "delta is 0")
    count: Dim
    if is_float(n[0].dtype):
        count = math.ceil((n.array(1, "limit").item() - n.array(0, "start").item()) / step)
    else:
        span = n.sizes(1, "limit", signed=True)[0] - n.sizes(0, "start", signed=True)[0]
        count = dims.ceildiv(span if step > 0 else -span, abs(step))
    length, dtype = dims.maximum(count, 0), arithmetic_type(n[0].dtype)
    return n.compute([length], lambda i: scalar(n[0]) + ir.index(i[0], dtype) * step)


def reshaped(n: Node, x: Buffer, new: Sequence[Dim]) -> Buffer:
    if tuple(new) == x.shape:
        return x
    check_size(new)
    n.graph.unify(x.size, dims.product(new), "the element counts before and after")
    if x.size == 0 or 0 in new:
        return n.compute(new, lambda i: ir.const(0, x.dtype))
    groups = _matching_groups(x.shape, new)

    def element(i: list[Dim]) -> Expr:
        index: list[Dim] = []
        for old_axes, new_axes in groups:
            index += ir.unflatten(ir.flatten(i[new_axes], new[new_axes]), x.shape[old_axes])
        return x[index]

    return n.compute(new, element)


def _matching_groups(old: Sequence[Dim], new: Sequence[Dim]) -> list[tuple[slice, slice]]:
    """The shortest runs of axes with equal sizes, which keeps unrelated indices apart."""
    ends = {dims.product(new[:j]): j for j in range(1, len(new))}
    groups, start = [], (0, 0)
    for i in range(1, len(old)):
        j = ends.get(dims.product(old[:i]), 0)
        if j > start[1]:
            groups.append((slice(start[0], i), slice(start[1], j)))
            start = (i, j)
    return [*groups, (slice(start[0], None), slice(start[1], None))]


@converts("Reshape")
def reshape(n: Node) -> Buffer:
    x, new = n[0], n.sizes(1, "shape")
    copied: dict[int, Dim] = {}  # what each size from the data gains by being 0
    if not n.attr("allowzero", 0):
        expect(0 not in new[len(x.shape) :], "a 0 in the shape has no axis to copy")
        new = [x.shape[axis] if size == 0 else size for axis, size in enumerate(new)]
        if n[1].known is None:
            pairs = enumerate(zip(new, x.shape, strict=False))
            copied = {
                axis: old * dims.indicator(size, 0)
                for axis, (size, old) in pairs
                if bounds.measured([size]) and size != old
            }
    expect(new.count(-1) <= 1, "the shape has more than one -1")
    unbounded = [axis for axis, size in enumerate(new) if bounds.missing_limits(size)]
    if len(unbounded) == 1 and -1 not in new:
        # The other sizes leave it only one value.
        is_decided = dims.at_most(1, dims.product(put(new, unbounded, [1])))
        new[unbounded[0]] += copied.pop(unbounded[0], 0) if is_decided else 0
        n.graph.unify(x.size, dims.product(new), "the element counts before and after")
        if is_decided:
            new[unbounded[0]] = -1
    for axis, gain in copied.items():
        problem = f"a 0 from the data cannot copy the size of axis {axis}; give the size itself"
        n.graph.require(gain, 0, problem)
    if -1 in new:
        new[new.index(-1)] = x.size // dims.product(size for size in new if size != -1)
    return reshaped(n, x, new)


@converts("Flatten")
def flatten(n: Node) -> Buffer:
    x, axis = n[0], n.attr("axis", 1)
    expect(abs(axis) <= len(x.shape), f"axis {axis} is out of range")
    return reshaped(n, x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@converts("Squeeze")
def squeeze(n: Node) -> Buffer:
    x, given = n[0], n.ints("axes", 1)
    if given is None:
        given = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if size != 1 and size != 0:
                n.graph.require(2, size, f"a size of 1 for {dims.render(size)} changes the rank")
    axes = axes_in(given, len(x.shape))
    for axis in axes:
        n.graph.unify(x.shape[axis], 1, "a squeezed size and 1")
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    return n.compute([x.shape[a] for a in kept], lambda i: x[put([0] * len(x.shape), kept, i)])


@converts("Unsqueeze")
def unsqueeze(n: Node) -> Buffer:
    x, given = n[0], n.ints("axes", 1) or []
    rank = len(x.shape) + len(given)
    kept = sorted(set(range(rank)) - set(axes_in(given, rank)))
    return n.compute(put([1] * rank, kept, x.shape), lambda i: x[[i[axis] for axis in kept]])


def transposed(n: Node, x: Buffer, order: Sequence[int]) -> Buffer:
    expect(sorted(order) == list(range(len(x.shape))), f"{list(order)} is no order of its axes")
    return n.compute([x.shape[axis] for axis in order], lambda i: x[put(i, order, i)])


def first_axis_at(n: Node, x: Buffer, axis: int) -> Buffer:
    order = list(range(1, len(x.shape)))
    order.insert(axis_in(axis, len(x.shape)), 0)
    return transposed(n, x, order)


@converts("Transpose")
def transpose(n: Node) -> Buffer:
    return transposed(n, n[0], n.attr("perm", range(len(n[0].shape))[::-1]))


@converts("Expand")
def expand(n: Node) -> Buffer:
    new = n.broadcast_shape(n[0].shape, n.sizes(1, "shape"))
    return n.compute(new, lambda i: broadcast(n[0], i))


@converts("Tile")
def tile(n: Node) -> Buffer:
    x, repeats = n[0], n.sizes(1, "repeats")
    expect(len(repeats) == len(x.shape), "it needs one repeat count for each axis")
    new = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return n.compute(new, lambda i: x[[j % size for j, size in zip(i, x.shape, strict=True)]])


@converts("Concat")
def concat(n: Node) -> Buffer:
    return concatenated(n, n.inputs, n.attr("axis"))


def concatenated(n: Node, parts: Sequence[Buffer], axis: int) -> Buffer:
    new = list(parts[0].shape)
    axis = axis_in(axis, len(new))
    for part in parts[1:]:
        expect(len(part.shape) == len(new), "its inputs have different ranks")
        for a, size in enumerate(part.shape):
            new[a] = new[a] + size if a == axis else n.graph.unify(new[a], size, "the other sizes")

    # Halving keeps the guards shallow when there are many parts.
    def element(i: list[Dim], position: Dim, among: Sequence[Buffer]) -> Expr:
        if len(among) == 1:
            return among[0][put(i, [axis], [position])]
        first, second = among[: len(among) // 2], among[len(among) // 2 :]
        length = dims.total(part.shape[axis] for part in first)
        before, after = element(i, position, first), element(i, position - length, second)
        return ir.select(ir.inside(position, length), before, after, lazy=True)

    filled = [part for part in parts if part.shape[axis] != 0] or parts
    return n.compute(new, lambda i: element(i, i[axis], filled))


def stacked(n: Node, parts: Sequence[Buffer], axis: int = 0) -> Buffer:
    axis = axis_in(axis, len(parts[0].shape) + 1)
    parts = [reshaped(n, part, [*part.shape[:axis], 1, *part.shape[axis:]]) for part in parts]
    while len(parts) > 1:
        starts = range(0, len(parts), _STACKED_AT_ONCE)
        parts = [concatenated(n, parts[k : k + _STACKED_AT_ONCE], axis) for k in starts]
    return parts[0]


@converts("Split")
def split(n: Node) -> list[Buffer]:
    x, count = n[0], n.attr("num_outputs", n.output_count)
    axis = axis_in(n.attr("axis", 0), len(x.shape))
    lengths = n.sizes(1, "split") if n.optional(1) else n.attr("split")
    if lengths is None:
        expect(count == n.output_count, f"it has {n.output_count} outputs, not {count}")
        each = dims.ceildiv(x.shape[axis], count)
        lengths = [each] * (count - 1) + [x.shape[axis] - each * (count - 1)]
    lengths = [n.graph.within(length, "length", x.shape[axis]) for length in lengths]
    n.graph.unify(dims.total(lengths), x.shape[axis], "the parts' sum and the whole")

    def part(start: Dim, length: Dim) -> Buffer:
        new = put(x.shape, [axis], [length])
        return n.compute(new, lambda i: x[put(i, [axis], [i[axis] + start])])

    return [part(dims.total(lengths[:k]), length) for k, length in enumerate(lengths)]


def _slice_bound(n: Node, bound: Dim, size: Dim, low: int, high: Dim) -> Dim:
    # Exporters write "to the end" as the largest or the smallest 32- or 64-bit integer.
    if isinstance(bound, int) and abs(bound) >= dims.MAX_DIM:
        return high if bound > 0 else dims.minimum(low, high)
    if bounds.measured([bound]):
        bound = bound + size * dims.indicator(bound, -1)
    elif bound != 0 and dims.at_most(bound, 0):
        n.graph.require(bound, -1, f"the slice bound {dims.render(bound)} must be negative")
        bound = bound + size
    else:
        n.graph.require(0, bound, f"the slice bound {dims.render(bound)} must not be negative")
    return dims.minimum(dims.maximum(bound, low), high)


@converts("Slice")
def slice_(n: Node) -> Buffer:
    x = n[0]
    starts = (
        n.attr("starts") if n.opset < 10 else n.sizes(1, "starts", signed=True, saturating=True)
    )
    ends = n.attr("ends") if n.opset < 10 else n.sizes(2, "ends", signed=True, saturating=True)
    axes = axes_in(n.ints("axes", 3) or range(len(starts)), len(x.shape))
    steps = n.ints("steps", 4) or [1] * len(starts)
    expect(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
    expect(0 not in steps, "a step is 0")
    # A longer step takes one element just the same, and would overflow the arithmetic of sizes.
    steps = [max(-dims.MAX_DIM, min(step, dims.MAX_DIM)) for step in steps]
    firsts, lengths = [], []
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = x.shape[axis]
        last = size if step > 0 else size - 1
        first = _slice_bound(n, start, size, 0, last)
        span = _slice_bound(n, end, size, 0 if step > 0 else -1, last) - first
        firsts.append(first)
        length = dims.maximum(dims.ceildiv(span if step > 0 else -span, abs(step)), 0)
        # Saying so lets it broadcast.
        is_single = step > 0 and (start == -1 or end == start + 1)
        length = dims.minimum(length, 1) if is_single else length
        width = end - start
        most = dims.minimum(size, width) if isinstance(width, int) and step > 0 < width else size
        lengths.append(
            n.graph.within(length, "length", most) if bounds.measured([start, end]) else length
        )

    def element(i: list[Dim]) -> Expr:
        moved = [first + i[a] * step for first, a, step in zip(firsts, axes, steps, strict=True)]
        return x[put(i, axes, moved)]

    return n.compute(put(x.shape, axes, lengths), element)


def padded(n: Node, x: Buffer, before: Sequence[Dim], after: Sequence[Dim], fill: Expr) -> Buffer:
    if all(amount == 0 for amount in (*before, *after)):
        return x

    def element(i: list[Dim]) -> Expr:
        index = [j - amount for j, amount in zip(i, before, strict=True)]
        valid = ir.both(*map(ir.inside, index, x.shape))
        return ir.select(valid, x[index], fill, lazy=True)

    return n.compute([s + b + a for s, b, a in zip(x.shape, before, after, strict=True)], element)


def _border_index(mode: str, position: Dim, size: Dim) -> Dim:
    if mode == "edge":
        return dims.minimum(dims.maximum(position, 0), size - 1)
    if mode == "wrap":
        return position % size
    period = dims.maximum(2 * size - 2, 1)
    return dims.minimum(position % period, period - position % period)


@converts("Pad")
def pad(n: Node) -> Buffer:
    x, mode = n[0], n.choice("mode", "constant", "reflect", "edge", "wrap")
    pads = n.attr("pads") if n.opset < 11 else n.sizes(1, "pads", signed=True)
    axes = axes_in(n.ints("axes", 3) or range(len(x.shape)), len(x.shape))
    expect(len(pads) == 2 * len(axes), "it needs two pads for each axis")
    before = put([0] * len(x.shape), axes, pads[: len(axes)])
    after = put([0] * len(x.shape), axes, pads[len(axes) :])
    fill = ir.const(n.attr("value", 0), x.dtype)
    if mode == "constant":
        return padded(n, x, before, after, scalar(n[2]) if n.optional(2) else fill)
    # Negative pads crop, and the rest is then taken from what remains.
    cuts = [[dims.minimum(amount, 0) for amount in side] for side in (before, after)]
    x = padded(n, x, cuts[0], cuts[1], fill)
    before, after = ([dims.maximum(amount, 0) for amount in side] for side in (before, after))
    grown = [axis for axis in axes if before[axis] != 0 or after[axis] != 0]
    for axis in grown:
        n.graph.require(1, x.shape[axis], f"an empty axis cannot be padded in {mode} mode")

    def element(i: list[Dim]) -> Expr:
        return x[put(i, grown, [_border_index(mode, i[a] - before[a], x.shape[a]) for a in grown])]

    return n.compute([s + b + a for s, b, a in zip(x.shape, before, after, strict=True)], element)


@converts("DepthToSpace", "SpaceToDepth")
def move_blocks(n: Node) -> Buffer:
    expect(len(n[0].shape) == 4, "its input must have 4 axes")
    batch, channels, height, width = n[0].shape
    b, depth_first = n.attr("blocksize"), n.choice("mode", "DCR", "CRD") == "DCR"
    expect(b > 0, "blocksize must be positive")
    if n.op == "DepthToSpace":
        channels = channels // (b * b)
        blocks = [b, b, channels] if depth_first else [channels, b, b]
        parts = reshaped(n, n[0], [batch, *blocks, height, width])
        moved = transposed(n, parts, [0, 3, 4, 1, 5, 2] if depth_first else [0, 1, 4, 2, 5, 3])
        return reshaped(n, moved, [batch, channels, height * b, width * b])
    parts = reshaped(n, n[0], [batch, channels, height // b, b, width // b, b])
    moved = transposed(n, parts, [0, 3, 5, 1, 2, 4] if depth_first else [0, 1, 3, 5, 2, 4])
    return reshaped(n, moved, [batch, channels * b * b, height // b, width // b])


@converts("Trilu")
def triangle(n: Node) -> Buffer:
    x, upper = n[0], n.attr("upper", 1)
    expect(len(x.shape) >= 2, "its input must have at least 2 axes")
    k = scalar(n[1]) if n.optional(1) else ir.const(0, "int64")

    def element(i: list[Dim]) -> Expr:
        diagonal = ir.index(i[-1] - i[-2])
        return ir.select(ir.apply("le", *((k, diagonal) if upper else (diagonal, k))), x[i], 0)

    return n.compute(x.shape, element)


@converts("EyeLike")
def eye_like(n: Node) -> Buffer:
    expect(len(n[0].shape) == 2, "its input must be a matrix")
    dtype, k = dtype_of(n.attr("dtype")) if n.attr("dtype") else n[0].dtype, n.attr("k", 0)
    return n.compute(n[0].shape, lambda i: ir.cast(ir.apply("eq", ir.index(i[1] - i[0]), k), dtype))
