"""Flatten every stage, and drop those that would only copy memory as it is."""

from __future__ import annotations

from tvmpack import bounds
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Foreign, Stage


def flatten_and_drop_copies(graph: Graph) -> None:
    for stage in graph.stages:
        stage.become(stage.nest)
    foreign = [step for step in graph.steps if isinstance(step, Foreign) and step.checks_shapes]
    shaped = {buffer for step in foreign for buffer in (*step.reads, *step.writes)}
    computed = {buffer for step in graph.steps for buffer in step.writes}
    # A body's result needs its size before it is written: to find its place in what a loop
    # collects, and to be sure of room there. A branch or a loop may know that only at its end.
    for step in graph.steps if graph.exits else ():
        computed -= {x for x in step.writes if bounds.measured(x.shape).intersection(step.defines)}
    same: dict[Buffer, Buffer] = {}

    def resolve(buffer: Buffer) -> Buffer:
        return resolve(same[buffer]) if buffer in same else buffer

    def redirect(_: Expr, expr: Expr) -> Expr:
        if expr.op != "load" or expr.data not in same:
            return expr
        return ir.node("load", expr.dtype, indices=expr.indices, data=resolve(expr.data))

    dropped = set()
    for stage in graph.stages:
        if not _is_copy(stage):
            continue
        source = resolve(stage.expr.data)
        # A foreign kernel checks its tensors' shapes, so those may not change.
        if source.shape != stage.out.shape and shaped.intersection((source, stage.out)):
            continue
        if stage.out not in graph.outputs:
            same[stage.out] = source
        elif source in computed and source not in graph.outputs:
            same[source] = stage.out
        else:
            continue
        if shaped.intersection((source, stage.out)):
            shaped.update((source, stage.out))
        dropped.add(stage)

    graph.model.stored_in.update(same)
    graph.steps = [step for step in graph.steps if step not in dropped]
    for step in graph.steps:
        if isinstance(step, Stage):
            step.expr, step.out = ir.Rewriter(edit=redirect)(step.expr), resolve(step.out)
        else:
            step.reads, step.writes = [*map(resolve, step.reads)], [*map(resolve, step.writes)]


def _is_copy(stage: Stage) -> bool:
    if stage.expr.op != "load" or stage.expr.data.size != stage.out.size:
        return False
    return stage.expr.offset == ir.position(stage.loops)
