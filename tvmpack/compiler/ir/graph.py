"""One entry as a list of steps, and the means by which front ends add to it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tvmpack import bounds, dims
from tvmpack.compiler.ir import evaluate
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.model_map import ModelMap
from tvmpack.compiler.ir.room import FoldingRoom, excess
from tvmpack.compiler.ir.steps import (
    Control,
    Define,
    Operator,
    Origin,
    Read,
    Stage,
    Step,
)
from tvmpack.dims import MAX_DIM, Dim, Measured
from tvmpack.program import Requirement

_NO_ORIGIN = Origin("", "")


class InvalidModel(Exception):
    """An operator's inputs or attributes contradict each other."""


class Unsupported(Exception):
    """A valid use of an operator that tvmpack cannot compile."""


def check_size(shape: Sequence[Dim]) -> None:
    if problem := excess(shape):
        raise Unsupported(problem)


@dataclass
class Graph:
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    origin: Origin = _NO_ORIGIN  # of the steps that are being added
    operators: list[Operator] = field(default_factory=list)  # only for a target with offloads
    model: ModelMap = field(default_factory=ModelMap)
    on_gpu: bool = False
    # For a body: the sizes that it gives to what follows.
    exits: dict[Measured, Dim] = field(default_factory=dict)
    limits: dict[str, int] = field(default_factory=dict)  # the recipe's, for measured sizes
    variables: list[str] = field(default_factory=list)  # the names of those
    # What has been worked out, and holds for the steps that are being added.
    remembered: dict[Hashable, Any] = field(default_factory=dict)
    room: FoldingRoom | None = None  # while a model's file is read
    _around: list[list[Step]] = field(default_factory=list)

    @property
    def stages(self) -> list[Stage]:
        return [step for step in self.steps if isinstance(step, Stage)]

    @property
    def bodies(self) -> list[Graph]:
        """Those of its branches and loops, at any depth."""
        own = [body for step in self.steps if isinstance(step, Control) for body in step.bodies]
        return [graph for body in own for graph in (body, *body.bodies)]

    @property
    def uses(self) -> set[Measured]:
        return self._kept_sizes().union(*(step.uses for step in self.steps))

    def unbounded(self) -> dict[str, Origin]:
        """The sizes that the recipe must bound, each with the first node that needs room for it."""
        found: dict[str, Origin] = {}
        for step in (step for graph in (self, *self.bodies) for step in graph.steps):
            for size in (size for x in step.writes for size in x.shape if step.origins):
                for name in bounds.missing_limits(size):
                    found.setdefault(name, step.origins[0])
        return found

    def _kept_sizes(self) -> set[Measured]:
        limits = (limit for rule in self.requirements for limit in (rule.low, rule.high))
        return bounds.measured([*limits, *self.exits.values()])

    @contextmanager
    def nested(self) -> Iterator[Graph]:
        """What is added within goes to a new body, whose steps may read all that came before."""
        body = Graph(origin=self.origin, remembered=dict(self.remembered))
        parts = ("steps", "outputs", "requirements", "operators", "remembered")

        def trade() -> None:
            for part in parts:
                vars(self)[part], vars(body)[part] = vars(body)[part], vars(self)[part]

        self._around.append(self.steps)
        trade()
        try:
            yield body
        finally:
            trade()
            self._around.pop()

    def capture(self, given: Collection[Buffer] = ()) -> list[Buffer]:
        """Make a body's inputs of what it reads from outside, and return them."""
        own = {*given, *(buffer for step in self.steps for buffer in step.writes)}
        own.update(buffer for operator in self.operators for buffer in operator.outputs)
        self.remove_dead_steps()
        # An offload gets all of an operator's inputs, even those that our own steps do not read.
        offered = (x for operator in self.operators for x in operator.inputs if x)
        reads = dict.fromkeys([*self.readers(), *offered])
        self.inputs = [x for x in reads if x not in own and x.data is None]
        return list(self.inputs)

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back all that is added from now on."""
        lists: list[list[Any]] = [self.steps, self.requirements, self.operators, self.variables]
        lengths, remembered = list(map(len, lists)), dict(self.remembered)

        def undo() -> None:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            self.remembered = dict(remembered)

        return undo

    def producer(self, buffer: Buffer) -> Stage | None:
        steps = (step for own in (self.steps, *self._around[::-1]) for step in reversed(own))
        return next((s for s in steps if isinstance(s, Stage) and s.out is buffer), None)

    def variable(self, what: str, most: Dim | None, signed: bool = False) -> Measured:
        """A new size, named as the recipe's `dims` can bound it."""
        node = re.sub(r"[^A-Za-z0-9]+", "_", self.origin.name).strip("_")
        names = (f"{node}.{what}{number if number > 1 else ''}" for number in itertools.count(1))
        name = next(name for name in names if name not in self.variables)
        self.variables.append(name)
        most = bounds.NoLimit(name).dim if most is None else most
        if name in self.limits:
            most = dims.minimum(bounds.limited(most), self.limits[name])
        # Never a single value, which would fold away the size and with it the check. A larger
        # value is read as MAX_DIM, which only those who ask for a sign can allow for.
        high = max(min(dims.interval(most)[1], MAX_DIM - (not signed)), 1)
        return Measured(name, -high if signed else 0, high, most)

    def measure(
        self, buffer: Buffer, what: str, most: Dim | None, signed: bool = False, position: int = 0
    ) -> Dim:
        """An element of an int64 tensor as a size. The call fails if it is outside its range."""
        if buffer.data is not None:
            return int(buffer.data.flat[position])
        if buffer.known is not None:
            return buffer.known[position]
        size = self.variable(what, most, signed)
        self.steps.append(Read(size, [buffer], [], (self.origin,), False, position=position))
        return size.dim

    def within(self, value: Dim, what: str, most: Dim | None = None) -> Dim:
        """`value`, which must be from 0 to `most`, in a form that says so if it is measured."""
        proved = dims.at_most(0, value) and (most is None or dims.at_most(value, most))
        if proved or not bounds.measured([value]):
            return value
        most = bounds.bound(value) if most is None else most
        if (value, most) not in self.remembered:
            # Any limit that the recipe gives to `value` helps too.
            unlimited = most == bounds.bound(value) or bounds.missing_limits(value)
            size = self.variable(
                what, most if unlimited else dims.minimum(bounds.bound(value), most)
            )
            self.steps.append(Define(size, [], [], (self.origin,), False, value=value))
            self.remembered[value, most] = size.dim
        found: Dim = self.remembered[value, most]
        return found

    def compute(self, shape: Sequence[Dim], body: Callable[[list[Dim]], Expr]) -> Buffer:
        """Define a tensor by its elements. What is known at build time is computed at once."""
        check_size(shape)
        for extent in shape:
            self.require(0, extent, f"its size {dims.render(extent)} must not be negative")
        axes = ir.new_axes(shape)
        expr = body([axis.dim for axis in axes])
        out = Buffer(self.origin.name, expr.dtype, tuple(shape))
        try:
            if not self.room or self.room.allows(out, expr):
                out.data = evaluate.constant(expr, axes)
        except IndexError as error:
            raise InvalidModel(str(error)) from None
        if self.room:
            self.room.spend(out)
        if out.data is None:
            known, divisors = evaluate.symbolic(expr, axes)
            if known is not None:
                for divisor in divisors:
                    self.require(1, divisor, f"it divides by {dims.render(divisor)}, which is 0")
                if expr.dtype == "int32":
                    known = [self._in_int32(value) for value in known]
                return self.from_dims(known, shape, expr.dtype)
            self.steps.append(Stage(out, axes, expr, (self.origin,)))
        return out

    def rounded(self, result: Buffer, dtype: str) -> Buffer:
        """An operator's float32 result in 16 bits, rounded by the stage that computes it."""
        stages = (step for step in reversed(self.steps) if isinstance(step, Stage))
        stage = next((s for s in stages if s.out is result), None)
        if stage is None:
            return self.compute(result.shape, lambda i: ir.rounded(result[i], dtype))
        if stage.expr.op != "load":
            return self.compute(result.shape, lambda i: ir.rounded(stage.at(i), dtype))
        source = self.rounded(stage.expr.data, dtype)
        moved = replace(stage, expr=source[stage.expr.indices])
        return self.compute(result.shape, moved.at)

    def _in_int32(self, value: Dim) -> Dim:
        """A number wraps around. An expression of sizes cannot, so it has to fit."""
        if isinstance(value, int):
            return int(ir.const(value, "int32").data)
        problem = f"{dims.render(value)} must fit in int32"
        self.require(-dims.MAX_DIM - 1, value, problem)
        self.require(value, dims.MAX_DIM, problem)
        return value

    def from_dims(self, values: Sequence[Dim], shape: Sequence[Dim], dtype: str) -> Buffer:
        """A small integer tensor whose elements are sizes."""
        axes = ir.new_axes(shape)
        position = ir.index(ir.flatten([axis.dim for axis in axes], shape))
        expr = ir.const(0, dtype)
        for i, value in enumerate(values):
            expr = ir.select(ir.apply("eq", position, i), ir.index(value, dtype), expr)
        out = Buffer(self.origin.name, dtype, tuple(shape), evaluate.constant(expr, axes))
        if out.data is None:
            out.known = tuple(values)
            self.steps.append(Stage(out, axes, expr, (self.origin,)))
        return out

    def add_output(self, name: str, source: Buffer) -> None:
        """Every output is a copy; the passes remove those that are not needed."""
        axes = ir.new_axes(source.shape)
        out = Buffer(name, source.dtype, source.shape)
        self.steps.append(Stage(out, axes, source[[axis.dim for axis in axes]], ()))
        self.outputs.append(out)
        if source in self.model.tensors:
            self.model.name(out, self.model.tensors[source].name)

    def require(self, low: Dim, high: Dim, message: str) -> None:
        """`low <= high` must hold: checked now if it can be, else at every call."""
        if dims.at_most(high + 1, low):
            raise InvalidModel(message)
        known = any(r.high - r.low == high - low for r in self.requirements)
        if not known and not dims.at_most(low, high):
            self.requirements.append(Requirement(low, high, f"{self.origin.name}: {message}"))

    def unify(self, a: Dim, b: Dim, what: str) -> Dim:
        """Two sizes that must be equal; returns the simpler one."""
        message = f"{what} must be equal, but are {dims.render(a)} and {dims.render(b)}"
        self.require(a, b, message)
        self.require(b, a, message)
        return min(a, b, key=lambda d: len(repr(d)))

    def remove_dead_steps(self) -> None:
        needed = set(self.outputs)
        measures = any(step.defines for step in self.steps)
        sizes = self._kept_sizes() if measures else set()
        kept: list[Step] = []
        for step in reversed(self.steps):
            if needed.intersection(step.writes) or sizes.intersection(step.defines):
                needed.update(step.reads)
                sizes.update(step.uses if measures else ())
                kept.append(step)
        self.steps = kept[::-1]

    def readers(self) -> dict[Buffer, list[Step]]:
        found: dict[Buffer, list[Step]] = {}
        for step in self.steps:
            for buffer in step.reads:
                found.setdefault(buffer, []).append(step)
        return found
