"""Add branches and loops to a graph. The host decides both, from sizes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from tvmpack import bounds, dims
from tvmpack.compiler.ir.evaluate import MAX_SYMBOLIC_ELEMENTS
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph, InvalidModel, Unsupported
from tvmpack.compiler.ir.steps import Choice, Loop
from tvmpack.dims import MAX_DIM, Dim, Measured
from tvmpack.program import Requirement

# A count that is never reached. Such a loop fails when its counter leaves its range.
ENDLESS = 1 << 52


def choose(graph: Graph, condition: Dim, arm: Callable[[bool], Sequence[Buffer]]) -> list[Buffer]:
    """`arm(True)` where `condition` is 1, and `arm(False)` where it is 0."""
    bodies, results = [], []
    for taken in (True, False):
        with graph.nested() as body:
            results.append(list(arm(taken)))
            for result in results[-1]:
                graph.add_output(result.name, result)
        bodies.append(body)
    if [[x.dtype for x in own] for own in results[1:]] != [[x.dtype for x in results[0]]]:
        raise InvalidModel("its branches give different types")
    if any(len(a.shape) != len(b.shape) for a, b in zip(*results, strict=True)):
        raise DifferentRanks
    inner = {symbol for body in bodies for step in body.steps for symbol in step.defines}
    merged: dict[tuple[Dim, Dim], Dim] = {}

    def either(a: Dim, b: Dim) -> Dim:
        if a == b and not bounds.measured([a]) & inner:
            return a
        if not bounds.measured([a, b, condition]):
            return dims.maximum(condition * a + (1 - condition) * b, 0)
        if (a, b) not in merged:
            size = graph.variable("size", dims.maximum(bounds.bound(a), bounds.bound(b)))
            merged[a, b] = size.dim
            for body, value in zip(bodies, (a, b), strict=True):
                _give(graph, body, size, value)
        return merged[a, b]

    outputs = [
        Buffer(graph.origin.name, a.dtype, tuple(map(either, a.shape, b.shape)))
        for a, b in zip(*results, strict=True)
    ]
    reads = [buffer for body in bodies for buffer in body.capture()]
    graph.steps.append(Choice(None, reads, outputs, (graph.origin,), False, bodies, condition))
    if any(body.requirements for body in bodies):
        return list(outputs)

    def as_sizes(a: Buffer, b: Buffer, output: Buffer) -> Buffer:
        """A shape that both branches know stays known."""
        sides = _sizes_in(a), _sizes_in(b)
        if not all(sides) or a.shape != b.shape or bounds.measured(sides[0] + sides[1]) & inner:
            return output
        values = [condition * x + (1 - condition) * y for x, y in zip(*sides, strict=True)]
        return graph.from_dims(values, a.shape, a.dtype)

    return list(map(as_sizes, *results, outputs))


def _give(graph: Graph, body: Graph, size: Measured, value: Dim) -> None:
    """`value` becomes `size`, which sets the room for what `body` writes outside itself."""
    body.exits[size] = value
    # The check at the body's end would come after those writes.
    limit = graph.limits.get(size.name)
    if limit is not None and not dims.at_most(value, limit):
        problem = f"{size.name} is outside its range 0..{limit}"
        body.requirements.append(Requirement(value, limit, problem))


def _sizes_in(x: Buffer) -> list[Dim]:
    """Empty unless it is a short list of sizes that is known at build time."""
    if x.dtype != "int64" or not dims.at_most(x.size, MAX_SYMBOLIC_ELEMENTS):
        return []
    values = list(x.known or ()) if x.data is None else x.data.reshape(-1).tolist()
    return values if all(max(map(abs, dims.interval(v))) <= MAX_DIM for v in values) else []


class DifferentRanks(Unsupported):
    def __str__(self) -> str:
        return "results whose rank is not known at build time"


class Turn(NamedTuple):
    """What one turn of a loop gives."""

    states: Sequence[Buffer]
    collected: Sequence[Buffer] = ()
    goes_on: Dim = 1


Body = Callable[[Dim, list[Buffer]], Turn]
_Axis = tuple[int, int]  # a state's number, and one of its axes


def repeat(
    graph: Graph,
    count: Dim,
    states: Sequence[Buffer],
    body: Body,
    *,
    starts: Dim = 1,
    backwards: Collection[int] = (),
) -> list[Buffer]:
    """The last states, and then what was collected, stacked along a new first axis.

    `body` gets the turn's number and the states. It is called again if a state changes its shape.
    What is collected at the positions `backwards` comes in reverse, and needs all the turns.
    """
    count = dims.maximum(count, 0)
    # For each axis that changes, the most that it can be. None until that has been worked out.
    changing: dict[_Axis, Dim | None] = {}
    while True:
        undo = graph.checkpoint()
        loop, sizes = _loop(graph, count, states, body, starts, changing)
        (inner,) = loop.bodies
        changed = [
            (number, axis)
            for number, (old, new) in enumerate(zip(loop.states, inner.outputs, strict=False))
            for axis, size in enumerate(old.shape)
            if size != new.shape[axis] and (number, axis) not in changing
        ]
        if not changed and None not in changing.values():
            break
        if changed:
            changing.update(dict.fromkeys(changed))
        else:
            changing.update({at: _most(loop, size, sizes.values()) for at, size in sizes.items()})
        undo()
    loop.backwards = frozenset(backwards)
    loop.writes = [Buffer(graph.origin.name, x.dtype, x.shape) for x in loop.states]
    loop.writes += _stacks(graph, loop)
    loop.reads = [*states, *inner.capture(loop.states)]
    graph.steps.append(loop)
    return list(loop.writes)


def _loop(
    graph: Graph,
    count: Dim,
    states: Sequence[Buffer],
    body: Body,
    starts: Dim,
    changing: dict[_Axis, Dim | None],
) -> tuple[Loop, dict[_Axis, Measured]]:
    """All but its reads and writes, with the symbols of the axes that change."""
    endless = isinstance(count, int) and count >= MAX_DIM
    turns = graph.variable("steps", None if endless else count)
    # It stops short of the largest size, which a count that was read may stand for.
    high = min(max(turns.interval[1] - 1, 0), MAX_DIM - 2)
    counter = Measured(f"{turns.name} - 1", 0, high, turns.most - 1)
    sizes = {at: graph.variable("size", most) for at, most in changing.items()}
    carried = [
        Buffer(
            graph.origin.name,
            x.dtype,
            tuple(sizes[k, a].dim if (k, a) in sizes else s for a, s in enumerate(x.shape)),
        )
        for k, x in enumerate(states)
    ]
    with graph.nested() as inner:
        turn = body(counter.dim, list(carried))
        for result in (*turn.states, *turn.collected):
            graph.add_output(result.name, result)
    if [x.dtype for x in turn.states] != [x.dtype for x in states]:
        raise InvalidModel("its body changes the type of a value that it carries")
    if [len(x.shape) for x in turn.states] != [len(x.shape) for x in states]:
        raise DifferentRanks
    loop = Loop(None, [], [], (graph.origin,), False, [inner], counter, count, starts, carried)
    for (number, axis), size in sizes.items():
        loop.entries[size] = states[number].shape[axis]
        inner.exits[size] = turn.states[number].shape[axis]
    if turn.goes_on != 1:
        flag = graph.variable("goes_on", 1)
        loop.entries[flag], inner.exits[flag], loop.condition = starts, turn.goes_on, flag.dim
    loop.turns = dims.maximum(starts * count, 0)
    if turn.goes_on != 1 or endless:
        loop.entries[turns], inner.exits[turns], loop.turns = 0, counter.dim + 1, turns.dim
    return loop, sizes


def _most(loop: Loop, size: Measured, changing: Iterable[Measured]) -> Dim:
    """For a size of a state. Without a limit, this leaves it to the recipe."""
    first, after = bounds.bound(loop.entries[size]), loop.bodies[0].exits[size]
    unknown = {bounds.NoLimit(other.name) for other in changing}
    if unknown.isdisjoint(dims.leaves(bounds.bound(after))):
        return dims.maximum(first, bounds.bound(after))
    if dims.at_most(after, size.dim):
        return first
    growth = bounds.bound(after - size.dim)
    if unknown.isdisjoint(dims.leaves(growth)):
        return first + bounds.bound(loop.counter.most + 1) * dims.maximum(growth, 0)
    return size.most


def _stacks(graph: Graph, loop: Loop) -> list[Buffer]:
    (inner,) = loop.bodies
    local = {loop.counter, *loop.entries, *(s for step in inner.steps for s in step.defines)}
    later = dims.minimum(loop.counter.dim, 1)

    def steady(size: Dim) -> Dim:
        if not bounds.measured([size]) & local:
            return size
        kept = graph.variable("size", bounds.bound(size))
        loop.entries[kept] = 0
        _give(graph, inner, kept, size)
        inner.origin = graph.origin
        for gap in (size - kept.dim, kept.dim - size):
            inner.require(later * gap, 0, "what it collects must have the same shape at each step")
        return kept.dim

    return [
        Buffer(graph.origin.name, part.dtype, (loop.turns, *map(steady, part.shape)))
        for part in inner.outputs[len(loop.states) :]
    ]
