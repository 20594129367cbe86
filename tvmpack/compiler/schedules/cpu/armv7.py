"""Index arithmetic for ARMv7, where 64 bits take two registers and LLVM does not narrow them."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from tvm import tirx

from tvmpack import dims
from tvmpack.compiler.schedules.code import Code, Memory, Value, intrinsic, lanes_of
from tvmpack.compiler.schedules.cpu.arithmetic import join
from tvmpack.dims import Atom, Dim, Quotient


class NarrowCode(Code):
    """Computes addresses in 32 bits, and counts and divides so wherever the numbers fit."""

    def __init__(self, has_neon: bool) -> None:
        super().__init__()
        self._has_neon = has_neon

    def rough_quotient(self, a: Value, b: Value) -> Value:
        """NEON cannot divide, but it estimates a reciprocal, and each step doubles its bits."""
        if lanes_of(b) % 4 or not self._has_neon:
            return super().rough_quotient(a, b)
        b, reciprocals = self.let(b), []
        for first in range(0, lanes_of(b), 4):
            part = self.let(tirx.Shuffle([b], list(range(first, first + 4))))
            estimate = self.let(intrinsic("arm.neon.vrecpe", part))
            for _ in range(2):
                estimate = self.let(
                    tirx.Mul(estimate, intrinsic("arm.neon.vrecps", part, estimate))
                )
            reciprocals.append(estimate)
        return tirx.Mul(a, join(reciprocals))

    def _address(self, memory: Memory, offset: Dim, lanes: int) -> Value:
        terms = dims.terms(memory.base + offset)
        if not all(map(_fits, terms.values())):
            return super()._address(memory, offset, lanes)
        parts = []
        for monomial, coefficient in terms.items():
            factors = [tirx.Cast("int32", self._atom(atom)) for atom in monomial]
            parts.append(functools.reduce(tirx.Mul, factors, tirx.IntImm("int32", coefficient)))
        first = functools.reduce(tirx.Add, parts, tirx.IntImm("int32", 0))
        return first if lanes == 1 else tirx.Ramp(first, tirx.IntImm("int32", 1), lanes)

    def loop(self, start: Dim, stop: Dim) -> Iterator[Dim]:
        if not _fits(stop - start) or dims.at_most(stop - start, 1):
            yield from super().loop(start, stop)
            return
        start, count = self.name(start), self.index(self.name(stop - start))
        counter = tirx.Var("i", "int32")
        step = self.local(tirx.Cast("int64", counter), (0, dims.interval(stop - start)[1] - 1))
        with self._block() as body:
            yield start + step
        limits = tirx.IntImm("int32", 0), tirx.Cast("int32", count)
        statement = tirx.SeqStmt([tirx.Evaluate(0), *body]) if body else tirx.Evaluate(0)
        self.emit(tirx.For(counter, *limits, tirx.ForKind.SERIAL, statement))

    def _atom(self, atom: Atom) -> Value:
        if not isinstance(atom, Quotient) or not dims.at_most(0, atom.operands[0]):
            return super()._atom(atom)
        operands = atom.operands[0], dims.maximum(atom.operands[1], 1)
        values = [self.index(d) for d in operands]
        narrow, wide = (
            tirx.Cast("int64", tirx.Div(*(tirx.Cast(dtype, value) for value in values)))
            for dtype in ("uint32", "uint64")
        )
        if all(map(_fits, operands)):
            return narrow
        # Dividing 64 bits is a slow call, even for a constant divisor.
        small = tirx.LT(tirx.BitwiseOr(*values), tirx.IntImm("int64", 2**32))
        # An expression, with no statement: the places of scratch arrays are computed before any.
        return tirx.if_then_else(small, narrow, wide)


def _fits(d: Dim) -> bool:
    low, high = dims.interval(d)
    return low >= -(2**31) and high < 2**31
