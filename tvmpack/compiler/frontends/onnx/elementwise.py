"""Operators that compute each element from the matching elements of their inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tvmpack.compiler.frontends.onnx.node import Node, converts, dtype_of, expect
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr, Operand, apply, select
from tvmpack.compiler.ir.graph import Unsupported
from tvmpack.dtypes import arithmetic_type, is_float, itemsize

_PRIMITIVES = {
    **{
        name: name.lower()
        for name in [
            "Abs",
            "Acos",
            "Acosh",
            "Add",
            "And",
            "Asin",
            "Asinh",
            "Atan",
            "Atanh",
            "Ceil",
            "Cos",
            "Cosh",
            "Div",
            "Erf",
            "Exp",
            "Floor",
            "Log",
            "Max",
            "Min",
            "Mul",
            "Neg",
            "Not",
            "Or",
            "Round",
            "Sin",
            "Sinh",
            "Sqrt",
            "Sub",
            "Tan",
            "Tanh",
            "Xor",
        ]
    },
    **{f"Bitwise{name}": name.lower() for name in ("And", "Not", "Or", "Xor")},
    **{"Sum": "add", "Equal": "eq", "Less": "lt", "LessOrEqual": "le"},
}


@converts(*_PRIMITIVES)
def primitive(n: Node) -> Buffer:
    op = functools.partial(apply, _PRIMITIVES[n.op])
    if n.op in ("Sum", "Max", "Min"):
        return n.map(lambda *xs: functools.reduce(op, xs), *n.inputs)
    if n.op == "Erf" and not is_float(n[0].dtype):
        raise Unsupported("integers")
    return n.map(op, *n.inputs)


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return apply("min", apply("max", x, low), high)


def sigmoid(x: Expr) -> Expr:
    return 1 / (apply("exp", -x) + 1)


def log1p(x: Expr) -> Expr:
    # The ratio undoes the rounding of 1 + x, which would otherwise lose a small x.
    rounded = x + 1
    is_itself = apply("or", apply("eq", rounded, 1), apply("eq", x, math.inf))
    return select(is_itself, x, apply("log", rounded) * (x / (rounded - 1)))


def _expm1(x: Expr) -> Expr:
    """For x <= 1, without the cancellation in exp(x) - 1."""
    half = apply("tanh", x * 0.5)
    return half * 2 / (1 - half)


def _softplus(x: Expr) -> Expr:
    return apply("max", x, 0) + log1p(apply("exp", -apply("abs", x)))


def _where_negative(x: Expr, value: Operand) -> Expr:
    return select(apply("lt", x, 0), value, x)


def _gelu(n: Node, x: Expr) -> Expr:
    if n.choice("approximate", "none", "tanh") == "tanh":
        # Equal to 1 + tanh, halved, but without its cancellation for negative x.
        return x * sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _is_infinite(n: Node, x: Expr) -> Expr:
    result = ir.const(False, "bool")
    for flag, value in (("detect_negative", -math.inf), ("detect_positive", math.inf)):
        if n.attr(flag, 1):
            result = apply("or", result, apply("eq", x, value))
    return result


def _shrink(n: Node, x: Expr) -> Expr:
    if not is_float(x.dtype):
        raise Unsupported("integers")
    bias, limit = n.attr("bias", 0.0), n.attr("lambd", 0.5)
    shrunk = select(apply("lt", x, 0), x + bias, x - bias)
    return select(apply("le", apply("abs", x), limit), 0, shrunk)


def _modulo(n: Node, a: Expr, b: Expr) -> Expr:
    if n.choice("fmod", 0, 1):
        return apply("rem", a, b)
    if not is_float(a.dtype):
        return apply("mod", a, b)
    rest, is_negative = apply("rem", a, b), apply("lt", b, 0)
    moved = select(apply("xor", apply("lt", rest, 0), is_negative), rest + b, rest)
    return select(apply("eq", rest, 0), select(is_negative, ir.const(-0.0, rest.dtype), 0), moved)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. Beyond 63 only the parity matters, since any base but 0 or ±1 overflows."""
    parity = apply("and", exponent, 1)
    is_negative = apply("lt", exponent, 0)
    bits = select(is_negative, parity, apply("min", exponent, parity + 62))
    # Unsigned, so that squares that are never chosen may wrap around.
    result, square = ir.const(1, "uint64"), ir.cast(base, "uint64")
    for bit in range(6):
        result = select(apply("eq", apply("and", bits, 1 << bit), 0), result, result * square)
        square = square * square
    vanishes = ir.both(is_negative, apply("ne", apply("abs", base), 1))
    return select(vanishes, 0, ir.cast(result, base.dtype))


def _power(n: Node, base: Expr, exponent: Expr) -> Expr:
    if exponent.op == "const" and exponent.data in (1, 2, 3, 4):
        return functools.reduce(Expr.__mul__, [base] * int(exponent.data))
    if base.dtype == "int64" and not is_float(exponent.dtype):
        return _integer_power(base, exponent)
    base, exponent = ir.widened(base), ir.widened(exponent)
    wide = base.dtype if base.dtype == exponent.dtype == "float32" else "float64"
    return ir.cast(apply("pow", ir.cast(base, wide), ir.cast(exponent, wide)), base.dtype)


