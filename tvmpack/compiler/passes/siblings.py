"""Join products that share their left side, such as attention's queries, keys and values.

On a GPU a small product takes little longer than its launch, so three cost about as much as one.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from tvmpack.compiler import choices
from tvmpack.compiler.ir import evaluate
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction, any_product
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.kernel import anonymise
from tvmpack.compiler.ir.nest import Nest
from tvmpack.compiler.ir.steps import Stage
from tvmpack.dims import Atom, Dim
from tvmpack.dtypes import is_float

# Each result pays for the epilogues of all.
MOST_SIBLINGS, MOST_EPILOGUE_NODES = 4, 16


def join_siblings(graph: Graph) -> None:
    readers = graph.readers()
    families: dict[Hashable, list[Stage]] = {}
    for stage in graph.stages:
        users = readers.get(stage.out, [])
        is_private = stage.out not in graph.outputs and all(isinstance(u, Stage) for u in users)
        if is_private and (likeness := _likeness(stage)):
            families.setdefault(likeness, []).append(stage)
    # The last first, since joining a family changes what its readers look like.
    for family in reversed(families.values()):
        for start in range(0, len(family) - 1, MOST_SIBLINGS):
            stages = family[start : start + MOST_SIBLINGS]
            if choices.of_layer(*stages).pick("siblings", "joined", ["apart"]) == "joined":
                _replace(graph, stages, _joined(stages))


def _product(stage: Stage) -> Contraction:
    product = any_product(stage.expr, stage.loops)
    assert product
    return product


def _likeness(stage: Stage) -> Hashable:
    """Equal for those that can be joined, and None for one that never can."""
    product = any_product(stage.expr, stage.loops)
    if not product or product.batch or not product.has_weights or product.packing:
        return None
    epilogue = list(ir.walk(stage.expr, stop=ir.LOOPS))
    is_plain = all(
        is_float(part.dtype) and (part.op != "load" or evaluate.is_constant(part))
        for part in epilogue
    )
    if not is_plain or len(epilogue) > MOST_EPILOGUE_NODES:
        return None
    body, reads, sizes = anonymise(Nest(product.left, (*stage.loops, *product.depth)))
    types = product.right.dtype, product.reduction.dtype, stage.out.dtype
    return body, tuple(reads), tuple(sizes), len(stage.loops), types


def _joined(stages: Sequence[Stage]) -> Stage:
    """Its output has theirs one after the other."""
    first, products = stages[0], list(map(_product, stages))
    product, (member,) = products[0], ir.new_axes([len(stages)])
    stacked = np.stack([evaluate.tabulate(p.right, [p.column, *p.depth]) for p in products])
    weights = ir.constant_buffer(product.right.data.name, stacked)
    offset = ir.position([member, product.column, *product.depth])
    right = ir.node("load", weights.dtype, indices=(offset,), data=weights)
    reduction = ir.replace(product.reduction, {product.right: right})

    def epilogue(stage: Stage, own: Contraction) -> Expr:
        values: dict[Atom, Dim] = {a: b.dim for a, b in zip(stage.loops, first.loops, strict=True)}

        def edit(old: Expr, new: Expr) -> Expr:
            return reduction if old is own.reduction else new

        return ir.Rewriter(values, edit)(stage.expr)

    *others, expr = map(epilogue, stages, products)
    for number, own in enumerate(others):
        expr = ir.select(ir.apply("eq", ir.index(member.dim), number), own, expr)
    out = Buffer(first.out.name, first.out.dtype, (len(stages), *(a.extent for a in first.loops)))
    origins = tuple(dict.fromkeys(origin for stage in stages for origin in stage.origins))
    return Stage(out, (member, *first.loops), expr, origins, flat=True)


def _replace(graph: Graph, stages: Sequence[Stage], joined: Stage) -> None:
    starts = {stage.out: stage.out.size * number for number, stage in enumerate(stages)}

    def redirect(_: Expr, expr: Expr) -> Expr:
        if expr.op != "load" or expr.data not in starts:
            return expr
        offset = starts[expr.data] + expr.offset
        return ir.node("load", expr.dtype, indices=(offset,), data=joined.out)

    graph.steps = [joined if s is stages[0] else s for s in graph.steps if s not in stages[1:]]
    for stage in graph.stages:
        if not starts.keys().isdisjoint(stage.reads):
            stage.expr = ir.Rewriter(edit=redirect)(stage.expr)
