"""Products of bytes, four to a lane: what all CPUs share, and those with no instruction for it."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import PANEL, Contraction
from tvmpack.compiler.ir.quads import GROUP, QUAD, Quads
from tvmpack.compiler.schedules.code import Code, Memory, Value, lanes_of, number, widen
from tvmpack.compiler.schedules.cpu.arithmetic import cast, join
from tvmpack.compiler.schedules.cpu.dot import Dot, Operands, Sums, words
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.compiler.schedules.cpu.scope import Scope
from tvmpack.dims import Dim


class QuadDot(Dot):
    def __init__(self, machine: Machine, product: Contraction, quads: Quads) -> None:
        super().__init__(machine)
        self.product, self.quads = product, quads

    def finish(self, scope: Scope, sums: Sums, rows: Sequence[Memory], first_column: Dim) -> None:
        """Add the rest that `ir/quads.py` describes."""
        if not self.quads.has_rest:
            return
        code, product, lanes = scope.code, self.product, lanes_of(sums[0][0].get())
        columns = ir.extent_of(product.batch) * dims.round_up(product.column.extent, PANEL)
        starts = scope.memory(product.right).at(columns * ir.extent_of(product.depth))
        entries, loops = starts.at(columns // GROUP + 1), product.depth_loops
        before = scope.dim(ir.position(product.batch)) * dims.round_up(product.column.extent, PANEL)
        width = min(lanes, GROUP)
        for place in range(0, len(sums[0]) * lanes, width):
            column, (vector, lane) = before + first_column + place, divmod(place, lanes)
            group = code.name(column // GROUP)
            within = 0 if width == GROUP else code.name(column - group * GROUP)
            for position in code.loop(*(_number(code, starts, group + end) for end in (0, 1))):
                entry = entries.at(position * (GROUP + len(loops)))
                steps = (_number(code, entry, GROUP + i) * s for i, (_, s) in enumerate(loops))
                offset = code.name(dims.total(steps))
                parts = [number(0, "int32", width)] * (lanes // width)
                parts[lane // width] = code.load(entry, within, width)
                weights = code.let(join(parts))
                for row, cells in zip(rows, sums, strict=True):
                    left = code.let(widen(words(scope, row, offset), lanes))
                    cells[vector].set(self.add(scope, cells[vector].get(), left, weights))


def _number(code: Code, memory: Memory, offset: Dim) -> Dim:
    value = code.let(tirx.Cast("int64", code.load(memory, offset)))
    return code.local(value, (0, 2**31 - 1))


class PlainQuads(QuadDot):
    """One byte at a time."""

    def tallest(self, vectors: int) -> int:
        return (self.machine.registers // self.machine.register_group - 2 * vectors) // vectors

    def add(self, scope: Scope, total: Value, left: Value, column: Value) -> Value:
        signed = self.product.left.dtype == "int8"
        for byte in range(QUAD):
            total = tirx.Add(total, tirx.Mul(_byte(left, byte, signed), _byte(column, byte, True)))
        return total

    def steps(self, scope: Scope, sums: Sums, at: Operands, count: int) -> None:
        code = scope.code
        for k in range(count):
            whole = [code.load(vector, k * at.right_step, at.lanes) for vector in at.right]
            for byte in range(QUAD):
                columns = [code.let(_byte(column, byte, True)) for column in whole]
                for row, cells in zip(at.rows, sums, strict=True):
                    left = widen(cast(code.load(row, k * at.left_step + byte), "int32"), at.lanes)
                    for column, cell in zip(columns, cells, strict=True):
                        cell.set(tirx.Add(tirx.Mul(left, column), cell.get()))


def _byte(word: Value, position: int, signed: bool) -> Value:
    def n(value: int) -> Value:
        return number(value, "int32", lanes_of(word))

    if signed:
        return word << n(24 - 8 * position) >> n(24)
    return word >> n(8 * position) & n(0xFF)