def _bit_shift(n: Node, x: Expr, amount: Expr) -> Expr:
    """As a product or quotient of unsigned numbers, in which the sign is filled in by inverting."""
    bits = 8 * itemsize(x.dtype)
    unsigned = f"uint{bits}"
    kept = clamp(amount, 0, bits - 1)
    powers = n.constant([1 << k for k in range(bits)], unsigned)
    power, fits = powers[[ir.lookup(kept, bits, from_end=False)]], apply("eq", kept, amount)
    if n.choice("direction", "LEFT", "RIGHT") == "LEFT":
        return ir.cast(select(fits, ir.cast(x, unsigned) * power, 0), x.dtype)
    sign = select(apply("lt", x, 0), apply("not", ir.const(0, x.dtype)), 0)
    shifted = select(fits, ir.cast(apply("xor", x, sign), unsigned) / power, 0)
    return apply("xor", ir.cast(shifted, x.dtype), sign)


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "BitShift": _bit_shift,
    "Celu": lambda n, x: _where_negative(
        x, _expm1(x / n.attr("alpha", 1.0)) * n.attr("alpha", 1.0)
    ),
    "Elu": lambda n, x: _where_negative(x, _expm1(x) * n.attr("alpha", 1.0)),
    "Expm1": lambda n, x: select(apply("lt", x, 1), _expm1(x), apply("exp", x) - 1),
    "Gelu": _gelu,
    "Greater": lambda n, a, b: apply("lt", b, a),
    "GreaterOrEqual": lambda n, a, b: apply("le", b, a),
    "HardSigmoid": lambda n, x: clamp(x * n.attr("alpha", 0.2) + n.attr("beta", 0.5), 0, 1),
    "HardSwish": lambda n, x: x * clamp(x * (1 / 6) + 0.5, 0, 1),
    "IsInf": _is_infinite,
    "IsNaN": lambda n, x: apply("ne", x, x),
    "LeakyRelu": lambda n, x: _where_negative(x, x * n.attr("alpha", 0.01)),
    "Log1p": lambda n, x: log1p(x),
    "Mean": lambda n, *xs: functools.reduce(Expr.__add__, xs) / len(xs),
    "Mish": lambda n, x: x * apply("tanh", _softplus(x)),
    "Mod": _modulo,
    "Pow": _power,
    "PRelu": lambda n, x, slope: _where_negative(x, x * slope),
    "Reciprocal": lambda n, x: 1 / x,
    "Relu": lambda n, x: apply("max", x, 0),
    "Selu": lambda n, x: (
        _where_negative(x, _expm1(x) * n.attr("alpha", 1.67326319217681884765625))
        * n.attr("gamma", 1.05070102214813232421875)
    ),
    "Shrink": _shrink,
    "Sigmoid": lambda n, x: sigmoid(x),
    "Sign": lambda n, x: select(apply("lt", 0, x), 1, _where_negative(x, -1)),
    "Softplus": lambda n, x: _softplus(x),
    "Softsign": lambda n, x: x / (apply("abs", x) + 1),
    "Swish": lambda n, x: x * sigmoid(x * n.attr("alpha", 1.0)),
    "ThresholdedRelu": lambda n, x: select(apply("lt", n.attr("alpha", 1.0), x), x, 0),
    "Where": lambda n, condition, a, b: select(condition, a, b),
}


@converts(*_FORMULAS)
def formula(n: Node) -> Buffer:
    return n.map(functools.partial(_FORMULAS[n.op], n), *n.inputs)


@converts("Clip")
def clip(n: Node) -> Buffer:
    result = n[0]
    for position, name, op in ((1, "min", "max"), (2, "max", "min")):
        limit = n.optional(position)
        if n.attr(name) is not None:
            limit = n.constant(n.attr(name), arithmetic_type(result.dtype))
        if limit is not None:
            result = n.map(functools.partial(apply, op), result, limit)
    return result


@converts("Cast", "CastLike")
def cast(n: Node) -> Buffer:
    n.ignore("saturate", "round_mode")
    dtype = dtype_of(n.attr("to")) if n.op == "Cast" else n[1].dtype
    return n[0] if dtype == n[0].dtype else n.map(lambda x: ir.cast(x, dtype), n[0])


@converts("BitCast")
def bit_cast(n: Node) -> Buffer:
    source, dtype = n[0].dtype, dtype_of(n.attr("to"))
    expect(itemsize(source) == itemsize(dtype), f"{source} and {dtype} differ in width")
    if source != dtype and (is_float(source) or is_float(dtype) or dtype == "bool"):
        raise Unsupported("floats, or a result of bool")
    return n.map(lambda x: ir.cast(x, dtype), n[0])


@converts("OptionalHasElement")
def has_element(n: Node) -> Buffer:
    return n.constant(n.optional(0) is not None, "bool")


@converts("Identity", "OptionalGetElement")
def identity(n: Node) -> Buffer:
    return n[0]


@converts("Dropout")
def dropout(n: Node) -> list[Buffer]:
    n.ignore("ratio", "seed")
    if n.optional(2) is not None and n.array(2, "training_mode").any():
        raise Unsupported("training_mode on")
    mask_type = "bool" if n.opset >= 10 else n[0].dtype
    return [n[0], n.compute(n[0].shape, lambda i: ir.const(1, mask_type))]
