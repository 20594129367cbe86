"""Concatenate in place: each part's kernel stores its result where the whole wants it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.nest import Nest, split_axis
from tvmpack.compiler.ir.steps import Stage, Step
from tvmpack.dims import Axis, Dim

# Narrower parts would share cache lines, and leave no room for vectors.
MIN_WIDTH = 16
# Each part that has to be copied is a kernel of its own.
MAX_COPIES = 4


class _Part(NamedTuple):
    """The whole is rows of one length, and in each the part has `width` elements from `start`."""

    buffer: Buffer
    start: Dim
    width: Dim


def concatenate_in_place(graph: Graph) -> None:
    readers = graph.readers()
    producers = {stage.out: stage for stage in graph.stages}
    position = {step: i for i, step in enumerate(graph.steps)}
    replaced: dict[Step, list[Stage]] = {}
    for whole in graph.stages:
        parts = _parts(whole)
        if not parts or whole.out.size != dims.total(part.buffer.size for part in parts):
            continue
        direct = {}
        for part in parts:
            producer = producers.get(part.buffer)
            private = readers[part.buffer] == [whole] and part.buffer not in graph.outputs
            once = [other.buffer for other in parts].count(part.buffer) == 1
            free = private and once and producer not in replaced
            if producer and free and (nest := _in_rows(producer.nest, part.width)):
                direct[part] = producer, nest
        if not direct or len(parts) - len(direct) > MAX_COPIES:
            continue
        copies = {part: _copy(part, whole) for part in parts if part not in direct}
        writers = dict(sorted(direct.items(), key=lambda item: position[item[1][0]])) | copies
        _chain(whole.out, writers)
        replaced[whole] = [stage for stage, _ in copies.values()]
    graph.steps = [new for step in graph.steps for new in replaced.get(step, [step])]


def _parts(stage: Stage) -> list[_Part]:
    """None, unless the stage only lays whole tensors side by side, and their sizes are known."""
    condition = stage.expr.args[0] if stage.expr.op == "guard" else None
    axes = ir.free_axes(condition) if condition else frozenset()
    if len(axes) != 1 or stage.uses:
        return []
    (axis,), loops = axes, stage.loops
    outer, inner = loops[: loops.index(axis)], loops[loops.index(axis) + 1 :]
    parts, size = [], ir.extent_of(inner)
    for load, start, length in _branches(stage.expr, axis, 0, axis.extent):
        place = (ir.position(outer) * length + axis.dim - start) * size + ir.position(inner)
        is_whole = load.op == "load" and load.data.size == ir.extent_of(outer) * length * size
        if not (is_whole and load.offset == place and dims.at_most(MIN_WIDTH, length * size)):
            return []
        parts.append(_Part(load.data, start * size, length * size))
    return parts


def _branches(expr: Expr, axis: Axis, start: Dim, length: Dim) -> Iterator[tuple[Expr, Dim, Dim]]:
    """What `expr` is along each run of `axis`."""
    test = expr.args[0] if expr.op == "guard" else None
    if test and test.op == "inside" and test.indices[0] == axis.dim - start:
        first = test.indices[1]
        if dims.at_most(first, length):
            yield from _branches(expr.args[1], axis, start, first)
            yield from _branches(expr.args[2], axis, start + first, length - first)
            return
    yield expr, start, length


def _loops_outside(loops: Sequence[Axis], width: Dim) -> int | None:
    """How many come before those that together are `width` long, if any are."""
    return next((i for i in range(len(loops)) if ir.extent_of(loops[i:]) == width), None)


def _in_rows(nest: Nest, width: Dim) -> Nest | None:
    """The same, with innermost loops that together are `width` long."""
    if _loops_outside(nest.loops, width) is not None:
        return nest
    # A schedule of products or reductions has a use for its loops as they are.
    if nest.loops and not ir.loop_nodes(nest.expr) and nest.loops[-1].extent % width == 0:
        return split_axis(nest, nest.loops[-1], width)
    return None


def _copy(part: _Part, whole: Stage) -> tuple[Stage, Nest]:
    axes = ir.new_axes([part.buffer.size // part.width, part.width])
    element = ir.node("load", part.buffer.dtype, indices=(ir.position(axes),), data=part.buffer)
    stage = Stage(whole.out, axes, element, whole.origins, flat=True)
    return stage, stage.nest


def _chain(whole: Buffer, writers: dict[_Part, tuple[Stage, Nest]]) -> None:
    """Each stage gives the whole as it is so far, and takes that from the one before it."""
    pitch = dims.total(part.width for part in writers)
    before: list[Expr] = []
    for number, (part, (stage, nest)) in enumerate(writers.items(), 1):
        loops = nest.loops
        count = _loops_outside(loops, part.width)
        assert count is not None
        place = ir.position(loops[:count]) * pitch + part.start + ir.position(loops[count:])
        stored = ir.node("store", whole.dtype, (nest.expr, *before), indices=(place,))
        stage.become(Nest(stored, loops))
        so_far = Buffer(whole.name, whole.dtype, whole.in_memory_order(whole.shape))
        stage.out = whole if number == len(writers) else so_far
        before = [ir.node("load", whole.dtype, indices=(0,), data=stage.out)]
