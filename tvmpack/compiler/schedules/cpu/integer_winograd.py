"""The schedule of Winograd's convolution on bytes, whose planes multiply as pairs of int16."""

from __future__ import annotations

from tvmpack.compiler.ir import integer_winograd
from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.schedules.code import Value, lanes_of, number
from tvmpack.compiler.schedules.cpu import arithmetic
from tvmpack.compiler.schedules.cpu.frame import Frame
from tvmpack.compiler.schedules.cpu.winograd import WinogradSchedule


class IntegerWinogradSchedule(WinogradSchedule):
    input_dtype = "int16"

    def __init__(self, frame: Frame, product: Contraction) -> None:
        m = integer_winograd.INTEGER_PACKINGS[product.packing]
        super().__init__(frame, product, integer_winograd.matrices(m))

    def true_sum(self, value: Value) -> Value:
        inverse, shift = integer_winograd.correction(self.m)
        signed = inverse - (inverse >> 31 << 32)
        factor, shift = (number(n, "int32", lanes_of(value)) for n in (signed, shift))
        return arithmetic.combine(self.code, "mul", value, factor) >> shift
