"""Keep quantised tensors in 8 bits, and multiply them as integers.

A tensor is *quantised* if it is `(bytes - zero) * scale`, or follows from such by moves, padding
and maxima, which can all be done to the bytes. Its product with weights on a grid becomes

    (sum(bytes * weights) - zero * sum(weights)) * scale * the weights' scale

whose `mul` has narrow operands and the type int32, until `quads.py` gives it its final form.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import factors, is_move
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Stage, Step
from tvmpack.compiler.passes.grid import MAX_STEPS, on_grid
from tvmpack.compiler.passes.requantise import BYTES, centred, quantiser

# Scales far from the ends of float32, so that the order of multiplying by them does not matter.
_LEAST_SCALE, _MOST_SCALE = 2.0**-50, 2.0**50


@dataclass(frozen=True)
class _Coding:
    dtype: str  # of the bytes
    zero: Expr  # an int32
    scale: Expr | None  # None for a tensor of int32
    # Whether the bytes give the very values, and not only what those would be quantised to.
    exact: bool = field(default=True, compare=False)

    @property
    def is_rising(self) -> bool:
        return self.scale is not None and self.scale.op == "const"

    def zero_in(self, dtype: str) -> Expr:
        """The zero point, once the bytes' top bits are flipped to make them `dtype`."""
        shift = int(np.iinfo(dtype).min) - int(np.iinfo(self.dtype).min)
        if self.zero.op == "const":
            return ir.const(self.zero.data + shift, "int32")
        return self.zero + shift if shift else self.zero

    def decoded(self, value: Expr) -> Expr:
        steps = ir.cast(value, "int32") - self.zero
        return steps if self.scale is None else ir.cast(steps, "float32") * self.scale

    def encoded(self, value: float, dtype: str) -> Expr:
        zero = self.zero_in(dtype)
        if value == 0:
            is_widened = zero.op == "cast" and zero.args[0].dtype == dtype
            return zero.args[0] if is_widened else ir.cast(zero, dtype)
        assert self.scale is not None
        with np.errstate(over="ignore"):
            steps = np.rint(np.float32(value) / np.float32(self.scale.data)) + zero.data
        return ir.const(int(np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max)), dtype)


def has_bytes(graph: Graph) -> bool:
    return any(x.dtype in BYTES for stage in graph.stages for x in (stage.out, *stage.reads))


def multiply_integers(graph: Graph, signed: bool) -> None:
    """`signed` is whether the CPU's instructions want the left-hand side as int8."""
    tensors = _Quantised()
    for step in graph.steps:
        if isinstance(step, Stage) and not tensors.note(step):
            _drop_round_trip(step, tensors)
            for reduction in ir.find(step.expr, "reduce"):
                product = _of_integers(reduction, step, tensors, "int8" if signed else "uint8")
                step.expr = ir.replace(step.expr, {reduction: product}) if product else step.expr
            _read_bytes(step, tensors)
        tensors.steps.append(step)
    graph.steps = tensors.steps
    graph.remove_dead_steps()


