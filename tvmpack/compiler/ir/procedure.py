"""A GPU kernel that is statements in their order: what becomes of TIR that no stage can say."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.steps import Foreign
from tvmpack.dims import Axis, Symbol


@dataclass(eq=False, repr=False)
class Slot(Buffer):
    """One of the kernel's tensors, or, after those, an array of each thread's own."""

    position: int = 0

    def __repr__(self) -> str:
        return f"t{self.position}"


class Store(NamedTuple):
    place: Expr  # as a load
    value: Expr


class Loop(NamedTuple):
    axis: Axis
    steps: Expr
    body: list[Statement]


class Branch(NamedTuple):
    condition: Expr
    if_true: list[Statement]
    if_false: list[Statement]


class Repeat(NamedTuple):
    condition: Expr
    body: list[Statement]


Statement = Store | Loop | Branch | Repeat


@dataclass(eq=False)
class Procedure:
    params: tuple[Slot, ...]
    outputs: int  # they are the last parameters
    symbols: tuple[Symbol, ...]
    private: tuple[Slot, ...]
    body: list[Statement]
    # For each axis of the grid, the loops of which a thread does only its own step.
    threads: list[tuple[Axis, ...]]
    definition: str


@dataclass(eq=False)
class ProcedureCall(Foreign):
    sizes: tuple[Symbol, ...] = ()
