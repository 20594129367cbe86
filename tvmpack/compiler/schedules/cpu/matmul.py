"""The schedule of matmul, batch matmul, and dense and grouped convolution.

The left-hand side is read in place, whatever its strides. The right-hand side is read in strips,
packed at build time if it is a constant. From the outside in, the loops are: a thread's cell of
the output, a group of strips, a block of rows, a strip, a block of the depth, a register tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tvmpack import dims
from tvmpack.compiler.choices import Choices, scaled
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import PANEL, Contraction
from tvmpack.compiler.ir.nest import Nest
from tvmpack.compiler.schedules.code import Value
from tvmpack.compiler.schedules.cpu import tiles
from tvmpack.compiler.schedules.cpu.dots import dot_for
from tvmpack.compiler.schedules.cpu.epilogue import Epilogue
from tvmpack.compiler.schedules.cpu.frame import Frame, Range
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.compiler.schedules.cpu.scope import Scope
from tvmpack.compiler.schedules.cpu.tiles import Strip, Tile
from tvmpack.compiler.schedules.cpu.windows import store_pixels
from tvmpack.dims import Dim
from tvmpack.dtypes import itemsize

# The shares of the second-level cache for a block of a strip, a block of rows and a group.
STRIP_SHARE, ROWS_SHARE, GROUP_SHARE = 0.25, 0.25, 0.5
# A block's rows are each a stream of stores, and the hardware follows only so many.
MAX_BLOCK_TILES = 64
# Fewer strips hardly reuse a block of rows. A tall block then gives the weights time to arrive.
MIN_GROUP = 4
# Of a block of rows that the kernel computes itself.
COMPUTED_BYTES = 32 * 1024
# The rounding errors of a longer run of additions can pass the tolerance of a layer.
MAX_DEPTH_BLOCK = 1024


@dataclass(frozen=True)
class Blocking:
    tile: Tile
    depth_block: int | None  # steps of the outermost depth loop; None for all of it
    block_tiles: int
    group_strips: int


def choose_blocking(machine: Machine, product: Contraction, choices: Choices) -> Blocking:
    rows, columns = ir.extent_of(product.rows), product.column.extent
    dtype = product.reduction.dtype
    shapes = tiles.fitting_tiles(machine, dtype, rows, columns, dot_for(machine, product))
    tile = choices.pick("tile", shapes[0], shapes)
    depth = max(dims.estimate(ir.extent_of(product.depth)), 1)
    cache = machine.l2_bytes // itemsize(dtype)

    # Blocks of the depth keep a strip cached, and make a long sum a sum of sums.
    outer = product.depth_loops[0][0]
    steps = min(int(STRIP_SHARE * cache) // tile.width, MAX_DEPTH_BLOCK)

    def depth_block_for(steps: int) -> int | None:
        longest = max(steps * max(dims.estimate(outer), 1) // depth, 1)
        return None if dims.at_most(outer, longest) else _evenly(outer, longest)

    others = map(depth_block_for, scaled(min(steps, depth), MAX_DEPTH_BLOCK, least=32))
    depth_block = choices.pick("depth_block", depth_block_for(steps), others)

    group = max(int(GROUP_SHARE * cache) // (depth * tile.width), 1)
    block = min(max(int(ROWS_SHARE * cache) // (depth * tile.rows), 1), MAX_BLOCK_TILES)
    if product.computes_left:
        block = max(min(block, COMPUTED_BYTES // (depth * tile.rows * itemsize(dtype))), 1)
    elif product.has_weights and group < MIN_GROUP:
        block = MAX_BLOCK_TILES
    most = min(max(math.ceil(dims.interval(rows)[1] / tile.rows), 1), 2 * MAX_BLOCK_TILES)
    sizes = [size for size in scaled(min(block, most), most) if size != min(block, most)]
    block = choices.pick("block", block, sizes)

    strips = dims.ceildiv(columns, tile.width)
    if product.computes_left:
        # A block of rows is computed here, so all strips use it at once.
        return Blocking(tile, depth_block, block, dims.estimate(strips))
    group = _evenly(strips, group)
    sizes = scaled(group, 4 * group)
    group = choices.pick("group", group, (_evenly(strips, size) for size in sizes))
    return Blocking(tile, depth_block, block, group)


def _evenly(length: Dim, longest: int) -> int:
    """The size of the fewest equal blocks that are no longer than `longest`."""
    return math.ceil(length / math.ceil(length / longest)) if isinstance(length, int) else longest


class MatmulSchedule:
    def __init__(self, frame: Frame, product: Contraction) -> None:
        self.frame, self.code, self.product = frame, frame.code, product
        self.blocking = blocking = choose_blocking(frame.machine, product, frame.choices)
        self.tile = tile = blocking.tile
        self.dot = dot_for(frame.machine, product)
        self.depth = ir.extent_of(product.depth)
        self.split = tiles.RowSplit(self.code, ir.extent_of(product.rows), tile.rows)
        tile_count = max(dims.estimate(dims.ceildiv(ir.extent_of(product.rows), tile.rows)), 1)
        self.turns = _evenly(tile_count, blocking.block_tiles)
        self.strip_count = dims.ceildiv(product.column.extent, tile.width)
        self.epilogue = Epilogue(self.code, product, frame.nest.expr, tile, frame.output_row)
        output_bytes = ir.extent_of(product.rows) * product.column.extent
        output_bytes *= itemsize(frame.nest.expr.dtype)
        # A tile's rows lie far apart, so the hardware does not fetch them ahead by itself.
        self.prefetches_output = (
            frame.machine.is_x86
            and not blocking.depth_block
            and dims.estimate(output_bytes) > frame.machine.l2_bytes
        )
        dtype = product.reduction.dtype
        group = 0 if product.has_weights else dims.minimum(blocking.group_strips, self.strip_count)
        self.packed = self.code.scratch(dtype, group * self.depth * tile.width)
        channels = product.left.args[0].axes[-1].extent if product.computes_left else 0
        computed = blocking.block_tiles * tile.rows * channels
        self.computed = self.code.scratch(product.left.dtype, computed)
        partial_tiles = blocking.block_tiles if blocking.depth_block else 0
        self.partial = self.code.scratch(dtype, partial_tiles * tile.rows * tile.width)

    def emit(self) -> None:
        frame, product, blocking = self.frame, self.product, self.blocking
        columns = product.column.extent
        # Dividing the larger operand first keeps down what several threads must read.
        wide = 0 if product.computes_left else columns - ir.extent_of(product.rows) + 1
        if isinstance(wide, int) and self.split.count != 1:
            usual = "columns" if wide > 0 else "rows"
            wide = int(frame.choices.pick("split", usual, ["rows", "columns"]) == "columns")
        for batch, tile_range, strip_range in frame.cells(
            ir.extent_of(product.batch),
            self.split.count,
            self.strip_count,
            wide=wide,
            wanted=frame.parts,
        ):
            scope = frame.scope.bind_flat(product.batch, batch)
            for group in frame.blocks(strip_range, blocking.group_strips, self.strip_count):
                if not product.has_weights:
                    tiles.pack_strips(scope, product, self.tile, self.packed, *group)
                for block in frame.blocks(tile_range, blocking.block_tiles, self.split.count):
                    if product.computes_left:
                        self._compute_rows(scope, block)
                    for strip in tiles.column_strips(self.code, self.tile, columns, *group):
                        self._multiply_block(scope, self._strip(scope, group[0], *strip), block)

    def _compute_rows(self, scope: Scope, block: Range) -> None:
        (table,) = self.product.left.args
        first, stop = (self.split.tile(end)[0] for end in block)
        channels = table.axes[-1].extent
        rows = scope.ready[table] = self.computed.at(self.code.name(-first * channels))
        window = Nest(table.args[0], table.axes)
        self.frame.release_registers()
        store_pixels(self.frame, window, (first, stop), lambda _, row: rows.at(row * channels))
        self.frame.release_registers()

    def _strip(self, scope: Scope, group: Dim, number: Dim, vectors: int, columns: Dim) -> Strip:
        tile, product, name = self.tile, self.product, self.code.name
        first = number * tile.width
        if not product.has_weights:
            start = self.packed.at(name((number - group) * self.depth * tile.width))
            starts = [start.at(v * tile.lanes) for v in range(vectors)]
            return Strip(starts, tile.width, first, columns)
        top = scope.bind([*product.depth, product.column], [*[0] * len(product.depth), first])
        start = scope.memory(product.right).at(name(top.dim(product.right.offset)))
        return Strip(tiles.panel_vectors(start, self.depth, tile, vectors), PANEL, first, columns)

    def _multiply_block(self, scope: Scope, strip: Strip, block: Range) -> None:
        outer, step = self.product.depth_loops[0][0], self.blocking.depth_block
        if step and self.dot:
            step += -step % self.dot.run
        count = dims.maximum(dims.ceildiv(outer, step), 1) if step else 1
        for turn in self.code.loop(0, count):
            start, length = (turn * step, step) if step else (0, outer)
            # An empty depth gets one turn too, which must add nothing.
            if step and (outer % step != 0 or not dims.at_most(1, outer)):
                length = self.code.name(dims.minimum(outer - start, step))
            for number in self.code.loop(*block):
                self._multiply_tile(scope, strip, block, number, (start, length), (turn, count))

    def _multiply_tile(
        self,
        scope: Scope,
        strip: Strip,
        block: Range,
        number: Dim,
        span: tuple[Dim, Dim],
        turns: tuple[Dim, Dim],
    ) -> None:
        """One block of the depth: its start and length, and its number and their count."""
        code, tile, (start, length), (turn, count) = self.code, self.tile, span, turns
        (_, left_step), *inner = self.product.depth_loops
        inner_depth = dims.product(extent for extent, _ in inner)
        right = [vector.at(start * inner_depth * strip.step) for vector in strip.vectors]
        partial = self.partial.at((number - block[0]) * tile.rows * tile.width)
        prefetch = None
        if self.product.has_weights:
            # After the last block of the depth, the next strip begins beyond this one's panels.
            skipped = (max(tile.width // PANEL, 1) - 1) * self.depth * ((turn + 1) // count)
            upcoming = [vector.at((length * inner_depth + skipped) * PANEL) for vector in right]
            place = (number - block[0], self.turns)
            prefetch = tiles.prefetcher(code, upcoming, tile, length * inner_depth, *place)

        def sums_for(first_row: Dim, height: int) -> Iterator[list[list[Value]]]:
            whole_rows = tiles.left_rows(scope, self.product, first_row, height)
            rows = [row.at(start * left_step) for row in whole_rows]
            loops = [(length, left_step), *inner]
            if self.prefetches_output:
                self.epilogue.prefetch(scope, first_row, height, strip)
            cells = tiles.multiply(
                scope, rows, right, strip.step, tile.lanes, loops, prefetch, dot=self.dot
            )
            places = [(i * tile.lanes, c) for i, c in enumerate(c for row in cells for c in row)]
            for _ in code.when(code.less(0, turn)):
                for offset, cell in places:
                    cell.set(tirx.Add(cell.get(), code.load(partial, offset, tile.lanes)))
            for final in code.branches(code.equal(turn, count - 1)):
                if final:
                    if self.dot:
                        self.dot.finish(scope, cells, whole_rows, strip.first_column)
                    yield tiles.values_of(cells)
                else:
                    for offset, cell in places:
                        code.store(partial, offset, cell.get())

        self.epilogue.run(scope, self.split, number, strip, sums_for)