class _Quantised:
    """The quantised tensors among the steps so far. It adds those that give their bytes."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.codings: dict[Buffer, _Coding] = {}
        self._producers: dict[Buffer, Stage] = {}
        self._bytes: dict[tuple[Buffer, str], Buffer] = {}

    def note(self, stage: Stage) -> bool:
        found = _dequantised(stage.expr)
        coding = found[1] if found else self._inherited(stage.expr)
        if coding:
            self.codings[stage.out], self._producers[stage.out] = coding, stage
        return coding is not None

    def exactly(self, load: Expr) -> _Coding | None:
        coding = self.codings.get(load.data) if load.op == "load" else None
        return coding if coding and coding.exact else None

    def _inherited(self, expr: Expr) -> _Coding | None:
        loads, constants, compares, pending = [], [], False, [expr]
        while pending:
            part = pending.pop()
            if part.op == "load" and part.data in self.codings and not part.children:
                loads.append(self.codings[part.data])
            elif part.op == "const" and not math.isnan(part.data):
                constants.append(part.data)
            elif part.op == "guard" and not ir.find(part.args[0], "load"):
                pending += part.args[1:]
            elif (part.data if part.op == "reduce" else part.op) in ("min", "max"):
                # Over nothing, a reduction gives an infinity.
                constants += [math.inf] * (not dims.at_most(1, ir.extent_of(part.axes)))
                compares, pending = True, [*pending, *part.args]
            else:
                return None
        if len(set(loads)) != 1:
            return None
        first, only_zeros = loads[0], not any(constants)
        if (compares and not first.is_rising) or not (only_zeros or _is_static(first)):
            return None
        exact = only_zeros and all(coding.exact for coding in loads)
        return _Coding(first.dtype, first.zero, first.scale, exact)

    def bytes_at(self, load: Expr, dtype: str) -> Expr:
        """A quantised tensor's element, as the byte that it stands for."""
        key, producer = (load.data, dtype), self._producers[load.data]
        if key not in self._bytes:
            self._bytes[key] = self._define(producer, dtype)
        return self._bytes[key][load.indices]

    def _define(self, producer: Stage, dtype: str) -> Buffer:
        if found := _dequantised(producer.expr):
            source = found[0]
            if source.dtype != dtype:
                return self._flipped(source, producer, dtype)
            if source.data.shape == producer.out.shape and _is_whole(source, producer):
                whole: Buffer = source.data
                return whole
            return self._added(producer, source)
        return self._added(producer, self._in_bytes(producer.expr, producer.out, dtype))

    def _flipped(self, source: Expr, producer: Stage, dtype: str) -> Buffer:
        flipped = ir.cast(ir.apply("xor", source, ir.const(-128, source.dtype)), dtype)
        if not _is_whole(source, producer):
            return self._added(producer, flipped)
        # Each of a tensor's readers may dequantise it for itself.
        if (source.data, dtype) not in self._bytes:
            self._bytes[source.data, dtype] = self._added(producer, flipped)
        return self._bytes[source.data, dtype]

    def _in_bytes(self, expr: Expr, tensor: Buffer, dtype: str) -> Expr:
        if expr.op == "load":
            return self.bytes_at(expr, dtype)
        if expr.op == "const":
            return self.codings[tensor].encoded(expr.data, dtype)
        kept = expr.args[: expr.op == "guard"]
        args = (*kept, *(self._in_bytes(arg, tensor, dtype) for arg in expr.args[len(kept) :]))
        return ir.node(expr.op, dtype, args, axes=expr.axes, data=expr.data)

    def _added(self, like: Stage, expr: Expr) -> Buffer:
        out = Buffer(like.out.name, expr.dtype, like.out.shape)
        self.steps.append(Stage(out, like.axes, expr, like.origins))
        return out


def _is_whole(load: Expr, stage: Stage) -> bool:
    in_place = load.indices == tuple(axis.dim for axis in stage.axes)
    return in_place and load.data.shape == stage.out.shape


def _is_static(coding: _Coding) -> bool:
    return coding.is_rising and coding.zero.op == "const"


def _dequantised(expr: Expr) -> tuple[Expr, _Coding] | None:
    """The load of bytes in `(bytes - zero) * scale`, where all elements share those two."""
    scale = None
    if expr.dtype == "float32":
        expr, scale = expr.args if expr.op == "mul" else (expr, ir.const(1, "float32"))
        usual = scale.op != "const" or _LEAST_SCALE < scale.data < _MOST_SCALE
        if expr.op != "cast" or scale.leaves or not usual:
            return None
        expr = expr.args[0]
    found = centred(expr)
    if found is None or found[0].op != "load" or found[0].children or found[1].leaves:
        return None
    source, zero = found
    limits = np.iinfo(source.dtype)
    fits = zero.op == "const" and limits.min <= zero.data <= limits.max
    if source.dtype in BYTES and (
        fits or (zero.op == "cast" and zero.args[0].dtype == source.dtype)
    ):
        return source, _Coding(source.dtype, zero, scale)
    return None


def _drop_round_trip(stage: Stage, tensors: _Quantised) -> None:
    """Quantising a tensor as it already is gives its bytes."""
    found = quantiser(stage.expr)
    if found is None:
        return
    steps, one = found.steps, ir.const(1, "float32")
    source, scale = steps.args if steps.op == "div" else (steps, one)
    coding = tensors.codings.get(source.data) if source.op == "load" else None
    if coding == _Coding(stage.out.dtype, found.zero, scale) and coding and _is_static(coding):
        stage.expr = tensors.bytes_at(source, stage.out.dtype)


