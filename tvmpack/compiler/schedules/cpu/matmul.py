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
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import PANEL, Contraction
from tvmpack.compiler.schedules.code import Value
from tvmpack.compiler.schedules.cpu import tiles
from tvmpack.compiler.schedules.cpu.frame import Frame
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.compiler.schedules.cpu.scope import Scope
from tvmpack.compiler.schedules.cpu.tiles import Strip, Tile
from tvmpack.dims import Dim
from tvmpack.dtypes import itemsize

import os, json

TUNE = json.loads(os.environ.get("TUNE", "{}"))


@dataclass(frozen=True)
class Blocking:
    tile: Tile
    depth_block: int | None  # steps of the outermost depth loop; None for all of it
    block_tiles: int
    group_strips: int


def choose_blocking(machine: Machine, product: Contraction) -> Blocking:
    rows, columns = ir.extent_of(product.rows), product.column.extent
    dtype = product.reduction.dtype
    tile = tiles.choose_tile(machine, dtype, rows, columns)
    size, depth = itemsize(dtype), max(dims.estimate(ir.extent_of(product.depth)), 1)
    outer = tiles.depth_loops(product)[0][0]

    # Blocks of the depth keep a strip cached, and make a long sum a sum of sums.
    longest = max(TUNE.get("strip", 0.25) * machine.l2_bytes // (tile.width * size), 64)
    depth_block: int | None = None
    if isinstance(outer, int) and depth > longest:
        depth_block = math.ceil(outer / min(math.ceil(depth / longest), outer))
    elif not dims.at_most(outer, int(longest)):
        depth_block = max(int(longest * dims.estimate(outer)) // depth, 1)

    strips = max(math.ceil(dims.estimate(columns) / tile.width), 1)
    group = max(int(TUNE.get("group", 0.5) * machine.l2_bytes) // (depth * tile.width * size), 1)
    block = max(int(TUNE.get("block", 0.25) * machine.l2_bytes) // (depth * tile.rows * size), 1)
    block = min(block, TUNE.get("maxblock", 64))
    if isinstance(columns, int):
        group = math.ceil(strips / math.ceil(strips / group))
    return Blocking(tile, None if depth_block == outer else depth_block, block, group)


class MatmulSchedule:
    def __init__(self, frame: Frame, product: Contraction) -> None:
        self.frame, self.code, self.product = frame, frame.code, product
        self.blocking = blocking = choose_blocking(frame.machine, product)
        self.tile = tile = blocking.tile
        self.depth = ir.extent_of(product.depth)
        self.loops = tiles.depth_loops(product)
        dtype = product.reduction.dtype
        self.split = tiles.RowSplit(self.code, ir.extent_of(product.rows), tile.rows)
        self.strip_count = dims.ceildiv(product.column.extent, tile.width)
        destination = tiles.output_rows(frame.output, frame.nest.loops)
        self.epilogue = tiles.Epilogue(self.code, product, frame.nest.expr, tile, destination)
        packed_strips = (
            0 if product.has_weights else dims.minimum(blocking.group_strips, self.strip_count)
        )
        self.packed = self.code.scratch(dtype, packed_strips * self.depth * tile.width)
        partial_tiles = blocking.block_tiles if blocking.depth_block else 0
        self.partial = self.code.scratch(dtype, partial_tiles * tile.rows * tile.width)

    def emit(self) -> None:
        code, product, blocking = self.code, self.product, self.blocking
        for scope, tile_range, strip_range in self._cells():
            for start, stop in self._blocks(*strip_range, blocking.group_strips, self.strip_count):
                if not product.has_weights:
                    tiles.pack_strips(scope, product, self.tile, self.packed, start, stop)
                for block in self._blocks(*tile_range, blocking.block_tiles, self.split.count):
                    strips = tiles.column_strips(
                        code, self.tile, product.column.extent, start, stop
                    )
                    for number, vectors, columns in strips:
                        strip = self._strip(scope, number, number - start, vectors, columns)
                        self._multiply_block(scope, strip, *block)

    def _cells(self) -> Iterator[tuple[Scope, tuple[Dim, Dim], tuple[Dim, Dim]]]:
        """This part's cells: a batch index, a range of tiles and a range of strips."""
        frame, code, product = self.frame, self.code, self.product
        batches = ir.extent_of(product.batch)
        wanted = code.name(dims.ceildiv(frame.parts, batches))
        counts = [self.split.count, self.strip_count]
        # Dividing the larger operand first keeps down what the threads must both read.
        rows, columns = (dims.estimate(ir.extent_of(a)) for a in (product.rows, [product.column]))
        first = int(columns >= rows * TUNE.get("colfirst", 1) or not product.has_weights)
        pieces: list[Dim] = [1, 1]
        pieces[first] = code.name(dims.minimum(counts[first], wanted))
        pieces[1 - first] = code.name(
            dims.minimum(counts[1 - first], dims.ceildiv(wanted, pieces[first]))
        )
        for cell in frame.share(batches * pieces[0] * pieces[1]):
            outer = code.name(cell // pieces[1 - first])
            batch = code.name(outer // pieces[first])
            at = [outer - batch * pieces[first], cell - outer * pieces[1 - first]]
            yield (
                frame.scope.bind_flat(product.batch, batch),
                frame.split(counts[0], at[first], pieces[0]),
                frame.split(counts[1], at[1 - first], pieces[1]),
            )

    def _blocks(self, start: Dim, stop: Dim, longest: int, most: Dim) -> Iterator[tuple[Dim, Dim]]:
        """Cut a range, of `most` at most, into nearly equal blocks."""
        if dims.at_most(most, longest):
            yield start, stop
            return
        length = self.code.name(stop - start)
        count = self.code.name(dims.ceildiv(length, longest))
        for block in self.code.loop(0, count):
            first, last = self.frame.split(length, block, count)
            yield self.code.name(start + first), self.code.name(start + last)

    def _strip(self, scope: Scope, number: Dim, in_group: Dim, vectors: int, columns: Dim) -> Strip:
        tile, product = self.tile, self.product
        first = self.code.name(number * tile.width)
        if not product.has_weights:
            base = self.packed.at(self.code.name(in_group * self.depth * tile.width))
            return Strip(
                [base.at(v * tile.lanes) for v in range(vectors)], tile.width, first, columns
            )
        at_start = scope.bind(
            [*product.depth, product.column], [*[0] * len(product.depth), number * tile.width]
        )
        base = scope.memory(product.right).at(self.code.name(at_start.dim(product.right.offset)))
        places = [divmod(v * tile.lanes, PANEL) for v in range(vectors)]
        starts = [base.at(panel * self.depth * PANEL + lane) for panel, lane in places]
        return Strip(starts, PANEL, first, columns)

    def _multiply_block(self, scope: Scope, strip: Strip, start: Dim, stop: Dim) -> None:
        code, tile, step = self.code, self.tile, self.blocking.depth_block
        (outer, left_step), *inner = self.loops
        inner_depth = dims.product(extent for extent, _ in inner)
        count = dims.maximum(dims.ceildiv(outer, step), 1) if step else 1
        for block in code.loop(0, count):
            first = block * step if step else 0
            length = (
                outer
                if not step
                else step
                if outer % step == 0
                else code.name(dims.minimum(outer - first, step))
            )
            right = [vector.at(first * inner_depth * strip.step) for vector in strip.vectors]
            last = code.equal(block, count - 1)
            span = length * inner_depth * strip.step
            # The next chunk of weights is fetched from memory while this one is used, evenly.
            panels = max(tile.width // PANEL, 1)
            following = span + (panels - 1) * self.depth * PANEL * ((block + 1) // count)
            pace = code.name(
                dims.minimum(dims.ceildiv(strip.step, stop - start), PANEL // tiles.UNROLL)
            )
            for number in code.loop(start, stop):
                ahead = code.name(following + (number - start) * length * inner_depth * pace)
                partial = self.partial.at((number - start) * tile.rows * tile.width)

                def prefetch(depth: Dim) -> None:
                    if self.product.has_weights and TUNE.get("pf", 1):
                        for vector in right[:: max(PANEL // tile.lanes, 1)]:
                            code.prefetch(vector, ahead + depth * pace, level=2)

                def sums_for(row: Dim, height: int) -> Iterator[list[list[Value]]]:
                    rows = [
                        r.at(first * left_step)
                        for r in tiles.left_rows(scope, self.product, row, height)
                    ]
                    loops = [(length, left_step), *inner]
                    cells = tiles.multiply(
                        code, rows, right, strip.step, tile.lanes, loops, prefetch
                    )
                    flat = [cell for line in cells for cell in line]
                    for _ in code.when(code.less(0, block)):
                        for i, cell in enumerate(flat):
                            cell.set(
                                tirx.Add(cell.get(), code.load(partial, i * tile.lanes, tile.lanes))
                            )
                    for final in code.branches(last):
                        if final:
                            yield tiles.values_of(cells)
                        else:
                            for i, cell in enumerate(flat):
                                code.store(partial, i * tile.lanes, cell.get())

                self.epilogue.run(scope, self.split, number, strip, sums_for)
