"""A stage as a nest of loops over flat memory, in the simplest form that gives its elements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tvmpack import dims
from tvmpack.compiler.ir import contraction
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Expr
from tvmpack.dims import Atom, Axis, Dim, Quotient

# Fewer would leave threads without work.
MIN_PIXELS = 32


@dataclass(frozen=True)
class Nest:
    """Stores `expr` densely, for every point of `loops` in order."""

    expr: Expr
    loops: tuple[Axis, ...]

    @cached_property
    def contraction(self) -> contraction.Contraction | None:
        return contraction.recognise(self.expr, self.loops)

    @cached_property
    def vector_axis(self) -> Axis | None:
        """The innermost loop, unless its reductions read memory better along their own axes."""
        if not self.loops:
            return None
        inner = self.loops[-1]
        outermost = ir.walk(self.expr, stop=ir.LOOPS)
        reductions = [e for e in outermost if e.op == "reduce" and inner in e.leaves]
        across = sum(len(scattered(r, inner)) for r in reductions)
        along = sum(len(scattered(r, r.axes[-1])) for r in reductions)
        nested = any(len(ir.loop_nodes(r)) > 1 and ir.find(r, "table") for r in reductions)
        return None if (along < across or nested) and not self.contraction else inner

    @property
    def slides_window(self) -> bool:
        """Whether each of many pixels reduces vectors of channels, as pooling does."""
        inner, loops = self.vector_axis, ir.loop_nodes(self.expr)
        if not loops or inner is None or len(self.loops) < 2 or self.contraction:
            return False
        flat = all(
            e.op == "reduce" and inner in e.leaves and ir.loop_nodes(e) == [e] for e in loops
        )
        return flat and dims.estimate(ir.extent_of(self.loops[:-1])) >= MIN_PIXELS

    def prefix(self, expr: Expr) -> tuple[Axis, ...]:
        """The loops that must be entered before `expr` can be evaluated."""
        last = max((i for i, axis in enumerate(self.loops) if axis in expr.leaves), default=-1)
        return self.loops[: last + 1]

    def reads(self) -> Iterator[tuple[Expr, Dim, Axis | None]]:
        """Each load, with how often it runs and the axis that it is vectorised along."""

        def visit(
            root: Expr, runs: Dim, axis: Axis | None
        ) -> Iterator[tuple[Expr, Dim, Axis | None]]:
            for part in ir.walk(root, stop=ir.LOOPS):
                hoisted = ir.free_axes(part).issubset(self.loops)
                times = ir.extent_of(self.prefix(part)) if hoisted else runs
                if part.op == "load":
                    yield part, times, axis
                elif part.op in ir.LOOPS and part not in seen:
                    seen.add(part)
                    own = axis if axis in part.leaves else part.axes[-1]
                    yield from visit(part.args[0], times * ir.extent_of(part.axes), own)

        seen: set[Expr] = set()
        return visit(self.expr, ir.extent_of(self.loops), self.vector_axis)

    @cached_property
    def gathered(self) -> int:
        """About how many elements are read one by one, for want of being contiguous."""
        product = self.contraction
        operands = ir.find(product.reduction, "load") if product else []
        return sum(
            dims.estimate(runs)
            for load, runs, axis in self.reads()
            if axis and load not in operands and load.data.data is None and scattered(load, axis)
        )


def scattered(expr: Expr, axis: Axis) -> list[Expr]:
    """The loads of activations that are neither contiguous nor constant along `axis`."""
    loads = [load for load in ir.find(expr, "load") if load.data.data is None]
    return [load for load in loads if dims.stride(load.offset, axis) not in (0, 1)]


def normalise(expr: Expr, loops: Sequence[Axis]) -> Nest:
    """Split the axes that indices divide, and merge those that are contiguous everywhere."""
    flat = ir.Rewriter(edit=_flattened)(expr)
    nest = Nest(flat, tuple(loops))
    while (split := _split_once(nest)) is not None:
        nest = split
    nest = Nest(ir.Rewriter(edit=_depth_in_memory_order)(nest.expr), nest.loops)
    position = len(nest.loops) - 1
    while position > 0:
        nest = _merged(nest, *nest.loops[position - 1 : position + 1]) or nest
        position -= 1
    for reduction in ir.find(nest.expr, "reduce"):
        # A window's axes stay apart, so that its geometry can still be recognised.
        axes = () if contraction.factors(reduction) else reduction.axes
        inner = axes[-1] if axes else None
        for outer in axes[-2::-1]:
            assert inner is not None
            (joined,) = ir.new_axes([outer.extent * inner.extent])
            merged = _merged(nest, outer, inner, joined)
            nest, inner = (merged, joined) if merged else (nest, outer)
    return nest


def _flattened(_: Expr, expr: Expr) -> Expr:
    if expr.op != "load":
        return expr
    return ir.node("load", expr.dtype, indices=(expr.offset,), data=expr.data)


def _depth_in_memory_order(_: Expr, expr: Expr) -> Expr:
    loads = [load for load in ir.find(expr, "load") if load.data.data is None] if expr.axes else []
    if expr.op != "reduce" or not loads:
        return expr
    steps = [dims.stride(loads[0].offset, axis) for axis in expr.axes]
    sizes = [0 if s is None or _has_axes(s) else abs(dims.estimate(s)) for s in steps]
    ordered = sorted(zip(sizes, expr.axes, strict=True), key=lambda pair: -pair[0])
    return ir.reduce_over(expr.data, [axis for _, axis in ordered], expr.args[0])


def _has_axes(d: Dim) -> bool:
    return any(isinstance(leaf, Axis) for leaf in dims.leaves(d))


def _quotients(expr: Expr) -> Iterator[Atom]:
    for part in ir.walk(expr):
        for index in part.indices:
            yield from (atom for atom in dims.atoms(index) if isinstance(atom, Quotient))


def _with_axes(nest: Nest, values: dict[Atom, Dim], rebind: dict[Axis, list[Axis]]) -> Nest:
    loops = tuple(new for axis in nest.loops for new in rebind.get(axis, [axis]))
    return Nest(ir.Rewriter(values, rebind=rebind)(nest.expr), loops)


def _split_once(nest: Nest) -> Nest | None:
    tabulated = {axis for table in ir.find(nest.expr, "table") for axis in table.axes}
    for quotient in _quotients(nest.expr):
        axis, size = dims.single_atom(quotient.operands[0]), quotient.operands[1]
        if isinstance(axis, Axis) and axis not in tabulated and axis.extent % size == 0:
            outer, inner = ir.new_axes([axis.extent // size, size])
            if outer.extent != 1 and (outer.dim * size + inner.dim) // size == outer.dim:
                return split_axis(nest, axis, size)
    return None


def split_axis(nest: Nest, axis: Axis, size: Dim) -> Nest:
    outer, inner = ir.new_axes([axis.extent // size, size])
    return _with_axes(nest, {axis: outer.dim * size + inner.dim}, {axis: [outer, inner]})


def _merged(nest: Nest, outer: Axis, inner: Axis, joined: Axis | None = None) -> Nest | None:
    if outer.dim == 0 or inner.dim == 0:
        return None
    # Strides tell far sooner than a rewrite whether it fails, and mostly that it succeeds.
    linear = True
    for part in ir.walk(nest.expr):
        for index in part.indices:
            far, near = dims.stride(index, outer), dims.stride(index, inner)
            if far is None or near is None:
                linear = False
            elif far != near * inner.extent:
                if part.op == "load":
                    return None
                linear = False
    joined = joined or ir.new_axes([outer.extent * inner.extent])[0]
    rebind: dict[Axis, list[Axis]] = {outer: [], inner: [joined]}
    if linear:
        return _with_axes(nest, {outer: 0, inner: joined.dim}, rebind)
    values: dict[Atom, Dim] = {outer: joined.dim // inner.extent, inner: joined.dim % inner.extent}
    merged = _with_axes(nest, values, rebind)
    return None if any(joined in atom.leaves for atom in _quotients(merged.expr)) else merged
