"""Store the operands of products as bfloat16 (`ir/bfloat.py`).

A tensor that only such products read is rounded by its producer. One with other readers too, such
as a residual, stays float32 for them, and is rounded once into a copy.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvmpack import dims
from tvmpack.arrays import converted
from tvmpack.compiler import parent
from tvmpack.compiler.ir import bfloat, evaluate
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.bfloat import BFLOAT, IN_BLOCKS, IN_PAIRS, narrowed, products_of
from tvmpack.compiler.ir.contraction import Contraction, is_move
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Stage, Step
from tvmpack.compiler.passes.pack import in_panels
from tvmpack.compiler.passes.retype import Retyper, is_load, load, redirected
from tvmpack.compiler.schedules.cpu.machine import Machine

# With fewer columns, gathering and padding the rows of a left-hand side costs more than it saves.
MIN_COLUMNS_TO_REARRANGE = 64
# A shorter innermost loop of the depth, as over an image's colours, is too short to unroll.
MIN_RUN = 4


def bfloat_stages(graph: Graph, machines: Sequence[Machine], may_round: bool) -> list[Stage]:
    """Those that should multiply bfloat16. Unless `may_round`, their operands are that already."""
    if not any(machine.bfloat_lanes for machine in machines):
        return []
    types = {BFLOAT, "float16", "float32"} if may_round else {BFLOAT}

    def suits(stage: Stage, products: Sequence[Contraction]) -> bool:
        first = products[0]
        sides = [first.left, *(product.right for product in products)]
        # Attention rounds its probabilities, which must then be no worse than its result's type.
        if not types.issuperset(x.dtype for x in sides + [stage.expr] * (len(products) > 1)):
            return False
        if _is_in_place(first, IN_PAIRS):
            return dims.estimate(first.depth[-1].extent) >= MIN_RUN
        wide = dims.estimate(first.column.extent) >= MIN_COLUMNS_TO_REARRANGE
        return wide and len(first.depth) == 1 and not first.left.children

    return [s for s in graph.stages if (found := products_of(s.nest)) and suits(s, found)]


def _is_in_place(product: Contraction, packing: str) -> bool:
    """Whether the left-hand side's rows consist of whole words."""
    inner = product.depth[-1]
    return product.left_stride(inner) == 1 and bfloat.padded(inner.extent, packing) == inner.extent


def round_operands(graph: Graph, machines: Sequence[Machine], stages: Sequence[Stage]) -> None:
    retyper = Retyper(graph, BFLOAT, narrowed, "Round")
    _round_in_producers(graph, retyper, set(stages))
    for stage in stages:
        _round_left(retyper, stage)
    in_blocks = all(machine.multiplies_by_lane and machine.bfloat_lanes for machine in machines)
    _pack_weights(stages, in_blocks)


def _round_in_producers(graph: Graph, retyper: Retyper, products: Collection[Stage]) -> None:
    """From the outputs backwards, so that rounding passes up through pads and other copies."""
    readers, rounded_moves = graph.readers(), set[Stage]()

    def only_rounds(step: Step, buffer: Buffer) -> bool:
        if not isinstance(step, Stage) or step not in products:
            return step in rounded_moves
        terms = {product.reduction.args[0] for product in products_of(step.nest)}
        uses = [
            p for p in ir.walk(step.expr) if any(is_load(ir.unwidened(x), buffer) for x in p.args)
        ]
        return bool(uses) and all(use in terms or ir.unwidened(use) is not use for use in uses)

    for producer in reversed(graph.stages):
        old, users = producer.out, readers.get(producer.out, [])
        if old.dtype == BFLOAT or old in graph.outputs or not users:
            continue
        if all(only_rounds(user, old) for user in users):
            if is_move(producer.expr):
                rounded_moves.add(producer)
            new = retyper.store(producer)
            for user in users:
                assert isinstance(user, Stage)
                user.expr = redirected(user.expr, old, new)


def _round_left(retyper: Retyper, stage: Stage) -> None:
    product = products_of(stage.nest)[0]
    left = product.left
    if not _is_in_place(product, IN_PAIRS):
        new = _rearranged(retyper, stage, product)
    elif left.dtype != BFLOAT:
        new = load(retyper.copy(left.data, stage), left.offset)
    else:
        return
    _multiply(stage, product, new, ir.widened(product.right))


def _multiply(stage: Stage, product: Contraction, left: Expr, right: Expr) -> None:
    term = ir.node("mul", "float32", (ir.widened(left), right))
    total = ir.reduce_over("add", product.depth, term)
    stage.expr = ir.replace(stage.expr, {product.reduction: total})


def _rearranged(retyper: Retyper, stage: Stage, product: Contraction) -> Expr:
    """A load of a copy of the left-hand side, whose rows are contiguous and end with zeros."""
    (depth,), left = product.depth, product.left
    rows = [axis for axis in stage.loops if axis in left.leaves]
    (point,) = ir.new_axes([bfloat.padded(depth.extent, IN_BLOCKS)])
    inside = ir.inside(point.dim, depth.extent)
    element = ir.select(inside, ir.substitute(left, {depth: point.dim}), 0, lazy=True)
    copy = Buffer(left.data.name, BFLOAT, (ir.extent_of(rows), point.extent))
    retyper.add_before(stage, copy, (*rows, point), element)
    return load(copy, ir.position(rows) * point.extent + depth.dim)


class _Weights(NamedTuple):
    values: NDArray[Any]  # [batch..., depth..., columns]
    may_use_blocks: bool


def _pack_weights(stages: Sequence[Stage], in_blocks: bool) -> None:
    products = {s: p for s in stages if (p := s.nest.contraction) and p.has_weights}

    def weights(p: Contraction) -> _Weights:
        whole = _is_in_place(p, IN_BLOCKS) or not _is_in_place(p, IN_PAIRS)
        values = evaluate.view(p.right, [*p.batch, *p.depth, p.column])
        return _Weights(values, in_blocks and whole)

    packed = parent.on_threads(_words, [weights(product) for product in products.values()])
    for (stage, product), (words, packing) in zip(products.items(), packed, strict=True):
        *outer, inner = product.depth
        word, column = ir.new_axes(words.shape[-2:])
        name = product.right.data.name
        right = in_panels(name, words, product.batch, [*outer, word], column, packing)
        right = ir.substitute(right, {word: inner.dim // 2, column: product.column.dim})
        _multiply(stage, product, product.left, right)


def _words(weights: _Weights) -> tuple[NDArray[Any], str]:
    """As int32, and their packing."""
    values = converted(weights.values, BFLOAT)
    # A tile's last row may multiply its neighbouring columns' weights by zero.
    packing = IN_BLOCKS if weights.may_use_blocks and np.isfinite(values).all() else IN_PAIRS
    *outer, depth, columns = values.shape
    points = bfloat.POINTS[packing]
    halves = np.zeros((*outer, depth + -depth % points, columns + -columns % 4), "uint16")
    halves[..., :depth, :columns] = values.view("uint16")
    shape = (*outer, halves.shape[-2] // 2, halves.shape[-1])
    words = halves[..., 1::2, :].astype("int32", order="C") << 16 | halves[..., ::2, :]
    if packing == IN_BLOCKS:
        # [pair of words, word, block, half of it, column] to [pair, half, block, column, word].
        words = words.reshape(-1, 2, shape[-1] // 4, 2, 2).transpose(0, 3, 2, 4, 1)
    return words.reshape(shape), packing