def _read_bytes(stage: Stage, tensors: _Quantised) -> None:
    """Dequantise each element where it is used, unless that is a product, which uses it often."""
    if any(map(factors, ir.find(stage.expr, "reduce"))):
        return
    if is_move(stage.expr) and not all(map(tensors.exactly, ir.find(stage.expr, "load"))):
        return

    def edit(_: Expr, expr: Expr) -> Expr:
        coding = tensors.exactly(expr)
        return coding.decoded(tensors.bytes_at(expr, coding.dtype)) if coding else expr

    if any(map(tensors.exactly, ir.find(stage.expr, "load"))):
        stage.expr = ir.Rewriter(edit=edit)(stage.expr)


def _of_integers(reduction: Expr, stage: Stage, tensors: _Quantised, dtype: str) -> Expr | None:
    pair = factors(reduction)
    if pair is None or any(side.op != "load" or side.dtype != reduction.dtype for side in pair):
        return None
    source, weights = pair if pair[1].data.data is not None else pair[::-1]
    coding = tensors.exactly(source)
    depth = _depth_axes(weights, reduction) if coding and _on_the_right(weights, stage) else None
    if coding is None or depth is None:
        return None
    values = weights.data.data
    last = range(-len(depth), 0)
    moved = np.moveaxis(values, depth, last)
    filters = moved.reshape(-1, dims.estimate(ir.extent_of(reduction.axes)))
    found = _small_integers(filters)
    if found is None:
        return None
    integers, scales = found

    def per_filter(name: str, numbers: NDArray[Any]) -> Expr:
        shape = [1 if i in depth else size for i, size in enumerate(values.shape)]
        table = ir.constant_buffer(f"{weights.data.name}.{name}", numbers.reshape(shape))
        return table[[0 if i in depth else at for i, at in enumerate(weights.indices)]]

    table = np.ascontiguousarray(np.moveaxis(integers.reshape(moved.shape), last, depth))
    sides = tensors.bytes_at(source, dtype), ir.constant_buffer(weights.data.name, table)
    term = ir.node("mul", "int32", (sides[0], sides[1][weights.indices]))
    total, zero = ir.reduce_over("add", reduction.axes, term), coding.zero_in(dtype)
    sums = integers.sum(axis=1, dtype="int32")
    if zero.op != "const":
        total -= zero * per_filter("sum", sums)
    elif zero.data:
        total -= per_filter("sum", sums * np.int32(zero.data))
    if coding.scale is None:
        return total
    return ir.cast(total, "float32") * (per_filter("scale", scales) * coding.scale)


def _on_the_right(weights: Expr, stage: Stage) -> bool:
    """Whether they have the columns: the last axis of a matrix, or a convolution's channels."""
    own = [axis for axis in stage.axes if axis in weights.leaves]
    is_filters = len(weights.indices) == len(stage.axes) > 2 and own == [stage.axes[1]]
    return is_filters or (bool(own) and own[-1] == stage.loops[-1])


def _depth_axes(weights: Expr, reduction: Expr) -> Sequence[int] | None:
    """The axes of a constant that the sum runs over, if it runs over all of each."""
    if weights.data.data is None or not weights.data.data.size:
        return None
    depth = [i for i, at in enumerate(weights.indices) if dims.leaves(at) & {*reduction.axes}]
    used = [(weights.indices[i], weights.data.shape[i]) for i in depth]
    whole = {(axis.dim, axis.extent) for axis in reduction.axes}
    return depth if len(used) == len(whole) and set(used) == whole else None


def _small_integers(filters: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]] | None:
    if filters.dtype == "int32":
        fits = filters.min() >= -MAX_STEPS and filters.max() <= MAX_STEPS
        return (filters.astype("int16"), np.ones(len(filters))) if fits else None
    found = on_grid(filters)
    if found is None:
        return None
    # Integers wrap around where the model's floats would not.
    most = np.abs(found[0]).sum(axis=1, dtype="int64").max() * MAX_STEPS
    scales = found[1][found[1] != 0]
    usual = ((scales > _LEAST_SCALE) & (scales < _MOST_SCALE)).all()
    return found if most < 2**31 and usual else None
