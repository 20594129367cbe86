"""Find the model's tensors among the results of an optimised graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Control, Foreign, Step
from tvmpack.compiler.offload.code import RegionCall
from tvmpack.program import Layer, Tensor


def find_layers(
    graph: Graph, place: Callable[[Buffer], Tensor], calls: Mapping[Step, range]
) -> tuple[Layer, ...]:
    """A result that is none of them, such as a padded copy, is part of the layer that reads it."""
    model = graph.model
    order = {buffer: position for position, buffer in enumerate(model.tensors)}
    held: dict[Buffer, list[Buffer]] = {}
    for buffer in model.tensors:
        held.setdefault(model.storage(buffer), []).append(buffer)
    reads = {buffer: step.reads for step in graph.steps for buffer in step.writes}
    writer = {buffer: calls[step] for step in graph.steps for buffer in step.writes}
    wanted = {*graph.outputs, *graph.readers()}
    layers: list[Layer] = []
    stored: set[Buffer] = set()
    shown: dict[Buffer, int] = {}

    def add(step: Step, tensor: Buffer, result: Buffer | None) -> None:
        parts = _upstream(tensor, model.sources, shown)
        named = [
            model.tensors[part] for part in sorted(parts & order.keys(), key=order.__getitem__)
        ]
        taken = {source for part in parts for source in model.sources.get(part, ())}
        computed = _upstream(result or step.writes[0], reads, stored)
        layers.append(
            Layer(
                name=model.tensors[tensor].name,
                dtype=tensor.dtype,
                shape=tensor.shape,
                order=tensor.order,
                nodes=tuple({part.node: part.op for part in named if part.node}.items()),
                calls=tuple(sorted({call for buffer in computed for call in writer[buffer]})),
                reads=tuple(sorted(shown[source] for source in taken if source in shown)),
                after=calls[step][-1],
                stored=place(result) if result else None,
            )
        )
        stored.add(model.storage(tensor))
        shown[tensor] = len(layers) - 1

    for step in graph.steps:
        if isinstance(step, Foreign) and isinstance(step.function, RegionCall):
            for tensor in step.function.shown:
                add(step, tensor, None)
        # A branch or a loop is one layer, and keeps only the results that are used.
        kept = [x for x in step.writes if x in wanted or not isinstance(step, Control)]
        results = [result for result in kept if result in held and result not in stored]
        for result in sorted(results, key=lambda result: order[held[result][0]]):
            # The others that share its memory follow from the first by moves alone.
            add(step, held[result][0], result)
    return tuple(layers)


def _upstream(
    start: Buffer, sources: Mapping[Buffer, Sequence[Buffer]], ends: Collection[Buffer]
) -> set[Buffer]:
    """`start`, and the computed buffers between it and `ends`."""
    found, pending = {start}, [start]
    while pending:
        for source in sources.get(pending.pop(), ()):
            if source in sources and source not in ends and source not in found:
                found.add(source)
                pending.append(source)
    return found
