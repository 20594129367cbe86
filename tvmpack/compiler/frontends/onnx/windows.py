"""Convolution and pooling, over any number of spatial axes."""

from __future__ import annotations

from collections.abc import Sequence

from tvmpack import dims
from tvmpack.compiler.frontends.onnx.movement import padded
from tvmpack.compiler.frontends.onnx.node import Node, converts, expect
from tvmpack.compiler.frontends.onnx.reductions import magnitude_to_the
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Unsupported
from tvmpack.dims import Dim
from tvmpack.dtypes import arithmetic_type


class _Window:
    """The geometry that the attributes describe."""

    def __init__(self, n: Node, kernel: Sequence[Dim]) -> None:
        rank = len(kernel)
        self.kernel = list(kernel)
        self.sizes = n[0].shape[2:]
        self.strides = n.attr("strides") or [1] * rank
        self.dilations = n.attr("dilations") or [1] * rank
        pads = n.attr("pads") or [0] * 2 * rank
        lengths = {len(self.sizes), len(self.strides), len(self.dilations), len(pads) / 2}
        expect(rank > 0 and lengths == {rank}, "its attributes do not fit the rank of its input")
        expect(min(*self.strides, *self.dilations) > 0, "strides and dilations must be positive")
        self.auto_pad = n.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        if self.auto_pad != "NOTSET":
            pads = [0] * 2 * rank
        self.before: list[Dim] = list(pads[:rank])
        self.after: list[Dim] = list(pads[rank:])
        self.spans = [(k - 1) * d + 1 for k, d in zip(kernel, self.dilations, strict=True)]

    def share_padding(self, axis: int, amount: Dim) -> None:
        small, large = amount // 2, amount - amount // 2
        pair = (small, large) if self.auto_pad == "SAME_UPPER" else (large, small)
        self.before[axis], self.after[axis] = pair

    def slide(self, n: Node, ceil_mode: bool = False) -> list[Dim]:
        """The output's spatial sizes."""
        counts = []
        for axis, size in enumerate(self.sizes):
            step, span = self.strides[axis], self.spans[axis]
            if self.auto_pad.startswith("SAME"):
                needed = (dims.ceildiv(size, step) - 1) * step + span - size
                self.share_padding(axis, dims.maximum(needed, 0))
            room = size + self.before[axis] + self.after[axis] - span
            count = room // step + 1
            if ceil_mode and self.auto_pad == "NOTSET":
                # A window must not start in the padding at the end.
                starts = dims.ceildiv(size + self.before[axis], step)
                count = dims.minimum(dims.ceildiv(room, step) + 1, starts)
            n.graph.require(1, count, f"its input is smaller than its window on axis {axis + 2}")
            counts.append(count)
        return counts

    def pad(self, n: Node, counts: Sequence[Dim], fill: Expr) -> Buffer:
        """The input with all that the windows reach beyond it."""
        after = [
            dims.maximum(self.after[a], (count - 1) * self.strides[a] + self.spans[a] - size - b)
            if n.attr("ceil_mode", 0)
            else self.after[a]
            for a, (count, size, b) in enumerate(zip(counts, self.sizes, self.before, strict=True))
        ]
        return padded(n, n[0], [0, 0, *self.before], [0, 0, *after], fill)

    def positions(self, outer: Sequence[Dim], taps: Sequence[Dim]) -> list[Dim]:
        parts = zip(outer, self.strides, taps, self.dilations, strict=True)
        return [i * step + tap * dilation for i, step, tap, dilation in parts]


def _with_bias(n: Node, result: Buffer) -> Buffer:
    bias = n.optional(2)
    if bias is None:
        return result
    expect(len(bias.shape) == 1, "its bias must have one axis")
    n.graph.unify(bias.shape[0], result.shape[1], "the sizes of bias and output channels")
    return n.compute(result.shape, lambda i: result[i] + bias[i[1:2]])


def _filters(n: Node) -> tuple[_Window, int]:
    weights, groups = n[1], n.attr("group", 1)
    kernel = list(weights.shape[2:])
    expect(n.attr("kernel_shape", kernel) == kernel, "kernel_shape differs from its weights")
    window = _Window(n, kernel)
    expect(groups > 0 and weights.shape[0] % groups == 0, "group does not divide its channels")
    return window, groups


