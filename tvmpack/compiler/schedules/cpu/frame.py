"""The signature that all CPU kernels share, and how they divide their work."""

from __future__ import annotations

from collections.abc import Iterator

from tvm import tirx

from tvmpack import dims
from tvmpack.compiler.choices import Choices
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.ir.nest import Nest
from tvmpack.compiler.schedules.code import Code, Local, Memory
from tvmpack.compiler.schedules.cpu.armv7 import NarrowCode
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.compiler.schedules.cpu.scope import Scope
from tvmpack.dims import Dim

MAX_PARTS = 1 << 16
# As the runtime's TP_PARTS_PER_THREAD.
PARTS_PER_THREAD = 4

Range = tuple[Dim, Dim]


class Frame:
    """`kernel(tensors..., sizes..., scratch, status, part, parts)`.

    The runtime calls it once for each part, on any thread. A result never depends on `parts`.
    """

    def __init__(self, body: KernelBody, machine: Machine, choices: Choices) -> None:
        self.code = code = NarrowCode(machine.multiplies_by_lane) if machine.is_armv7 else Code()
        self.nest, self._place = body.nest, ir.position(body.nest.loops)
        if (top := body.nest.expr).op == "store":
            self.nest, self._place = Nest(top.args[0], body.nest.loops), top.offset
        self.machine, self.choices = machine, choices
        tensors = [code.pointer_param(f"tensor{p.position}", p.dtype) for p in body.params]
        for symbol in body.symbols:
            code.size_param(symbol.name, symbol)
        code.scratch_param()
        self.scope = Scope(code, machine, tensors, code.pointer_param("status", "int32"))
        self._output = tensors[-1]
        self.part = code.size_param("part", Local("part", (0, MAX_PARTS - 1)))
        self.parts = code.size_param("parts", Local("parts", (1, MAX_PARTS)))

    def output_at(self, scope: Scope) -> Memory:
        """Where the element goes whose loops are all bound."""
        return self._output.at(scope.dim(self._place))

    def output_row(self, scope: Scope, _: Dim = 0) -> Memory:
        """Where the innermost loop's elements go, one after the other."""
        return self.output_at(scope.bind(self.nest.loops[-1:], [0]))

    def release_registers(self) -> None:
        """Between two inner loops, or LLVM may keep one's constants in the other's registers."""
        if self.machine.is_x86 and self.machine.vector_bytes == 32:
            self.code.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.x86.avx.vzeroupper")))

    def share(self, count: Dim) -> Iterator[Dim]:
        """Loop over this part's share of `count` units."""
        return self.code.loop(*self.split(count, self.part, self.parts))

    def split(self, count: Dim, piece: Dim, pieces: Dim) -> Range:
        """The range of one of `pieces` nearly equal pieces."""
        if pieces == 1:
            return 0, count
        count = self.code.name(count)
        start, stop = (self.code.name(count * (piece + end) // pieces) for end in (0, 1))
        return start, stop

    def blocks(self, span: Range, longest: int, most: Dim) -> Iterator[Range]:
        """Cut a range, whose length is `most` at most, into nearly equal blocks."""
        if dims.at_most(most, longest):
            yield span
            return
        start, length = span[0], self.code.name(span[1] - span[0])
        count = self.code.name(dims.ceildiv(length, longest))
        for block in self.code.loop(0, count):
            first, last = self.split(length, block, count)
            yield self.code.name(start + first), self.code.name(start + last)

    def cells(
        self, batches: Dim, rows: Dim, columns: Dim, *, wide: Dim, wanted: Dim
    ) -> Iterator[tuple[Dim, Range, Range]]:
        """Cut matrices into about `wanted` cells, and give this part's: batch, rows, columns.

        Columns are cut before rows where `wide` is positive.
        """
        name = self.code.name
        each = name(dims.ceildiv(wanted, batches))
        after_columns = name(dims.ceildiv(each, dims.minimum(columns, each)))
        is_wide = name(dims.minimum(dims.maximum(wide, 0), 1))
        down = name(dims.minimum(rows, is_wide * after_columns + (1 - is_wide) * each))
        across = name(dims.minimum(columns, dims.ceildiv(each, down)))
        for cell in self.share(batches * down * across):
            line = name(cell // across)
            batch = 0 if batches == 1 else name(line // down)
            row_range = self.split(rows, line - batch * down, down)
            yield batch, row_range, self.split(columns, cell - line * across, across)
