"""The instruction of x86 that multiplies pairs of int16, and adds each pair's products."""

from __future__ import annotations

from tvm import tirx

from tvmpack.compiler.schedules.code import Value, lanes_of, type_name
from tvmpack.compiler.schedules.cpu.arithmetic import join
from tvmpack.compiler.schedules.cpu.dot import Dot
from tvmpack.compiler.schedules.cpu.machine import Machine

_BY_LANES = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


class Pairs(Dot):
    def add(self, total: Value, left: Value, column: Value) -> Value:
        return tirx.Add(multiply_pairs(self.machine, left, column), total)


def multiply_pairs(machine: Machine, a: Value, b: Value) -> Value:
    """On vectors of int32 that hold the pairs. With VNNI, LLVM fuses the addition that follows."""
    lanes, total = machine.pair_lanes, lanes_of(a)
    products = []
    for first in range(0, total, lanes):
        pieces = [tirx.Shuffle([side], list(range(first, first + lanes))) for side in (a, b)]
        halves = [tirx.reinterpret(type_name("int16", 2 * lanes), piece) for piece in pieces]
        name = f"llvm.x86.{_BY_LANES[lanes]}"
        products.append(tirx.call_llvm_pure_intrin(type_name("int32", lanes), name, *halves))
    return join(products)
