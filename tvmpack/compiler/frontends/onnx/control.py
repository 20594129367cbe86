"""Control flow that is decided at build time: a branch is chosen, and a loop is unrolled."""

from __future__ import annotations

from collections.abc import Sequence

from tvmpack import dims
from tvmpack.compiler.frontends.onnx.movement import concatenated, reshaped
from tvmpack.compiler.frontends.onnx.node import Node, axis_in, converts, expect
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Unsupported
from tvmpack.dims import Dim

MAX_STEPS = 512
# A kernel has an argument for each tensor that it joins.
_STACKED_AT_ONCE = 16


def step_count(count: Dim) -> int:
    if not isinstance(count, int):
        raise Unsupported(f"{dims.render(count)} steps, a number that the recipe's dims can fix")
    if count > MAX_STEPS:
        raise Unsupported(f"more than {MAX_STEPS} steps")
    return count


def step_number(n: Node, step: int) -> Expr:
    """A number that kernels read rather than contain, so that all steps can share one."""
    return ir.node("load", "int64", indices=(0,), data=n.constant([step], "int64"))


def stacked(n: Node, parts: Sequence[Buffer], axis: int = 0) -> Buffer:
    if not parts:
        raise Unsupported("outputs that are collected over no steps")
    axis = axis_in(axis, len(parts[0].shape) + 1)
    parts = [reshaped(n, part, [*part.shape[:axis], 1, *part.shape[axis:]]) for part in parts]
    while len(parts) > 1:
        starts = range(0, len(parts), _STACKED_AT_ONCE)
        parts = [concatenated(n, parts[k : k + _STACKED_AT_ONCE], axis) for k in starts]
    return parts[0]


def _holds(condition: Buffer) -> bool:
    expect(condition.size == 1, "its condition must hold one value")
    if condition.data is None:
        raise Unsupported("a condition that is not known at build time")
    return bool(condition.data.item())


@converts("If")
def branch(n: Node) -> list[Buffer]:
    branches = n.attr("else_branch"), n.attr("then_branch")
    return n.importer.enter(branches[_holds(n[0])], [])


@converts("Loop")
def loop(n: Node) -> list[Buffer]:
    body, given = n.attr("body"), n.optional(1)
    states = [n[position] for position in range(2, len(n.proto.input))]
    expect(len(body.output) > len(states), "its body has too few outputs")
    limit = n.sizes(0, "trip count")[0] if n.optional(0) else MAX_STEPS + 1
    condition = given or n.constant(True, "bool")
    collected: list[list[Buffer]] = [[] for _ in body.output[1 + len(states) :]]
    for step in range(limit if isinstance(limit, int) else step_count(limit)):
        if not _holds(condition):
            # The specification ignores the body's condition then; ONNX Runtime does not.
            if given is None:
                raise Unsupported("no condition, but a body that asks to stop")
            break
        step_count(step + 1)
        inputs = [n.constant(step, "int64"), condition, *states]
        condition, *results = n.importer.enter(body, inputs)
        states = results[: len(states)]
        for parts, result in zip(collected, results[len(states) :], strict=True):
            parts.append(result)
    return [*states, *(stacked(n, parts) for parts in collected)]


def _slice(n: Node, x: Buffer, axis: int, step: int) -> Buffer:
    at = ir.lookup(step_number(n, step), x.shape[axis], from_end=False)
    shape = [*x.shape[:axis], *x.shape[axis + 1 :]]
    return n.compute(shape, lambda i: x[[*i[:axis], at, *i[axis:]]])


@converts("Scan")
def scan(n: Node) -> list[Buffer]:
    if n.opset < 9:
        raise Unsupported("the definition of opset 8")
    body, count = n.attr("body"), n.attr("num_scan_inputs")
    expect(0 < count <= len(n.inputs), "num_scan_inputs does not fit its inputs")
    states, scanned = n.inputs[:-count], n.inputs[-count:]
    expect(len(body.output) >= len(states), "its body has too few outputs")
    collected: list[list[Buffer]] = [[] for _ in body.output[len(states) :]]

    def listed(name: str, length: int) -> list[int]:
        values: list[int] = n.attr(name) or [0] * length
        expect(len(values) == length, f"{name} has the wrong length")
        return values

    ranks = [len(x.shape) for x in scanned]
    axes = list(map(axis_in, listed("scan_input_axes", count), ranks))
    length = scanned[0].shape[axes[0]]
    for x, axis in zip(scanned, axes, strict=True):
        length = n.graph.unify(length, x.shape[axis], "the lengths of the scanned inputs")
    steps = step_count(length)
    sources = list(zip(scanned, axes, listed("scan_input_directions", count), strict=True))
    for step in range(steps):
        slices = [_slice(n, x, a, steps - 1 - step if back else step) for x, a, back in sources]
        results = n.importer.enter(body, [*states, *slices])
        states = results[: len(states)]
        for parts, result in zip(collected, results[len(states) :], strict=True):
            parts.append(result)
    axes, directions = (listed(f"scan_output_{x}", len(collected)) for x in ("axes", "directions"))
    outputs = zip(collected, axes, directions, strict=True)
    return [*states, *(stacked(n, parts[::-1] if back else parts, a) for parts, a, back in outputs)]
