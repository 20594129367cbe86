"""The arithmetic that a stage must do and the bytes that it must move, for `bench --profile`."""

from __future__ import annotations

from collections.abc import Iterator

from tvmpack import dims
from tvmpack.compiler.ir import bfloat, contraction, integer_winograd, winograd
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.nest import Nest
from tvmpack.compiler.ir.quads import QUAD_PACKINGS
from tvmpack.compiler.ir.steps import Stage, Step
from tvmpack.dims import Dim
from tvmpack.dtypes import is_float, itemsize
from tvmpack.program import Cost

_NO_ARITHMETIC = {"const", "index", "load", "inside", "guard", "table", "at", "store"}
# The packings with several points of the depth in each element: how many, and of which type.
_PACKED = {contraction.PAIRS: (2, "integer"), **dict.fromkeys(QUAD_PACKINGS, (4, "integer"))}


def cost_of(step: Step) -> Cost | None:
    """None for a step whose code we cannot see into."""
    if not isinstance(step, Stage):
        return None
    nest = step.nest
    parts = list(_parts(nest))
    elements: dict[Buffer, Dim] = {step.out: ir.extent_of(nest.loops)}
    for load, runs in ((part, runs) for part, runs in parts if part.op == "load"):
        elements[load.data] = elements.get(load.data, 0) + runs
    # A gather reads only some of its tensor, and anything else reads each element at least once.
    sizes = {b: dims.minimum(count, b.size) * itemsize(b.dtype) for b, count in elements.items()}
    products = [(part, runs) for part, runs in parts if contraction.factors(part)]
    if products:
        operations = dims.total(_multiply_adds(nest, *product) for product in products) * 2
    else:
        operations = dims.total(runs for part, runs in parts if part.op not in _NO_ARITHMETIC)
    return Cost(
        operations,
        _arithmetic(nest, products[0][0]) if products else "elementwise",
        weight_bytes=dims.total(size for b, size in sizes.items() if b.data is not None),
        other_bytes=dims.total(size for b, size in sizes.items() if b.data is None),
    )


def _parts(nest: Nest) -> Iterator[tuple[Expr, Dim]]:
    """Each node, with how often it runs. A reduction runs once for each of its steps."""
    seen: set[Expr] = set()

    def visit(root: Expr, runs: Dim) -> Iterator[tuple[Expr, Dim]]:
        for part in ir.walk(root, stop=ir.LOOPS):
            if part not in seen:
                seen.add(part)
                hoisted = ir.free_axes(part).issubset(nest.loops)
                times = ir.extent_of(nest.prefix(part)) if hoisted else runs
                times *= ir.extent_of(part.axes)
                yield part, times
                if part.op in ir.LOOPS:
                    yield from visit(part.args[0], times)

    return visit(nest.expr, ir.extent_of(nest.loops))


def _packings(reduction: Expr) -> list[str]:
    sides = contraction.factors(reduction) or ()
    return [side.data.packing for side in sides if side.op == "load" and side.data.packing]


def _multiply_adds(nest: Nest, reduction: Expr, steps: Dim) -> Dim:
    product = nest.contraction
    if product and (
        m := (winograd.PACKINGS | integer_winograd.INTEGER_PACKINGS).get(product.packing)
    ):
        *images, height, width = product.rows
        patches = dims.ceildiv(height.extent, m) * dims.ceildiv(width.extent, m)
        others = ir.extent_of([*images, product.depth[-1], product.column])
        return patches * (m + 2) ** 2 * others
    return steps * next((_PACKED[p][0] for p in _packings(reduction) if p in _PACKED), 1)


def _arithmetic(nest: Nest, reduction: Expr) -> str:
    if bfloat.multiplies_bfloats(nest):
        return bfloat.BFLOAT
    if packed := [_PACKED[p][1] for p in _packings(reduction) if p in _PACKED]:
        return packed[0]
    if not is_float(reduction.dtype):
        return "integer"
    types = {side.dtype for side in contraction.factors(reduction) or ()}
    return types.pop() if len(types) == 1 else reduction.dtype
