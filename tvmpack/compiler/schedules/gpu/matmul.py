"""The schedule of matmul, batch matmul, and dense and grouped convolution.

A block computes one tile of the output, or one part of its depth.
"""

from __future__ import annotations

from functools import partial

from tvmpack import dims
from tvmpack.compiler.choices import Choices
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.schedules.gpu.epilogue import TileEpilogue
from tvmpack.compiler.schedules.gpu.machine import Gpu
from tvmpack.compiler.schedules.gpu.operands import Operand, operand_type, reads_by_depth
from tvmpack.compiler.schedules.gpu.plan import COUNTERS, MAX_EXTENT, Grid, Plan, excess
from tvmpack.compiler.schedules.gpu.scope import Scope
from tvmpack.compiler.schedules.gpu.tiles import STEP_BYTES, Choice, Problem, Tile, choose_tiles
from tvmpack.compiler.schedules.gpu.warp import Method, condition_of, method_for, write_step
from tvmpack.compiler.schedules.gpu.writer import Writer, index, run_type, type_name, word_type
from tvmpack.dtypes import itemsize


def plan_matmul(
    body: KernelBody, product: Contraction, gpu: Gpu, exact: bool, choices: Choices
) -> list[Plan]:
    dtype = operand_type(product)
    sides = ((product.left, product.rows), (product.right, (product.column,)))
    left, right = (reads_by_depth(side, lines, product.depth) for side, lines in sides)
    method = method_for(dtype, exact) if gpu.is_nvidia else "PLAIN"
    problem = Problem(
        batches=ir.extent_of(product.batch),
        rows=ir.extent_of(product.rows),
        columns=product.column.extent,
        depth=ir.extent_of(product.depth),
        item=itemsize(dtype),
        sum_item=itemsize(product.reduction.dtype),
        products=3 if method == "SPLIT_TF32" else 1,
        by_depth=(left, right),
    )
    limits = tuple(excess(n, MAX_EXTENT) for n in (problem.rows, problem.columns, problem.depth))
    return [
        Plan(partial(_write, body, product, problem, choice, method), choice.zeros + limits)
        for choice in choose_tiles(problem, gpu, choices)
    ]


def _write(
    body: KernelBody,
    product: Contraction,
    problem: Problem,
    choice: Choice,
    method: Method,
    scope: Scope,
) -> Grid:
    code, tile, divided = scope.code, choice.tile, choice.divisions != 1
    depth = tile.depth_bytes // problem.item
    left = Operand("left", "row", product, product.left, product.rows, tile.rows, depth)
    right = Operand(
        "right", "column", product, product.right, [product.column], tile.columns, depth
    )
    _place(code, problem, tile)
    pieces = f"[{tile.warp_rows // 16}][{tile.warp_columns // 8}][4]"
    code.line(f"{type_name(product.reduction.dtype)} sums{pieces} = {{{{{{0}}}}}};")
    step = write_step(code, left, right, tile, method)
    if tile.stages == 1:
        _multiply_in_turns(scope, left, right, tile, step)
    else:
        _multiply_while_fetching(scope, left, right, tile, step, divided)
    share_sums(code, product.reduction.dtype, tile)
    mends = method == "SPLIT_TF32" and condition_of(method)
    TileEpilogue(scope, body, product, tile, divided).write(mends)

    blocks = problem.blocks(tile)
    parts = dims.minimum(blocks * choice.divisions, COUNTERS) * dims.minimum(
        choice.divisions - 1, 1
    )
    scratch = parts * tile.rows * tile.columns * problem.sum_item
    shared = problem.shared_bytes(tile)
    return Grid(blocks, tile.threads, choice.divisions, shared, scratch, tile.resident)


def _place(code: Writer, problem: Problem, tile: Tile) -> None:
    """Where the block's tile starts, and where the warp's starts within that."""
    down, across = tile.rows // tile.warp_rows, tile.columns // tile.warp_columns
    code.line(
        f"uint down = {index(dims.maximum(dims.ceildiv(problem.rows, tile.rows), 1))};",
        f"uint across = {index(dims.maximum(dims.ceildiv(problem.columns, tile.columns), 1))};",
        "int batch = BLOCK / across / down;",
        f"int first_row = BLOCK / across % down * {tile.rows};",
        f"int first_column = BLOCK % across * {tile.columns};",
        f"int warp_row = THREAD / {32 * across} % {down} * {tile.warp_rows};",
        f"int warp_column = THREAD / 32 % {across} * {tile.warp_columns};",
        f"int slice = {f'THREAD / {32 * across * down}' if tile.slices > 1 else 0};",
    )


