"""The schedule of attention. A block takes some queries of one head, whose scores stay in shared
memory from the first product, through the softmax, to the second."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from tvmpack import dims
from tvmpack.compiler.choices import Choices
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Attention
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.schedules.gpu import arithmetic
from tvmpack.compiler.schedules.gpu.epilogue import TileEpilogue, plain_sum
from tvmpack.compiler.schedules.gpu.loops import THREADS
from tvmpack.compiler.schedules.gpu.machine import Gpu
from tvmpack.compiler.schedules.gpu.matmul import share_sums
from tvmpack.compiler.schedules.gpu.operands import Operand, operand_type
from tvmpack.compiler.schedules.gpu.plan import MAX_EXTENT, Grid, Plan, excess
from tvmpack.compiler.schedules.gpu.scope import Scope, Team
from tvmpack.compiler.schedules.gpu.teams import WARP, Teams
from tvmpack.compiler.schedules.gpu.tiles import STEP_BYTES, Tile
from tvmpack.compiler.schedules.gpu.warp import condition_of, method_for, write_step
from tvmpack.compiler.schedules.gpu.writer import Writer, index, index_type, type_name
from tvmpack.dims import Dim
from tvmpack.dtypes import itemsize

# The queries of a block, its warps, and the keys that it fetches at a time.
Shape = tuple[int, int, int]
_SHAPES = [(rows, *rest) for rows in (16, 32, 64) for rest in ((8, 128), (4, 128), (4, 64))]
_PORTABLE_SHAPES = [(16, 4, 64), (16, 2, 32)]
_WIDEST_HEAD, _MOST_SUMS = 128, 4096


def _padded(extent: Dim) -> int:
    return max(1 << (dims.interval(extent)[1] - 1).bit_length(), 16)


@dataclass(frozen=True)
class _Block:
    attention: Attention
    rows: int
    warps: int
    chunk: int

    @property
    def key_count(self) -> Dim:
        return self.attention.scores.column.extent

    @property
    def length(self) -> int:
        """Of a row in shared memory."""
        return max(-(-dims.interval(self.key_count)[1] // self.chunk), 1) * self.chunk

    @property
    def width(self) -> int:
        return _padded(self.attention.output.column.extent)

    @property
    def blocks(self) -> Dim:
        output = self.attention.output
        return ir.extent_of(output.batch) * dims.ceildiv(ir.extent_of(output.rows), self.rows)

    @property
    def operands(self) -> dict[str, Operand]:
        scores, output = self.attention.scores, self.attention.output
        # The weights are rounded to the values' type, as the model has them.
        output = replace(output, left=ir.cast(output.left, output.right.dtype))
        depth = _padded(ir.extent_of(scores.depth))
        left, right = partial(Operand, "left", "row"), partial(Operand, "right", "column")
        return {
            "queries": left(scores, scores.left, scores.rows, self.rows, depth),
            "keys": right(scores, scores.right, [scores.column], self.chunk, depth),
            "values": right(output, output.right, [output.column], self.width, self.chunk),
            "weights": left(output, output.left, output.rows, self.rows, self.length),
        }

    @property
    def scores_tile(self) -> Tile:
        """Its warps divide the keys."""
        return Tile(self.rows, self.length, 0, self.rows, self.chunk // self.warps, 1, 1, 1)

    @property
    def output_tile(self) -> Tile:
        """Likewise, and those are now its depth."""
        return Tile(self.rows, self.width, 0, self.rows, self.width, self.warps, 1, 1)

    @property
    def starts(self) -> dict[str, int]:
        """In shared memory. The last sums take the place of all but the weights."""
        sizes = {name: side.size * itemsize(side.dtype) for name, side in self.operands.items()}
        starts = {"queries": 0, "keys": sizes["queries"]}
        starts["values"] = starts["keys"] + sizes["keys"]
        starts["scores"] = starts["values"] + sizes["values"]
        after_scores = starts["scores"] + self.rows * self.scores_tile.sums_pitch * 4
        totals = self.warps * self.rows * self.output_tile.sums_pitch * 4
        starts["weights"] = max(after_scores, totals)
        return starts | {"end": starts["weights"] + sizes["weights"]}


def fitting_shapes(attention: Attention, gpu: Gpu) -> list[Shape]:
    """The best first. There are none for keys without a bound, or for too many."""
    scores, output = attention.scores, attention.output
    heads = ir.extent_of(scores.depth), output.column.extent
    if not all(isinstance(size, int) and 1 <= size <= _WIDEST_HEAD for size in heads):
        return []
    floats = {scores.reduction.dtype, attention.scores_table.dtype, output.left.dtype}
    if floats != {"float32"} or scores.batch != output.batch or len(output.depth) != 1:
        return []
    shapes = _SHAPES if gpu.is_nvidia else _PORTABLE_SHAPES
    blocks = [_Block(attention, *shape) for shape in shapes]
    blocks = [b for b in blocks if b.starts["end"] <= gpu.shared_bytes]
    blocks = [b for b in blocks if b.rows * b.width <= _MOST_SUMS]

    def rank(block: _Block) -> tuple[int, int]:
        # More queries share each fetch of the keys, but leave multiprocessors idle.
        is_full = dims.estimate(block.blocks) >= 2 * gpu.processors
        return -block.rows if is_full else block.rows, block.length

    return [(b.rows, b.warps, b.chunk) for b in sorted(blocks, key=rank)]


def plan_attention(
    body: KernelBody, attention: Attention, gpu: Gpu, exact: bool, choices: Choices
) -> list[Plan]:
    if not gpu.shared_bytes:
        return [Plan(partial(_write_by_single_threads, body, attention))]
    shapes = fitting_shapes(attention, gpu)
    block = _Block(attention, *choices.pick(gpu.choice("block"), shapes[0], shapes))
    limit = excess(ir.extent_of(attention.output.rows), MAX_EXTENT)
    return [Plan(partial(_write, body, block, gpu, exact), (limit,))]


def _write_by_single_threads(body: KernelBody, attention: Attention, scope: Scope) -> Grid:
    """For a device whose threads cannot meet: each keeps one query's scores to itself."""
    code, nest, (*units, column) = scope.code, body.nest, body.nest.loops
    count = ir.extent_of(units)
    kind = index_type(count + THREADS)
    unit = code.let(kind, f"TP_GRID_THREAD({kind}, {THREADS})", "unit")
    code.line(f"if ({unit} >= {index(count)}) return;")
    row = scope.bind_flat(units, unit)
    tables = {"scores": attention.scores_table, "weights": attention.output.left.args[0]}
    for name, table in tables.items():
        keys = ir.extent_of(table.axes)
        code.line(f"float {name}[{max(dims.interval(keys)[1], 1)}];")
        for reduction in row.hoistable(table):
            row.value(reduction)
        with code.rolled(f"int key = 0; key < {index(keys)}; key++"):
            code.line(f"{name}[key] = {row.bind_flat(table.axes, 'key').value(table.args[0])[0]};")
        row = replace(row, tables={**row.tables, table: name})
    with code.rolled(f"int column = 0; column < {index(column.extent)}; column++"):
        point = row.bind_flat([column], "column")
        point.store(body.params[-1].position, ir.position(nest.loops), nest.expr)
    return Grid(dims.ceildiv(count, THREADS), THREADS, any_group=True)


