"""The schedule of products of plain matrices on sm_90. hopper.cuh has the loops."""

from __future__ import annotations

from functools import partial

from tvmpack import dims
from tvmpack.compiler.choices import Choices
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.schedules.gpu.alignment import VECTOR_BYTES
from tvmpack.compiler.schedules.gpu.epilogue import each_alignment, finish, plain_sum
from tvmpack.compiler.schedules.gpu.machine import Gpu
from tvmpack.compiler.schedules.gpu.plan import MAX_EXTENT, Grid, Plan, excess
from tvmpack.compiler.schedules.gpu.products import Matrix, as_matrix
from tvmpack.compiler.schedules.gpu.scope import Scope
from tvmpack.compiler.schedules.gpu.warp import method_for
from tvmpack.compiler.schedules.gpu.writer import index
from tvmpack.dims import Dim
from tvmpack.dtypes import is_half, itemsize
from tvmpack.program import MatrixView

# As in hopper.cuh.
_BOX, _BOX_WIDTH, _ROWS, _STAGING_BYTES = 64, 128, 128, 128 * 72 * 4
# By the bytes of an element, the widths of tiles and their stages.
STAGES = {2: {256: 3, 128: 5, 64: 7}, 4: {128: 3, 64: 5}}
# A tile takes about this percentage of the time of one that is twice as wide.
_NARROWER_TIME = 63
# The widest has too few stages to hide its epilogue.
_WIDEST_FROM_DEPTH = 1024
# But with next to no depth, and so many tiles for each multiprocessor, its longer stores win.
_WIDEST_TO_DEPTH, _WIDEST_FROM_TILES = 256, 2.5
# With a short depth, 16-bit products gain although they leave more multiprocessors idle.
_SHORT_DEPTH = 768
# The copy engine needs rows that start on 16 bytes. Copying an operand to get them pays where each
# of its elements is used this often. The other schedule fetches a short float32 depth well.
_PAD_FROM_USES, _PAD_FLOATS_FROM_DEPTH = 192, 64