def _name_tiles(code: Writer, left: Operand, right: Operand, stage: str) -> None:
    pointer = f"SHARED {type_name(left.dtype)} *"
    code.line(f"{pointer}left = ({pointer})shared + {stage} * {left.size + right.size};")
    code.line(f"{pointer}right = left + {left.size};")


def _steps(code: Writer, left: Operand, tile: Tile, step: str, condition: str = "") -> None:
    """Multiplies the tiles that start at the depth `first_k`, for as long as `condition` holds."""
    each = STEP_BYTES // itemsize(left.dtype)
    loop = code.rolled if condition else code.unrolled
    with loop(f"int at = 0; {condition or f'at < {left.depth}'}; at += {each * tile.slices}"):
        code.line(f"{step}(sums, left, right, warp_row, warp_column, at + slice * {each});")


def _multiply_in_turns(scope: Scope, left: Operand, right: Operand, tile: Tile, step: str) -> None:
    """All threads meet the same barriers at each turn, which is what a CPU's OpenCL needs."""
    code, depth = scope.code, index(ir.extent_of(left.product.depth))
    _name_tiles(code, left, right, "0")
    with code.rolled(f"int first_k = 0; first_k < {depth}; first_k += {left.depth}"):
        for side in (left, right):
            side.fetch(scope, tile.threads, "first_k", may_wait=False)
        code.line("TP_BARRIER();")
        _steps(code, left, tile, step, f"at < {left.depth} && first_k + at < {depth}")
        code.line("TP_BARRIER();")


def _multiply_while_fetching(
    scope: Scope, left: Operand, right: Operand, tile: Tile, step: str, divided: bool
) -> None:
    """The loop starts early, so that the first fetches need no code of their own."""
    code, total, turn = scope.code, ir.extent_of(left.product.depth), left.depth
    depth, ahead = index(total), (tile.stages - 1) * turn
    last_step = turn - STEP_BYTES // itemsize(left.dtype) * tile.slices
    code.line(f"uint turns = {index(dims.ceildiv(total, turn))};")
    if divided:
        code.line("uint each = (turns + PARTS - 1) / PARTS;")
        code.line(f"int start = min(PART * each, turns) * {turn};")
        code.line(f"int stop = min(PART * each + each, turns) * {turn};")
    else:
        code.line(f"int start = 0, stop = turns * {turn};")
    code.line(f"int stage = 0, first_k = start - {ahead};")

    def on_tensor_cores(text: str) -> None:
        code.either("TP_TENSOR_CORES", lambda: code.line(text), None)

    with code.rolled(f"; first_k < stop; first_k += {turn}"):
        with code.block("if (first_k >= start)"):
            on_tensor_cores(f"TP_AWAIT_COPIES({tile.stages - 2});")
            code.line("TP_BARRIER();")
        with code.block(f"if (first_k + {ahead} < stop)"):
            _name_tiles(code, left, right, "stage")
            for side in (left, right):
                side.fetch(scope, tile.threads, f"first_k + {ahead}", may_wait=True)
        on_tensor_cores("TP_COMMIT_COPIES();")
        code.line(f"stage = stage == {tile.stages - 1} ? 0 : stage + 1;")
        code.line("if (first_k < start) continue;")
        code.line(f"if (first_k + {last_step} >= {depth}) break;")
        _name_tiles(code, left, right, "stage")
        _steps(code, left, tile, step)
    code.line("// The last turn may be short.")
    _name_tiles(code, left, right, "stage")
    _steps(code, left, tile, step, f"first_k < stop && first_k + at < {depth}")
    code.line("TP_BARRIER();")


def share_sums(code: Writer, dtype: str, tile: Tile, start: str = "shared") -> None:
    """Leaves them in `totals`, as [slice][row][column]."""
    pointer, word = f"SHARED {type_name(dtype)} *", word_type(2 * itemsize(dtype))
    code.line(f"{pointer}totals = ({pointer}){start};")
    with (
        code.unrolled(f"int i = 0; i < {tile.warp_rows // 8}; i++"),
        code.unrolled(f"int j = 0; j < {tile.warp_columns // 8}; j++"),
    ):
        pair = "sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]"
        code.line(
            f"{run_type(dtype, 2)} pair = {{{{{pair}}}}};",
            f"int row = slice * {tile.rows} + warp_row + i * 8 + THREAD % 32 / 4;",
            "int column = warp_column + j * 8 + THREAD % 4 * 2;",
            f"*(SHARED {word} *)(totals + row * {tile.sums_pitch} + column) = pair.word[0];",
        )
    code.line("TP_BARRIER();")
