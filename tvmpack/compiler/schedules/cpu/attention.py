"""The schedule of attention: for one tile of queries at a time, scores, softmax and output."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Attention, Contraction
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.schedules.code import Memory, Value
from tvmpack.compiler.schedules.code import number as constant
from tvmpack.compiler.schedules.cpu import tiles
from tvmpack.compiler.schedules.cpu.dots import dot_for
from tvmpack.compiler.schedules.cpu.epilogue import Epilogue
from tvmpack.compiler.schedules.cpu.frame import Frame
from tvmpack.compiler.schedules.cpu.scope import Scope
from tvmpack.dims import Dim


class _Product:
    """One of the two products, with all of its right-hand side packed."""

    def __init__(
        self,
        frame: Frame,
        product: Contraction,
        expr: Expr,
        tile: tiles.Tile,
        destination: Callable[[Scope, Dim], Memory],
    ) -> None:
        self.code, self.product, self.tile = frame.code, product, tile
        self.dot = dot_for(frame.machine, product)
        self.strips = dims.ceildiv(product.column.extent, tile.width)
        self.strip_size = ir.extent_of(product.depth) * tile.width
        self.packed = self.code.scratch(product.reduction.dtype, self.strips * self.strip_size)
        self.epilogue = Epilogue(self.code, product, expr, tile, destination)

    def pack(self, scope: Scope) -> None:
        tiles.pack_strips(scope, self.product, self.tile, self.packed, 0, self.strips)

    def multiply(
        self,
        scope: Scope,
        split: tiles.RowSplit,
        number: Dim,
        left_rows: Callable[[Dim, int], Sequence[Memory]],
    ) -> None:
        code, tile, loops = self.code, self.tile, self.product.depth_loops
        strips = tiles.column_strips(code, tile, self.product.column.extent, 0, self.strips)
        for strip, vectors, columns in strips:
            right = [
                self.packed.at(strip * self.strip_size + v * tile.lanes) for v in range(vectors)
            ]

            def sums_for(
                row: Dim, height: int, right: list[Memory] = right
            ) -> Iterator[list[list[Value]]]:
                rows = left_rows(row, height)
                yield tiles.values_of(
                    tiles.multiply(scope, rows, right, tile.width, tile.lanes, loops, dot=self.dot)
                )

            packed = tiles.Strip(right, tile.width, strip * tile.width, columns)
            self.epilogue.run(scope, split, number, packed, sums_for)


def _pitch(step: Expr) -> Dim:
    """Rows are a cache line longer than they need be, or they would share a set of the cache."""
    return dims.round_up(step.axes[0].extent, 16) + 16 if step.op == "table" else 1


def schedule_attention(frame: Frame, attention: Attention) -> None:
    code, scores, output = frame.code, attention.scores, attention.output
    queries, dtype = ir.extent_of(output.rows), output.reduction.dtype
    shapes = []
    for name, product in (("scores_tile", scores), ("tile", output)):
        dot = dot_for(frame.machine, product)
        fitting = tiles.fitting_tiles(frame.machine, dtype, queries, product.column.extent, dot)
        shapes.append(frame.choices.pick(name, fitting[0], fitting[:4]))
    height = min(shape.rows for shape in shapes)
    shapes = [replace(shape, rows=height) for shape in shapes]

    weights_table = output.left.args[0]
    # Each step of the softmax runs for all of a tile's rows, whose latencies then overlap.
    inner = ir.loop_nodes(attention.scores_table)
    steps = [attention.scores_table, *(e for e in ir.loop_nodes(weights_table) if e not in inner)]
    held = [(step, code.scratch(step.dtype, height * _pitch(step))) for step in steps]
    raw, weights = held[0][1], held[-1][1]
    pitches = [_pitch(steps[0]), _pitch(steps[-1])]
    first = _Product(
        frame,
        scores,
        attention.scores_table.args[0],
        shapes[0],
        lambda _, r: raw.at(r * pitches[0]),
    )
    second = _Product(frame, output, frame.nest.expr, shapes[1], frame.output_row)

    split = tiles.RowSplit(code, queries, height)
    heads = ir.extent_of(output.batch)
    pieces = code.name(dims.minimum(split.count, dims.ceildiv(frame.parts, heads)))
    for cell in frame.share(heads * pieces):
        head = code.name(cell // pieces)
        scope = frame.scope.bind_flat(output.batch, head)
        first.pack(scope)
        second.pack(scope)
        for number in code.loop(*frame.split(split.count, cell - head * pieces, pieces)):
            first.multiply(scope, split, number, functools.partial(tiles.left_rows, scope, scores))
            top, rows = split.tile(number)
            for done, (part, memory) in enumerate(held[1:], 1):
                for r in code.loop(0, rows):
                    row = scope.bind_flat(output.rows, top + r)
                    for earlier, its in held[:done]:
                        place = its.at(r * _pitch(earlier))
                        row.ready[earlier] = place if earlier.op == "table" else code.load(place, 0)
                    if part.op == "table":
                        row.tabulate(part, memory.at(r * _pitch(part)))
                    else:
                        code.store(memory, r, row.value(part))
            for r in code.loop(0, rows if second.dot else 0):  # it reads whole words
                end = r * pitches[1] + weights_table.axes[0].extent
                code.store(weights, end, constant(0, weights.dtype))
            second.multiply(
                scope,
                split,
                number,
                lambda _, count: [weights.at(r * pitches[1]) for r in range(count)],
            )
