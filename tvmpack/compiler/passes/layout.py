"""Store convolutions' tensors with their channels innermost, and keep them so between layers.

A layout is only an attribute of a buffer: loads go on using logical indices.
"""

from __future__ import annotations

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import factors, is_move
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Foreign, Stage, Step

# With fewer channels, as in an image, reading them from separate planes costs nothing.
MIN_CHANNELS_TO_REORDER = 8


def choose_layouts(graph: Graph) -> None:
    foreign = [step for step in graph.steps if isinstance(step, Foreign)]
    fixed = {*graph.outputs, *(buffer for step in foreign for buffer in step.reads)}
    readers = graph.readers()
    producers = {stage.out: stage for stage in graph.stages}
    copies: dict[tuple[Buffer, tuple[int, ...]], Buffer] = {}
    steps: list[Step] = []
    for step in graph.steps:
        if isinstance(step, Stage) and step.out not in fixed:
            convolution = _convolution(step)
            if convolution is None:
                step.out.order = _inherited_order(step)
            else:
                source, order = convolution
                step.out.order = order
                wide = dims.estimate(source.shape[order[-1]]) >= MIN_CHANNELS_TO_REORDER
                if wide and source.order != order and source.data is None:
                    producer = producers.get(source)
                    if producer and is_move(producer.expr) and len(readers[source]) == 1:
                        source.order, producer.pinned = order, True
                    else:
                        if (source, order) not in copies:
                            steps.append(_reordered(source, order, step))
                            copies[source, order] = steps[-1].writes[0]
                        _redirect(step, source, copies[source, order])
        steps.append(step)
    graph.steps = steps


def _convolution(stage: Stage) -> tuple[Buffer, tuple[int, ...]] | None:
    """Its input and its best layout, if it applies filters that depend on output axis 1 alone."""
    for reduction in ir.find(stage.expr, "reduce"):
        pair, rank = factors(reduction), len(stage.axes)
        if pair is None or rank < 3 or any(operand.op != "load" for operand in pair):
            continue
        source, filters = pair
        channels = [i for i, axis in enumerate(stage.axes) if axis in filters.leaves]
        if channels == [1] and len(filters.indices) == len(source.indices) == rank:
            return source.data, (0, *range(2, rank), 1)
    return None


def _inherited_order(stage: Stage) -> tuple[int, ...] | None:
    for load in ir.find(stage.expr, "load"):
        order = load.data.order
        if order and len(order) == len(stage.axes):
            channel = stage.axes[order[-1]]
            users = [i for i, index in enumerate(load.indices) if channel in dims.leaves(index)]
            if users == [order[-1]]:
                return tuple(order)
    return None


def _reordered(source: Buffer, order: tuple[int, ...], user: Stage) -> Stage:
    axes = ir.new_axes(source.shape)
    copy = Buffer(source.name, source.dtype, source.shape, order=order)
    return Stage(copy, axes, source[[axis.dim for axis in axes]], user.origins, pinned=True)


def _redirect(stage: Stage, old: Buffer, new: Buffer) -> None:
    loads = [load for load in ir.find(stage.expr, "load") if load.data is old]
    stage.expr = ir.replace(stage.expr, {load: new[load.indices] for load in loads})
