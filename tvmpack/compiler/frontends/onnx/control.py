"""If, Loop and Scan. A branch that is known is chosen at build time, and so are a loop's turns
where that fixes shapes which would otherwise depend on the data."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

import onnx

from tvmpack import bounds, dims, limits
from tvmpack.compiler.frontends.onnx.movement import first_axis_at, stacked
from tvmpack.compiler.frontends.onnx.node import (
    AlreadyRefused,
    Node,
    TensorList,
    axis_in,
    converts,
    expect,
    subgraphs,
)
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.control import ENDLESS, Body, DifferentRanks, Turn, choose, repeat
from tvmpack.compiler.ir.evaluate import MAX_SYMBOLIC_ELEMENTS
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import InvalidModel, Unsupported
from tvmpack.compiler.ir.steps import Loop
from tvmpack.dims import Dim

MAX_UNROLLED_STEPS = 512


def _tensors(values: Sequence[Buffer]) -> list[Buffer]:
    if any(isinstance(value, TensorList) for value in values):
        raise Unsupported("a sequence that changes at run time, other than by appending in a loop")
    return list(values)


def _truth(n: Node, condition: Buffer) -> Dim:
    expect(condition.dtype == "bool", "its condition must be a bool")
    n.graph.unify(condition.size, 1, "the count of its condition's values and 1")
    number = n.compute([], lambda _: ir.cast(condition[[0] * len(condition.shape)], "int64"))
    return n.graph.measure(number, "condition", 1)


@converts("If")
def branch(n: Node) -> list[Buffer]:
    branches, condition = (n.attr("else_branch"), n.attr("then_branch")), _truth(n, n[0])
    if isinstance(condition, int):
        return n.importer.enter(branches[condition], [])
    undo, misfits = n.importer.checkpoint(), list[tuple[bool, str]]()

    def arm(taken: bool) -> list[Buffer]:
        try:
            return _tensors(n.importer.enter(branches[taken], []))
        except InvalidModel as error:
            misfits.append((taken, f"the branch that it takes is not valid: {error}"))
            raise

    try:
        return choose(n.graph, condition, arm)
    except InvalidModel:
        if not misfits:
            raise
        ((never, problem),) = misfits
    except DifferentRanks:
        # As PyTorch writes the squeezing of an axis that is symbolic.
        if bounds.measured([condition]):
            raise
        never = not dims.estimate(condition)
        problem = "these sizes change the rank of its result; fix them with the recipe's dims"
    undo()
    n.graph.require(1, 1 - condition if never else condition, problem)
    return n.importer.enter(branches[not never], [])


class _CannotUnroll(Exception):
    pass


def _looped(
    n: Node,
    count: Dim,
    states: Sequence[Buffer],
    body: Body,
    starts: Dim = 1,
    backwards: Collection[int] = (),
) -> list[Buffer]:
    def rolled() -> list[Buffer]:
        def turn(number: Dim, states: list[Buffer]) -> Turn:
            result = body(number, states)
            _tensors([*result.states, *result.collected])
            return result

        return repeat(n.graph, count, _tensors(states), turn, starts=starts, backwards=backwards)

    if not isinstance(count, int) or starts != 1 or MAX_UNROLLED_STEPS < count < dims.MAX_DIM:
        return rolled()
    undo = n.importer.checkpoint()
    with suppress(Unsupported, InvalidModel, AlreadyRefused):
        results, loop = rolled(), n.graph.steps[-1]
        if isinstance(loop, Loop) and not _gains_by_unrolling(n, loop):
            return results
    undo()
    with suppress(_CannotUnroll):
        return _unrolled(n, count, states, body, backwards)
    undo()
    return rolled()


def _gains_by_unrolling(n: Node, loop: Loop) -> bool:
    def is_known(x: Buffer) -> bool:
        return x.data is not None or x.known is not None

    # Such a result may decide a shape.
    counts = any(
        n.is_used(k) and is_known(x) and x.dtype in ("int32", "int64")
        for k, x in enumerate(loop.reads[: len(loop.states)])
        if dims.at_most(x.size, MAX_SYMBOLIC_ELEMENTS)
    )
    sizes = [size for x in loop.writes for size in x.shape]
    varies = not bounds.measured(sizes).isdisjoint(loop.defines)
    return counts or varies or all(map(is_known, loop.reads)) or bool(loop.bodies[0].unbounded())


def _unrolled(
    n: Node, count: int, states: Sequence[Buffer], body: Body, backwards: Collection[int]
) -> list[Buffer]:
    turns: list[Turn] = []
    before = n.importer.converted
    while len(turns) < count and (not turns or turns[-1].goes_on != 0):
        turns.append(body(len(turns), list(turns[-1].states if turns else states)))
        if len(turns) > MAX_UNROLLED_STEPS or not isinstance(turns[-1].goes_on, int):
            raise _CannotUnroll
        # Loops within loops multiply.
        each = (n.importer.converted - before) // len(turns)
        if count <= MAX_UNROLLED_STEPS and each * count > limits.NODES:
            raise _CannotUnroll
    if not turns:
        raise _CannotUnroll
    collected = enumerate(zip(*(turn.collected for turn in turns), strict=True))
    stacks = [stacked(n, parts[::-1] if k in backwards else parts) for k, parts in collected]
    return [*turns[-1].states, *stacks]


@converts("Loop")
def loop(n: Node) -> list[Buffer]:
    body, given = n.attr("body"), n.optional(1)
    states = [n[position] for position in range(2, len(n.proto.input))]
    expect(len(body.output) > len(states), "its body has too few outputs")
    counts = n.sizes(0, "trips", signed=True, saturating=True) if n.optional(0) else [ENDLESS]
    expect(len(counts) == 1, "it takes one trip count")
    count = min(counts[0], ENDLESS) if isinstance(counts[0], int) else counts[0]
    # Unrolled, it may append tensors of any shapes.
    is_short = isinstance(count, int) and count <= MAX_UNROLLED_STEPS and _never_stops(body, given)
    lists = [] if is_short else _appended_to(body, states)
    body = _collecting(body, lists)
    states = [state for k, state in enumerate(states) if k not in lists]
    holds = n.constant([True] if given and given.shape else True, "bool")

    def turn(number: Dim, states: list[Buffer]) -> Turn:
        inputs = [n.graph.from_dims([number], [], "int64"), holds, *states]
        condition, *results = n.importer.enter(body, inputs)
        goes_on = _truth(n, condition)
        if given is None:
            # The specification ignores the body's condition then; ONNX Runtime does not.
            is_last = dims.indicator(count, number + 1)
            if goes_on + is_last == 0:
                raise Unsupported("no condition, but a body that asks to stop")
            n.graph.require(1, goes_on + is_last, "it has no condition, but its body asks to stop")
            goes_on = 1
        return Turn(results[: len(states)], results[len(states) :], goes_on)

    results = _looped(n, count, states, turn, _truth(n, given) if given else 1)
    stacks = [results.pop() for _ in lists][::-1]
    for position, stack in zip(lists, stacks, strict=True):
        results.insert(position, TensorList(stack.name, stack.dtype, (), stack=stack))
    return results


def _never_stops(body: onnx.GraphProto, given: Buffer | None) -> bool:
    """Whether its condition is a constant, which the body passes on."""
    sources = {
        node.output[0]: node.input[0] for node in body.node if node.op_type in ("Identity", "Cast")
    }
    name = sources.get(body.output[0].name, body.output[0].name)
    computed = {
        output for node in body.node if node.op_type != "Constant" for output in node.output
    }
    return given is None or (given.data is not None and name not in computed)


def _appended_to(body: onnx.GraphProto, states: Sequence[Buffer]) -> list[int]:
    """The states that start as empty sequences, and to which each turn only appends one tensor."""

    def names_read(graph: onnx.GraphProto) -> list[str]:
        inner = [name for node in graph.node for g in subgraphs(node) for name in names_read(g)]
        own = [name for node in graph.node for name in node.input]
        return inner + own + [value.name for value in graph.output]

    uses = Counter(names_read(body))
    appends = {
        (node.input[0], node.output[0])
        for node in body.node
        if node.op_type == "SequenceInsert" and len(node.input) == 2 and node.output
    }
    found = []
    for k, (state, old, new) in enumerate(
        zip(states, body.input[2:], body.output[1:], strict=False)
    ):
        is_empty = isinstance(state, TensorList) and not state.parts and state.stack is None
        if is_empty and (old.name, new.name) in appends and uses[old.name] == uses[new.name] == 1:
            found.append(k)
    return found


def _collecting(body: onnx.GraphProto, lists: Sequence[int]) -> onnx.GraphProto:
    """`body`, with what it appends to those states as further outputs in their place."""
    if not lists:
        return body
    new = copy.deepcopy(body)
    appended = {
        node.output[0]: node.input[1] for node in body.node if node.op_type == "SequenceInsert"
    }
    new.output.extend(onnx.ValueInfoProto(name=appended[body.output[1 + k].name]) for k in lists)
    for k in reversed(lists):
        del new.input[2 + k], new.output[1 + k]
    return new


@converts("Scan")
def scan(n: Node) -> list[Buffer]:
    if n.opset < 9:
        raise Unsupported("the definition of opset 8")
    body, count = n.attr("body"), n.attr("num_scan_inputs")
    expect(0 < count <= len(n.inputs), "num_scan_inputs does not fit its inputs")
    states, scanned = n.inputs[:-count], n.inputs[-count:]
    expect(len(body.output) >= len(states), "its body has too few outputs")

    def listed(name: str, length: int) -> list[int]:
        values: list[int] = n.attr(name) or [0] * length
        expect(len(values) == length, f"{name} has the wrong length")
        return values

    ranks = [len(x.shape) for x in scanned]
    axes = list(map(axis_in, listed("scan_input_axes", count), ranks))
    length = scanned[0].shape[axes[0]]
    for x, axis in zip(scanned, axes, strict=True):
        length = n.graph.unify(length, x.shape[axis], "the lengths of the scanned inputs")
    sources = list(zip(scanned, axes, listed("scan_input_directions", count), strict=True))

    def turn(number: Dim, states: list[Buffer]) -> Turn:
        parts = [_slice(n, x, a, length - 1 - number if back else number) for x, a, back in sources]
        results = n.importer.enter(body, [*states, *parts])
        return Turn(results[: len(states)], results[len(states) :])

    collected = len(body.output) - len(states)
    backwards = [k for k, back in enumerate(listed("scan_output_directions", collected)) if back]
    results = _looped(n, length, states, turn, backwards=backwards)
    stacks = zip(results[len(states) :], listed("scan_output_axes", collected), strict=True)
    return [*results[: len(states)], *(first_axis_at(n, x, axis) for x, axis in stacks)]


def _slice(n: Node, x: Buffer, axis: int, at: Dim) -> Buffer:
    shape = [*x.shape[:axis], *x.shape[axis + 1 :]]
    return n.compute(shape, lambda i: x[[*i[:axis], at, *i[axis:]]])