def _write(body: KernelBody, block: _Block, gpu: Gpu, exact: bool, scope: Scope) -> Grid:
    code, attention, sides = scope.code, block.attention, block.operands
    output, tile = attention.output, block.output_tile
    down = dims.maximum(dims.ceildiv(ir.extent_of(output.rows), block.rows), 1)
    code.line(f"uint down = {index(down)};")
    code.line(f"int batch = BLOCK / down, first_row = BLOCK % down * {block.rows};")
    types = {name: type_name(side.dtype) for name, side in sides.items()} | {"scores": "float"}
    for name, kind in types.items():
        code.line(f"SHARED {kind} *{name} = (SHARED {kind} *)(shared + {block.starts[name]});")
    own_row = f"(row - first_row) * {sides['weights'].pitch}"
    # Only sums of float32 are ever done again, and their weights are stored as that.
    scope = replace(scope, tables={output.left.args[0]: f"(weights + {own_row})"})

    _write_scores(scope, block, exact)
    with code.block(""):
        _write_weights(scope, block, gpu, exact)
    method = method_for(sides["values"].dtype, exact)
    code.line("int first_column = 0, warp_row = 0, warp_column = 0, slice = THREAD / 32;")
    _clear_sums(code, tile)
    step = write_step(code, sides["weights"], sides["values"], tile, method, "weigh")
    each = STEP_BYTES // itemsize(sides["values"].dtype)
    with code.rolled(
        f"int first_k = 0; first_k < {index(block.key_count)}; first_k += {block.chunk}"
    ):
        with code.block("if (first_k)"):
            code.line("TP_BARRIER();")
            _fetch(scope, block, "values", "first_k")
        _await(code, 0)
        with code.unrolled(f"int at = 0; at < {block.chunk}; at += {each * block.warps}"):
            code.line(f"{step}(sums, weights + first_k, values, 0, 0, at + slice * {each});")
    code.line("TP_BARRIER();")
    share_sums(code, "float32", tile)
    mends = method == "SPLIT_TF32" and condition_of(method)
    TileEpilogue(scope, body, output, tile, divided=False).write(mends)
    return Grid(block.blocks, tile.threads, shared_bytes=block.starts["end"])