def plan_hopper(
    body: KernelBody, product: Contraction, gpu: Gpu, exact: bool, choices: Choices
) -> list[Plan]:
    left = as_matrix(product.left, product, product.rows)
    right = as_matrix(product.right, product, [product.column])
    dtype, sizes = product.left.dtype, _sizes(product)
    if not (gpu.has_hopper and left and right and product.right.dtype == dtype):
        return []
    if not (is_half(dtype) or (dtype == "float32" and left.by_depth and right.by_depth)):
        return []
    method = method_for(dtype, exact)
    _, rows, columns, depth = sizes
    needs = [
        excess(1, depth),
        excess(_ROWS * 3 // 8 if is_half(dtype) else _ROWS * 3 // 4, rows),
        *(excess(n, MAX_EXTENT) for n in sizes),
    ]
    shallow = excess(_PAD_FLOATS_FROM_DEPTH, depth) if dtype == "float32" else 0
    for side, uses in ((left, columns), (right, rows)):
        needs.append(dims.minimum(_unaligned(side, dtype), excess(_PAD_FROM_USES, uses) + shallow))
    if any(dims.at_most(1, need) for need in needs):
        return []
    plans, widths = [], STAGES[itemsize(dtype)]
    narrower_time, widest_from = _NARROWER_TIME, _WIDEST_FROM_DEPTH
    # With open sizes one width would suit only some calls, so the rules for choosing are tuned.
    others = list(widths) if all(isinstance(size, int) for size in sizes) else []
    wanted = choices.pick("wgmma", "auto", [*others, None])
    if wanted and not others:
        narrower_time = choices.pick("narrower_time", narrower_time, [50, 75, 100])
    if wanted and not others and is_half(dtype):
        widest_from = choices.pick("widest_from", widest_from, [256, 0, MAX_EXTENT])
    for width, stages in widths.items():
        tiles = _tiles(product, width)
        few = excess(gpu.processors // 3, tiles)
        short = excess(gpu.processors // 6, tiles) + excess(depth, _SHORT_DEPTH)
        pays = [dims.minimum(few, short) if is_half(dtype) else few]
        if width // 2 in widths:
            own, narrower = (
                dims.ceildiv(_tiles(product, w), gpu.processors) for w in (width, width // 2)
            )
            pays += [excess(100 * own, narrower_time * narrower)]
        if width == 256:
            many = excess(int(gpu.processors * _WIDEST_FROM_TILES), tiles)
            brief = many + excess(depth, _WIDEST_TO_DEPTH)
            pays.append(dims.minimum(excess(widest_from, depth), brief))
        pays += [excess(width * 3 // 4, columns)]
        zeros = (*needs, *pays * (wanted == "auto"), excess(tiles, MAX_EXTENT))
        write = partial(_write, body, product, (left, right), method, width, stages)
        if wanted in ("auto", width):
            plans.append(Plan(write, zeros, optional=True))
    return plans


def _unaligned(side: Matrix, dtype: str) -> Dim:
    """1 or 0."""
    steps = (side.start, side.batch_stride, side.leading)
    rests = [dims.maximum(step % (VECTOR_BYTES // itemsize(dtype)), 0) for step in steps]
    return dims.minimum(dims.total(rests), 1)


def _sizes(product: Contraction) -> list[Dim]:
    groups = (product.batch, product.rows, [product.column], product.depth)
    return [ir.extent_of(axes) for axes in groups]


def _tiles(product: Contraction, width: int) -> Dim:
    batches, rows, columns, _ = _sizes(product)
    return batches * dims.ceildiv(rows, _ROWS) * dims.ceildiv(columns, width)


def _view(product: Contraction, load: Expr, side: Matrix, lines: Dim, tile: int) -> MatrixView:
    batches, _, _, depth = _sizes(product)
    item, batched = itemsize(load.dtype), side.batch_stride != 0
    inner, outer = (depth, lines) if side.by_depth else (lines, depth)
    count = batches if batched else 1
    padded = dims.round_up(inner * item, VECTOR_BYTES) * outer * count
    return MatrixView(
        tensor=load.data.position,
        item=item,
        start=side.start,
        shape=(inner, outer, count),
        strides=(side.leading, side.batch_stride if batched else side.leading),
        box=(_BOX_WIDTH // item, tile if side.by_depth else _BOX),
        padded_bytes=padded * _unaligned(side, load.dtype),
    )


def _write(
    body: KernelBody,
    product: Contraction,
    sides: tuple[Matrix, Matrix],
    method: str,
    width: int,
    stages: int,
    scope: Scope,
) -> Grid:
    code, views = scope.code, []
    operands = ((product.left, product.rows, _ROWS), (product.right, (product.column,), width))
    for number, (side, (load, lines, tile)) in enumerate(zip(sides, operands, strict=True)):
        scope.alignment.pointers.update({load.data.position}.intersection(scope.alignment.callers))
        views.append(_view(product, load, side, ir.extent_of(lines), tile))
        kind = f"hopper::Matrix<{side.by_depth:d}, {side.batch_stride != 0:d}>"
        code.line(f"{kind} side{number} = {{&map{number}}};")
    _write_instruction(scope, product.left.dtype, width, sides)
    with code.block("auto mend = [&](int batch, int row, int column)", "};"):
        code.line(f"return {plain_sum(scope, product) if method == 'SPLIT_TF32' else 0};")
    with code.block("auto with_epilogue = [&](auto apply)", "};"):
        for own, lanes in each_alignment(scope, body, product):
            place = f"int batch, int row, int column, hopper::Sums<{lanes}> sums"
            with code.block(f"apply(hopper::epilogue<{lanes}>([&]({place})", "}));"):
                finish(own, body, product, [f"sums.lane[{i}]" for i in range(lanes)])
    sizes = ", ".join(map(index, _sizes(product)))
    code.line(f"hopper::matmul<hopper::{method}, {width}, {stages}>(")
    code.line(f"    {sizes}, side0, side1, multiply, mend, with_epilogue);")

    floats = method != "TENSOR"
    stage = (_ROWS + width + floats * width) * _BOX_WIDTH + 24
    return Grid(
        blocks=_tiles(product, width),
        threads=384 if floats else 288,
        shared_bytes=stages * stage + _STAGING_BYTES + 1024,
        scratch_bytes=dims.total(view.padded_bytes for view in views),
        views=tuple(views),
    )


def _write_instruction(scope: Scope, dtype: str, width: int, sides: tuple[Matrix, Matrix]) -> None:
    """It names each of its sums, which C++ cannot do for any width."""
    code, count = scope.code, width // 2
    if is_half(dtype):
        shape = "k16.f32.bf16.bf16" if dtype == "bfloat16" else "k16.f32.f16.f16"
        left, operand, inputs = "ulong left", f"%{count + 2}", '"l"(left)'
        transposed = "".join(f", {not side.by_depth:d}" for side in sides)
    else:
        shape, transposed = "k8.f32.tf32.tf32", ""
        left = "const unsigned (&left)[4]"
        operand = f"{{{','.join(f'%{count + 2 + i}' for i in range(4))}}}"
        inputs = ", ".join(f'"r"(left[{i}])' for i in range(4))
    lines = [range(first, first + 8) for first in range(0, count, 8)]
    parameters = f"float (&sums)[{count}], {left}, ulong right, int keep"
    with code.block(f"auto multiply = []({parameters})", "};"):
        code.line(f'asm volatile("{{ .reg .pred keep; setp.ne.b32 keep, %{count + 1}, 0;"')
        code.line(f'  " wgmma.mma_async.sync.aligned.m64n{width}{shape} {{"')
        for line in lines:
            code.line(f'  "{"," * (line[0] > 0)}{",".join(f"%{i}" for i in line)}"')
        code.line(f'  "}}, {operand}, %{count}, keep, 1, 1{transposed}; }}"')
        for line in lines:
            operands = ", ".join(f'"+f"(sums[{i}])' for i in line)
            code.line(f"  {',' if line[0] else ':'} {operands}")
        code.line(f'  : "l"(right), "r"(keep), {inputs});')
