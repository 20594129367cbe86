"""Emit the code that evaluates an expression, for one point of its axes or for a vector of them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import tirx

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.schedules.code import (
    Cell,
    Code,
    Condition,
    Memory,
    Value,
    all_of,
    intrinsic,
    lanes_of,
    number,
    same,
    widen,
)
from tvmpack.compiler.schedules.cpu import arithmetic, halves
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.dims import Atom, Axis, Dim

# The runtime's `tp_fault` has the same values.
INDEX_FAULT, DIVISION_FAULT = 1, 2
MAX_UNROLLED_STEPS = 32
# A float32 sum runs for this many steps before it is added to a float64 total.
SUM_BLOCK = 256


@dataclass(frozen=True)
class Scope:
    code: Code
    machine: Machine
    tensors: Sequence[Memory]
    status: Memory
    axes: Mapping[Atom, Dim] = field(default_factory=dict)
    # The lanes are consecutive values of this axis, from the one in `axes`.
    vector: Axis | None = None
    lanes: int = 1
    ready: dict[Expr, Any] = field(default_factory=dict)

    def bind(self, axes: Sequence[Axis], values: Sequence[Dim]) -> Scope:
        """A scope inside this one. What it computes is not seen from outside."""
        ready = {e: value for e, value in self.ready.items() if e.leaves.isdisjoint(axes)}
        return replace(
            self, axes={**self.axes, **dict(zip(axes, values, strict=True))}, ready=ready
        )

    def bind_flat(self, axes: Sequence[Axis], position: Dim) -> Scope:
        """Bind `axes` to their point with that running number."""
        if len(axes) == 1:
            return self.bind(axes, [position])
        rest, values = self.code.name(position), []
        for axis in axes[:0:-1]:
            outer = self.code.name(rest // axis.extent)
            inner = self.code.let(self.code.index(rest - outer * axis.extent))
            values.append(self.code.local(inner, axis.interval))
            rest = outer
        return self.bind(axes, [rest, *values[::-1]] if axes else [])

    def bind_vector(self, axis: Axis, start: Dim, lanes: int) -> Scope:
        return replace(self.bind([axis], [start]), vector=axis if lanes > 1 else None, lanes=lanes)

    def _lane(self, position: Dim) -> Scope:
        assert self.vector is not None
        return self.bind_vector(self.vector, self.axes[self.vector] + position, 1)

    def hoist(self, root: Expr) -> None:
        """Evaluate now every part of `root` that the bound axes decide."""
        seen: set[Expr] = set()

        def visit(expr: Expr) -> None:
            if expr not in seen and expr not in self.ready:
                seen.add(expr)
                if ir.free_axes(expr).issubset(self.axes):
                    self.value(expr)
                elif expr.op != "guard":
                    for child in expr.children:
                        visit(child)

        visit(root)

    def dim(self, d: Dim) -> Dim:
        """`d` at the first lane."""
        return dims.map_atoms(d, self._atom)

    def _atom(self, atom: Atom) -> Dim:
        if isinstance(atom, Axis):
            return self.axes[atom]
        if not isinstance(atom, ir.Lookup):
            return atom.rebuild([self.dim(operand) for operand in atom.operands])
        position, zero = self.value(atom.expr), self.code.index(0)
        valid = tirx.And(tirx.LE(zero, position), tirx.LT(position, self.code.index(atom.extent)))
        self._fault(tirx.Not(valid), INDEX_FAULT)
        return self.code.local(self.code.let(tirx.Select(valid, position, zero)), atom.interval)

    def _fault(self, happened: Value, kind: int) -> None:
        for _ in self.code.when(arithmetic.fold_lanes(self.code, "or", self.code.let(happened))):
            self.code.store(self.status, 0, number(kind, "int32"))

    def full(self, expr: Expr) -> Value:
        """The value in every lane."""
        return widen(self.value(expr), self.lanes)

    def value(self, expr: Expr) -> Any:
        """A scalar where `expr` is the same in all lanes. For a table, its `Memory`."""
        if expr not in self.ready:
            value = self._compute(expr)
            self.ready[expr] = value if expr.op == "table" else self.code.let(value)
        return self.ready[expr]

    def memory(self, read: Expr) -> Memory:
        found: Memory = self.value(read.args[0]) if read.args else self.tensors[read.data.position]
        return found

    def _compute(self, expr: Expr) -> Any:
        lanes = self.lanes if self.vector in expr.leaves else 1
        match expr.op:
            case "const":
                return number(expr.data, expr.dtype)
            case "load" | "at":
                if lanes == 1 or self._stride(expr.offset) == 1:
                    return self.code.load(self.memory(expr), self.dim(expr.offset), lanes)
                return self._lane_by_lane(expr)
            case "index":
                return (
                    self.code.index(self.dim(expr.indices[0])) if lanes == 1 else self._ramp(expr)
                )
            case "inside":
                return _as_value(self._inside(expr)) if lanes == 1 else self._lane_by_lane(expr)
            case "guard":
                return self._guard(expr, lanes)
            case "reduce":
                return self._reduce(expr, lanes)
            case "table":
                return self.tabulate(expr, self.code.scratch(expr.dtype, expr.axes[0].extent))
            case "pair":
                # Where its halves are neighbours in memory, LLVM gathers whole words.
                high = expr.args[1]
                if lanes > 1 and high.op == "load" and self._stride(high.offset) != 1:
                    return self._lane_by_lane(expr)
                return halves.pair(*(widen(self.value(arg), lanes) for arg in expr.args))
            case "cast" if ir.is_optional_rounding(expr):
                return halves.rounded(self.code, self.machine, self.value(expr.args[0]), expr.dtype)
            case "cast":
                value, source = self.value(expr.args[0]), expr.args[0].dtype
                return halves.cast(self.code, self.machine, value, source, expr.dtype)
        args = [widen(self.value(arg), lanes) for arg in expr.args]
        return arithmetic.apply(self.code, expr.op, args, lambda z: self._fault(z, DIVISION_FAULT))

    def _stride(self, d: Dim) -> Dim | None:
        assert self.vector is not None
        return dims.stride(d, self.vector)

    def _lane_by_lane(self, expr: Expr) -> Value:
        return arithmetic.join([self._lane(i).value(expr) for i in range(self.lanes)])

    def _ramp(self, expr: Expr) -> Value:
        step = self._stride(expr.indices[0])
        if step is None:
            return self._lane_by_lane(expr)
        first, step = (self.code.index(self.dim(d)) for d in (expr.indices[0], step))
        return tirx.Ramp(first, step, self.lanes)

    def _inside(self, test: Expr) -> Condition:
        position, extent = map(self.dim, test.indices)
        return all_of([self.code.less(-1, position), self.code.less(position, extent)])

    def holds_throughout(self, tests: Collection[Expr], axes: Sequence[Axis]) -> Condition:
        """Whether `inside` tests, linear in `axes`, are true for all values of those."""
        conditions = []
        for test in tests:
            position, extent = test.indices
            for rising in (True, False):
                ends: dict[Atom, Dim] = {
                    axis: axis.extent - 1 if dims.at_most(0, step) == rising else 0
                    for axis in axes
                    if (step := dims.stride(position, axis)) is not None
                }
                end = self.dim(dims.substitute(position, ends))
                conditions.append(
                    self.code.less(end, extent) if rising else self.code.less(-1, end)
                )
        return all_of(conditions)

    def _guard(self, expr: Expr, lanes: int) -> Value:
        condition, if_true, if_false = expr.args
        result = Cell(self.code, expr.dtype, lanes)
        for uniform in self.code.branches(self._is_uniform(condition)):
            if uniform:
                first = self._lane(0) if self.vector in condition.leaves else self.bind([], [])
                for taken in self.code.branches(first.value(condition)):
                    result.set(self.bind([], []).value(if_true if taken else if_false))
            else:
                spill = self.code.scratch(expr.dtype, lanes)
                for i in self.code.loop(0, lanes):
                    self.code.store(spill, i, self._lane(i).value(expr))
                result.set(self.code.load(spill, 0, lanes))
        return result.get()

    def _is_uniform(self, condition: Expr) -> Condition:
        """Whether all lanes agree on `condition`; False where that cannot be told cheaply."""
        if self.vector not in condition.leaves:
            return True
        if condition.op == "and":
            return all_of([self._is_uniform(arg) for arg in condition.args])
        if condition.op != "inside" or not isinstance(self._stride(condition.indices[0]), int):
            return False
        first, last = (self._lane(i).dim(condition.indices[0]) for i in (0, self.lanes - 1))
        return all_of(
            [
                same(*(_as_value(self.code.less(end, edge)) for end in (first, last)))
                for edge in (0, condition.indices[1])
            ]
        )

    def vectors(
        self, axis: Axis, start: Dim, stop: Dim, dtype: str, unroll: int
    ) -> Iterator[Scope]:
        """Loop over part of `axis`, `unroll` registers at a time where they fit."""
        lanes = self.machine.lanes(dtype)
        for first, width in self.code.strips(start, stop, [lanes * unroll, lanes]):
            yield self.bind_vector(axis, first, width)

    def tabulate(self, table: Expr, memory: Memory) -> Memory:
        (axis,), (body,) = table.axes, table.args
        self.hoist(body)
        for inner in self.vectors(axis, 0, axis.extent, table.dtype, 2):
            self.code.store(memory, inner.axes[axis], inner.full(body))
        return memory

    def _reduce(self, reduction: Expr, lanes: int) -> Value:
        self.hoist(reduction.args[0])
        *outer, inner = reduction.axes
        block = SUM_BLOCK * (1 if lanes > 1 else 4 * self.machine.lanes(reduction.dtype))
        short = dims.at_most(ir.extent_of(reduction.axes), 2 * block)
        if short or (reduction.data, reduction.dtype) != ("add", "float32"):
            return self._accumulate(reduction, lanes, outer, 0, inner.extent)
        total = self.code.cell(number(0, "float64", lanes))
        extents = [*(axis.extent for axis in outer), dims.ceildiv(inner.extent, block)]
        for *point, step in self.code.grid(extents):
            stop = self.code.name(dims.minimum((step + 1) * block, inner.extent))
            part = self.bind(outer, point)._accumulate(reduction, lanes, [], step * block, stop)
            total.set(tirx.Add(total.get(), arithmetic.cast(part, "float64")))
        return arithmetic.cast(total.get(), "float32")

    def accumulate(self, reduction: Expr, total: Cell) -> None:
        """One step of a reduction whose axes are bound."""
        (term,), lanes = reduction.args, lanes_of(total.get())
        if (reduction.data, term.op, term.dtype) == ("add", "mul", "float32"):
            factors = [widen(self.value(factor), lanes) for factor in term.args]
            total.set(intrinsic("fmuladd", *factors, total.get()))
        else:
            value = widen(self.value(term), lanes)
            total.set(arithmetic.combine(self.code, reduction.data, total.get(), value))

    def _accumulate(
        self, reduction: Expr, lanes: int, outer: Sequence[Axis], start: Dim, stop: Dim
    ) -> Value:
        """Reduce over `outer` and a range of the last axis: along it, unless `lanes` is several."""
        code, op, dtype, inner = self.code, reduction.data, reduction.dtype, reduction.axes[-1]
        identity = ir.identity_of(op, dtype).data
        extents = [axis.extent for axis in outer]
        if lanes > 1 or dims.at_most(inner.extent, 3):
            unrolled = dims.at_most(dims.product(extents) * (stop - start), MAX_UNROLLED_STEPS)
            result = code.cell(number(identity, dtype, lanes))
            for *point, step in code.grid([*extents, stop - start], unrolled=unrolled):
                self.bind([*outer, inner], [*point, start + step]).accumulate(reduction, result)
            return result.get()
        # Several registers accumulate at once, to hide the latency of each step.
        width = self.machine.lanes(dtype)
        widths = {4 * width, width, 1}
        if isinstance(count := stop - start, int):
            widths = {w for w in (4 * width, width) if count >= w} | {count % width or width}
        cells = {w: code.cell(number(identity, dtype, w)) for w in sorted(widths)}
        for point in code.grid(extents):
            for scope in self.bind(outer, point).vectors(inner, start, stop, dtype, 4):
                scope.accumulate(reduction, cells[scope.lanes])
        total = number(identity, dtype)
        for cell in cells.values():
            total = arithmetic.combine(code, op, total, arithmetic.fold_lanes(code, op, cell.get()))
        return total


def _as_value(condition: Condition) -> Value:
    return number(condition, "bool") if isinstance(condition, bool) else condition
