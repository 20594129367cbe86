"""The operators of expressions, on TIR scalars and vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import tirx

from tvmpack.compiler.schedules.code import (
    Code,
    Value,
    dtype_of,
    intrinsic,
    lanes_of,
    number,
    same,
    type_name,
)
from tvmpack.compiler.schedules.cpu.vector_math import FLOAT32_FUNCTIONS
from tvmpack.compiler.schedules.cpu.wrapping import wrapping
from tvmpack.dtypes import is_float, itemsize

_NODES = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "eq": same,
    "lt": tirx.LT,
    "le": tirx.LE,
    "select": tirx.Select,
    "ne": lambda a, b: tirx.Not(same(a, b)),  # true for NaN, unlike TIR's own
}
_LOGICAL = {
    "and": tirx.And,
    "min": tirx.And,
    "or": tirx.Or,
    "max": tirx.Or,
    "not": tirx.Not,
    "xor": _NODES["ne"],
}
_INTEGER = {
    "and": tirx.BitwiseAnd,
    "or": tirx.BitwiseOr,
    "xor": tirx.BitwiseXor,
    "not": tirx.BitwiseNot,
    "min": tirx.Min,
    "max": tirx.Max,
}
_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "nearbyint",
}


def cast(value: Value, dtype: str) -> Value:
    lanes, source = lanes_of(value), dtype_of(value)
    if dtype == "bool":
        return _NODES["ne"](value, number(0, source, lanes))
    if source == "bool":
        return tirx.Select(value, number(1, dtype, lanes), number(0, dtype, lanes))
    if source == "float32" and not is_float(dtype) and itemsize(dtype) < 4:
        # As quantisers do it. x86 has no saturating conversion of vectors, so this clamps first.
        low, high = (number(limit, source, lanes) for limit in (-(2.0**31), 2.0**31 - 128))
        value = tirx.Select(tirx.LT(low, value), value, low)
        value = tirx.Cast(type_name("int32", lanes), tirx.Select(tirx.LT(value, high), value, high))
    elif is_float(source) and not is_float(dtype):
        # LLVM treats a plain conversion that overflows as undefined; saturation is harmless.
        wide = "uint64" if dtype == "uint64" else "int32" if dtype == "int32" else "int64"
        name = "llvm.fptoui.sat" if dtype == "uint64" else "llvm.fptosi.sat"
        value = tirx.call_llvm_pure_intrin(type_name(wide, lanes), name, value)
    return tirx.Cast(type_name(dtype, lanes), value)


def apply(code: Code, op: str, args: Sequence[Value], on_zero: Callable[[Value], None]) -> Value:
    """`op` on operands of equal lanes. `on_zero` is told where an integer divisor is zero."""
    dtype = dtype_of(args[-1])
    if dtype == "bool" and op in _LOGICAL:
        return _LOGICAL[op](*args)
    if op in ("add", "sub", "mul") and "int" in dtype:
        return wrapping(code, op, *args)
    if op in _NODES:
        return _NODES[op](*args)
    return _float(code, op, args) if is_float(dtype) else _integer(code, op, args, on_zero)


def _float(code: Code, op: str, args: Sequence[Value]) -> Value:
    dtype, lanes = dtype_of(args[0]), lanes_of(args[0])
    if op == "div":
        return tirx.Div(*args)
    if op == "bits":
        return tirx.reinterpret(type_name("int32", lanes), args[0])
    if op == "neg":
        return tirx.Sub(number(-0.0, dtype, lanes), args[0])
    if op in ("min", "max"):
        # NaN wins. With a constant second operand this is one instruction.
        a, b = args
        other_wins = tirx.LT(a, b) if op == "max" else tirx.LT(b, a)
        return tirx.Select(tirx.EQ(b, b), tirx.Select(other_wins, b, a), b)
    if op in _INTRINSICS:
        return intrinsic(_INTRINSICS[op], *args)
    if dtype == "float32" and op in FLOAT32_FUNCTIONS:
        return FLOAT32_FUNCTIONS[op](code, args[0])
    name = ("fmod" if op == "rem" else op) + ("f" if dtype == "float32" else "")
    calls = [tirx.call_pure_extern(dtype, name, *(lane(a, i) for a in args)) for i in range(lanes)]
    return join(calls)


def _integer(code: Code, op: str, args: Sequence[Value], on_zero: Callable[[Value], None]) -> Value:
    dtype, lanes = dtype_of(args[0]), lanes_of(args[0])
    zero, one = number(0, dtype, lanes), number(1, dtype, lanes)
    if op in _INTEGER:
        return _INTEGER[op](*args)
    if op in ("neg", "abs"):
        negated = wrapping(code, "sub", zero, args[0])
        return negated if op == "neg" else tirx.Select(tirx.LT(args[0], zero), negated, args[0])
    if op in ("floor", "ceil", "round"):
        return args[0]
    a, b = args
    is_zero = code.let(tirx.EQ(b, zero))
    on_zero(is_zero)
    # Dividing the smallest integer by -1 traps, just as dividing by zero does.
    flips = tirx.EQ(b, tirx.BitwiseNot(zero)) if dtype.startswith("int") else is_zero
    divisor = code.let(tirx.Select(tirx.Or(is_zero, flips), one, b))
    if op == "div":
        return tirx.Select(flips, wrapping(code, "sub", zero, a), tirx.Div(a, divisor))
    rest = code.let(tirx.Mod(a, divisor))
    if op == "rem":
        return rest
    signs_differ = tirx.And(tirx.NE(rest, zero), tirx.LT(tirx.BitwiseXor(rest, b), zero))
    return tirx.Select(signs_differ, tirx.Add(rest, b), rest)


def lane(value: Value, position: int) -> Value:
    return value if lanes_of(value) == 1 else tirx.Shuffle([value], [position])


def join(values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    return tirx.Shuffle(list(values), list(range(sum(map(lanes_of, values)))))


def fold_lanes(code: Code, op: str, value: Value) -> Value:
    """Combine a vector's lanes into a scalar."""
    lanes = lanes_of(value)
    if lanes == 1:
        return value
    half = lanes // 2
    parts = [code.let(tirx.Shuffle([value], list(range(i, i + half)))) for i in (0, half)]
    result = fold_lanes(code, op, combine(code, op, *parts))
    return combine(code, op, result, code.let(lane(value, lanes - 1))) if lanes % 2 else result


def combine(code: Code, op: str, a: Value, b: Value) -> Value:
    """One step of a reduction."""
    return code.let(apply(code, op, [a, b], lambda _: None))
