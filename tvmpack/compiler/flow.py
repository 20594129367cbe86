"""Lay out an optimised graph and those inside it as one list of calls, and the flow through it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tvmpack import bounds
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Choice, Control, Define, Loop, Origin, Read, Stage, Step
from tvmpack.dims import Dim, Measured
from tvmpack.program import (
    Assign,
    Branch,
    Flow,
    Instruction,
    Measure,
    Repeat,
    Requirement,
    Swap,
    Tensor,
)

Place = Callable[[Buffer], Tensor]


class Timeline:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.calls: list[Step] = []
        self.spans: dict[Step, range] = {}  # the calls that each step takes
        self.sizes: dict[Measured, None] = {}
        # The buffers that are in use at each moment, in an order that never goes back.
        self.moments: list[list[Buffer]] = []
        # Those of a loop's state, which trade their memory after each turn.
        self.pairs: list[tuple[Buffer, Buffer]] = []
        self._inside: dict[Buffer, tuple[Buffer, Dim]] = {}
        self._copies: dict[Loop, tuple[list[Stage], list[Stage]]] = {}
        # The parts of a concatenation come before the whole, whose memory they share.
        for stage in (stage for part in (graph, *graph.bodies) for stage in part.stages):
            if stage.expr.op == "store":
                self._inside.update({load.data: (stage.out, 0) for load in stage.expr.args[1:]})
        self._visit(graph)
        self._numbers = {step: number for number, step in enumerate(self.calls)}

    def storage(self, buffer: Buffer) -> tuple[Buffer, Dim]:
        """The buffer whose memory it is in, and its offset there in elements."""
        offset: Dim = 0
        while buffer in self._inside:
            buffer, further = self._inside[buffer]
            offset += further
        return buffer, offset

    def _use(self, *buffers: Buffer) -> None:
        self.moments.append([self.storage(buffer)[0] for buffer in buffers])

    def _share(self, inner: list[Buffer], outer: list[Buffer]) -> None:
        self._inside.update({a: (b, 0) for a, b in zip(inner, outer, strict=True) if a is not b})

    def _call(self, step: Step) -> None:
        self.calls.append(step)
        self._use(*step.reads, *step.writes)

    def _visit(self, graph: Graph) -> None:
        for step in graph.steps:
            self.sizes.update(dict.fromkeys(step.defines))
            first = len(self.calls)
            if isinstance(step, Choice):
                self._share([x for body in step.bodies for x in body.inputs], step.reads)
                for body in step.bodies:
                    self._share(body.outputs, step.writes)
                    self._visit(body)
            elif isinstance(step, Loop):
                self._visit_loop(step, graph)
            elif isinstance(step, Control):
                self._use(*step.reads)
            else:
                self._call(step)
            self.spans[step] = range(first, len(self.calls))

    def _visit_loop(self, loop: Loop, graph: Graph) -> None:
        (body,), count = loop.bodies, len(loop.states)
        self._share(body.inputs, loop.reads[count:])
        self.pairs += zip(loop.states, body.outputs, strict=False)
        stacks = loop.writes[count:]
        for number, (part, stack) in enumerate(zip(body.outputs[count:], stacks, strict=True)):
            turn = loop.counter.dim
            turn = loop.count - 1 - turn if number in loop.backwards else turn
            self._inside[part] = stack, turn * part.size
        wanted = {*graph.outputs, *graph.readers()}
        pairs = zip(loop.states, loop.writes, strict=False)
        before = [_copy(a, b, loop.origins) for a, b in zip(loop.reads, loop.states, strict=False)]
        after = [_copy(state, last, loop.origins) for state, last in pairs if last in wanted]
        self._copies[loop] = before, after
        for stage in before:
            self._call(stage)
        # Every turn needs these, so they outlive all that the body makes.
        self._use(*loop.reads[count:], *stacks)
        self._visit(body)
        self._use(*loop.reads[count:], *stacks)
        for stage in after:
            self._call(stage)

    def flow(self, place: Place) -> Flow:
        """Empty if the calls simply follow each other."""
        if not self.sizes and not self._graph.bodies:
            return ()
        later = [rule for rule in self._graph.requirements if not _is_known_at_once(rule)]
        return self._block(replace(self._graph, requirements=later), place)

    @property
    def first_requirements(self) -> list[Requirement]:
        """Those that can be checked before the entry starts. The flow has the others."""
        return list(filter(_is_known_at_once, self._graph.requirements))

    def _block(self, graph: Graph, place: Place) -> Flow:
        defined = {size: i for i, step in enumerate(graph.steps) for size in step.defines}
        checks: dict[int, list[Instruction]] = {}
        for rule in graph.requirements:
            sizes = bounds.measured([rule.low, rule.high])
            checks.setdefault(max((defined.get(s, -1) for s in sizes), default=-1), []).append(rule)
        block = checks.get(-1, [])
        for position, step in enumerate(graph.steps):
            block += [*self._instructions(step, place), *checks.get(position, [])]
        return (*block, *_assignment(graph.exits))

    def _instructions(self, step: Step, place: Place) -> Iterator[Instruction]:
        if isinstance(step, Read):
            yield Measure(step.function, place(step.reads[0]), step.position)
        elif isinstance(step, Choice):
            yield Branch(step.condition, *(self._block(body, place) for body in step.bodies))
        elif isinstance(step, Loop):
            (body,), (before, after) = step.bodies, self._copies[step]
            pairs = zip(step.states, body.outputs, strict=False)
            swaps = [Swap(place(old).index, place(new).index) for old, new in pairs]
            yield from _assignment(step.entries)
            yield from map(self._numbers.__getitem__, before)
            turn = (*self._block(body, place), *swaps)
            yield Repeat(step.counter, step.count, step.condition, turn)
            yield from map(self._numbers.__getitem__, after)
        elif isinstance(step, Define):
            yield from _assignment({step.function: step.value})
        else:
            yield self._numbers[step]


def _is_known_at_once(rule: Requirement) -> bool:
    return not bounds.measured([rule.low, rule.high])


def _assignment(values: dict[Measured, Dim]) -> list[Instruction]:
    return [Assign(tuple(values.items()))] if values else []


def _copy(source: Buffer, to: Buffer, origins: tuple[Origin, ...]) -> Stage:
    """The two have as many elements, when it runs."""
    axes = ir.new_axes([source.size])
    element = ir.node("load", source.dtype, indices=(axes[0].dim,), data=source)
    return Stage(to, axes, element, origins, flat=True)
