"""Arm's products of bytes, as inline assembly for the reason that `neon.py` gives."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.ir.quads import QUAD, Quads
from tvmpack.compiler.schedules.code import Value, number, widen
from tvmpack.compiler.schedules.cpu.dot import Operands, Sums, words
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.compiler.schedules.cpu.neon import on_words
from tvmpack.compiler.schedules.cpu.quads import QuadDot
from tvmpack.compiler.schedules.cpu.scope import Scope

_LANES = 4
_HALVES = ("low", "high")


class SignedDot(QuadDot):
    """`sdot`, by lane: one load gives a row four steps."""

    def add(self, scope: Scope, total: Value, left: Value, column: Value) -> Value:
        return on_words(scope, "lane0", total, column, left)

    def steps(self, scope: Scope, sums: Sums, at: Operands, count: int) -> None:
        code, whole = scope.code, count - count % _LANES if at.left_step == QUAD else 0
        for first in range(0, whole, _LANES):
            places = [(k, v) for k in range(_LANES) for v in range(len(at.right))]
            loads = (code.load(at.right[v], (first + k) * at.right_step, _LANES) for k, v in places)
            # Each column is loaded a turn ahead of its use.
            column = next(loads)
            lefts = [code.let(words(scope, row, first * QUAD, _LANES)) for row in at.rows]
            for k, v in places:
                upcoming = next(loads, None)
                for left, cells in zip(lefts, sums, strict=True):
                    cells[v].set(on_words(scope, f"lane{k}", cells[v].get(), column, left))
                column = upcoming
        super().steps(scope, sums, at.after(whole), count - whole)


class LongProducts(QuadDot):
    """`smull`, `smlal` for the rest of a run, and `sadalp`. A column's sum takes two lanes."""

    def __init__(self, machine: Machine, product: Contraction, quads: Quads) -> None:
        super().__init__(machine, product, quads)
        self.run = max(quads.run, 1)

    def tallest(self, vectors: int) -> int:
        spare = self.machine.registers - self.run * (vectors + 1) - 2 * vectors
        return spare // (2 * vectors)

    def zero(self, dtype: str, lanes: int) -> Value:
        return number(0, dtype, 2 * lanes)

    def add(self, scope: Scope, total: Value, left: Value, column: Value) -> Value:
        zero = number(0, "int32", _LANES)
        products = (on_words(scope, f"multiply_{half}", column, left) for half in _HALVES)
        return tirx.Add(
            total, _pairwise(scope, [on_words(scope, "add_long", zero, x) for x in products])
        )

    def steps(self, scope: Scope, sums: Sums, at: Operands, count: int) -> None:
        code = scope.code
        places = [(v, half) for v in range(len(at.right)) for half in _HALVES]
        for first in range(0, count, self.run):
            run = range(first, min(first + self.run, count))
            columns = [[code.load(v, k * at.right_step, _LANES) for v in at.right] for k in run]
            for row, cells in zip(at.rows, sums, strict=True):
                lefts = [code.let(widen(words(scope, row, k * at.left_step), _LANES)) for k in run]
                products = [
                    code.let(on_words(scope, f"multiply_{half}", columns[0][v], lefts[0]))
                    for v, half in places
                ]
                for own, left in zip(columns[1:], lefts[1:], strict=True):
                    products = [
                        code.let(on_words(scope, f"multiply_add_{half}", product, own[v], left))
                        for product, (v, half) in zip(products, places, strict=True)
                    ]
                for v, cell in enumerate(cells):
                    pairs = zip(_halves(cell.get()), products[2 * v :], strict=False)
                    added = [code.let(on_words(scope, "add_long", *pair)) for pair in pairs]
                    cell.set(tirx.Shuffle(added, list(range(2 * _LANES))))

    def totals(self, scope: Scope, sums: Sums) -> Sums:
        return [
            [scope.code.cell(_pairwise(scope, _halves(cell.get()))) for cell in row] for row in sums
        ]


def _halves(value: Value) -> list[Value]:
    return [tirx.Shuffle([value], list(range(i, i + _LANES))) for i in (0, _LANES)]


def _pairwise(scope: Scope, halves: Sequence[Value]) -> Value:
    return on_words(scope, "add_neighbours", *halves)
