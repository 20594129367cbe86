"""The dot products of x86. Their operands and results are all given as vectors of int32."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tvm import tirx

from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.ir.quads import Quads
from tvmpack.compiler.schedules.code import Value, lanes_of, number, type_name, widen
from tvmpack.compiler.schedules.cpu.arithmetic import join
from tvmpack.compiler.schedules.cpu.dot import Dot, Operands, Sums, words
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.compiler.schedules.cpu.quads import QuadDot
from tvmpack.compiler.schedules.cpu.scope import Scope
from tvmpack.dtypes import itemsize

_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_BYTES = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
# LLVM has the same names for AVX-VNNI.
_QUADS = {8: "avx512.vpdpbusd.256", 16: "avx512.vpdpbusd.512"}
# Gives its operand as it is. LLVM would regroup a tile's sums of integers, until they spill.
IN_ORDER, _NOTHING = "tvmpack_in_order", 'asm sideeffect "", "=v,0"'
_ONES, _LOW_BYTES = 0x00010001, 0x00FF00FF


class Pairs(Dot):
    def add(self, scope: Scope, total: Value, left: Value, column: Value) -> Value:
        return add_pairs(scope, total, left, column)


class Vnni(QuadDot):
    """`vpdpbusd` takes the unsigned side first, and does not saturate."""

    def add(self, scope: Scope, total: Value, left: Value, column: Value) -> Value:
        def piece(total: Value, *sides: Value) -> Value:
            bytes_ = (_as("int8", side) for side in sides)
            return _instruction(_QUADS[lanes_of(total)], "int32", total, *bytes_)

        return _by_pieces(self.machine.quad_lanes, piece, total, left, column)


class Halves(QuadDot):
    """`pmaddubsw` saturates at 16 bits, which the weights were split so as never to reach."""

    def __init__(self, machine: Machine, product: Contraction, quads: Quads) -> None:
        super().__init__(machine, product, quads)
        self.run = quads.run

    def tallest(self, vectors: int) -> int:
        # Besides the columns: a left-hand word for each step, a product, and the ones.
        return (self.machine.registers - self.run * (vectors + 1) - 2) // vectors

    def add(self, scope: Scope, total: Value, left: Value, column: Value) -> Value:
        return self._add_halves(scope, total, self._multiply(left, column))

    def _multiply(self, left: Value, column: Value) -> Value:
        def piece(*sides: Value) -> Value:
            name = _BYTES[lanes_of(sides[0])]
            return _as("int32", _instruction(name, "int16", *(_as("int8", x) for x in sides)))

        return _by_pieces(self.machine.byte_lanes, piece, left, column)

    def _add_halves(self, scope: Scope, total: Value, halves: Value) -> Value:
        ones = number(_ONES, "int32", lanes_of(total))
        return add_pairs(scope, total, halves, ones)

    def steps(self, scope: Scope, sums: Sums, at: Operands, count: int) -> None:
        code = scope.code
        for first in range(0, count, self.run):
            run = range(first, min(first + self.run, count))
            columns = [[code.load(v, k * at.right_step, at.lanes) for k in run] for v in at.right]
            for row, cells in zip(at.rows, sums, strict=True):
                lefts = [
                    code.let(widen(words(scope, row, k * at.left_step), at.lanes)) for k in run
                ]
                for own, cell in zip(columns, cells, strict=True):
                    halves = functools.reduce(add_halves, map(self._multiply, lefts, own))
                    cell.set(self._add_halves(scope, cell.get(), code.let(halves)))


class WidenedQuads(QuadDot):
    """For SSE2: the even bytes and the odd ones, each as pairs of int16."""

    def tallest(self, vectors: int) -> int:
        return (self.machine.registers - 2 * vectors - 4) // vectors

    def add(self, scope: Scope, total: Value, left: Value, column: Value) -> Value:
        def n(value: int) -> Value:
            return number(value, "int32", lanes_of(total))

        for a, b in ((left, column), (left >> n(8), column >> n(8))):
            signed = add_halves((b & n(_LOW_BYTES)) ^ n(0x00800080), n(-0x007F0080))  # less 128
            total = add_pairs(scope, total, a & n(_LOW_BYTES), signed)
        return total


def add_pairs(scope: Scope, total: Value, a: Value, b: Value) -> Value:
    """`pmaddwd` and an addition, which LLVM fuses where there is VNNI."""

    def piece(total: Value, *sides: Value) -> Value:
        halves = (_as("int16", side) for side in sides)
        added = tirx.Add(_instruction(_PAIRS[lanes_of(total)], "int32", *halves), total)
        return scope.code.assembly(IN_ORDER, _NOTHING, _filling("int32", total), added)

    return _by_pieces(scope.machine.pair_lanes, piece, total, a, b)


def add_halves(a: Value, b: Value) -> Value:
    return _as("int32", tirx.Add(_as("int16", a), _as("int16", b)))


def _as(dtype: str, value: Value) -> Value:
    return tirx.reinterpret(_filling(dtype, value), value)


def _filling(dtype: str, value: Value) -> str:
    """The vector type of `dtype` that is as large as `value`."""
    return type_name(dtype, lanes_of(value) * value.ty.dtype.bits // (8 * itemsize(dtype)))


def _instruction(name: str, dtype: str, *args: Value) -> Value:
    return tirx.call_llvm_pure_intrin(_filling(dtype, args[0]), f"llvm.x86.{name}", *args)


def _by_pieces(lanes: int, piece: Callable[..., Value], *args: Value) -> Value:
    """Some CPUs have wider registers than their integer instructions take."""
    total = lanes_of(args[0])
    if total <= lanes:
        return piece(*args)
    spans = (list(range(first, first + lanes)) for first in range(0, total, lanes))
    return join([piece(*(tirx.Shuffle([arg], span) for arg in args)) for span in spans])
