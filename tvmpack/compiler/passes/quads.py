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
from tvmpack.compiler import choices
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.quads import GROUP, QUAD, Quads
from tvmpack.compiler.ir.steps import Stage
from tvmpack.compiler.passes.grid import MAX_STEPS
from tvmpack.compiler.passes.integer_winograd import transformed
from tvmpack.compiler.passes.pairs import on_pairs
from tvmpack.compiler.passes.requantise import BYTES, MAX_NEAREST, nearest
from tvmpack.compiler.passes.words import (
    Words,
    as_words,
    panels_of_words,
    sum_of_words,
    weights_by_word,
)
from tvmpack.compiler.schedules.cpu.machine import Machine

# So many weights are enough to tell how large the rest would be.
_SAMPLE = 1 << 15
_FEW_ROWS = 8


@dataclass(frozen=True)
class _Costs:
    """The time that four points of the depth take in each form."""

    of_runs: dict[int, float]  # by the lengths that the CPUs can use
    of_rest: float  # for each entry
    of_pairs: float = math.inf
    of_planes: float = math.inf  # Winograd's pairs, where that was seen to gain
    may_transform: bool = False


def _costs(machines: Sequence[Machine]) -> _Costs:
    """As the first, most demanding, CPU has them; the runs must be safe on all."""
    first, without_quads = machines[0], [m for m in machines if not m.quad_lanes]
    if any(m.multiplies_by_lane for m in without_quads):
        return _Costs({1: 1, 2: 1} if first.quad_lanes else {1: 1.33, 2: 1, 4: 0.85}, 2.5)
    in_halves = any(m.byte_lanes for m in without_quads)
    if first.quad_lanes:
        return _Costs({int(in_halves): 1}, 2, 2.5 if first.pair_lanes else math.inf)
    if in_halves:
        return _Costs({1: 1, 2: 0.85}, 1.2, 1.18, 1.18)
    return _Costs({0: 1}, 1.5, 0.8 if first.pair_lanes else math.inf, 0.75)


def pack_quads(graph: Graph, machines: Sequence[Machine], use_winograd: bool) -> None:
    costs, words = _costs(machines), Words()
    costs = replace(costs, may_transform=use_winograd and all(m.pair_lanes for m in machines))
    for step in graph.steps:
        if isinstance(step, Stage) and any(map(_is_narrow, ir.find(step.expr, "mul"))):
            product = step.nest.contraction
            packed = _packed(product, step, costs, words) if product else None
            if product and packed:
                step.expr = ir.replace(step.expr, {product.reduction: packed})
            else:
                step.expr = ir.Rewriter(edit=_widened)(step.expr)
        words.steps.append(step)
    graph.steps = words.steps


def _is_narrow(expr: Expr) -> bool:
    return expr.op == "mul" and expr.dtype == "int32" and expr.args[0].dtype in BYTES


def _widened(_: Expr, expr: Expr) -> Expr:
    """For a sum that is no matrix product. A short one, as of a depthwise filter, fits floats."""
    if expr.op != "reduce" or not _is_narrow(expr.args[0]):
        return expr
    source, weights = expr.args[0].args
    short = dims.at_most(ir.extent_of(expr.axes) * 255 * MAX_STEPS, MAX_NEAREST)
    dtype = "float32" if short else "int32"
    wide = ir.constant_buffer(weights.data.name, weights.data.data.astype(dtype))
    term = ir.cast(source, dtype) * ir.node("load", dtype, indices=weights.indices, data=wide)
    total = ir.reduce_over("add", expr.axes, term)
    return nearest(total) if short else total


def _packed(product: Contraction, stage: Stage, costs: _Costs, words: Words) -> Expr | None:
    """The product's sum on quads, or in whichever other form is faster."""
    if not product.has_weights or product.left.op != "load":
        return None
    product = words.with_dense_rows(product, stage)
    values, signed = weights_by_word(product, QUAD), product.left.dtype == "int8"
    length = dims.ceildiv(product.depth_loops[-1][0], QUAD)
    options = {
        run: cost + costs.of_rest * _share_of_rest(values, run, signed)
        for run, cost in costs.of_runs.items()
        if length % max(run, 1) == 0
    }
    run = min(options, key=options.__getitem__)
    of_pairs = costs.of_pairs * _overhead_of_pairs(product)
    direct = min(options[run], of_pairs) / costs.of_planes
    if costs.may_transform and (found := transformed(product, stage, direct)):
        return found
    best = "pairs" if of_pairs < options[run] else "quads"
    offered = ["quads", "pairs"] if of_pairs < math.inf else []
    if choices.of_layer(stage).pick("words", best, offered) == "pairs":
        return on_pairs(product, stage, words)
    counted = words.counted(product, stage, product.left.dtype)
    return sum_of_words(counted, _weights(counted, values, run, signed))


def _overhead_of_pairs(product: Contraction) -> float:
    """They take a wider copy of the left-hand side, and few rows wait for twice the weights."""
    rows = ir.extent_of(product.rows)
    fewest = dims.substitute(rows, dict.fromkeys(dims.leaves(rows), 1))
    return 1 + 5 / dims.estimate(product.column.extent) + dims.at_most(fewest, _FEW_ROWS)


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
    kept, entries, places = split(values, run, signed)
    packing = Quads(run, bool(len(entries))).packing
    load = panels_of_words(product, kept, packing)
    if not len(entries):
        return load
    starts = np.searchsorted(places[:, 0], np.arange(math.prod(values.shape[:2]) // GROUP + 1))
    extents = [dims.estimate(extent) for extent, _ in product.depth_loops]
    rest = np.column_stack([as_words(entries), *np.unravel_index(places[:, 1], extents)])
    parts = [part.ravel() for part in (load.data.data, starts, rest)]
    whole = ir.constant_buffer(load.data.name, np.concatenate(parts, dtype="int32"), packing)
    return ir.node("load", "int32", indices=load.indices, data=whole)
