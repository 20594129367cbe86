"""Give a CPU's matrix products float32 where they would convert each element many times.

That is their left-hand sides. Right-hand sides convert as they are packed, and weights stay narrow
where a tile can widen a register of them in an instruction or two.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.bfloat import products_of
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Stage
from tvmpack.compiler.passes.retype import Retyper, is_load, redirected
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.dtypes import is_half


def widen_operands(graph: Graph, machines: Sequence[Machine], narrow: Sequence[Stage]) -> None:
    """But for the stages in `narrow`, which multiply bfloat16."""
    retyper, readers = Retyper(graph, "float32", _widened, "Widen"), graph.readers()
    producers = {stage.out: stage for stage in graph.stages}
    for stage in (stage for stage in graph.stages if stage not in narrow):
        for old in _narrow_operands(stage, machines):
            users = [s for s in readers[old] if isinstance(s, Stage) and _widens(s, old)]
            private = users == readers[old] and not set(users).intersection(narrow)
            if private and old in producers and old not in graph.outputs:
                new = retyper.store(producers[old])
            else:
                new, users = retyper.copy(old, stage), [stage]
            for user in users:
                user.expr = redirected(user.expr, old, new)


def _narrow_operands(stage: Stage, machines: Sequence[Machine]) -> list[Buffer]:
    operands = []
    for product in products_of(stage.nest)[:1]:
        operands.append(product.left)
        if product.has_weights and not all(m.converts_float16 for m in machines):
            operands.append(product.right)
    return list(dict.fromkeys(load.data for load in operands if is_half(load.dtype)))


def _widens(stage: Stage, buffer: Buffer) -> bool:
    """Whether `stage` only computes with `buffer`, and never moves its elements as they are."""
    uses = [p for p in ir.walk(stage.expr) if any(is_load(arg, buffer) for arg in p.args)]
    return bool(uses) and all(use.op == "cast" for use in uses)


def _widened(element: Expr) -> Expr:
    """The values stay those of the 16-bit type."""
    if ir.is_optional_rounding(element):
        element = ir.cast(element.args[0], element.dtype)
    return ir.widened(element)
