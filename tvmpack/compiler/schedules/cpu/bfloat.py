"""Tiles that multiply bfloat16 (`ir/bfloat.py`), with the CPU's instructions or without them."""

from __future__ import annotations

from tvm import tirx

from tvmpack.compiler.ir.bfloat import IN_BLOCKS
from tvmpack.compiler.schedules.code import Value, intrinsic, lanes_of, number, type_name, widen
from tvmpack.compiler.schedules.cpu.arithmetic import join
from tvmpack.compiler.schedules.cpu.bfloat_instructions import Instructions
from tvmpack.compiler.schedules.cpu.dot import Dot, Operands, Sums, words
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.compiler.schedules.cpu.scope import Scope


def dot_for_bfloats(machine: Machine, packing: str) -> Dot:
    if packing == IN_BLOCKS:
        return Blocks(machine)
    if not machine.bfloat_lanes:
        return WidenedPairs(machine)
    return PairsByLane(machine) if machine.multiplies_by_lane else Pairs(machine)


class _Bfloats(Dot):
    def zero(self, dtype: str, lanes: int) -> Value:
        return number(0, "float32", lanes)


class Pairs(_Bfloats):
    """x86's vdpbf16ps, or Arm's bfdot."""

    def tallest(self, vectors: int) -> int:
        # A low and wide tile would take more of the weights a cycle than the cache delivers well.
        return super().tallest(vectors) if vectors <= 4 else min(super().tallest(vectors), 3)

    def add(self, scope: Scope, total: Value, left: Value, column: Value) -> Value:
        return Instructions(scope.code, self.machine).dot(total, left, _bits(column))


class PairsByLane(Pairs):
    """On Arm one load serves a row for four steps, and a broadcast would occupy a multiplier."""

    def steps(self, scope: Scope, sums: Sums, at: Operands, count: int) -> None:
        whole, instructions = count - count % 4, Instructions(scope.code, self.machine)
        for first in range(0, whole, 4):
            lefts = [scope.code.let(words(scope, row, first * at.left_step, 4)) for row in at.rows]
            for lane in range(4):
                for v, vector in enumerate(at.right):
                    column = _bits(
                        scope.code.load(vector, (first + lane) * at.right_step, at.lanes)
                    )
                    for left, cells in zip(lefts, sums, strict=True):
                        cells[v].set(instructions.dot(cells[v].get(), column, left, lane))
        super().steps(scope, sums, at.after(whole), count - whole)


class WidenedPairs(_Bfloats):
    """For the older CPUs of a bundle, which share the newer ones' weights."""

    def tallest(self, vectors: int) -> int:
        # Each word of the columns takes two registers. So does a row's, and a mask takes one.
        machine = self.machine
        spare = machine.registers // machine.register_group - 3 - (not machine.fused_multiply_add)
        return (spare - 2 * vectors) // vectors

    def steps(self, scope: Scope, sums: Sums, at: Operands, count: int) -> None:
        code = scope.code

        def halves(word: Value) -> list[Value]:
            word = code.let(_bits(word))
            shift, mask = (number(n, "int32", at.lanes) for n in (16, -0x10000))
            floats = type_name("float32", at.lanes)
            return [code.let(tirx.reinterpret(floats, x)) for x in (word << shift, word & mask)]

        for k in range(count):
            columns = [halves(code.load(v, k * at.right_step, at.lanes)) for v in at.right]
            for row, cells in zip(at.rows, sums, strict=True):
                lefts = halves(widen(words(scope, row, k * at.left_step), at.lanes))
                for half, left in enumerate(lefts):
                    for column, cell in zip(columns, cells, strict=True):
                        cell.set(intrinsic("fmuladd", left, column[half], cell.get()))


class Blocks(_Bfloats):
    """Arm's bfmmla, which multiplies two rows by two columns over two words.

    The sums of a pair of rows hold the first two columns of both, and the last two of both. A row
    without a partner is paired with zeros on either side in turn, which leaves it in order.
    """

    run = 2

    def tallest(self, vectors: int) -> int:
        return 2 * ((self.machine.registers - 4) // (2 * vectors + 1))

    def steps(self, scope: Scope, sums: Sums, at: Operands, count: int) -> None:
        code, zeros = scope.code, number(0, "int32", 2)
        instructions = Instructions(code, self.machine)
        for k in range(0, count - 1, 2):
            rows = [words(scope, row, k * at.left_step, 2) for row in at.rows]
            pairs = [code.let(join(rows[r : r + 2])) for r in range(0, len(rows) - 1, 2)]
            single = ([rows[-1], zeros], [zeros, rows[-1]]) if len(rows) % 2 else ()
            singles = [code.let(join(parts)) for parts in single]
            for half in (0, 1):
                offset = (k + half) * at.right_step
                lefts = [(2 * i + half, pair) for i, pair in enumerate(pairs)]
                lefts += [(-1, singles[half])] if singles else []
                for v, vector in enumerate(at.right):
                    columns = code.load(vector, offset, at.lanes)
                    for r, left in lefts:
                        sums[r][v].set(instructions.blocks(sums[r][v].get(), left, columns))

    def totals(self, scope: Scope, sums: Sums) -> Sums:
        for upper, lower in zip(sums[::2], sums[1::2], strict=False):
            for cells in zip(upper, lower, strict=True):
                both = [scope.code.let(cell.get()) for cell in cells]
                for cell, lanes in zip(cells, ([0, 1, 4, 5], [2, 3, 6, 7]), strict=True):
                    cell.set(tirx.Shuffle(both, lanes))
        return sums


def _bits(word: Value) -> Value:
    """Words that are packed at run time are held as float32."""
    return tirx.reinterpret(type_name("int32", lanes_of(word)), word)
