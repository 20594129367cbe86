"""Transcendental functions on float32 vectors, since libm's take one number at a time.

Each is within a few units in the last place, and keeps infinities and NaN. The coefficients are
weighted least-squares fits of the relative error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tvmpack.compiler.schedules.code import Code, Value, intrinsic, lanes_of, number, type_name

_EXP = (1.0, 1.0, 0.49999142, 0.166668865, 0.0418986532, 0.00833384701)
_ERF_TOP = (1.12837915, 0.190405337, 0.052748562, 0.00376556636, 2.84881256e-4, 2.05009093e-6)
_ERF_BOTTOM = (1.0, 0.502075078, 0.114108635, 0.0149691141, 0.00116252271, 3.80916776e-5)
_TANH_TOP = (1.0, 0.133810153, 0.00349557577, 2.060888e-5, 1.33543881e-8)
_TANH_BOTTOM = (1.0, 0.467143309, 0.0258769353, 3.28561462e-4, 7.77644469e-7)
# ln 2 in two parts, the first short enough that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this leaves a float rounded to an integer, and that integer in its low bits.
_ROUNDER = 1.5 * 2**23


class _Vectors:
    def __init__(self, code: Code, like: Value) -> None:
        self.let, self.lanes = code.let, lanes_of(like)

    def real(self, value: float) -> Value:
        return number(value, "float32", self.lanes)

    def integer(self, value: int) -> Value:
        return number(value, "int32", self.lanes)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.let(intrinsic("fmuladd", a, b, c))

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        result = self.real(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = self.fma(result, x, self.real(coefficient))
        return result

    def where_below(self, x: Value, limit: float, value: Value, otherwise: Value) -> Value:
        return self.let(tirx.Select(tirx.LT(x, self.real(limit)), value, otherwise))

    def at_most(self, x: Value, limit: float) -> Value:
        return self.let(tirx.Select(tirx.LT(self.real(limit), x), self.real(limit), x))

    def clamp(self, x: Value, limit: float) -> Value:
        return self.at_most(self.where_below(x, -limit, self.real(-limit), x), limit)

    def bits(self, x: Value) -> Value:
        return self.let(tirx.reinterpret(type_name("int32", self.lanes), x))

    def from_bits(self, x: Value) -> Value:
        return self.let(tirx.reinterpret(type_name("float32", self.lanes), x))


def exp(code: Code, x: Value) -> Value:
    v = _Vectors(code, x)
    # Results that round to zero are not computed, because underflow is slow on some CPUs.
    safe = v.at_most(v.where_below(x, -104, v.real(0), x), 89)
    shifted = v.fma(safe, v.real(1 / math.log(2)), v.real(_ROUNDER))
    power = v.let(tirx.Sub(shifted, v.real(_ROUNDER)))
    rest = v.fma(power, v.real(-_LN2_LOW), v.fma(power, v.real(-_LN2_HIGH), safe))
    # 2^power in two factors, as one alone cannot reach both ends of the range.
    wide = v.let(tirx.Sub(v.bits(shifted), v.bits(v.real(_ROUNDER))))
    half = v.let(tirx.RShift(wide, v.integer(1)))
    result = v.polynomial(rest, _EXP)
    for part in (half, tirx.Sub(wide, half)):
        factor = tirx.LShift(tirx.Add(part, v.integer(127)), v.integer(23))
        result = tirx.Mul(result, v.from_bits(factor))
    return v.where_below(x, -104, v.real(0), result)


def log(code: Code, x: Value) -> Value:
    v = _Vectors(code, x)
    smallest_normal = 2.0**-126
    scaled = v.where_below(x, smallest_normal, tirx.Mul(x, v.real(2.0**24)), x)
    # Split into 2^power times a mantissa between sqrt(1/2) and sqrt(2).
    distance = v.let(tirx.Sub(v.bits(scaled), v.bits(v.real(math.sqrt(0.5)))))
    exponent = v.let(tirx.RShift(distance, v.integer(23)))
    mantissa = v.from_bits(tirx.Sub(v.bits(scaled), tirx.LShift(exponent, v.integer(23))))
    power = tirx.Cast(type_name("float32", v.lanes), exponent)
    power = v.let(tirx.Sub(power, v.where_below(x, smallest_normal, v.real(24), v.real(0))))
    # log(m) = 2 atanh((m - 1) / (m + 1)), by its series.
    ratio = v.let(code.rough_quotient(tirx.Sub(mantissa, v.real(1)), tirx.Add(mantissa, v.real(1))))
    series = v.polynomial(v.let(tirx.Mul(ratio, ratio)), [2 / k for k in (1, 3, 5, 7, 9)])
    result = v.fma(power, v.real(math.log(2)), tirx.Mul(ratio, series))
    result = tirx.Select(tirx.EQ(x, v.real(0)), v.real(-math.inf), result)
    return v.where_below(x, math.inf, v.where_below(x, 0, v.real(math.nan), result), x)


def _odd_ratio(
    limit: float, top: Sequence[float], bottom: Sequence[float]
) -> Callable[[Code, Value], Value]:
    """x P(x²) / Q(x²), for a function that is ±1 in float32 beyond `limit`."""

    def function(code: Code, x: Value) -> Value:
        v = _Vectors(code, x)
        inner = v.clamp(x, limit)
        square = v.let(tirx.Mul(inner, inner))
        above = tirx.Mul(inner, v.polynomial(square, top))
        ratio = code.rough_quotient(above, v.polynomial(square, bottom))
        # Exactly ±1 out there: GELU multiplies 1 + erf by x, however large that is.
        saturated = tirx.LE(v.real(limit * limit * 0.999), square)
        return v.let(tirx.Select(saturated, intrinsic("copysign", v.real(1), x), ratio))

    return function


FLOAT32_FUNCTIONS = {
    "exp": exp,
    "log": log,
    "erf": _odd_ratio(3.92, _ERF_TOP, _ERF_BOTTOM),
    "tanh": _odd_ratio(9.0, _TANH_TOP, _TANH_BOTTOM),
}
