"""Name a Python function's operators: Relax's by their calls, TE's by what they compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmpack import dims
from tvmpack.arrays import converted
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Operator, Stage, Step
from tvmpack.compiler.offload.attributes import described
from tvmpack.dims import Dim
from tvmpack.emit.c_text import distinct

_UNARY = (
    "abs", "acos", "asin", "atan", "ceil", "cos", "cosh", "erf", "exp", "floor", "log", "sin",
    "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
_WINDOW = {"strides": "strides", "padding": "pads", "dilation": "dilations"}
_POOL = {**_WINDOW, "pool_size": "kernel_shape", "ceil_mode": "ceil_mode"}
_AXES = {"axis": "axes", "keepdims": "keepdims"}
# Relax's operator: ours, and our names for those of its attributes that decide the result.
_RELAX: dict[str, tuple[str, dict[str, str]]] = {
    **{name: (name, {}) for name in (*_UNARY, "add", "sigmoid", "matmul", "where", "reshape")},
    **{name: (name, {}) for name in ("equal", "less", "greater", "clip")},
    "subtract": ("sub", {}),
    "multiply": ("mul", {}),
    "divide": ("div", {}),
    "power": ("pow", {}),
    "maximum": ("max", {}),
    "minimum": ("min", {}),
    "negative": ("neg", {}),
    "concat": ("concat", {"axis": "axis"}),
    "permute_dims": ("transpose", {"axes": "perm"}),
    **{name: (f"reduce_{name}", _AXES) for name in ("sum", "mean", "max", "min", "prod")},
    "nn.relu": ("relu", {}),
    "nn.gelu": ("gelu", {}),
    "nn.gelu_tanh": ("gelu", {}),
    "nn.silu": ("swish", {}),
    "nn.leakyrelu": ("leaky_relu", {"alpha": "alpha"}),
    "nn.softmax": ("softmax", {"axis": "axis"}),
    "nn.log_softmax": ("log_softmax", {"axis": "axis"}),
    "nn.layer_norm": ("layer_norm", {"epsilon": "epsilon"}),
    **{f"nn.conv{n}d": (f"conv{n}d", {**_WINDOW, "groups": "group"}) for n in (1, 2, 3)},
    **{f"nn.max_pool{n}d": (f"max_pool{n}d", _POOL) for n in (1, 2, 3)},
    **{
        f"nn.avg_pool{n}d": (f"avg_pool{n}d", {**_POOL, "count_include_pad": "count_include_pad"})
        for n in (1, 2, 3)
    },
}
_LAYOUTS = ("layout", "data_layout", "kernel_layout", "out_layout")
_CHANNELS_FIRST = {"NCW", "NCHW", "NCDHW", "OIW", "OIHW", "OIDHW"}


def record_relax(
    graph: Graph,
    name: str,
    call: Any,
    result: Any,
    steps: list[Step],
    tensors: Callable[[Any], list[Buffer]],
) -> None:
    """`call` is as it was before TVM lowered it. `tensors` gives those of one of its arguments."""
    relax_name = str(getattr(getattr(call, "op", None), "name", "")).removeprefix("relax.")
    if relax_name not in _RELAX or not any(result in step.writes for step in steps):
        return
    kind, renamed = _RELAX[relax_name]
    if any(getattr(call.attrs, key, "NCW") not in _CHANNELS_FIRST for key in _LAYOUTS):
        return
    given = {ours: _plain(getattr(call.attrs, theirs)) for theirs, ours in renamed.items()}
    arguments = list(call.args)[: 1 if kind in ("reshape", "clip") else None]
    inputs = [buffer for argument in arguments for buffer in tensors(argument)]
    if kind == "clip":
        if not all(
            isinstance(getattr(limit, "value", None), int | float) for limit in call.args[1:]
        ):
            return
        given.update(min=call.args[1].value, max=call.args[2].value)
    elif kind == "layer_norm":
        rank = len(result.shape)
        axes = [axis % rank for axis in _plain(call.attrs.axes)]
        if axes != list(range(rank))[-len(axes) :] or not (call.attrs.center and call.attrs.scale):
            return
        given["axis"] = axes[0]
    elif relax_name == "nn.gelu_tanh":
        given["approximate"] = "tanh"
    elif given.get("axes") == () or given.get("axis", 0) is None:
        return
    graph.operators.append(described(name, kind, inputs, [result], steps, given))


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, float | str):
        return value
    return tuple(map(_plain, value)) if hasattr(value, "__len__") else int(value)


def record_stages(graph: Graph) -> None:
    """Add the operators among the stages that have none yet."""
    named = {step for operator in graph.operators for step in operator.steps}
    found = [_recognised(stage) for stage in graph.stages if stage not in named]
    position = {step: number for number, step in enumerate(graph.steps)}
    graph.operators += filter(None, found)
    graph.operators.sort(key=lambda operator: position[operator.steps[-1]])
    unique = distinct(operator.name for operator in graph.operators)
    for operator, name in zip(graph.operators, unique, strict=True):
        operator.name = name


_Found = tuple[str, Sequence[Buffer], dict[str, Any]]


def _recognised(stage: Stage) -> Operator | None:
    expr = stage.expr.args[0] if ir.is_optional_rounding(stage.expr) else stage.expr
    index = [axis.dim for axis in stage.axes]
    if expr.op == "reduce":
        found = _product(expr, index, stage.out)
    else:
        found = _elementwise(expr, index, stage.out)
    if found is None:
        return None
    kind, inputs, given = found
    return described(stage.out.name, kind, inputs, [stage.out], [stage], given)


def _elementwise(expr: Expr, index: list[Dim], out: Buffer) -> _Found | None:
    kind, operands = expr.op, [ir.unwidened(arg) for arg in expr.args]
    loads = ir.find(expr, "load")
    if kind == "max" and operands[1] is ir.const(0, operands[1].dtype):
        kind, operands = "relu", operands[:1]
    elif kind == "div" and len(loads) == 1 and expr.dtype.startswith("float"):
        if expr is 1 / (ir.apply("exp", -ir.widened(loads[0])) + 1):
            kind, operands = "sigmoid", loads
    elif kind not in (*_UNARY, "neg", "add", "sub", "mul", "div", "max", "min", "pow"):
        return None
    inputs = [_operand(operand, index, out) for operand in operands]
    known = [buffer for buffer in inputs if buffer]
    # An axis that no input has would be a broadcast that the operator does not make.
    spans = all(any(dims.leaves(i) <= load.leaves for load in loads) for i in index)
    return (kind, known, {}) if len(known) == len(inputs) and spans else None


def _operand(operand: Expr, index: list[Dim], out: Buffer) -> Buffer | None:
    """The tensor that `operand` reads whole, as NumPy would broadcast it."""
    if operand.op == "const":
        return ir.constant_buffer(out.name, np.asarray(converted(operand.data, out.dtype)))
    if operand.op != "load" or len(operand.indices) > len(index):
        return None
    buffer: Buffer = operand.data
    start = len(index) - len(buffer.shape)
    whole = _reads(operand, index[start:], out.shape[start:], may_broadcast=len(buffer.shape))
    return buffer if whole else None


def _reads(load: Expr, index: Sequence[Dim], shape: Sequence[Dim], may_broadcast: int = 0) -> bool:
    """Whether it reads a tensor of `shape` at `index`. So many first axes may have one element."""
    if len(load.indices) != len(index):
        return False
    axes = zip(load.indices, load.data.shape, index, shape, strict=True)
    return all(
        (at, size) == (wanted, extent) or (axis < may_broadcast and (at, size) == (0, 1))
        for axis, (at, size, wanted, extent) in enumerate(axes)
    )


def _product(expr: Expr, index: list[Dim], out: Buffer) -> _Found | None:
    pair = [ir.unwidened(factor) for factor in expr.args[0].args]
    if expr.data != "add" or expr.args[0].op != "mul" or any(side.op != "load" for side in pair):
        return None
    for left, right in (pair, pair[::-1]):
        found = _matmul(expr, left, right, index, out) or _convolution(
            expr, left, right, index, out
        )
        if found:
            return found
    return None


def _matmul(expr: Expr, left: Expr, right: Expr, index: list[Dim], out: Buffer) -> _Found | None:
    spans = all(dims.leaves(i) <= left.leaves | right.leaves for i in index)
    if len(expr.axes) != 1 or not spans or len(index) < 2:
        return None
    depth = (expr.axes[0].dim, expr.axes[0].extent)
    *batch, row, column = zip(index, out.shape, strict=True)

    def transposed(load: Expr, matrix: list[tuple[Dim, Dim]]) -> int | None:
        outer = batch[max(len(index) - len(load.indices), 0) :]
        for flag, axes in enumerate((matrix, matrix[::-1])):
            at, shape = zip(*outer, *axes, strict=True)
            if _reads(load, at, shape, may_broadcast=len(outer)):
                return flag
        return None

    flags = {
        "trans_a": transposed(left, [row, depth]),
        "trans_b": transposed(right, [depth, column]),
    }
    return None if None in flags.values() else ("matmul", [left.data, right.data], flags)


def _convolution(
    expr: Expr, image: Expr, filters: Expr, index: list[Dim], out: Buffer
) -> _Found | None:
    """Without groups. TOPI pads in a stage of its own, so `pads` is always 0."""
    rank = len(index)
    if rank < 3 or not len(image.indices) == len(filters.indices) == rank:
        return None
    source, weights = image.data, filters.data
    extents = {0: 1, **{axis.dim: axis.extent for axis in expr.axes}}
    summed = [at for at in filters.indices[1:] if at != 0]
    if len(set(summed)) != len(summed) or set(summed) != set(extents) - {0}:
        return None
    window = [extents[at] for at in filters.indices[1:]]
    if filters.indices[0] != index[1] or weights.shape != (out.shape[1], *window):
        return None
    if image.indices[:2] != (index[0], filters.indices[1]):
        return None
    strides, dilations, shape = [], [], [source.shape[0], weights.shape[0]]
    for axis in range(2, rank):
        at, point, tap = image.indices[axis], index[axis], filters.indices[axis]
        span = (weights.shape[axis] - 1) * (dilation := dims.step(at, tap)) + 1
        stride = dims.step(at, point)
        if at != point * stride + tap * dilation:
            return None
        strides.append(stride)
        dilations.append(dilation)
        shape.append((source.shape[axis] - span) // stride + 1)
    if tuple(shape) != out.shape or source.shape[1] != window[0]:
        return None
    given = {"strides": tuple(strides), "dilations": tuple(dilations)}
    return f"conv{rank - 2}d", [source, weights], given
