"""Sorting, selecting, running totals, scattering and suppression.

On a CPU each is a routine in `runtime/routines/`. A GPU has the steps of `parallel.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir import parallel
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Foreign
from tvmpack.dims import Dim
from tvmpack.dtypes import arithmetic_type, is_float, itemsize

# In the order of routines.h.
_TYPES = ("float32", "float64", "int64")
_OPS = ("add", "mul", "min", "max", "replace")
# An element takes about as long as this many multiply-adds of a tile.
_STEP_COST = 32
_SIGN = 2**63
_RANKED_BYTES = _BOX_BYTES = 16


class Routine(NamedTuple):
    name: str
    sizes: tuple[Dim, ...]
    scratch: Dim
    work: Dim


def _run(
    graph: Graph,
    name: str,
    reads: Sequence[Buffer],
    results: Sequence[tuple[str, Sequence[Dim]]],
    sizes: Sequence[Dim],
    scratch: Dim = 0,
) -> list[Buffer]:
    routine = Routine(name, tuple(sizes), scratch, dims.total(x.size for x in reads) * _STEP_COST)
    writes = [Buffer(graph.origin.name, dtype, tuple(shape)) for dtype, shape in results]
    graph.steps.append(Foreign(routine, list(reads), list(writes), (graph.origin,), False))
    return writes


def _as(graph: Graph, x: Buffer, dtype: str) -> Buffer:
    return x if x.dtype == dtype else graph.compute(x.shape, lambda i: ir.cast(x[i], dtype))


def _widened(graph: Graph, x: Buffer) -> Buffer:
    return _as(graph, x, arithmetic_type(x.dtype) if is_float(x.dtype) else "int64")


def _keys(graph: Graph, x: Buffer) -> Buffer:
    """Values of one of `_TYPES` in the same order."""
    if x.dtype != "uint64":
        return _widened(graph, x)
    return graph.compute(x.shape, lambda i: ir.cast(ir.apply("xor", x[i], _SIGN), "int64"))


def sort(graph: Graph, values: Buffer, wanted: Dim, descending: bool = False) -> Buffer:
    """The positions of the first `wanted` along the last axis. NaN is the largest value, and of
    equal ones the earlier comes first."""
    keys, (*rows, length) = _keys(graph, values), values.shape
    if keys.data is not None and isinstance(wanted, int):
        order = np.argsort(keys.data[..., ::-1] if descending else keys.data, kind="stable")
        order = dims.estimate(length) - 1 - order[..., ::-1] if descending else order
        return ir.constant_buffer(graph.origin.name, order[..., :wanted].astype("int64"))
    if graph.on_gpu:
        return parallel.sort(graph, keys, wanted, descending)
    room = dims.minimum(length, 3 * wanted + 16)
    sizes = [_TYPES.index(keys.dtype), dims.product(rows), length, wanted, room, int(descending)]
    result = ("int64", [*rows, wanted])
    return _run(graph, "sort", [keys], [result], sizes, 2 * room * _RANKED_BYTES)[0]


def select(graph: Graph, flags: Buffer) -> Buffer:
    """The positions of a vector's true elements. Their count is a measured size."""
    if flags.data is not None:
        return ir.constant_buffer(graph.origin.name, np.flatnonzero(flags.data).astype("int64"))
    if graph.on_gpu:
        return parallel.select(graph, flags)
    results = [("int64", flags.shape), ("int64", ())]
    positions, count = _run(graph, "select", [flags], results, flags.shape)
    return graph.compute([graph.measure(count, "count", flags.size)], positions.__getitem__)


def accumulate(graph: Graph, x: Buffer, axis: int, op: str, backwards: bool = False) -> Buffer:
    """Running sums or products, each with its own element. 16-bit floats give float32."""
    if graph.on_gpu or x.data is not None or dims.at_most(x.shape[axis], parallel.FAN):
        return parallel.accumulate(graph, x, axis, op, backwards)
    wide = _widened(graph, x)
    rows, inner = dims.product(x.shape[:axis]), dims.product(x.shape[axis + 1 :])
    sizes = [_TYPES.index(wide.dtype), rows, x.shape[axis], inner, _OPS.index(op), int(backwards)]
    (totals,) = _run(graph, "accumulate", [wide], [(wide.dtype, x.shape)], sizes, inner * 8)
    return _as(graph, totals, arithmetic_type(x.dtype))


def scatter(
    graph: Graph, x: Buffer, targets: Buffer, updates: Buffer, axis: int, op: str = "replace"
) -> Buffer:
    """`x`, with each update combined into the position along `axis` that its target gives.

    `targets` are in range, and have the first axes of `updates`. 16-bit sums give float32.
    """
    dtype = x.dtype if op == "replace" else arithmetic_type(x.dtype)
    if graph.on_gpu or all(given.data is not None for given in (x, targets, updates)):
        return parallel.scatter(graph, x, targets, updates, axis, op)
    reorders = op in ("min", "max") and dtype == "uint64"
    if op != "replace":
        x, updates = ((_keys if reorders else _widened)(graph, given) for given in (x, updates))
    rank = len(targets.shape)
    sizes = [_TYPES.index(x.dtype) if op != "replace" else 0, itemsize(x.dtype), _OPS.index(op)]
    shape = [dims.product(x.shape[:axis]), x.shape[axis], targets.shape[axis]]
    shape += [dims.product(x.shape[axis + 1 : rank]), dims.product(x.shape[rank:])]
    reads = [x, targets, updates]
    (result,) = _run(graph, "scatter", reads, [(x.dtype, x.shape)], [*sizes, *shape])
    if reorders:
        return graph.compute(x.shape, lambda i: ir.apply("xor", ir.cast(result[i], dtype), _SIGN))
    return _as(graph, result, dtype)


def suppress(
    graph: Graph, boxes: Buffer, scores: Buffer, most: Dim, overlap: Expr, least: Expr | None
) -> Buffer:
    """For each batch and class, the best `most` boxes that overlap no better one, and then -1s.

    A box is its two lower ends and then its two upper ones. Scores must be above `least`.
    """
    if graph.on_gpu:
        return parallel.suppress(graph, boxes, scores, most, overlap, least)
    limits = graph.compute(
        [2], lambda i: ir.select(ir.inside(i[0], 1), overlap, 0 if least is None else least)
    )
    sizes = [*scores.shape, most, int(least is not None)]
    scratch = 2 * scores.shape[2] * _RANKED_BYTES + most * _BOX_BYTES
    result = ("int64", [*scores.shape[:2], most])
    return _run(graph, "suppress", [boxes, scores, limits], [result], sizes, scratch)[0]
