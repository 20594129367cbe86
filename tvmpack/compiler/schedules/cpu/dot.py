"""What a tile needs to know of an instruction whose 32-bit lane holds several points of the depth.

A pass stores the weights as such words, in the usual panels, and names their packing. The product's
depth then counts words, and `dots.py` gives the `Dot` for that packing on each machine.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tvmpack.compiler.schedules.code import Cell, Memory, Value, number, type_name, widen
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.compiler.schedules.cpu.scope import Scope
from tvmpack.dims import Dim
from tvmpack.dtypes import itemsize

Sums = list[list[Cell]]


@dataclass(frozen=True)
class Operands:
    """Where a tile's rows and its registers of columns are, at one step of the depth."""

    rows: Sequence[Memory]
    left_step: Dim
    right: Sequence[Memory]
    right_step: int
    lanes: int

    def after(self, steps: int) -> Operands:
        rows = [row.at(steps * self.left_step) for row in self.rows]
        return replace(self, rows=rows, right=[v.at(steps * self.right_step) for v in self.right])


class Dot:
    """A subclass needs only `add`."""

    # A block of the depth starts at a multiple of this many steps, and so does each `steps`.
    run = 1

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def add(self, scope: Scope, total: Value, left: Value, column: Value) -> Value:
        """`total`, plus in each lane the dot product of the two words there."""
        raise NotImplementedError

    def tallest(self, vectors: int) -> int:
        """How many rows of so many registers a tile may have."""
        spare = self.machine.registers // self.machine.register_group - 1
        return (spare - vectors) // (vectors + self.machine.multiplies_by_lane)

    def zero(self, dtype: str, lanes: int) -> Value:
        """A sum's first value, in the form that `steps` keeps it in."""
        return number(0, dtype, lanes)

    def steps(self, scope: Scope, sums: Sums, at: Operands, count: int) -> None:
        """Add `count` steps of the depth to the sums."""
        for k in range(count):
            columns = [scope.code.load(vector, k * at.right_step, at.lanes) for vector in at.right]
            for row, cells in zip(at.rows, sums, strict=True):
                left = scope.code.let(widen(words(scope, row, k * at.left_step), at.lanes))
                for column, cell in zip(columns, cells, strict=True):
                    cell.set(self.add(scope, cell.get(), left, column))

    def totals(self, scope: Scope, sums: Sums) -> Sums:
        """The sums with one lane for each column, after a block of the depth."""
        return sums

    def finish(self, scope: Scope, sums: Sums, rows: Sequence[Memory], first_column: Dim) -> None:
        """Add whatever the panels leave out, after the last block."""


def words(scope: Scope, row: Memory, offset: Dim, count: int = 1) -> Value:
    """32-bit words of a row. Narrower elements are read together, from any address, as int32."""
    each = 4 // itemsize(row.dtype)
    value = scope.code.load(row, offset, count * each)
    return value if each == 1 else tirx.reinterpret(type_name("int32", count), value)
