"""Reductions, and the softmaxes and normalisations that are built from them.

Each is written as the plain sequence of its steps; fusion joins them into one pass over each row.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tvmpack import dims
from tvmpack.compiler.frontends.onnx.elementwise import log1p
from tvmpack.compiler.frontends.onnx.movement import reshaped
from tvmpack.compiler.frontends.onnx.node import Node, axes_in, axis_in, converts, expect, put
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr, apply
from tvmpack.compiler.ir.graph import Unsupported
from tvmpack.dims import Dim
from tvmpack.dtypes import arithmetic_type, is_float

_exp, _log, _sqrt = (functools.partial(apply, op) for op in ("exp", "log", "sqrt"))


def _square(x: Expr) -> Expr:
    return x * x


def fold(
    n: Node, op: str, x: Buffer, axes: Sequence[int], each: Callable[[Expr], Expr] = lambda x: x
) -> Buffer:
    """Reduce over `axes`, which stay with a size of 1."""
    extents = [x.shape[axis] for axis in axes]
    return n.compute(
        put(x.shape, axes, [1] * len(axes)),
        lambda i: ir.reduce(op, extents, lambda k: each(x[put(i, axes, k)])),
    )


def _mean(
    n: Node, x: Buffer, axes: Sequence[int], each: Callable[[Expr], Expr] = lambda x: x
) -> Buffer:
    count = ir.index(dims.product(x.shape[axis] for axis in axes), arithmetic_type(x.dtype))
    return n.map(lambda total: total / count, fold(n, "add", x, axes, each))


def _log_sum_exp(n: Node, x: Buffer, axes: Sequence[int]) -> Buffer:
    def finite(top: Expr) -> Expr:
        return ir.select(apply("lt", apply("abs", top), math.inf), top, 0)

    shift = n.map(finite, fold(n, "max", x, axes))
    total = fold(n, "add", n.map(Expr.__sub__, x, shift), axes, _exp)
    return n.map(lambda a, b: _log(a) + b, total, shift)


_REDUCERS: dict[str, Callable[[Node, Buffer, Sequence[int]], Buffer]] = {
    "ReduceSum": lambda n, x, axes: fold(n, "add", x, axes),
    "ReduceProd": lambda n, x, axes: fold(n, "mul", x, axes),
    "ReduceMax": lambda n, x, axes: fold(n, "max", x, axes),
    "ReduceMin": lambda n, x, axes: fold(n, "min", x, axes),
    "ReduceMean": _mean,
    "ReduceSumSquare": lambda n, x, axes: fold(n, "add", x, axes, _square),
    "ReduceL1": lambda n, x, axes: fold(n, "add", x, axes, lambda x: apply("abs", x)),
    "ReduceL2": lambda n, x, axes: n.map(_sqrt, fold(n, "add", x, axes, _square)),
    "ReduceLogSum": lambda n, x, axes: n.map(_log, fold(n, "add", x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _keep_or_drop(n: Node, x: Buffer, axes: Sequence[int]) -> Buffer:
    if n.attr("keepdims", 1):
        return x
    return reshaped(n, x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converts(*_REDUCERS)
def reduce(n: Node) -> Buffer:
    x = n[0]
    if n.op in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp") and not is_float(x.dtype):
        raise Unsupported("integers")
    default = [] if n.attr("noop_with_empty_axes", 0) else range(len(x.shape))
    axes = sorted(axes_in(n.ints("axes", 1) or default, len(x.shape)))
    return _keep_or_drop(n, _REDUCERS[n.op](n, x, axes), axes)


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(n: Node) -> Buffer:
    axes = range(2, len(n[0].shape))
    return _mean(n, n[0], axes) if n.op == "GlobalAveragePool" else fold(n, "max", n[0], axes)


@converts("GlobalLpPool")
def global_lp_pool(n: Node) -> Buffer:
    x, p = n[0], n.attr("p", 2)
    sums = fold(n, "add", x, range(2, len(x.shape)), lambda a: magnitude_to_the(a, p))
    return n.map(lambda total: magnitude_to_the(total, 1 / p), sums)


def magnitude_to_the(x: Expr, power: float) -> Expr:
    expect(power > 0, "p must be positive")
    size = apply("abs", x)
    return {1: size, 2: _square(x), 0.5: _sqrt(size)}.get(power) or apply("pow", size, power)


@converts("Hardmax")
def hardmax(n: Node) -> Buffer:
    x = n[0]
    axis = axis_in(n.attr("axis", -1 if n.opset >= 13 else 1), len(x.shape))
    if n.opset < 13:
        x = reshaped(n, x, [*x.shape[:axis], dims.product(x.shape[axis:])])
    best = n.call("ArgMax", x, axis=axis)

    def element(i: list[Dim]) -> Expr:
        return ir.cast(apply("eq", best[put(i, [axis], [0])], ir.index(i[axis])), x.dtype)

    return reshaped(n, n.compute(x.shape, element), n[0].shape)


@converts("ArgMax", "ArgMin")
def position_of_extreme(n: Node) -> Buffer:
    x, last = n[0], n.attr("select_last_index", 0)
    axis = axis_in(n.attr("axis", 0), len(x.shape))
    n.graph.require(1, x.shape[axis], "its axis must not be empty")
    best = fold(n, n.op[3:].lower(), x, [axis])
    pick = "max" if last else "min"

    def candidate(i: list[Dim], k: list[Dim]) -> Expr:
        value = x[put(i, [axis], k)]
        found = apply("or", apply("eq", value, best[i]), apply("ne", value, value))
        return ir.select(found, ir.index(k[0]), ir.identity_of(pick, "int64"))

    result = n.compute(
        best.shape, lambda i: ir.reduce(pick, [x.shape[axis]], lambda k: candidate(i, k))
    )
    return _keep_or_drop(n, result, [axis])


@converts("Softmax", "LogSoftmax")
def softmax(n: Node) -> Buffer:
    x, rank = n[0], len(n[0].shape)
    axis = axis_in(n.attr("axis", -1 if n.opset >= 13 else 1), rank)
    # Before opset 13 the input counted as a matrix, split at the axis.
    axes = [axis] if n.opset >= 13 else range(axis, rank)
    shifted = n.map(Expr.__sub__, x, fold(n, "max", x, axes))
    if n.op == "LogSoftmax":
        # The largest terms are exactly 1, and are summed apart so that they swamp no small ones.
        ones = fold(n, "add", shifted, axes, lambda a: ir.cast(apply("eq", a, 0), a.dtype))
        rest = fold(n, "add", shifted, axes, lambda a: ir.select(apply("eq", a, 0), 0, _exp(a)))
        return n.map(Expr.__sub__, shifted, n.map(lambda k, r: log1p(k - 1 + r), ones, rest))
    powers = n.map(_exp, shifted)
    return n.map(lambda a, total: a * (1 / total), powers, fold(n, "add", powers, axes))


def _standardised(n: Node, x: Buffer, axes: Sequence[int], centre: bool = True) -> list[Buffer]:
    """The normalised tensor, the mean, and the inverse of the standard deviation."""
    n.choice("stash_type", 1)
    mean = _mean(n, x, axes)
    centred = n.map(Expr.__sub__, x, mean) if centre else x
    epsilon = n.attr("epsilon", 1e-5)
    inverse = n.map(lambda v: 1 / _sqrt(v + epsilon), _mean(n, centred, axes, _square))
    return [n.map(Expr.__mul__, centred, inverse), mean, inverse]


@converts("LayerNormalization", "RMSNormalization")
def layer_norm(n: Node) -> list[Buffer]:
    rank = len(n[0].shape)
    axes = range(axis_in(n.attr("axis", -1), rank), rank)
    if n[1].dtype != n[0].dtype:
        raise Unsupported("a scale of another type")
    result, *statistics = _standardised(n, n[0], axes, centre=n.op == "LayerNormalization")
    result = n.map(Expr.__mul__, result, n[1])
    if n.optional(2):
        result = n.map(Expr.__add__, result, n[2])
    return [result, *(n.map(lambda x: ir.cast(x, "float32"), s) for s in statistics)]


def _per_channel(n: Node, x: Buffer, scale: Buffer, shift: Buffer) -> Buffer:
    expect(len(x.shape) >= 2, "its input needs a channel axis")
    for vector in (scale, shift):
        expect(len(vector.shape) == 1, "its scale and bias must have one axis")
        n.graph.unify(vector.shape[0], x.shape[1], "the channels of input, scale and bias")
    return n.compute(x.shape, lambda i: x[i] * scale[i[1:2]] + shift[i[1:2]])


@converts("InstanceNormalization")
def instance_norm(n: Node) -> Buffer:
    return _per_channel(n, _standardised(n, n[0], range(2, len(n[0].shape)))[0], n[1], n[2])


@converts("GroupNormalization")
def group_norm(n: Node) -> Buffer:
    x, groups = n[0], n.attr("num_groups")
    if n.opset < 21:
        raise Unsupported("the withdrawn definition of opset 18")
    expect(len(x.shape) >= 2 and groups > 0, "it needs a channel axis, and at least one group")
    grouped = reshaped(n, x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    result = _standardised(n, grouped, range(2, len(grouped.shape)))[0]
    return _per_channel(n, reshaped(n, result, x.shape), n[1], n[2])


@converts("BatchNormalization")
def batch_norm(n: Node) -> Buffer:
    n.ignore("momentum")
    n.choice("training_mode", 0)
    n.choice("spatial", 1)
    if len({arithmetic_type(x.dtype) for x in n.inputs}) > 1 or n.output_count > 1:
        raise Unsupported("mixed types or training outputs")
    epsilon = n.attr("epsilon", 1e-5)
    scale = n.map(lambda gamma, variance: gamma / _sqrt(variance + epsilon), n[1], n[4])
    shift = n.map(lambda beta, mean, factor: beta - mean * factor, n[2], n[3], scale)
    return _per_channel(n, n[0], scale, shift)


@converts("LpNormalization")
def lp_norm(n: Node) -> Buffer:
    axes = [axis_in(n.attr("axis", -1), len(n[0].shape))]
    norm = _REDUCERS[f"ReduceL{n.choice('p', 2, 1)}"](n, n[0], axes)
    return n.map(lambda x, length: ir.select(apply("eq", length, 0), 0, x / length), n[0], norm)


@converts("LRN")
def local_response_norm(n: Node) -> Buffer:
    x, size = n[0], n.attr("size")
    expect(len(x.shape) >= 2 and size > 0, "it needs a channel axis and a positive size")
    alpha, beta, bias = n.attr("alpha", 1e-4), n.attr("beta", 0.75), n.attr("bias", 1.0)

    def neighbour(i: list[Dim], k: list[Dim]) -> Expr:
        channel = i[1] + k[0] - (size - 1) // 2
        value = _square(x[put(i, [1], [channel])])
        return ir.select(ir.inside(channel, x.shape[1]), value, 0, lazy=True)

    sums = n.compute(x.shape, lambda i: ir.reduce("add", [size], lambda k: neighbour(i, k)))
    return n.map(lambda a, s: a / apply("pow", s * (alpha / size) + bias, beta), x, sums)
