"""The signature that all CPU kernels share, and how they divide their work."""

from __future__ import annotations

from collections.abc import Iterator

from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.schedules.code import Code, Local
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.compiler.schedules.cpu.scope import Scope
from tvmpack.dims import Dim

MAX_PARTS = 1 << 16


class Frame:
    """`kernel(tensors..., sizes..., scratch, status, part, parts)`.

    The runtime calls it once for each part, on any thread. A result never depends on `parts`.
    """

    def __init__(self, body: KernelBody, machine: Machine) -> None:
        self.code = code = Code()
        self.nest = body.nest
        self.machine = machine
        tensors = [code.pointer_param(f"tensor{p.position}", p.dtype) for p in body.params]
        for symbol in body.symbols:
            code.size_param(symbol.name, symbol)
        code.scratch_param()
        self.scope = Scope(code, machine, tensors, code.pointer_param("status", "int32"))
        self.output = tensors[-1]
        self.part = code.size_param("part", Local("part", (0, MAX_PARTS - 1)))
        self.parts = code.size_param("parts", Local("parts", (1, MAX_PARTS)))

    def share(self, count: Dim) -> Iterator[Dim]:
        """Loop over this part's share of `count` units."""
        return self.code.loop(*self.split(count, self.part, self.parts))

    def split(self, count: Dim, piece: Dim, pieces: Dim) -> tuple[Dim, Dim]:
        """The range of one of `pieces` nearly equal pieces."""
        if pieces == 1:
            return 0, count
        count = self.code.name(count)
        start, stop = (self.code.name(count * (piece + end) // pieces) for end in (0, 1))
        return start, stop
