"""Quantised operators. Their products are exact, in int32."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tvmpack import dims
from tvmpack.compiler.frontends.onnx.elementwise import clamp
from tvmpack.compiler.frontends.onnx.linear import matmul
from tvmpack.compiler.frontends.onnx.movement import reshaped, scalar
from tvmpack.compiler.frontends.onnx.node import Node, axis_in, converts, dtype_of, expect, put
from tvmpack.compiler.frontends.onnx.reductions import fold
from tvmpack.compiler.frontends.onnx.windows import conv
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr, apply
from tvmpack.compiler.ir.graph import Unsupported
from tvmpack.dims import Dim
from tvmpack.dtypes import is_float

_Reader = Callable[[list[Dim]], Expr]


def _parameter(n: Node, x: Buffer, values: Buffer | None, axis: int, block: int = 0) -> _Reader:
    """A scale or zero point for each element of `x`: one in all, along `axis`, or by block."""
    if values is None:
        return lambda i: ir.const(0, "int32")
    if values.size == 1 and not block:
        return lambda i: scalar(values)
    axis = axis_in(axis, len(x.shape))
    shape = put(x.shape, [axis], [dims.ceildiv(x.shape[axis], block)]) if block else [x.shape[axis]]
    if len(values.shape) != len(shape):
        raise Unsupported(f"scales or zero points of {len(values.shape)} axes")
    for given, wanted in zip(values.shape, shape, strict=True):
        n.graph.unify(given, wanted, "the sizes of its input and of its scales or zero points")
    return lambda i: values[put(i, [axis], [i[axis] // block]) if block else [i[axis]]]


def _scale_and_zero(n: Node) -> list[_Reader]:
    axis, block = n.attr("axis", 1), n.attr("block_size", 0)
    expect(block >= 0, "block_size must not be negative")
    return [_parameter(n, n[0], values, axis, block) for values in (n[1], n.optional(2))]


def _saturated(steps: Expr, zero: Expr, dtype: str) -> Expr:
    limits, whole = np.iinfo(dtype), apply("round", steps)
    return ir.cast(clamp(whole + ir.cast(zero, whole.dtype), limits.min, limits.max), dtype)


@converts("QuantizeLinear")
def quantise(n: Node) -> Buffer:
    n.ignore("saturate")
    x, (scale, zero), asked = n[0], _scale_and_zero(n), n.attr("output_dtype")
    dtype = dtype_of(asked) if asked else n[2].dtype if n.optional(2) else "uint8"
    expect(dtype == (n[2].dtype if n.optional(2) else dtype), "its zero point has another type")
    expect(dtype in ("int8", "uint8", "int16", "uint16"), f"it cannot give {dtype}")
    precision = dtype_of(n.attr("precision")) if n.attr("precision") else n[1].dtype
    if not is_float(precision):
        raise Unsupported("a division of integers")

    def element(i: list[Dim]) -> Expr:
        steps = ir.cast(x[i], precision) / ir.cast(scale(i), precision)
        return _saturated(ir.cast(steps, precision), zero(i), dtype)

    return n.compute(x.shape, element)


@converts("DequantizeLinear")
def dequantise(n: Node) -> Buffer:
    x, (scale, zero), asked = n[0], _scale_and_zero(n), n.attr("output_dtype")
    dtype = dtype_of(asked) if asked else n[1].dtype
    expect(is_float(dtype), f"it cannot give {dtype}")

    def element(i: list[Dim]) -> Expr:
        steps = ir.cast(x[i], "int32") - ir.cast(zero(i), "int32")
        return ir.rounded(ir.cast(steps, "float32") * scale(i), dtype)

    return n.compute(x.shape, element)


@converts("DynamicQuantizeLinear")
def quantise_to_its_range(n: Node) -> list[Buffer]:
    x, axes = n[0], range(len(n[0].shape))
    low, high = (
        n.map(partial(apply, op, 0), reshaped(n, fold(n, op, x, axes), [])) for op in ("min", "max")
    )
    scale = n.map(lambda a, b: ir.select(apply("eq", a, b), 1, (b - a) / 255), low, high)
    zero = n.map(lambda a, s: _saturated(-a / s, ir.const(0, "uint8"), "uint8"), low, scale)
    return [n.map(lambda a, s, z: _saturated(a / s, z, "uint8"), x, scale, zero), scale, zero]


def _centred(n: Node, x: Buffer, zero_point: Buffer | None, axis: int) -> Buffer:
    zero = _parameter(n, x, zero_point, axis)
    return n.compute(x.shape, lambda i: ir.cast(x[i], "int32") - ir.cast(zero(i), "int32"))


@converts("MatMulInteger")
def integer_matmul(n: Node) -> Buffer:
    def centred(x: Buffer, zeros: Buffer | None, axis: int, depth: int) -> Buffer:
        if zeros is None or len(zeros.shape) < 2 or zeros.size == 1:
            return _centred(n, x, zeros, axis)
        # Each matrix of a batch has its own, in a tensor whose depth is 1.
        wanted = put(x.shape, [axis_in(depth, len(x.shape))], [1])
        expect(len(zeros.shape) == len(wanted), "its zero points must have one axis, or all")
        for given, size in zip(zeros.shape, wanted, strict=True):
            n.graph.unify(given, size, "the sizes of its input and of its zero points")
        return n.map(lambda a, zero: ir.cast(a, "int32") - ir.cast(zero, "int32"), x, zeros)

    a, b = centred(n[0], n.optional(2), -2, -1), centred(n[1], n.optional(3), -1, -2)
    return matmul(n.with_inputs(a, b))


@converts("ConvInteger")
def integer_conv(n: Node) -> Buffer:
    expect(n.optional(2) is None or n[2].size == 1, "its input can have only one zero point")
    x, weights = _centred(n, n[0], n.optional(2), 1), _centred(n, n[1], n.optional(3), 0)
    return conv(n.with_inputs(x, weights))


@converts("QLinearMatMul", "QLinearConv")
def requantised_product(n: Node) -> Buffer:
    if any(n[position].size != 1 for position in (1, 2, 6, 7)):
        raise Unsupported("more than one scale or zero point for its input or output")
    is_conv = n.op == "QLinearConv"
    x, weights = _centred(n, n[0], n[2], 0), _centred(n, n[3], n[5], 0 if is_conv else -1)
    sums = (conv if is_conv else matmul)(n.with_inputs(x, weights, n.optional(8)))
    weight_scale = _parameter(n, sums, n[4], 1 if is_conv else -1)

    def element(i: list[Dim]) -> Expr:
        factor = scalar(n[1]) * weight_scale(i) / scalar(n[6])
        return _saturated(ir.cast(sums[i], "float32") * factor, scalar(n[7]), n[7].dtype)

    return n.compute(sums.shape, element)
