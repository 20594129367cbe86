"""Give some of a flat graph's loads a tensor of another float type."""

from __future__ import annotations

from collections.abc import Callable

from tvmpack.arrays import converted
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Origin, Stage
from tvmpack.dims import Axis, Dim
from tvmpack.dtypes import is_half


class Retyper:
    """`convert` gives an element in `dtype`. `label` names the stages that only convert."""

    def __init__(
        self, graph: Graph, dtype: str, convert: Callable[[Expr], Expr], label: str
    ) -> None:
        self._graph, self._dtype, self._convert, self._label = graph, dtype, convert, label
        self._copies: dict[Buffer, Buffer] = {}

    def _like(self, old: Buffer) -> Buffer:
        return Buffer(old.name, self._dtype, old.shape, order=old.order)

    def store(self, producer: Stage) -> Buffer:
        """Have it write the other type. Each of its readers must then be redirected."""
        old, new = producer.out, self._like(producer.out)
        producer.out, producer.expr = new, self._convert(producer.expr)
        self._graph.model.stored_in[old] = new
        return new

    def copy(self, old: Buffer, user: Stage) -> Buffer:
        """One for all its users, which must come in order."""
        if old not in self._copies:
            new = self._copies[old] = self._like(old)
            if old.data is not None:
                new.data = converted(old.data, self._dtype)
            else:
                (axis,) = ir.new_axes([old.size])
                self.add_before(user, new, (axis,), load(old, axis.dim))
        return self._copies[old]

    def add_before(self, user: Stage, out: Buffer, axes: tuple[Axis, ...], element: Expr) -> None:
        origins = tuple(Origin(self._label, origin.name) for origin in user.origins[:1])
        stage = Stage(out, axes, self._convert(element), origins, flat=True)
        self._graph.steps.insert(self._graph.steps.index(user), stage)


def load(buffer: Buffer, offset: Dim) -> Expr:
    return ir.node("load", buffer.dtype, indices=(offset,), data=buffer)


def redirected(root: Expr, old: Buffer, new: Buffer) -> Expr:
    """With `new` read in the place of `old`, except where 16-bit elements are only moved."""

    def edit(_: Expr, expr: Expr) -> Expr:
        read = expr.args[0] if expr.op == "cast" and is_half(old.dtype) else expr
        if is_load(read, old) and (read is not expr or not is_half(old.dtype)):
            return ir.cast(ir.widened(load(new, read.offset)), expr.dtype)
        return expr

    return ir.Rewriter(edit=edit)(root)


def is_load(expr: Expr, buffer: Buffer) -> bool:
    return expr.op == "load" and expr.data is buffer
