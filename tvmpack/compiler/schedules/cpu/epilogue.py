"""What follows a tile's sums: bias, residual, activation, and the store."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.schedules.code import Code, Memory, Value, number
from tvmpack.compiler.schedules.cpu.scope import Scope
from tvmpack.compiler.schedules.cpu.tiles import RowSplit, Strip, Tile
from tvmpack.dims import Dim
from tvmpack.dtypes import itemsize

LINE_BYTES = 64


class Epilogue:
    """Turns a tile's sums into elements of `expr`, and stores them."""

    def __init__(
        self,
        code: Code,
        product: Contraction,
        expr: Expr,
        tile: Tile,
        destination: Callable[[Scope, Dim], Memory],
    ) -> None:
        """`destination` gives where a row goes, from its scope and its place in the tile."""
        self._product, self._expr, self._tile, self._destination = product, expr, tile, destination
        self._spill = code.scratch(product.reduction.dtype, tile.rows * tile.width)
        parts = [e for e in ir.walk(expr, stop=ir.LOOPS) if product.column in e.leaves]
        parts = [e for e in parts if not ir.is_half_cast(e)]
        contiguous = all(
            dims.stride(e.offset, product.column) == 1 for e in parts if e.op == "load"
        )
        simple = {e.op for e in parts} <= {"reduce", "load", "add", "sub", "mul", "min", "max"}
        # A long epilogue is a loop over spilled sums: unrolled, it would outgrow the registers.
        self._unrolled = contiguous and simple and len(parts) <= 16
        # Tensors as large as the output, such as a residual, whose address needs no other load.
        self._streams = [
            e
            for e in parts
            if e.op == "load"
            and not e.children
            and dims.stride(e.offset, product.column) == 1
            and e.leaves.issuperset(product.rows)
        ]

    def prefetch(self, scope: Scope, first_row: Dim, height: int, strip: Strip) -> None:
        """Ask for the lines that a tile will end by reading and writing."""
        product, width = self._product, len(strip.vectors) * self._tile.lanes
        for r in range(height):
            row = scope.bind_flat(product.rows, first_row + r)
            start = row.bind([product.column], [strip.first_column])
            reads = (start.memory(e).at(start.dim(e.offset)) for e in self._streams)
            for memory in (self._destination(row, r).at(strip.first_column), *reads):
                for at in range(0, width, LINE_BYTES // itemsize(memory.dtype)):
                    scope.code.prefetch(memory, at, level=2)

    def run(
        self,
        scope: Scope,
        split: RowSplit,
        tile_number: Dim,
        strip: Strip,
        sums_for: Callable[[Dim, int], Iterator[list[list[Value]]]],
    ) -> None:
        """`sums_for(first row, height)` emits the product, and yields where its sums are final."""
        code, lanes = scope.code, self._tile.lanes
        first, height = split.tile(tile_number)
        whole = strip.columns == len(strip.vectors) * lanes
        direct = split.heights[:2] if self._unrolled and whole else []
        spilled = code.cell(number(False, "bool")) if direct != split.heights else None
        for rows in code.cases(height, split.heights):
            for sums in sums_for(first, rows):
                for r, values in enumerate(sums):
                    row = scope.bind_flat(self._product.rows, first + r) if rows in direct else None
                    for v, value in enumerate(values):
                        if row:
                            self._finish(row, r, strip.first_column + v * lanes, lanes, value)
                        else:
                            code.store(self._spill, r * self._tile.width + v * lanes, value)
                if spilled and rows not in direct:
                    spilled.set(number(True, "bool"))
        for _ in code.when(spilled.get() if spilled else False):
            self._finish_spilled(scope, first, height, strip)

    def _finish_spilled(self, scope: Scope, first: Dim, height: Dim, strip: Strip) -> None:
        code, lanes = scope.code, self._tile.lanes
        for r in code.loop(0, height):
            row = scope.bind_flat(self._product.rows, first + r)
            for column, count in code.strips(0, strip.columns, [2 * lanes, lanes]):
                value = code.load(self._spill, r * self._tile.width + column, count)
                self._finish(row, r, strip.first_column + column, count, value)

    def _finish(self, row: Scope, r: Dim, column: Dim, lanes: int, value: Value) -> None:
        vector = row.bind_vector(self._product.column, column, lanes)
        vector.ready[self._product.reduction] = value
        row.code.store(self._destination(row, r), column, vector.full(self._expr))
