"""The schedule of matmul, batch matmul, and dense and grouped convolution.

matmul.cuh has the loops. This writes how they find their operands, and the epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.schedules.gpu import arithmetic
from tvmpack.compiler.schedules.gpu.alignment import VECTOR_BYTES
from tvmpack.compiler.schedules.gpu.epilogue import write_epilogue
from tvmpack.compiler.schedules.gpu.machine import Gpu
from tvmpack.compiler.schedules.gpu.plan import COUNTERS, MAX_EXTENT, Grid, Plan, excess
from tvmpack.compiler.schedules.gpu.scope import Scope
from tvmpack.compiler.schedules.gpu.tiles import Choice, Problem, choose_tiles
from tvmpack.compiler.schedules.gpu.writer import index, type_name
from tvmpack.dims import Axis
from tvmpack.dtypes import itemsize

# Weights are stored with their depth innermost, and padded with zeros to whole vectors.
PACKING = "by_depth"


def plan_matmul(body: KernelBody, product: Contraction, gpu: Gpu, exact: bool) -> list[Plan]:
    dtype = _operand_type(product)
    sides = ((product.left, product.rows), (product.right, (product.column,)))
    left, right = (_by_depth(side, lines, product.depth) for side, lines in sides)
    problem = Problem(
        batches=ir.extent_of(product.batch),
        rows=ir.extent_of(product.rows),
        columns=product.column.extent,
        depth=ir.extent_of(product.depth),
        item=itemsize(dtype),
        sum_item=itemsize(product.reduction.dtype),
        products=3 if exact and dtype == "float32" else 1,
        by_depth=(left, right),
    )
    limits = tuple(excess(n, MAX_EXTENT) for n in (problem.rows, problem.columns, problem.depth))
    return [
        Plan(partial(_write, body, product, problem, choice, exact), choice.zeros + limits)
        for choice in choose_tiles(problem, gpu)
    ]


def _operand_type(product: Contraction) -> str:
    alike = product.left.dtype == product.right.dtype
    return product.left.dtype if alike else product.reduction.dtype


def _padded_load(side: Expr) -> tuple[Expr, list[Expr]] | None:
    """The load in `side`, and the conditions outside which it is zero."""
    conditions = []
    while side.op == "guard" and side.args[2] is ir.const(0, side.dtype):
        conditions.append(side.args[0])
        side = side.args[1]
    return (side, conditions) if side.op == "load" else None


def _by_depth(side: Expr, lines: Sequence[Axis], depth: Sequence[Axis]) -> bool:
    """Whether threads should read `side` along the depth, rather than across its lines."""
    offsets = [load.offset for load in ir.find(side, "load")]
    across = bool(lines) and all(dims.stride(offset, lines[-1]) == 1 for offset in offsets)
    return not across or all(dims.stride(offset, depth[-1]) == 1 for offset in offsets)


def _write(
    body: KernelBody,
    product: Contraction,
    problem: Problem,
    choice: Choice,
    exact: bool,
    scope: Scope,
) -> Grid:
    code, tile, dtype = scope.code, choice.tile, _operand_type(product)
    shape = [tile.rows, tile.columns, tile.depth_bytes // problem.item]
    shape += [tile.warp_rows, tile.warp_columns, tile.slices, tile.stages]
    code.line(f"typedef tp::Tile<{', '.join(map(str, shape))}> Tile;")
    sizes = ", ".join(map(index, (problem.rows, problem.columns, problem.depth)))
    code.line(f"tp::Place place = tp::place_block<Tile>({sizes});")
    left = _side(scope, product, product.left, product.rows, problem.by_depth[0])
    right = _side(scope, product, product.right, [product.column], problem.by_depth[1])
    code.line(f"auto left = {left};")
    code.line(f"auto right = {right};")
    with_epilogue = write_epilogue(scope, body, product)
    element, sums = type_name(dtype), type_name(product.reduction.dtype)
    code.line(f"constexpr auto METHOD = tp::choose_method<{element}, {sums}, {exact:d}>();")
    code.line(f"tp::multiply_tile<Tile, METHOD, {element}, {sums}>(place, left, right);")
    with code.block(f"{with_epilogue}([&](auto epilogue)", "});"):
        options = f"Tile, METHOD, {sums}, {choice.divisions != 1:d}"
        code.line(f"tp::finish_tile<{options}>(place, scratch, left, right, epilogue);")

    blocks = problem.blocks(tile)
    parts = dims.minimum(blocks * choice.divisions, COUNTERS) * dims.minimum(
        choice.divisions - 1, 1
    )
    scratch = parts * tile.rows * tile.columns * problem.sum_item
    shared = problem.shared_bytes(tile)
    return Grid(blocks, tile.threads, choice.divisions, shared, scratch, tile.resident)


def write_element(scope: Scope, product: Contraction, side: Expr, lines: Sequence[Axis]) -> str:
    """Names a function that computes one element of an operand."""
    name = scope.code.fresh("element")
    with scope.code.block(f"auto {name} = [&](int batch, int line, int k)", "};"):
        inner = scope.bind_flat(product.batch, "batch").bind_flat(lines, "line")
        value = inner.bind_flat(product.depth, "k").value(side)[0]
        scope.code.line(f"return {arithmetic.convert(value, _operand_type(product))};")
    return name


def _side(
    scope: Scope, product: Contraction, side: Expr, lines: Sequence[Axis], by_depth: bool
) -> str:
    """Writes the functions that read one operand, and returns the `tp::Side` that holds them."""
    code, depth, dtype = scope.code, product.depth, _operand_type(product)
    element = write_element(scope, product, side, lines)
    found = _padded_load(side) if side.dtype == dtype else None
    if found is None:
        return f"tp::side<{by_depth:d}, 0>({element}, 0)"

    (load, conditions), address = found, code.fresh("address")
    with code.block(f"auto {address} = [&](int line, int k, bool &present)", "};"):
        inner = scope.bind_flat(product.batch, "place.batch")
        inner = inner.bind_flat(lines, "line").bind_flat(depth, "k")
        for condition in conditions:
            code.line(f"present &= {inner.value(condition)[0]};")
        code.line(f"return t{load.data.position} + ({index(inner.dim(load.offset))});")
    axis = depth[-1] if by_depth else lines[-1]
    lanes = VECTOR_BYTES // itemsize(dtype)
    if load.data.packing != PACKING:
        runs = dims.stride(load.offset, axis) == 1 and not any(axis in c.leaves for c in conditions)
        start = dims.substitute(load.offset, {axis: 0})
        tensor = load.data.position
        lanes = scope.alignment.widest(lanes, axis.extent, start, tensor=tensor) if runs else 1
    return f"tp::side<{by_depth:d}, {lanes}>({element}, {address})"
