"""The steps of a graph, each of which defines tensors from earlier ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tvmpack import bounds
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.nest import Nest, normalise
from tvmpack.dims import Atom, Axis, Dim, Measured

if TYPE_CHECKING:
    from tvmpack.compiler.ir.graph import Graph


@dataclass(frozen=True, eq=False)
class Origin:
    """The operator, in the user's model, that a step comes from."""

    op: str
    name: str


@dataclass(eq=False)
class Stage:
    """`out[axes] = expr`."""

    out: Buffer
    axes: tuple[Axis, ...]
    expr: Expr
    origins: tuple[Origin, ...]
    pinned: bool = False  # it exists to change a layout, so inlining would undo it
    flat: bool = False  # its axes are loops over the output's memory, no longer its shape

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.data for load in ir.find(self.expr, "load")))

    @property
    def writes(self) -> list[Buffer]:
        return [self.out]

    @property
    def defines(self) -> list[Measured]:
        return []

    @property
    def uses(self) -> set[Measured]:
        own = {leaf for leaf in self.expr.leaves if isinstance(leaf, Measured)}
        return own | bounds.measured(size for x in (*self.reads, self.out) for size in x.shape)

    @property
    def loops(self) -> tuple[Axis, ...]:
        """The axes that are longer than 1, in the order of the output's memory."""
        ordered = self.axes if self.flat else self.out.in_memory_order(self.axes)
        return tuple(axis for axis in ordered if axis.extent != 1)

    @property
    def nest(self) -> Nest:
        if self.flat:
            return Nest(self.expr, self.loops)
        if (loops := self.loops) not in self.expr.nests:
            self.expr.nests[loops] = normalise(self.expr, loops)
        found: Nest = self.expr.nests[loops]
        return found

    def become(self, nest: Nest) -> None:
        """Take the flat form, which can no longer be inlined."""
        self.expr, self.axes, self.flat = nest.expr, nest.loops, True

    def at(self, indices: Sequence[Dim]) -> Expr:
        values: dict[Atom, Dim] = dict(zip(self.axes, indices, strict=True))
        return ir.substitute(self.expr, values)


@dataclass(eq=False)
class Foreign:
    """A call of TIR that is compiled as its author wrote it. Its tensors are row-major."""

    function: Any
    reads: list[Buffer]
    writes: list[Buffer]
    origins: tuple[Origin, ...]
    checks_shapes: bool = True  # otherwise it takes plain pointers
    not_for_gpu: str = field(default="", kw_only=True)  # why it cannot be scheduled for one

    @property
    def defines(self) -> list[Measured]:
        """The sizes that later steps may use."""
        return []

    @property
    def uses(self) -> set[Measured]:
        return bounds.measured(size for x in (*self.reads, *self.writes) for size in x.shape)


@dataclass(eq=False)
class Control(Foreign):
    """A step that the host takes. Passes leave it alone, and run on each of its bodies apart.

    The bodies' inputs are the last of its reads, in order.
    """

    bodies: list[Graph] = field(default_factory=list)

    @property
    def values(self) -> list[Dim]:
        """What the host computes for it."""
        return []

    @property
    def uses(self) -> set[Measured]:
        own = bounds.measured([*self.values, *(size.most for size in self.defines)])
        return own.union(super().uses, *(body.uses for body in self.bodies))


@dataclass(eq=False)
class Read(Control):
    """The element of its tensor at `position` becomes the size that is its function."""

    position: int = 0

    @property
    def defines(self) -> list[Measured]:
        return [self.function]


@dataclass(eq=False)
class Define(Control):
    """`value` becomes the size that is its function, which has a narrower range."""

    value: Dim = 0

    @property
    def defines(self) -> list[Measured]:
        return [self.function]

    @property
    def values(self) -> list[Dim]:
        return [self.value]


@dataclass(eq=False)
class Choice(Control):
    """Runs its first body where `condition` is 1, else its second. Their outputs are its writes."""

    condition: Dim = 0

    @property
    def defines(self) -> list[Measured]:
        return list(self.bodies[0].exits)

    @property
    def values(self) -> list[Dim]:
        return [self.condition]


@dataclass(eq=False)
class Loop(Control):
    """Its first reads and writes are the first and last values of `states`.

    The body's outputs are the next states, and then this turn's parts of the other writes.
    """

    counter: Measured = field(default_factory=lambda: Measured("", 0, 0, 0))
    count: Dim = 0
    condition: Dim = 1
    states: list[Buffer] = field(default_factory=list)
    entries: dict[Measured, Dim] = field(default_factory=dict)  # the first values of body's exits
    turns: Dim = 0  # how many it took
    backwards: frozenset[int] = frozenset()  # the collected writes that are filled from their ends

    @property
    def defines(self) -> list[Measured]:
        return [self.counter, *self.entries]

    @property
    def values(self) -> list[Dim]:
        return [self.count, self.condition, *self.entries.values()]


Step = Stage | Foreign


@dataclass(eq=False)
class Operator:
    """One of the model's operators, as offloads see it. Passes do not keep these up to date."""

    name: str
    kind: str
    inputs: list[Buffer | None]  # None for an optional one that is left out
    outputs: list[Buffer]
    steps: list[Step]  # that compute it
    attrs: dict[str, Any] = field(default_factory=dict)
    unusual: frozenset[str] = frozenset()  # the attributes that do not have their defaults
    # The bias of a Conv or a Gemm is an "add" of its own. This stage computes that alone.
    bias_stage: Stage | None = None
