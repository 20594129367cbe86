"""The schedule of products of plain 16-bit matrices on sm_90. hopper.cuh has the loops."""

from __future__ import annotations

from functools import partial

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.schedules.gpu.epilogue import write_epilogue
from tvmpack.compiler.schedules.gpu.machine import Gpu
from tvmpack.compiler.schedules.gpu.plan import MAX_EXTENT, Grid, Plan, excess
from tvmpack.compiler.schedules.gpu.products import Matrix, as_matrix
from tvmpack.compiler.schedules.gpu.scope import Scope
from tvmpack.compiler.schedules.gpu.writer import index
from tvmpack.dims import Dim
from tvmpack.dtypes import is_half
from tvmpack.program import MatrixView

# As in hopper.cuh.
_BOX, _ROWS, _THREADS, _STAGING_BYTES = 64, 128, 288, 128 * 72 * 4
# The copy engine wants starts and strides of whole 16 bytes.
_ALIGNED = 8
# For each width of tile: its stages, the depth from which it pays, and the share of the
# multiprocessors that must get a tile.
TILES = {256: (3, 1024, 1.8), 128: (5, 1, 0.7), 64: (7, 1, 0.4)}


def plan_hopper(body: KernelBody, product: Contraction, gpu: Gpu) -> list[Plan]:
    left = as_matrix(product.left, product, product.rows)
    right = as_matrix(product.right, product, [product.column])
    dtype, sizes = product.left.dtype, _sizes(product)
    if not (gpu.has_hopper and left and right and is_half(dtype) and product.right.dtype == dtype):
        return []
    _, rows, columns, depth = sizes
    steps = [d for side in (left, right) for d in (side.start, side.batch_stride, side.leading)]
    needs = [d % _ALIGNED for d in steps] + [excess(_ROWS * 3 // 4, rows)]
    plans = []
    for width, (stages, least_depth, share) in TILES.items():
        tiles = _tiles(product, width)
        pays = [excess(least_depth, depth), excess(int(share * gpu.processors), tiles)]
        pays += [excess(width * 3 // 4, columns), *(excess(n, MAX_EXTENT) for n in (*sizes, tiles))]
        write = partial(_write, body, product, (left, right), width, stages)
        plans.append(Plan(write, (*needs, *pays), optional=True))
    return plans


def _sizes(product: Contraction) -> list[Dim]:
    groups = (product.batch, product.rows, [product.column], product.depth)
    return [ir.extent_of(axes) for axes in groups]


def _tiles(product: Contraction, width: int) -> Dim:
    batches, rows, columns, _ = _sizes(product)
    return batches * dims.ceildiv(rows, _ROWS) * dims.ceildiv(columns, width)


def _write(
    body: KernelBody,
    product: Contraction,
    sides: tuple[Matrix, Matrix],
    width: int,
    stages: int,
    scope: Scope,
) -> Grid:
    code, (batches, rows, columns, depth) = scope.code, _sizes(product)
    views: list[MatrixView] = []
    matrices = []
    for load, side, lines, tile in zip(
        (product.left, product.right), sides, (rows, columns), (_ROWS, width), strict=True
    ):
        scope.alignment.allows(_ALIGNED, tensor=load.data.position)
        batched = side.batch_stride != 0
        matrices.append(f"tp::hopper::Matrix<{side.by_depth:d}, {batched:d}>{{&map{len(views)}}}")
        shape = (depth, lines) if side.by_depth else (lines, depth)
        views.append(
            MatrixView(
                tensor=load.data.position,
                start=side.start,
                shape=(*shape, batches if batched else 1),
                strides=(side.leading, side.batch_stride if batched else side.leading),
                box=(_BOX, tile if side.by_depth else _BOX),
            )
        )
    _write_instruction(scope, product.left.dtype, width, sides)
    with_epilogue = write_epilogue(scope, body, product)
    code.line(f"tp::hopper::matmul<{width}, {stages}>({', '.join(map(index, _sizes(product)))},")
    code.line(f"    {', '.join(matrices)}, multiply, {with_epilogue});")
    shared = stages * (_ROWS + width) * _BOX * 2 + _STAGING_BYTES + 1024 + 16 * stages
    return Grid(_tiles(product, width), _THREADS, shared_bytes=shared, views=tuple(views))


def _write_instruction(scope: Scope, dtype: str, width: int, sides: tuple[Matrix, Matrix]) -> None:
    """It names each of its sums, which C++ cannot do for any width."""
    code, count, kind = scope.code, width // 2, "bf16" if dtype == "bfloat16" else "f16"
    lines = [range(first, first + 8) for first in range(0, count, 8)]
    transposed = ", ".join(str(int(not side.by_depth)) for side in sides)
    parameters = f"float (&sums)[{count}], tp::uint64 left, tp::uint64 right, int keep"
    with code.block(f"auto multiply = []({parameters})", "};"):
        code.line(f'asm volatile("{{ .reg .pred keep; setp.ne.b32 keep, %{count + 2}, 0;"')
        code.line(f'  " wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {{"')
        for line in lines:
            code.line(f'  "{"," * (line[0] > 0)}{",".join(f"%{i}" for i in line)}"')
        code.line(f'  "}}, %{count}, %{count + 1}, keep, 1, 1, {transposed}; }}"')
        for line in lines:
            operands = ", ".join(f'"+f"(sums[{i}])' for i in line)
            code.line(f"  {',' if line[0] else ':'} {operands}")
        code.line('  : "l"(left), "l"(right), "r"(keep));')
