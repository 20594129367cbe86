"""Fuse and shorten the arithmetic between a product of integers and the bytes that it gives."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tvmpack import dims
from tvmpack.compiler.ir import evaluate
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Stage
from tvmpack.compiler.passes.fold import stored
from tvmpack.compiler.passes.fuse import fuse_producers

BYTES = ("uint8", "int8")
_QUANTISED = (*BYTES, "uint16", "int16")
# Adding this rounds a small number to a whole one, which is then in the sum's lowest bits.
_ROUNDER = 1.5 * 2**23
MAX_NEAREST = 2**22
_ROUNDER_BITS = int(np.float32(_ROUNDER).view("int32"))


class Quantiser(NamedTuple):
    """`steps`, rounded, plus the int32 `zero`, and saturated to `dtype`."""

    steps: Expr
    zero: Expr
    dtype: str

    def stored(self) -> Expr:
        """Saturated as integers, which CPUs do as they narrow them. NaN becomes the least."""
        limits = np.iinfo(self.dtype)
        whole = nearest(_at_least(self.steps, -MAX_NEAREST)) + self.zero
        return ir.cast(ir.apply("min", ir.apply("max", whole, limits.min), limits.max), self.dtype)

    def in_floats(self, zero: int) -> Expr:
        """What is stored, less `zero`, for a constant zero point of its own."""
        limits, own = np.iinfo(self.dtype), int(self.zero.data)
        above, high = _at_least(self.steps, limits.min - own), limits.max - own
        clamped = ir.select(ir.apply("lt", above, high), above, high)
        # Not `round`, which older CPUs have no instruction for.
        return clamped + _ROUNDER - (_ROUNDER + zero - own)


def nearest(value: Expr) -> Expr:
    """As an int32, with ties to even. Above MAX_NEAREST it is only sure to be that or more."""
    return ir.node("bits", "int32", (value + _ROUNDER,)) - _ROUNDER_BITS


def _at_least(value: Expr, low: float) -> Expr:
    return ir.select(ir.apply("lt", low, value), value, low)


def quantiser(expr: Expr) -> Quantiser | None:
    if expr.op != "cast" or expr.dtype not in _QUANTISED or expr.args[0].dtype != "float32":
        return None
    limits, inner = np.iinfo(expr.dtype), expr.args[0]
    for op, end in (("min", limits.max), ("max", limits.min)):
        if inner.op != op or inner.args[1] is not ir.const(end, "float32"):
            return None
        inner = inner.args[0]
    if inner.op != "add" or inner.args[0].op != "round":
        return None
    steps, zero = inner.args[0].args[0], inner.args[1]
    if zero.op == "cast" and zero.args[0].dtype == expr.dtype:
        return Quantiser(steps, ir.cast(zero.args[0], "int32"), expr.dtype)
    if zero.op == "const" and limits.min <= zero.data <= limits.max and zero.data.is_integer():
        return Quantiser(steps, ir.cast(zero, "int32"), expr.dtype)
    return None


def centred(expr: Expr) -> tuple[Expr, Expr] | None:
    """The narrow integer and the zero point whose difference `expr` is, in int32."""
    if expr.op != "sub" or expr.dtype != "int32" or expr.args[0].op != "cast":
        return None
    narrow = expr.args[0].args[0]
    return (narrow, expr.args[1]) if narrow.dtype in _QUANTISED else None


def fuse_into_quantisers(graph: Graph) -> None:
    """Before all other fusion, so that where a tensor must be stored, it is as bytes."""
    quantisers = [stage for stage in graph.stages if quantiser(stage.expr) and not stage.pinned]
    for stage in quantisers:
        stage.pinned = True
    if quantisers:
        fuse_producers(graph, across_operators=True)
    for stage in quantisers:
        stage.pinned = False


def shorten_quantisers(graph: Graph) -> None:
    for stage in graph.stages:
        if any(map(quantiser, ir.find(stage.expr, "cast"))):
            _shorten(stage)


def _shorten(stage: Stage) -> None:
    # Elsewhere the model's own divisions stay: averages and rescalings are full of exact ties.
    after_product = any(
        r.dtype == "int32" and r.args[0].op == "mul" for r in ir.find(stage.expr, "reduce")
    )
    channels = _Channels(stage)

    def gather_scales(_: Expr, expr: Expr) -> Expr:
        found = quantiser(expr)
        if found and after_product:
            return ir.replace(expr, {found.steps: channels.simplified(found.steps)})
        return expr

    def store(_: Expr, expr: Expr) -> Expr:
        found = quantiser(expr)
        return found.stored() if found else expr

    for edit in (gather_scales, _without_round_trip, store):
        stage.expr = ir.Rewriter(edit=edit)(stage.expr)


def _without_round_trip(_: Expr, expr: Expr) -> Expr:
    """A value that is quantised and made a float again need never be an integer."""
    found = centred(expr.args[0]) if expr.op == "cast" and expr.dtype == "float32" else None
    inner = quantiser(found[0]) if found else None
    if found is None or inner is None or {found[1].op, inner.zero.op} != {"const"}:
        return expr
    return inner.in_floats(found[1].data)


class _Channels:
    """Gathers the constants of a sum of scaled integers, each of which may vary by channel."""

    def __init__(self, stage: Stage) -> None:
        product = stage.nest.contraction
        axes = [*product.batch, product.column] if product else stage.loops[-1:]
        self._axes = [axis for axis in axes if not dims.leaves(axis.extent)]
        self._name = stage.out.name

    def simplified(self, value: Expr) -> Expr:
        terms: dict[Expr | None, Expr] = {}
        if not self._gather(value, ir.const(1, "float64"), terms) or set(terms) == {None}:
            return value
        tables = [evaluate.tabulate(ir.cast(c, "float32"), self._axes) for c in terms.values()]
        if not all(np.isfinite(table).all() for table in tables):
            return value
        parts = [
            self._stored(factor) if term is None else term * self._stored(factor)
            for (term, factor), table in zip(terms.items(), tables, strict=True)
            if term is not None or table.any()
        ]
        return sum(parts[1:], parts[0])

    def _stored(self, constant: Expr) -> Expr:
        narrow = ir.cast(constant, "float32")
        table = evaluate.tabulate(narrow, self._axes)
        if table.size and (table == table.flat[0]).all():
            return ir.const(table.flat[0], "float32")
        return stored(f"{self._name}.scale", narrow, self._axes)

    def _is_constant(self, expr: Expr) -> bool:
        return expr.leaves.issubset(self._axes) and evaluate.is_constant(expr)

    def _gather(self, expr: Expr, factor: Expr, terms: dict[Expr | None, Expr]) -> bool:
        """Add `expr * factor` to `terms`, whose constant is at None, if it is such a sum."""

        def add(term: Expr | None, amount: Expr) -> bool:
            terms[term] = terms[term] + amount if term in terms else amount
            return True

        if self._is_constant(expr):
            return add(None, factor * ir.cast(expr, "float64"))
        if expr.op in ("add", "sub"):
            signed = zip(expr.args, (factor, factor if expr.op == "add" else -factor), strict=True)
            return all(self._gather(arg, own, terms) for arg, own in signed)
        if expr.op in ("mul", "div", "min", "max") and self._is_constant(expr.args[1]):
            if expr.op in ("min", "max"):
                return add(ir.apply(expr.op, self.simplified(expr.args[0]), expr.args[1]), factor)
            scaled = ir.apply(expr.op, factor, ir.cast(expr.args[1], "float64"))
            return self._gather(expr.args[0], scaled, terms)
        return expr.op == "cast" and expr.args[0].dtype == "int32" and add(expr, factor)
