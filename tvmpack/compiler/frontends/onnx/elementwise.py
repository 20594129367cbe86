"""Operators that compute each element from the matching elements of their inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tvmpack.compiler.frontends.onnx.node import Node, converts, dtype_of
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
    return select(apply("eq", rounded, 1), x, apply("log", rounded) * (x / (rounded - 1)))


def _expm1(x: Expr) -> Expr:
    """For x <= 0, without the cancellation in exp(x) - 1."""
    half = apply("tanh", x * 0.5)
    return half * 2 / (1 - half)


def _softplus(x: Expr) -> Expr:
    return apply("max", x, 0) + log1p(apply("exp", -apply("abs", x)))


def _where_negative(x: Expr, value: Operand) -> Expr:
    return select(apply("lt", x, 0), value, x)


def _gelu(n: Node, x: Expr) -> Expr:
    if n.choice("approximate", "none", "tanh") == "tanh":
        curve = apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        curve = apply("erf", x * math.sqrt(0.5))
    return x * 0.5 * (curve + 1)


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
    if not n.attr("fmod", 0) and is_float(a.dtype):
        raise Unsupported("floats and fmod=0")
    return apply("rem" if n.attr("fmod", 0) else "mod", a, b)


def _power(n: Node, base: Expr, exponent: Expr) -> Expr:
    if exponent.op == "const" and exponent.data in (1, 2, 3, 4):
        return functools.reduce(Expr.__mul__, [base] * int(exponent.data))
    if not is_float(base.dtype) and itemsize(base.dtype) == 8:
        raise Unsupported("a 64-bit integer base")
    base, exponent = ir.widened(base), ir.widened(exponent)
    wide = base.dtype if base.dtype == exponent.dtype == "float32" else "float64"
    return ir.cast(apply("pow", ir.cast(base, wide), ir.cast(exponent, wide)), base.dtype)


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "Celu": lambda n, x: _where_negative(
        x, _expm1(x / n.attr("alpha", 1.0)) * n.attr("alpha", 1.0)
    ),
    "Elu": lambda n, x: _where_negative(x, _expm1(x) * n.attr("alpha", 1.0)),
    "Gelu": _gelu,
    "Greater": lambda n, a, b: apply("lt", b, a),
    "GreaterOrEqual": lambda n, a, b: apply("le", b, a),
    "HardSigmoid": lambda n, x: clamp(x * n.attr("alpha", 0.2) + n.attr("beta", 0.5), 0, 1),
    "HardSwish": lambda n, x: x * clamp(x * (1 / 6) + 0.5, 0, 1),
    "IsInf": _is_infinite,
    "IsNaN": lambda n, x: apply("ne", x, x),
    "LeakyRelu": lambda n, x: _where_negative(x, x * n.attr("alpha", 0.01)),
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


@converts("Identity")
def identity(n: Node) -> Buffer:
    return n[0]


@converts("Dropout")
def dropout(n: Node) -> list[Buffer]:
    n.ignore("ratio", "seed")
    if n.optional(2) is not None and n.array(2, "training_mode").any():
        raise Unsupported("training_mode on")
    mask_type = "bool" if n.opset >= 10 else n[0].dtype
    return [n[0], n.compute(n[0].shape, lambda i: ir.const(1, mask_type))]