def _clear_sums(code: Writer, tile: Tile) -> None:
    code.line(f"float sums[{tile.warp_rows // 16}][{tile.warp_columns // 8}][4] = {{{{{{0}}}}}};")


def _fetch(scope: Scope, block: _Block, name: str, first_k: str = "0", line: str = "0") -> None:
    code, side = scope.code, block.operands[name]
    with code.block(""):
        code.line(f"SHARED {type_name(side.dtype)} *{side.name} = {name};")
        if side.line == "column":
            code.line(f"int first_column = {line};")
        side.fetch(scope, block.warps * WARP, first_k, may_wait=True)
    code.either("TP_TENSOR_CORES", lambda: code.line("TP_COMMIT_COPIES();"), None)


def _await(code: Writer, pending: int) -> None:
    code.either("TP_TENSOR_CORES", lambda: code.line(f"TP_AWAIT_COPIES({pending});"), None)
    code.line("TP_BARRIER();")


def _write_scores(scope: Scope, block: _Block, exact: bool) -> None:
    """Leaves the bare sums in `scores`. The first values are fetched meanwhile."""
    code, tile, sides = scope.code, block.scores_tile, block.operands
    queries, keys = sides["queries"], sides["keys"]
    step = write_step(code, queries, keys, tile, method_for(keys.dtype, exact), "score")
    with code.rolled(f"int key = 0; key < {index(block.key_count)}; key += {block.chunk}"):
        with code.block("if (!key)"):
            _fetch(scope, block, "queries")
        _fetch(scope, block, "keys", line="key")
        with code.block("if (!key)"):
            _fetch(scope, block, "values")
            _await(code, 1)
        with code.block("else"):
            _await(code, 0)
        code.line(f"int slice = 0, warp_row = 0, warp_column = THREAD / 32 * {tile.warp_columns};")
        _clear_sums(code, tile)
        each = STEP_BYTES // itemsize(keys.dtype)
        depth = dims.estimate(ir.extent_of(block.attention.scores.depth))
        with code.unrolled(f"int at = 0; at < {depth}; at += {each}"):
            code.line(f"{step}(sums, queries, keys, 0, warp_column, at);")
        share_sums(code, "float32", tile, "(scores + key)")


def _write_weights(scope: Scope, block: _Block, gpu: Gpu, exact: bool) -> None:
    """A team of threads takes each row. Rows past the end repeat the last."""
    code, attention, weights = scope.code, block.attention, block.operands["weights"]
    product, table = attention.scores, attention.output.left.args[0]
    threads = block.warps * WARP
    # Without warps they meet where the queries were.
    teams = Teams(threads, threads // block.rows, 1, warps=gpu.is_nvidia)
    team = Team(code.let("int", teams.member, "member"), teams.members)
    code.line(f"int y = {teams.number};")
    code.line(f"int row = min(first_row + y, (int)({index(ir.extent_of(product.rows) - 1)}));")
    code.line(f"SHARED float *own = scores + y * {block.scores_tile.sums_pitch};")
    row = scope.bind_flat(product.batch, "batch").bind_flat(product.rows, "row")

    def mend() -> None:
        with code.block("if (own[column] * 0 != 0)"):
            code.line(f"own[column] = {plain_sum(scope, product)};")

    method = method_for(operand_type(product), exact)
    with row.loop(block.key_count, team) as at:
        code.line(f"int column = {at};")
        code.either(method == "SPLIT_TF32" and condition_of(method), mend, None)
        point = row.bind_flat(attention.scores_table.axes, "column")
        point.ready[product.reduction] = ["own[column]"]
        code.line(f"own[column] = {point.value(attention.scores_table.args[0])[0]};")
    code.line("TP_BARRIER();")

    row = replace(row, tables={attention.scores_table: "own"})
    for reduction in row.hoistable(table):
        (total,) = row.ready[reduction] = row.accumulate(reduction, team)
        teams.combine(code, reduction, total)
    with row.loop(dims.round_up(block.key_count, block.chunk), team) as at:
        weight = code.let(type_name(weights.dtype), "0", "weight")
        with code.block(f"if ({at} < {index(block.key_count)})"):
            (value,) = row.bind_flat(table.axes, at).value(table.args[0])
            code.line(f"{weight} = {arithmetic.convert(value, table.dtype, weights.dtype)};")
        code.line(f"weights[y * {weights.pitch} + {at}] = {weight};")