@converts("Conv")
def conv(n: Node) -> Buffer:
    (window, groups), weights = _filters(n), n[1]
    filters, depth = weights.shape[:2]
    n.graph.unify(n[0].shape[1], depth * groups, "the channels of input and weights")
    counts = window.slide(n)
    x = window.pad(n, counts, ir.const(0, weights.dtype))

    def element(i: list[Dim]) -> Expr:
        first = i[1] // (filters // groups) * depth
        return ir.reduce(
            "add",
            weights.shape[1:],
            lambda k: (
                x[[i[0], first + k[0], *window.positions(i[2:], k[1:])]] * weights[[i[1], *k]]
            ),
        )

    return _with_bias(n, n.compute([x.shape[0], filters, *counts], element))


@converts("ConvTranspose")
def conv_transpose(n: Node) -> Buffer:
    """One dense convolution for all the phases of the stride, and then an interleaving."""
    (window, groups), weights = _filters(n), n[1]
    channels = n.graph.unify(n[0].shape[1], weights.shape[0], "the channels of input and weights")
    depth, width, steps = channels // groups, weights.shape[1], window.strides
    sizes = _transposed_sizes(n, window)
    taps = list(map(dims.ceildiv, window.spans, steps))
    counts = [
        dims.ceildiv(s + b, step) for s, b, step in zip(sizes, window.before, steps, strict=True)
    ]
    after = [count - size for count, size in zip(counts, window.sizes, strict=True)]
    zero = ir.const(0, weights.dtype)
    x = padded(n, n[0], [0, 0, *(tap - 1 for tap in taps)], [0, 0, *after], zero)
    filter_shape = [groups, *steps, width]

    def phase_weight(i: list[Dim]) -> Expr:
        group, *phases, column = ir.unflatten(i[0], filter_shape)
        parts = zip(taps, i[2:], steps, phases, strict=True)
        at = [(count - 1 - tap) * step + phase for count, tap, step, phase in parts]
        # A dilated kernel has zeros between its taps.
        on_taps = [ir.inside(j % d, 1) for j, d in zip(at, window.dilations, strict=True)]
        valid = ir.both(*map(ir.inside, at, window.spans), *on_taps)
        at = [j // d for j, d in zip(at, window.dilations, strict=True)]
        return ir.select(valid, weights[[group * depth + i[1], column, *at]], zero, lazy=True)

    filters = n.compute([dims.product(filter_shape), depth, *taps], phase_weight)

    def phase(i: list[Dim]) -> Expr:
        first = i[1] // dims.product(filter_shape[1:]) * depth

        def term(k: list[Dim]) -> Expr:
            at = [j + tap for j, tap in zip(i[2:], k[1:], strict=True)]
            return x[[i[0], first + k[0], *at]] * filters[[i[1], *k]]

        return ir.reduce("add", filters.shape[1:], term)

    phases = n.compute([x.shape[0], filters.shape[0], *counts], phase)

    def interleave(i: list[Dim]) -> Expr:
        at = [(j + b, step) for j, b, step in zip(i[2:], window.before, steps, strict=True)]
        parts = [i[1] // width, *(j % step for j, step in at), i[1] % width]
        return phases[[i[0], ir.flatten(parts, filter_shape), *(j // step for j, step in at)]]

    return _with_bias(n, n.compute([x.shape[0], width * groups, *sizes], interleave))


def _transposed_sizes(n: Node, window: _Window) -> list[Dim]:
    rank = len(window.kernel)
    extra, wanted = n.attr("output_padding") or [0] * rank, n.attr("output_shape")
    expect(
        len(extra) == rank and len(wanted or extra) == rank, "its attributes do not fit its rank"
    )
    sizes = []
    for axis, size in enumerate(window.sizes):
        full = (size - 1) * window.strides[axis] + window.spans[axis] + extra[axis]
        target = wanted[axis] if wanted else size * window.strides[axis]
        if wanted or window.auto_pad.startswith("SAME"):
            window.share_padding(axis, dims.maximum(full - target, 0))
            sizes.append(target if wanted else dims.minimum(target, full))
        else:
            expect(dims.at_most(0, window.before[axis]), "its pads must not be negative")
            sizes.append(full - window.before[axis] - window.after[axis])
    return sizes


@converts("MaxPool", "AveragePool", "LpPool")
def pool(n: Node) -> Buffer | list[Buffer]:
    n.ignore("storage_order")
    window, dtype = _Window(n, n.attr("kernel_shape")), n[0].dtype
    op = "max" if n.op == "MaxPool" else "add"
    counts = window.slide(n, bool(n.attr("ceil_mode", 0)))
    x = window.pad(n, counts, ir.identity_of(op, dtype))
    if n.op == "LpPool":
        x = n.map(lambda value: magnitude_to_the(value, n.attr("p", 2)), x)
    pooled = n.compute(
        [*x.shape[:2], *counts],
        lambda i: ir.reduce(op, window.kernel, lambda k: x[i[:2] + window.positions(i[2:], k)]),
    )
    if op == "max":
        return [pooled, _positions_of_maxima(n, window, x, pooled)] if n.is_used(1) else pooled
    if n.op == "LpPool":
        return n.map(lambda total: magnitude_to_the(total, 1 / n.attr("p", 2)), pooled)
    with_pads = n.attr("count_include_pad", 0)
    if with_pads and n.attr("ceil_mode", 0) and set(window.dilations) != {1}:
        # ONNX's own tests and ONNX Runtime disagree on the divisor of the last window.
        raise Unsupported("dilations, ceil_mode and count_include_pad together")

    def counted(positions: list[Dim]) -> Expr:
        parts = zip(positions, window.sizes, window.before, window.after, strict=True)
        tests = [
            ir.inside(at, size + before + after) if with_pads else ir.inside(at - before, size)
            for at, size, before, after in parts
        ]
        return ir.cast(ir.both(*tests), arithmetic_type(dtype))

    divisor = n.compute(
        counts, lambda i: ir.reduce("add", window.kernel, lambda k: counted(window.positions(i, k)))
    )
    return n.map(Expr.__truediv__, pooled, divisor)


def _positions_of_maxima(n: Node, window: _Window, x: Buffer, maxima: Buffer) -> Buffer:
    """Where each first occurs in the flattened input. `x` is the padded one."""

    def candidate(i: list[Dim], k: list[Dim]) -> Expr:
        reached = window.positions(i[2:], k)
        at = [j - before for j, before in zip(reached, window.before, strict=True)]
        value = x[i[:2] + reached]
        is_best = ir.apply("or", ir.apply("eq", value, maxima[i]), ir.apply("ne", value, value))
        found = ir.both(is_best, *map(ir.inside, at, window.sizes))
        return ir.select(found, ir.index(ir.flatten(at, window.sizes)), ir.index(area))

    area = dims.product(window.sizes)
    first = n.compute(
        maxima.shape, lambda i: ir.reduce("min", window.kernel, lambda k: candidate(i, k))
    )

    def element(i: list[Dim]) -> Expr:
        place = ir.lookup(first[i], area, from_end=False)
        if n.choice("storage_order", 0, 1):
            place = ir.flatten(ir.unflatten(place, window.sizes)[::-1], window.sizes[::-1])
        return ir.index(ir.flatten(i[:2], x.shape[:2]) * area + place)

    return n.compute(maxima.shape, element)


@converts("Col2Im")
def columns_to_image(n: Node) -> Buffer:
    x, sizes, kernel = n[0], n.sizes(1, "image_shape"), n.sizes(2, "block_shape")
    expect(len(x.shape) == 3, "its input must have 3 axes")
    channels = x.shape[1] // dims.product(kernel)
    image = Buffer("image", x.dtype, (x.shape[0], channels, *sizes))
    window = _Window(n.with_inputs(image), kernel)
    counts = window.slide(n)
    n.graph.unify(channels * dims.product(kernel), x.shape[1], "the sizes of columns and blocks")
    n.graph.unify(dims.product(counts), x.shape[2], "the numbers of columns and blocks")

    def term(i: list[Dim], k: list[Dim]) -> Expr:
        parts = zip(i[2:], window.before, k, window.dilations, window.strides, strict=True)
        starts = [(j + before - tap * d, step) for j, before, tap, d, step in parts]
        block = [start // step for start, step in starts]
        on_grid = [ir.inside(start % step, 1) for start, step in starts]
        value = x[[i[0], ir.flatten([i[1], *k], [channels, *kernel]), ir.flatten(block, counts)]]
        return ir.select(ir.both(*on_grid, *map(ir.inside, block, counts)), value, 0, lazy=True)

    return n.compute(image.shape, lambda i: ir.reduce("add", kernel, lambda k: term(i, k)))
