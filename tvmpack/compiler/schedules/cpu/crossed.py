"""The two kernels of Winograd's inner product (`ir/crossed.py`): scaling rows, and the sums."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tvmpack.compiler.ir import crossed
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import PANEL
from tvmpack.compiler.schedules.code import Code, Memory, Value, intrinsic, number, widen
from tvmpack.compiler.schedules.cpu import arithmetic
from tvmpack.compiler.schedules.cpu.dot import Dot, Operands, Sums
from tvmpack.compiler.schedules.cpu.frame import Frame
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.compiler.schedules.cpu.scope import Scope
from tvmpack.dims import Dim

_LEAST_NORMAL = 2.0**-126
# A multiply-add that keeps the sum in its register. LLVM would move it to a factor's, and spill.
ACCUMULATE, _ASSEMBLY = "tvmpack_accumulate", 'asm "vfmadd231ps $3, $2, $0", "=v,0,v,v"'


class Crossed(Dot):
    run = 2 * crossed.RUN

    def __init__(self, machine: Machine, depth: Dim) -> None:
        super().__init__(machine)
        self._depth = depth

    def tallest(self, vectors: int) -> int:
        # Two steps of the columns and of one row are alive. A strip starts on an even register.
        spare = self.machine.registers - 2 * vectors - 2
        return 0 if vectors % 2 else spare // vectors

    def steps(self, scope: Scope, sums: Sums, at: Operands, count: int) -> None:
        code = scope.code
        for k in range(0, count, 2):
            columns = [
                [code.load(vector, (k + i) * at.right_step, at.lanes) for i in (0, 1)]
                for vector in at.right
            ]
            crosses = [v % 2 == k // 2 % 2 for v in range(len(columns))]
            for row, cells in zip(at.rows, sums, strict=True):
                a0, a1 = (code.let(widen(code.load(row, k + i), at.lanes)) for i in (0, 1))
                # The additions come last, and can then overwrite the row's registers.
                for v in sorted(range(len(columns)), key=crosses.__getitem__):
                    (b0, b1), total = columns[v], cells[v].get()
                    if crosses[v]:
                        total = _accumulate(code, total, tirx.Add(a0, b1), tirx.Add(a1, b0))
                    else:
                        total = _accumulate(code, _accumulate(code, total, a0, b0), a1, b1)
                    cells[v].set(total)

    def finish(self, scope: Scope, sums: Sums, rows: Sequence[Memory], first_column: Dim) -> None:
        lanes = self.machine.lanes("float32")
        for row, cells in zip(rows, sums, strict=True):
            for v, cell in enumerate(cells):
                terms = scope.code.load(row, self._depth + v % 2)
                cell.set(tirx.Sub(cell.get(), widen(terms, lanes)))


def _accumulate(code: Code, total: Value, a: Value, b: Value) -> Value:
    return code.assembly(ACCUMULATE, _ASSEMBLY, str(total.ty.dtype), total, a, b)


def schedule_balance(frame: Frame) -> None:
    code, rows = frame.code, frame.nest.loops[:-1]
    depth = ir.extent_of(frame.nest.expr.axes)
    for row in frame.share(ir.extent_of(rows)):
        scope = frame.scope.bind_flat(rows, row)
        out = frame.output_row(scope)
        code.store(out, depth, number(0, "float32", crossed.TAIL))
        largest = _store_row(scope, frame.nest.expr, out)
        divisor = code.let(_larger(largest, number(_LEAST_NORMAL, "float32")))
        inverse = code.let(tirx.Div(number(1, "float32"), divisor))
        for parity, terms in enumerate(_scale_row(code, out, depth, inverse)):
            code.store(out, depth + parity, terms)
        # A row of zeros gives exact zeros.
        is_zero = tirx.EQ(largest, number(0, "float32"))
        code.store(out, depth + crossed.SCALE, tirx.Select(is_zero, largest, divisor))


def _larger(a: Value, b: Value) -> Value:
    """A NaN may get lost here, since it stays in the row."""
    return tirx.Select(tirx.LT(b, a), a, b)


def _store_row(scope: Scope, row: ir.Expr, out: Memory) -> Value:
    """Returns the largest magnitude."""
    code, (*outer, inner) = scope.code, row.axes
    largest = code.cell(number(0, "float32", PANEL))
    for point in code.grid([*(axis.extent for axis in outer), inner.extent // PANEL]):
        vector = scope.bind(outer, point[:-1]).bind_vector(inner, point[-1] * PANEL, PANEL)
        value = vector.full(row.args[0])
        code.store(out, vector.dim(ir.position(row.axes)), value)
        largest.set(_larger(code.let(intrinsic("fabs", value)), largest.get()))
    return code.let(arithmetic.fold_lanes(code, "max", largest.get()))


def _scale_row(code: Code, row: Memory, depth: Dim, factor: Value) -> list[Value]:
    """Returns the row's terms for even and for odd registers."""
    factors, products = widen(factor, PANEL), code.cell(number(0, "float32", PANEL))
    for start in code.loop(0, depth // PANEL):
        own, following = (
            code.let(tirx.Mul(code.load(row, start * PANEL + i, PANEL), factors)) for i in (0, 1)
        )
        products.set(intrinsic("fmuladd", own, following, products.get()))
        code.store(row, start * PANEL, own)
    sums = code.let(products.get())
    lanes = ([arithmetic.lane(sums, i) for i in range(k, PANEL, crossed.RUN)] for k in (0, 2))
    return [tirx.Add(tirx.Add(a, b), tirx.Add(c, d)) for a, b, c, d in lanes]
