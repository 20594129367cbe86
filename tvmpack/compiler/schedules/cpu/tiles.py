"""The register tile of a matrix product: its shape, its operands and its inner loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import PANEL, Contraction
from tvmpack.compiler.schedules.code import Cell, Code, Memory, Value, intrinsic, number, widen
from tvmpack.compiler.schedules.cpu import halves, neon
from tvmpack.compiler.schedules.cpu.dot import Dot, Operands
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.compiler.schedules.cpu.scope import Scope
from tvmpack.dims import Dim
from tvmpack.dtypes import arithmetic_type, is_float

# Each row needs an address register, and rows a power of two apart share a set of the cache.
MAX_ROWS = 8
# Multiply-adds that must be in flight to keep two pipes of latency 4 or 5 busy.
IN_FLIGHT = 10

# Called in a tile's loop, with its first step of the depth and their count.
Prefetch = Callable[[Dim, int], None]


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def fitting_tiles(
    machine: Machine, dtype: str, rows: Dim, columns: Dim, dot: Dot | None = None
) -> list[Tile]:
    """Shapes that fit the registers, from the one that wastes the fewest cycles on this product."""
    group = machine.register_group
    lanes = machine.lanes(dtype) * group
    row_count, vector_count = max(dims.estimate(rows), 1), math.ceil(dims.estimate(columns) / lanes)

    def cycles(tile: Tile) -> float:
        def step(height: float, vectors: int) -> float:
            loads = height / group + vectors
            return max(height * vectors, IN_FLIGHT / group, loads) + 0.1 * loads if vectors else 0

        tiles = math.ceil(row_count / tile.rows)
        full, edge = divmod(vector_count, tile.vectors)
        return tiles * (
            full * step(row_count / tiles, tile.vectors) + step(row_count / tiles, edge)
        )

    candidates = []
    for vectors in range(1, 9):
        width = vectors * lanes
        spare = machine.registers // group - 1 - (not machine.fused_multiply_add)
        fitting = (spare - vectors) // (vectors + machine.multiplies_by_lane)
        height = min(dot.tallest(vectors) if dot else fitting, MAX_ROWS, dims.interval(rows)[1])
        # A strip must not straddle panels unevenly, unless it is the only one.
        aligned = width % PANEL == 0 or PANEL % width == 0 or dims.at_most(columns, width)
        if height >= 1 and aligned:
            candidates.append(Tile(height, vectors, lanes))
    best = min(candidates, key=cycles)
    lower = [replace(t, rows=t.rows - less) for less in (1, 2) for t in candidates if t.rows > less]
    others = (t for t in candidates + lower if t != best and cycles(t) <= 1.5 * cycles(best))
    return [best, *sorted((t for t in others if t.vectors <= vector_count), key=cycles)]


class RowSplit:
    """Rows divided into tiles of nearly equal height, so that no tile is left half empty."""

    def __init__(self, code: Code, rows: Dim, tallest: int) -> None:
        self._code = code
        self.count = code.name(dims.ceildiv(rows, tallest))
        self._short = code.name(rows // self.count)
        self._tall_count = code.name(rows - self._short * self.count)
        if isinstance(self._short, int):
            self.heights = [self._short + 1, self._short] if self._tall_count else [self._short]
        else:
            self.heights = list(range(min(tallest, dims.interval(rows)[1]), 0, -1))

    def tile(self, number: Dim) -> tuple[Dim, Dim]:
        """Its first row and its height."""
        first, stop = (
            self._code.name(n * self._short + dims.minimum(n, self._tall_count))
            for n in (number, number + 1)
        )
        return first, self.heights[0] if len(self.heights) == 1 else self._code.name(stop - first)


@dataclass(frozen=True)
class Strip:
    """A tile's width of the right-hand side, packed."""

    vectors: Sequence[Memory]  # where each register's column starts
    step: int  # from one point of the depth to the next
    first_column: Dim
    columns: Dim


