"""Fusion: put a tensor's expression in the place of its loads, where that adds no work.

There are no patterns of operators here. Epilogues, GELU, softmax and layer norm fuse because of
how they read their inputs, however an exporter spelt them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import is_move, recognise_attention
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.nest import Nest
from tvmpack.compiler.ir.steps import Stage, Step

MAX_FUSED_NODES = 200
# A row that is computed once and read several times should stay in the cache.
MAX_TABLE_LENGTH = 1 << 15
# Anything costlier than a load and an operation or two is tabulated rather than recomputed.
MAX_RECOMPUTED_NODES = 3


def inline_moves(graph: Graph, across_operators: bool) -> None:
    """Let readers index through reshapes, transposes, slices, pads and concatenations."""
    readers = graph.readers()
    for producer in graph.stages:
        users = readers.get(producer.out, [])
        shared_guard = len(users) > 1 and producer.expr.op == "guard"
        if producer.pinned or shared_guard or not is_move(producer.expr):
            continue
        for user in users:
            if isinstance(user, Stage) and (across_operators or user.origins == producer.origins):
                fused = _inlined(producer, user, producer.at)
                if _move_pays(producer, user, fused, len(users)):
                    # Listed last, so that a kernel is named after what it computes.
                    user.origins = tuple(dict.fromkeys(user.origins + producer.origins))
                    user.expr = fused.expr
    graph.remove_dead_steps()


def _move_pays(producer: Stage, user: Stage, fused: Stage, users: int) -> bool:
    before, after = user.nest.contraction, fused.nest.contraction
    if _too_large(fused) or _drops_a_check(producer, user):
        return False
    if before is None:
        saved = producer.nest.gathered // users
        return fused.nest.gathered <= user.nest.gathered + saved
    if after is None:
        return False
    unit_depth = [c.left_stride(c.depth[-1]) == 1 for c in (before, after)]
    return unit_depth[1] or not unit_depth[0] or len(before.depth) > 1


def fuse_producers(graph: Graph, across_operators: bool) -> None:
    """From the outputs backwards, so that a tensor's readers have merged before its turn."""
    readers = graph.readers()
    position = {step: i for i, step in enumerate(graph.steps)}
    for producer in reversed(graph.stages):
        user = _only_reader(readers, producer.out)
        if user is None or producer.pinned or producer.out in graph.outputs:
            continue
        if not across_operators and user.origins != producer.origins:
            continue
        fused = _fused(producer, user)
        if fused is not None:
            for old in (producer.expr, user.expr):
                old.nests.clear()  # they would be most of a large graph's memory
            user.expr, user.origins = fused.expr, fused.origins
            for buffer in producer.reads:
                others = {user if step is producer else step for step in readers[buffer]}
                readers[buffer] = sorted(others, key=position.__getitem__)
    graph.remove_dead_steps()


def _only_reader(readers: dict[Buffer, list[Step]], buffer: Buffer) -> Stage | None:
    match readers.get(buffer):
        case [Stage() as only]:
            return only
    return None


def _loads(user: Stage, buffer: Buffer) -> list[Expr]:
    return [load for load in ir.find(user.expr, "load") if load.data is buffer]


def _drops_a_check(producer: Stage, user: Stage) -> bool:
    """Whether an index from data would vanish, as along a broadcast axis, and its check too."""
    return any(
        not set(load.children).issubset(ir.walk(producer.at(load.indices)))
        for load in _loads(user, producer.out)
        if load.children
    )


def _fused(producer: Stage, user: Stage) -> Stage | None:
    guarded = [load for guard in ir.find(user.expr, "guard") for load in ir.find(guard, "load")]
    if any(load.data is producer.out for load in guarded) or _drops_a_check(producer, user):
        return None
    runs = [runs for load, runs, _ in user.nest.reads() if load.data is producer.out]
    if any(count != producer.out.size for count in runs):
        return None
    fused: Stage | None = _inlined(producer, user, producer.at)
    if len(_loads(user, producer.out)) > 1 and not _is_cheap(producer):
        fused = None if producer.nest.contraction else _tabulated(producer, user)
    if fused is None or _too_large(fused) or not _schedulable(fused.nest):
        return None
    products = [s.nest.contraction for s in (producer, user) if s.nest.contraction]
    if products:
        after = fused.nest.contraction
        alone = len(ir.loop_nodes(fused.expr)) == 1
        if not (after and alone and after.left.data is products[0].left.data):
            return None
    return fused if fused.nest.gathered <= producer.nest.gathered + user.nest.gathered else None


