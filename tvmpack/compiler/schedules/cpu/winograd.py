"""The schedule of Winograd's convolution.

For one block of patches at a time, all in this thread's scratch memory: transform the inputs,
multiply each of the (m + 2)² planes by its weights, transform back, and apply the epilogue.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir import winograd
from tvmpack.compiler.ir.contraction import PANEL, Contraction
from tvmpack.compiler.schedules.code import Code, Value, dtype_of, lanes_of, number
from tvmpack.compiler.schedules.cpu import tiles
from tvmpack.compiler.schedules.cpu.arithmetic import cast, combine
from tvmpack.compiler.schedules.cpu.dots import dot_for
from tvmpack.compiler.schedules.cpu.frame import PARTS_PER_THREAD, Frame, Range
from tvmpack.compiler.schedules.cpu.scope import Scope
from tvmpack.dims import Dim
from tvmpack.dtypes import is_float, itemsize

# Enough patches to pay for fetching the weights, and few enough to keep their planes cached.
BLOCK_PATCHES = 24
GROUP_COLUMNS = 64


class WinogradSchedule:
    input_dtype = "float32"  # once transformed

    def __init__(
        self, frame: Frame, product: Contraction, matrices: winograd.Matrices | None = None
    ) -> None:
        self.frame, self.code, self.product = frame, frame.code, product
        self.matrices = matrices or winograd.matrices(winograd.PACKINGS[product.packing])
        self.m, self.side = self.matrices.outputs.shape
        self.dot, dtype = dot_for(frame.machine, product), product.reduction.dtype
        self.per_word = 4 // itemsize(self.input_dtype)
        self.channels, self.columns = product.depth[2].extent, product.column.extent
        self.sizes = [axis.extent for axis in product.rows[-2:]]
        self.grid = [dims.ceildiv(size, self.m) for size in self.sizes]
        patches = ir.extent_of(product.rows[:-2]) * dims.product(self.grid)
        pick = frame.choices.pick
        shapes = tiles.fitting_tiles(frame.machine, dtype, patches, self.columns, self.dot)
        self.tile = tile = pick("tile", shapes[0], shapes[:4])
        # A transform keeps many values alive, so it works on single registers.
        self.lanes = frame.machine.lanes("float32")
        self.split = tiles.RowSplit(self.code, patches, tile.rows)
        self.tile_count = dims.ceildiv(patches, tile.rows)
        self.block_tiles = max(pick("patches", BLOCK_PATCHES, [54, 36, 12, 96]) // tile.rows, 1)
        self.turns = min(self.block_tiles, max(dims.estimate(self.tile_count), 1))
        self.group_strips = max(pick("columns", GROUP_COLUMNS, [128, 32, 256]) // tile.width, 1)
        self.group_width = self.group_strips * tile.width
        # A line more for each plane, or they would all share a set of the cache.
        rows = self.block_tiles * tile.rows
        self.input_plane = rows * self.channels + PANEL * self.per_word
        self.sum_plane = rows * self.group_width + PANEL
        self.inputs = self.code.scratch(self.input_dtype, self.side**2 * self.input_plane)
        self.sums = self.code.scratch(dtype, self.side**2 * self.sum_plane)
        self.pixels = self.code.scratch(dtype, self.m**2 * self.group_width)

    def true_sum(self, value: Value) -> Value:
        """From what the transform of the outputs gives."""
        return value

    def emit(self) -> None:
        frame, code = self.frame, self.code
        strips = dims.ceildiv(self.columns, self.tile.width)
        # Threads that share patches must each transform them, so such cells are kept few.
        few_patches = code.name(dims.maximum(4 * self.block_tiles - self.split.count, 0))
        per_cell = 1 + (PARTS_PER_THREAD - 1) * dims.minimum(few_patches, 1)
        wanted = dims.ceildiv(frame.parts, code.name(per_cell))
        cells = frame.cells(1, self.split.count, strips, wide=few_patches, wanted=wanted)
        for _, tile_range, strip_range in cells:
            for block in frame.blocks(tile_range, self.block_tiles, self.tile_count):
                first, stop = (self.split.tile(end)[0] for end in block)
                for row, scope, corner in self._patches(first, stop):
                    self._transform_input(row, scope, corner)
                for group in frame.blocks(strip_range, self.group_strips, strips):
                    for plane in code.loop(0, self.side**2):
                        self._multiply(plane, block, first, group)
                    for row, scope, corner in self._patches(first, stop):
                        self._transform_output(row, scope, corner, group)

    def _patches(self, first: Dim, stop: Dim) -> Iterator[tuple[Dim, Scope, list[Dim]]]:
        """Each patch's row in the block, its image's scope, and its top left corner."""
        name, (down, across) = self.code.name, self.grid
        for patch in self.code.loop(first, stop):
            line = name(patch // across)
            image = name(line // down)
            corner = [name((line - image * down) * self.m), name((patch - line * across) * self.m)]
            yield patch - first, self.frame.scope.bind_flat(self.product.rows[:-2], image), corner

    def _transform_input(self, row: Dim, scope: Scope, corner: Sequence[Dim]) -> None:
        code, product = self.code, self.product
        window = [*product.rows[-2:], *product.depth]
        image = scope.bind(window, [0] * len(window)).dim(product.left.offset)
        source = scope.memory(product.left).at(code.name(image))
        # A patch that hangs over the edge repeats it; that affects only outputs which are dropped.
        ys, xs = (
            [
                code.name((at + i if size % self.m == 0 else dims.minimum(at + i, size + 1)) * step)
                for i in range(self.side)
            ]
            for at, size, step in zip(
                corner, self.sizes, map(product.left_stride, product.depth), strict=False
            )
        )
        for channel, lanes in code.strips(0, self.channels, [self.lanes * self.per_word]):
            loads = ([code.load(source, y + x + channel, lanes) for y in ys] for x in xs)
            columns = ([cast(value, self.input_dtype) for value in column] for column in loads)
            for plane, value in enumerate(_transform(code, self.matrices.inputs, columns)):
                place = plane * self.input_plane + row * self.channels + channel
                code.store(self.inputs, place, value)

    def _multiply(self, plane: Dim, block: Range, first_patch: Dim, group: Range) -> None:
        code, tile, depth = self.code, self.tile, self.channels // self.per_word
        plane_size = dims.round_up(self.columns, PANEL) * depth
        weights = self.frame.scope.memory(self.product.right).at(plane * plane_size)

        def offset(strip: Dim) -> Dim:
            return strip * tile.width // PANEL * depth * PANEL + strip * tile.width % PANEL

        for strip, vectors, _ in tiles.column_strips(code, tile, self.columns, *group):
            right = tiles.panel_vectors(weights.at(code.name(offset(strip))), depth, tile, vectors)
            upcoming = [vector.at(plane_size) for vector in right]
            for turn in code.loop(*block):
                top, height = self.split.tile(turn)
                row = code.name(top - first_patch)
                left = self.inputs.at(plane * self.input_plane + row * self.channels)
                sums = self.sums.at(plane * self.sum_plane + (strip - group[0]) * tile.width)
                place = (turn - block[0], self.turns)
                prefetch = tiles.prefetcher(code, upcoming, tile, depth, *place)
                for count in code.cases(height, self.split.heights):
                    rows = [left.at(r * self.channels) for r in range(count)]
                    scope, loops = self.frame.scope, [(depth, self.per_word)]
                    cells = tiles.multiply(
                        scope, rows, right, PANEL, tile.lanes, loops, prefetch, dot=self.dot
                    )
                    for r, values in enumerate(tiles.values_of(cells)):
                        for v, value in enumerate(values):
                            code.store(sums, (row + r) * self.group_width + v * tile.lanes, value)

    def _transform_output(
        self, row: Dim, scope: Scope, corner: Sequence[Dim], group: Range
    ) -> None:
        code, product, lanes, side = self.code, self.product, self.lanes, self.side
        first = code.name(group[0] * self.tile.width)
        width = code.name(dims.minimum(group[1] * self.tile.width, self.columns) - first)
        for vector in code.loop(0, dims.ceildiv(width, lanes)):
            sums = self.sums.at(row * self.group_width + vector * lanes)
            columns = (
                [code.load(sums, (y * side + x) * self.sum_plane, lanes) for y in range(side)]
                for x in range(side)
            )
            for pixel, value in enumerate(_transform(code, self.matrices.outputs, columns)):
                code.store(self.pixels, pixel * self.group_width + vector * lanes, value)

        pairs = list(zip(corner, self.sizes, strict=True))
        for y, x in code.grid([dims.minimum(size - at, self.m) for at, size in pairs]):
            pixel_scope = scope.bind(product.rows[-2:], [corner[0] + y, corner[1] + x])
            for column, count in code.strips(0, width, [2 * lanes, lanes]):
                inner = pixel_scope.bind_vector(product.column, first + column, count)
                place = (y * self.m + x) * self.group_width + column
                inner.ready[product.reduction] = self.true_sum(code.load(self.pixels, place, count))
                value = inner.full(self.frame.nest.expr)
                code.store(self.frame.output_row(pixel_scope), first + column, value)


def _transform(code: Code, matrix: NDArray[Any], columns: Iterator[list[Value]]) -> Iterator[Value]:
    """`matrix @ patch @ matrix.T`, row by row, for a patch that is given column by column."""
    halfway = [_apply(code, matrix, column) for column in columns]
    for line in zip(*halfway, strict=True):
        yield from _apply(code, matrix, line)


def _apply(code: Code, matrix: NDArray[Any], values: Sequence[Value]) -> list[Value]:
    """`matrix @ values`. The points come in pairs ±p, which lets pairs of sums share work."""
    paired = range(1, len(values) - 1, 2)
    if len(matrix) < len(values):
        merged = [list(values), list(values)]
        for i in paired:
            merged[0][i] = combine(code, "add", values[i], values[i + 1])
            merged[1][i] = combine(code, "sub", values[i], values[i + 1])
        used = [0, *paired, len(values) - 1]
        return [
            _dot(code, row[used], [merged[k % 2][i] for i in used]) for k, row in enumerate(matrix)
        ]
    results = [_dot(code, matrix[0], values)]
    for i in paired:
        even, odd = (_dot(code, (matrix[i] + s * matrix[i + 1]) / 2, values) for s in (1, -1))
        results += [combine(code, op, even, odd) for op in ("add", "sub")]
    return [*results, _dot(code, matrix[-1], values)]


def _dot(code: Code, coefficients: NDArray[Any], values: Sequence[Value]) -> Value:
    terms = [(float(c), value) for c, value in zip(coefficients, values, strict=True) if c]
    result = None
    for c, value in sorted(terms, key=lambda term: term[0] != 1):
        factor = number(c, dtype_of(value), lanes_of(value))
        if result is None:
            result = value if c == 1 else combine(code, "mul", value, factor)
        elif is_float(dtype_of(value)):
            result = tiles.multiply_add(value, factor, result)
        else:
            result = combine(code, "add", result, combine(code, "mul", value, factor))
    return code.let(result)