def panel_vectors(start: Memory, depth: Dim, tile: Tile, count: int) -> list[Memory]:
    """Where each register of a strip starts, in weights that are stored in panels."""
    places = [divmod(v * tile.lanes, PANEL) for v in range(count)]
    return [start.at(panel * depth * PANEL + lane) for panel, lane in places]


def prefetcher(
    code: Code, upcoming: Sequence[Memory], tile: Tile, depth: Dim, turn: Dim, turns: int
) -> Prefetch:
    """Fetches the weights that are needed next, evenly over the `turns` tiles that run before."""
    pace = min(math.ceil(PANEL / turns), PANEL // 2)  # in numbers for each step
    panels = upcoming[:: max(PANEL // tile.lanes, 1)]
    done = code.name(turn * depth * pace)

    def prefetch(first: Dim, steps: int) -> None:
        for panel in panels:
            for ahead in range(0, steps * pace, PANEL):
                code.prefetch(panel, done + first * pace + ahead, level=2)

    return prefetch


def column_strips(
    code: Code, tile: Tile, columns: Dim, start: Dim, stop: Dim
) -> Iterator[tuple[Dim, int, Dim]]:
    """Loop over a range of strips: each one's number, its registers and its real columns."""
    whole = code.name(columns // tile.width)
    rest = columns % tile.width
    for strip in code.loop(start, stop if rest == 0 else dims.minimum(stop, whole)):
        yield strip, tile.vectors, tile.width
    if rest != 0:
        for _ in code.when(code.less(whole, stop)):
            vectors = math.ceil(rest / tile.lanes) if isinstance(rest, int) else tile.vectors
            yield whole, vectors, code.name(rest)


def pack_strips(
    scope: Scope, product: Contraction, tile: Tile, packed: Memory, start: Dim, stop: Dim
) -> None:
    """Copy strips of the right-hand side to `packed` as [strip][depth][width], zero-padded."""
    code, depth = scope.code, ir.extent_of(product.depth)
    for strip, vectors, columns in column_strips(code, tile, product.column.extent, start, stop):
        for point in code.grid([axis.extent for axis in product.depth]):
            inner = scope.bind(product.depth, point)
            row = packed.at(
                ((strip - start) * depth + inner.dim(ir.position(product.depth))) * tile.width
            )
            if columns != vectors * tile.lanes:
                code.store(row, 0, number(0, product.right.dtype, vectors * tile.lanes))
            for first, lanes in code.strips(0, columns, [tile.lanes]):
                vector = inner.bind_vector(product.column, strip * tile.width + first, lanes)
                code.store(row, first, vector.full(product.right))


def multiply(
    scope: Scope,
    rows: Sequence[Memory],
    right: Sequence[Memory],
    right_step: int,
    lanes: int,
    loops: Sequence[tuple[Dim, Dim]],
    prefetch: Prefetch | None = None,
    *,
    dot: Dot | None = None,
) -> list[list[Cell]]:
    """The tile's sums, row by row. `prefetch` is called in the inner loop with the depth."""
    code, machine, dtype = scope.code, scope.machine, arithmetic_type(right[0].dtype)
    zero = dot.zero(dtype, lanes) if dot else number(0, dtype, lanes)
    sums = [[code.cell(zero) for _ in right] for _ in rows]
    *outer, (length, left_step) = loops
    extents = [extent for extent, _ in loops]
    short = isinstance(length, int) and length < 2 * machine.unroll
    unroll = dims.estimate(length) if short else math.lcm(machine.unroll, dot.run if dot else 1)
    by_lane = machine.multiplies_by_lane and dtype == "float32"
    load_column = functools.partial(halves.load_widened, code, machine)

    def step(left_offset: Dim, right_offset: Dim) -> None:
        columns = [load_column(vector, right_offset, lanes) for vector in right]
        for row, cells in zip(rows, sums, strict=True):
            left = code.let(widen(code.load(row, left_offset), lanes))
            for column, cell in zip(columns, cells, strict=True):
                if by_lane and machine.is_armv7:
                    cell.set(neon.multiply_add_lane(scope, cell.get(), column, left, 0))
                else:
                    cell.set(multiply_add(left, column, cell.get()))

    def steps_by_lane(left_offset: Dim, right_offset: Dim) -> None:
        """As many steps as a register has lanes, with one load for each row."""
        places = [(k, v) for k in range(lanes) for v in range(len(right))]
        columns: list[Value] = []

        def load_columns(stop: int) -> None:
            for k, v in places[len(columns) : stop]:
                columns.append(load_column(right[v], right_offset + k * right_step, lanes))

        # Columns are loaded a batch ahead of their use, in the registers that the rows leave.
        batch = min((machine.registers - len(rows) * (len(right) + 1)) // 2, 2)
        load_columns(batch)
        lefts = [code.load(row, left_offset, lanes) for row in rows]
        for i, (k, v) in enumerate(places):
            load_columns((i // batch + 2) * batch)
            for left, cells in zip(lefts, sums, strict=True):
                cells[v].set(neon.multiply_add_lane(scope, cells[v].get(), columns[i], left, k))

    for point in code.grid(extents[:-1]):
        base = code.name(
            dims.total(i * stride for i, (_, stride) in zip(point, outer, strict=True))
        )
        done = code.name(ir.flatten([*point, 0], extents))
        widths = [unroll, dot.run] if dot and dot.run > 1 else [unroll]
        for first, place, count in _turns(scope, length, widths, right_step):
            if prefetch and count == unroll and machine.prefetches:
                prefetch(done + first, count)
            left_at, right_at = base + first * left_step, done * right_step + place
            if dot:
                lefts = [row.at(left_at) for row in rows]
                columns = [vector.at(right_at) for vector in right]
                dot.steps(
                    scope, sums, Operands(lefts, left_step, columns, right_step, lanes), count
                )
                continue
            whole = count - count % lanes if by_lane and left_step == 1 else 0
            for k in range(0, whole, lanes):
                steps_by_lane(left_at + k, right_at + k * right_step)
            for k in range(whole, count):
                step(left_at + k * left_step, right_at + k * right_step)
    return dot.totals(scope, sums) if dot else sums


def _turns(
    scope: Scope, length: Dim, widths: Sequence[int], right_step: int
) -> Iterator[tuple[Dim, Dim, int]]:
    """Loop over the depth: each turn's first step, its offset on the right, and its steps."""
    code, unroll = scope.code, widths[0]
    start: Dim = 0
    if scope.machine.is_x86 and not dims.at_most(length, 2 * unroll - 1):
        # LLVM would multiply one counter in every turn, and decoding is what limits a busy core.
        counters = {step: code.cell(code.index(0)) for step in (unroll, unroll * right_step)}
        whole = code.name(length // unroll)
        for _ in code.loop(0, whole):
            first, place = (
                code.local(code.let(counters[step].get()), (0, dims.interval(whole * step)[1]))
                for step in (unroll, unroll * right_step)
            )
            yield first, place, unroll
            for step, counter in counters.items():
                counter.set(tirx.Add(counter.get(), code.index(step)))
        start, widths = whole * unroll, widths if isinstance(length, int) else widths[1:] or [1]
    for first, count in code.strips(start, length, widths):
        yield first, first * right_step, count


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    if is_float(str(a.ty.dtype)):
        return intrinsic("fmuladd", a, b, c)
    return tirx.Add(tirx.Mul(a, b), c)


def left_rows(scope: Scope, product: Contraction, first: Dim, height: int) -> list[Memory]:
    """Where each row of a tile starts in the left-hand side."""
    code = scope.code
    start = dims.substitute(product.left.offset, dict.fromkeys(product.depth, 0))
    offsets = [scope.bind_flat(product.rows, first + r).dim(start) for r in range(height)]
    base = code.name(offsets[0])
    return [
        scope.memory(product.left).at(base + gap if isinstance(gap, int) else code.name(offset))
        for offset, gap in ((offset, offset - offsets[0]) for offset in offsets)
    ]


def values_of(cells: list[list[Cell]]) -> list[list[Value]]:
    return [[cell.get() for cell in row] for row in cells]