def _is_cheap(producer: Stage) -> bool:
    """Whether each element costs little, once what is common to its row has been computed."""
    inner = producer.loops[-1:]
    parts = [e for e in ir.walk(producer.expr, stop=ir.LOOPS) if e.leaves.intersection(inner)]
    parts = [part for part in parts if not ir.is_half_cast(part)]
    simple = all(part.op in ("load", "add", "sub", "mul") for part in parts)
    return simple and len(parts) <= MAX_RECOMPUTED_NODES


def _too_large(stage: Stage) -> bool:
    return sum(1 for _ in ir.walk(stage.expr)) > MAX_FUSED_NODES


def _schedulable(nest: Nest) -> bool:
    """Whether all its inner loops run at one level of the nest, once for each of their results."""
    levels = {ir.free_axes(loop) for loop in ir.loop_nodes(nest.expr)}
    if len(levels) != 1:
        return not levels
    (level,) = levels
    return level == frozenset(nest.loops[: len(level)])


def _inlined(
    producer: Stage, user: Stage, element: Callable[[tuple[dims.Dim, ...]], Expr]
) -> Stage:
    def edit(_: Expr, expr: Expr) -> Expr:
        return element(expr.indices) if expr.op == "load" and expr.data is producer.out else expr

    origins = tuple(dict.fromkeys(producer.origins + user.origins))
    return replace(user, expr=ir.Rewriter(edit=edit)(user.expr), origins=origins)


def _tabulated(producer: Stage, user: Stage) -> Stage | None:
    """`user`, computing one row of `producer` at a time, if that is all that it reads."""
    if not producer.loops or dims.estimate(producer.loops[-1].extent) > MAX_TABLE_LENGTH:
        return None
    inner = producer.axes.index(producer.loops[-1])
    (column,) = ir.new_axes([producer.loops[-1].extent])
    loads = _loads(user, producer.out)
    rows = {(*load.indices[:inner], column.dim, *load.indices[inner + 1 :]) for load in loads}
    if len(rows) != 1 or any(load.children for load in loads):
        return None
    element = ir.widened(producer.at(rows.pop()))
    table = ir.node("table", element.dtype, (element,), axes=(column,))

    def read(index: tuple[dims.Dim, ...]) -> Expr:
        stored = ir.node("at", table.dtype, (table,), indices=(index[inner],))
        return ir.rounded(stored, producer.out.dtype)

    return _inlined(producer, user, read)


def fuse_attention(graph: Graph, suits: Callable[[Stage, Stage], bool] | None = None) -> None:
    """Join product, row computation and product, so that the scores never leave the cache.

    `suits` may refuse a fused stage. It also gets the middle one.
    """
    readers = graph.readers()
    producers = {stage.out: stage for stage in graph.stages}

    def private(buffer: Buffer, user: Stage) -> Stage | None:
        alone = _only_reader(readers, buffer) is user and buffer not in graph.outputs
        return producers.get(buffer) if alone else None

    for last in graph.stages:
        product = last.nest.contraction
        if product is None or product.has_weights:
            continue
        middle = private(product.left.data, last)
        if middle is None or middle.nest.contraction or not ir.loop_nodes(middle.expr):
            continue
        for first in filter(None, (private(buffer, middle) for buffer in middle.reads)):
            fused = _attention(first, middle, last)
            if fused is not None and (suits is None or suits(fused, middle)):
                last.expr, last.origins = fused.expr, fused.origins
                break
    graph.remove_dead_steps()


def _attention(first: Stage, middle: Stage, last: Stage) -> Stage | None:
    scores = first.nest.contraction
    if scores is None or scores.has_weights or len(ir.loop_nodes(first.expr)) != 1:
        return None
    if ir.find(middle.expr, "guard") or first.out.size != middle.out.size:
        return None
    rows = _tabulated(first, middle)
    fused = _tabulated(rows, last) if rows else None
    if fused is None:
        return None
    nest = fused.nest
    attention = recognise_attention(nest.expr, nest.loops)
    if attention is None:
        return None
    inner = ir.loop_nodes(attention.output.left)
    per_row = all(
        ir.free_axes(loop) == frozenset(nest.loops[:-1])
        for loop in inner
        if loop is not attention.scores.reduction
    )
    once = ir.extent_of([*nest.loops[:-1], *attention.scores_table.axes]) == first.out.size
    return fused if per_row and once else None
