"""Give products of dense weights the form of Winograd's inner product (`ir/crossed.py`)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from tvmpack import dims
from tvmpack.compiler import choices, parent
from tvmpack.compiler.ir import crossed, evaluate, winograd
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import PANEL, Contraction
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Stage, Step
from tvmpack.compiler.passes.pack import in_panels
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.dims import Dim


def cross_products(graph: Graph, machines: Sequence[Machine]) -> None:
    lanes = machines[0].lanes("float32")
    if not all(m.is_x86 and m.fused_multiply_add and m.lanes("float32") == lanes for m in machines):
        return
    products = {
        stage: product
        for stage in graph.stages
        if (product := stage.nest.contraction)
        and _suits(product)
        and choices.of_layer(stage).pick("sums", None, [crossed.CROSSED])
    }

    def balanced(values: NDArray[Any]) -> crossed.Balanced | None:
        return crossed.balanced(values.reshape(-1, values.shape[-1]), lanes)

    steps: list[Step] = []
    matrices = [evaluate.view(p.right, [*p.depth, p.column]) for p in products.values()]
    weights = dict(zip(products, parent.on_threads(balanced, matrices), strict=True))
    for step in graph.steps:
        if isinstance(step, Stage) and (found := weights.pop(step, None)):
            steps.append(_cross(step, products[step], found))
        steps.append(step)
    graph.steps = steps


def _suits(product: Contraction) -> bool:
    if not product.has_weights or product.packing or product.batch or product.left.op != "load":
        return False
    inner = product.depth[-1]
    return (
        product.left.dtype == product.right.dtype == "float32"
        and product.left_stride(inner) == 1
        and inner.extent % PANEL == 0
        and dims.at_most(2 * PANEL, product.column.extent)
        and not winograd.applies(product)
    )


def _cross(stage: Stage, product: Contraction, weights: crossed.Balanced) -> Stage:
    """Rewrite the stage, and return one that must run before it."""
    name, column = product.right.data.name, product.column
    depth, place = ir.new_axes([len(weights.values), len(weights.values) + crossed.TAIL])

    def constant(label: str, values: NDArray[Any], offset: Dim) -> Expr:
        buffer = ir.constant_buffer(f"{name}.{label}", values)
        return ir.node("load", "float32", indices=(offset,), data=buffer)

    rows = Buffer(product.left.data.name, "float32", (ir.extent_of(product.rows), place.extent))

    def left(offset: Dim) -> Expr:
        start = ir.position(product.rows) * place.extent
        return ir.node("load", "float32", indices=(start + offset,), data=rows)

    right = in_panels(name, weights.values, (), [depth], column, crossed.CROSSED)
    total = ir.reduce_over("add", [depth], left(depth.dim) * right)
    total -= constant("terms", weights.column_terms, column.dim)
    scales = constant("scales", weights.column_scales, column.dim)
    # In this order, since the product of the two scales may overflow where the result does not.
    total = total * scales * left(depth.extent + crossed.SCALE)
    stage.expr = ir.replace(stage.expr, {product.reduction: total})

    scaled = product.left * constant("inputs", weights.depth_scales, ir.position(product.depth))
    row = ir.reduce_over(crossed.BALANCE, product.depth, scaled)
    return Stage(rows, (*product.rows, place), row, stage.origins, flat=True)
