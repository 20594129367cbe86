"""Store the weights of a product of bytes four to a word, as `ir/quads.py` describes.

The left-hand side stays where it is: four neighbouring bytes of it are a word already.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack import dims
from tvmpack.compiler.ir import evaluate
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import PANEL, Contraction
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph, Stage, Step
from tvmpack.compiler.ir.quads import GROUP, QUAD, Quads
from tvmpack.compiler.passes import pairs
from tvmpack.compiler.passes.integer_winograd import transformed
from tvmpack.compiler.passes.pack import in_panels
from tvmpack.compiler.passes.requantise import BYTES
from tvmpack.compiler.schedules.cpu.machine import Machine

# So many weights are enough to tell how large the rest would be.
_SAMPLE = 1 << 15


@dataclass(frozen=True)
class _Costs:
    """The time of a step of the depth, for each length of run that the CPUs can use."""

    of_runs: dict[int, float]
    of_rest: float
    of_pairs: float = math.inf
    of_planes: float = 1.35  # Winograd's pairs, which need no step to make them
    may_transform: bool = False


def _costs(machines: Sequence[Machine]) -> _Costs:
    """As the first, most demanding, CPU has them; the runs must be safe on all."""
    first, without_quads = machines[0], [m for m in machines if not m.quad_lanes]
    if any(m.multiplies_by_lane for m in without_quads):
        return _Costs({1: 1, 2: 1} if first.quad_lanes else {1: 1.33, 2: 1, 4: 0.85}, 1.5)
    in_halves = any(m.byte_lanes for m in without_quads)
    if first.quad_lanes:
        return _Costs({int(in_halves): 1}, 2, 2.5 if first.pair_lanes else math.inf, math.inf)
    if in_halves:
        return _Costs({1: 1, 2: 0.83}, 1.1, 1.45)
    return _Costs({0: 1}, 1.5, 0.8 if first.pair_lanes else math.inf, 0.75)


def pack_quads(graph: Graph, machines: Sequence[Machine], use_winograd: bool) -> None:
    costs, steps = _costs(machines), list[Step]()
    costs = replace(costs, may_transform=use_winograd and all(m.pair_lanes for m in machines))
    for step in graph.steps:
        if isinstance(step, Stage) and any(map(_is_narrow, ir.find(step.expr, "mul"))):
            product = step.nest.contraction
            packed = _packed(product, step, costs, steps) if product else None
            if product and packed:
                step.expr = ir.replace(step.expr, {product.reduction: packed})
            else:
                step.expr = ir.Rewriter(edit=_widened)(step.expr)
        steps.append(step)
    graph.steps = steps


def _is_narrow(expr: Expr) -> bool:
    return expr.op == "mul" and expr.dtype == "int32" and expr.args[0].dtype in BYTES


def _widened(_: Expr, expr: Expr) -> Expr:
    if not _is_narrow(expr):
        return expr
    return ir.cast(expr.args[0], "int32") * ir.cast(expr.args[1], "int32")


def _packed(product: Contraction, stage: Stage, costs: _Costs, steps: list[Step]) -> Expr | None:
    """The product on quads or on pairs. What it needs copied is added to `steps`."""
    if not product.has_weights or product.left.op != "load":
        return None
    if product.left_stride(product.depth[-1]) != 1:
        product = _with_dense_rows(product, stage, steps)
    *outer, (length, _) = loops = product.depth_loops
    words = dims.ceildiv(length, QUAD)
    values = _in_words(product, dims.estimate(length))
    signed = product.left.dtype == "int8"
    options = {
        run: cost + costs.of_rest * _share_of_rest(values, run, signed)
        for run, cost in costs.of_runs.items()
        if words % max(run, 1) == 0
    }
    run = min(options, key=options.__getitem__)
    direct = min(options[run], costs.of_pairs) / costs.of_planes
    if costs.may_transform and (found := transformed(product, stage, direct)):
        return found
    if options[run] > costs.of_pairs and pairs.has_shape_for_pairs(product):
        return pairs.on_pairs(product, stage, steps, {})

    source = product.left.data if length % QUAD == 0 else _with_slack(product.left, stage, steps)
    depth = ir.new_axes([*(extent for extent, _ in outer), words])
    strides = [*(stride for _, stride in loops[:-1]), QUAD]
    offset = dims.substitute(product.left.offset, dict.fromkeys(product.depth, 0))
    offset += dims.total(axis.dim * stride for axis, stride in zip(depth, strides, strict=True))
    left = ir.node("load", source.dtype, indices=(offset,), data=source)
    # Even an axis of one step stays, since a product is recognised by its sum.
    packed = replace(product, left=left, reduction=ir.node("reduce", "int32", axes=depth))
    term = ir.node("mul", "int32", (left, _weights(packed, values, run, signed)))
    return ir.node("reduce", "int32", (term,), axes=depth, data="add")


def _with_dense_rows(product: Contraction, user: Stage, steps: list[Step]) -> Contraction:
    """`product` on a copy of its left-hand side in which the depth is contiguous."""
    outer = [axis for axis in (*product.batch, *product.rows) if axis in product.left.leaves]
    axes = (*outer, *product.depth)
    copy = Buffer(product.left.data.name, product.left.dtype, tuple(a.extent for a in axes))
    steps.append(Stage(copy, axes, product.left, user.origins, flat=True))
    return replace(
        product, left=ir.node("load", copy.dtype, indices=(ir.position(axes),), data=copy)
    )


def _with_slack(left: Expr, user: Stage, steps: list[Step]) -> Buffer:
    """A copy that the last word, whose spare bytes meet weights of 0, does not reach beyond."""
    source = left.data
    copy = Buffer(source.name, source.dtype, (source.size + QUAD - 1,))
    (axis,) = axes = ir.new_axes(copy.shape)
    element = ir.node("load", source.dtype, indices=(axis.dim,), data=source)
    padded = ir.select(ir.inside(axis.dim, source.size), element, 0, lazy=True)
    steps.append(Stage(copy, axes, padded, user.origins, flat=True))
    return copy


def _in_words(product: Contraction, length: int) -> NDArray[Any]:
    """The weights as [batch, column, step, byte], with zeros to fill words and panels."""
    values = evaluate.view(product.right, [*product.batch, product.column, *product.depth])
    batch, columns = (dims.estimate(ir.extent_of(x)) for x in (product.batch, [product.column]))
    values = values.reshape(batch, columns, -1, length)
    padded: NDArray[Any] = np.pad(
        values, [(0, 0), (0, -columns % PANEL), (0, 0), (0, -length % QUAD)]
    )
    return padded.reshape(*padded.shape[:2], -1, QUAD)


def _safe_part(values: NDArray[Any], run: int, signed: bool) -> NDArray[Any]:
    """As much of [..., step, byte] as fits int8, and 16 bits for any left-hand side in each run."""
    kept: NDArray[Any] = np.clip(values, -128, 127)
    if run == 0:
        return kept
    if signed:
        runs = kept.reshape(-1, run, QUAD)
        room = np.full_like(runs[:, 0], (2**15 - 1) // 128)
        for step in range(run):
            room -= np.abs(np.clip(runs[:, step], -room, room, out=runs[:, step]))
        return kept
    halves = kept.reshape(-1, run, 2, 2)
    high = np.full_like(halves[:, 0, :, 0], (2**15 - 1) // 255)
    low = -high
    for step, byte in np.ndindex(run, 2):
        taken = halves[:, step, :, byte] = np.minimum(
            np.maximum(halves[:, step, :, byte], low), high
        )
        high -= np.maximum(taken, 0)
        low -= np.minimum(taken, 0)
    return kept


def split(
    values: NDArray[Any], run: int, signed: bool
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """What the panels hold, the rest's [entry, column, byte], and each entry's group and step."""
    values = np.ascontiguousarray(values)
    kept = _safe_part(values, run, signed)
    rest = (values - kept).reshape(-1, GROUP, *values.shape[-2:])
    places = np.argwhere(rest.view("int64")[..., 0].any(axis=1))
    rest = rest[places[:, 0], :, places[:, 1]]
    all_entries, all_places = [rest[:0]], [places[:0]]
    while len(rest):
        all_entries.append(_safe_part(np.ascontiguousarray(rest), min(run, 1), signed))
        all_places.append(places)
        rest = rest - all_entries[-1]
        remains = rest.any(axis=(1, 2))
        rest, places = rest[remains], places[remains]
    places = np.concatenate(all_places)
    order = np.lexsort(places.T[::-1])
    return kept, np.concatenate(all_entries)[order], places[order]


def _share_of_rest(values: NDArray[Any], run: int, signed: bool) -> float:
    """About how many entries there would be for each step of a group."""
    groups = values.reshape(-1, GROUP, *values.shape[2:])
    sample = groups[:: max(values.size // _SAMPLE, 1)]
    return len(split(sample, run, signed)[1]) / int(len(sample) * sample.shape[2])


def _weights(product: Contraction, values: NDArray[Any], run: int, signed: bool) -> Expr:
    def words(quads: NDArray[Any]) -> NDArray[Any]:
        return quads.astype("int8", order="C").view("<i4")[..., 0]

    kept, entries, places = split(values, run, signed)
    name, packing = product.right.data.name, Quads(run, bool(len(entries))).packing
    matrices = words(kept)[:, : product.column.extent].transpose(0, 2, 1)
    load = in_panels(name, matrices, product.batch, product.depth, product.column, packing)
    if not len(entries):
        return load
    starts = np.searchsorted(places[:, 0], np.arange(math.prod(values.shape[:2]) // GROUP + 1))
    extents = [dims.estimate(extent) for extent, _ in product.depth_loops]
    rest = np.column_stack([words(entries), *np.unravel_index(places[:, 1], extents)])
    parts = [part.ravel() for part in (load.data.data, starts, rest)]
    whole = ir.constant_buffer(name, np.concatenate(parts, dtype="int32"), packing)
    return ir.node("load", "int32", indices=load.indices, data=whole)
