"""Conversions to and from float16 and bfloat16, whose values kernels hold as uint16 bits.

LLVM would call a helper function for each element where the CPU has no instruction for one.
"""

from __future__ import annotations

import functools

from tvm import tirx

from tvmpack.compiler.schedules.code import (
    Code,
    Memory,
    Value,
    dtype_of,
    intrinsic,
    lanes_of,
    number,
    type_name,
)
from tvmpack.compiler.schedules.cpu import arithmetic
from tvmpack.compiler.schedules.cpu.bfloat_instructions import Instructions
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.dims import Dim
from tvmpack.dtypes import is_half, itemsize

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
# Float32's bits for the difference of the exponents' biases, float16's least normal, and 2¹⁶.
_REBIAS, _LEAST_NORMAL, _TOO_LARGE = 112 << 23, 113 << 23, 143 << 23


def cast(code: Code, machine: Machine, value: Value, source: str, dtype: str) -> Value:
    """A cast between any two types."""
    if is_half(source):
        value = code.let(_widened(code, machine, value, source))
    if not is_half(dtype):
        return arithmetic.cast(value, dtype)
    return _narrowed(code, machine, code.let(_rounded_to_odd(code, value)), dtype)


def rounded(code: Code, machine: Machine, value: Value, dtype: str) -> Value:
    """A float32 result as it is stored. Unlike a cast, it may flush a subnormal bfloat16."""
    width, lanes = machine.bfloat_lanes, lanes_of(value)
    if dtype != "bfloat16" or not width or lanes % width:
        return _narrowed(code, machine, value, dtype)
    pieces = [tirx.Shuffle([value], list(range(i, i + width))) for i in range(0, lanes, width)]
    return arithmetic.join(list(map(Instructions(code, machine).rounded, pieces)))


def pair(low: Value, high: Value) -> Value:
    """Two bfloat16 in the bits of a float32."""
    shift = number(16, "uint32", lanes_of(high))
    return _as("float32", _to("uint32", low) | (_to("uint32", high) << shift))


def load_widened(code: Code, machine: Machine, memory: Memory, offset: Dim, lanes: int) -> Value:
    value = code.load(memory, offset, lanes)
    return (
        code.let(_widened(code, machine, value, memory.dtype)) if is_half(memory.dtype) else value
    )


def _as(dtype: str, value: Value) -> Value:
    return tirx.reinterpret(type_name(dtype, lanes_of(value)), value)


def _to(dtype: str, value: Value) -> Value:
    return tirx.Cast(type_name(dtype, lanes_of(value)), value)


def _widened(code: Code, machine: Machine, half: Value, source: str) -> Value:
    if source == "float16" and machine.converts_float16:
        return _to("float32", _as("float16", half))
    n = functools.partial(number, dtype="int32", lanes=lanes_of(half))
    bits = code.let(_to("int32", half))
    if source == "bfloat16":
        return _as("float32", bits << n(16))
    moved = code.let((bits & n(0x7FFF)) << n(13))
    least = _as("float32", n(_LEAST_NORMAL))
    subnormal = _as("int32", tirx.Sub(_as("float32", tirx.Add(moved, n(_LEAST_NORMAL))), least))
    finite = tirx.Select(tirx.LT(moved, n(0x400 << 13)), subnormal, tirx.Add(moved, n(_REBIAS)))
    magnitude = tirx.Select(tirx.LT(moved, n(0x7C00 << 13)), finite, moved | n(_INFINITY))
    return _as("float32", magnitude | ((bits & n(0x8000)) << n(16)))


def _narrowed(code: Code, machine: Machine, value: Value, dtype: str) -> Value:
    if dtype == "float16" and machine.converts_float16:
        return _as("uint16", _to("float16", value))
    n = functools.partial(number, dtype="int32", lanes=lanes_of(value))
    bits, is_number = code.let(_as("int32", value)), tirx.EQ(value, value)

    def without_last(count: int, whole: Value) -> Value:
        # Just under half is added, and one more if the last bit that stays is odd.
        bias = tirx.Add(n((1 << (count - 1)) - 1), (whole >> n(count)) & n(1))
        return tirx.Add(whole, bias) >> n(count)

    if dtype == "bfloat16":
        # A NaN's low bits are dropped, or they could carry into its sign.
        quiet = (bits & n(-0x10000)) | n(0x400000)
        return _to("uint16", without_last(16, code.let(tirx.Select(is_number, bits, quiet))))
    magnitude = code.let(tirx.Min(bits & n(_MAGNITUDE), n(_TOO_LARGE)))
    # Adding 0.5 rounds to a multiple of the least subnormal, 2⁻²⁴.
    half = number(0.5, "float32", lanes_of(value))
    subnormal = tirx.Sub(_as("int32", tirx.Add(_as("float32", magnitude), half)), n(126 << 23))
    normal = without_last(13, code.let(tirx.Sub(magnitude, n(_REBIAS))))
    rounded = tirx.Select(tirx.LT(magnitude, n(_LEAST_NORMAL)), subnormal, normal)
    return _to("uint16", tirx.Select(is_number, rounded, n(0x7E00)) | ((bits >> n(16)) & n(0x8000)))


def _rounded_to_odd(code: Code, value: Value) -> Value:
    """As float32, with the last bit set if that is inexact, so that a second rounding is right."""
    source, lanes = dtype_of(value), lanes_of(value)
    if source == "float32":
        return value
    if itemsize(source) < 4:
        return arithmetic.cast(value, "float32")
    exact = code.let(value if source == "float64" else _to("float64", value))
    if source in ("int64", "uint64"):
        low = number(0x7FF, source, lanes)
        sticky = (value | tirx.Add(value & low, low)) & tirx.BitwiseNot(low)
        fits = tirx.LT(intrinsic("fabs", exact), number(2.0**53, "float64", lanes))
        exact = code.let(tirx.Select(fits, exact, _to("float64", sticky)))
    near = code.let(_to("float32", exact))
    sizes = [code.let(intrinsic("fabs", x)) for x in (exact, _to("float64", near))]
    grew, shrank = (code.let(arithmetic.cast(op(*sizes), "int32")) for op in (tirx.LT, tirx.GT))
    return _as("float32", tirx.Sub(_as("int32", near), grew) | grew | shrank)
