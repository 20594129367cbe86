"""Operators that take their indices from data. Every index is checked."""

from __future__ import annotations

from tvmpack.compiler.frontends.onnx.node import Node, axis_in, converts, expect, put
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.dims import Dim, minimum


@converts("Gather")
def gather(n: Node) -> Buffer:
    x, indices = n[0], n[1]
    axis = axis_in(n.attr("axis", 0), len(x.shape))
    end = axis + len(indices.shape)
    _require_choices(n, x.shape[axis])

    def element(i: list[Dim]) -> Expr:
        return x[[*i[:axis], ir.lookup(indices[i[axis:end]], x.shape[axis]), *i[end:]]]

    return n.compute([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]], element)


@converts("GatherElements")
def gather_elements(n: Node) -> Buffer:
    x, indices = n[0], n[1]
    axis = axis_in(n.attr("axis", 0), len(x.shape))
    expect(len(indices.shape) == len(x.shape), "data and indices have different ranks")
    _require_choices(n, x.shape[axis])
    for other, (wanted, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis:
            n.graph.require(wanted, size, f"indices are larger than the data on axis {other}")
    return n.compute(
        indices.shape, lambda i: x[put(i, [axis], [ir.lookup(indices[i], x.shape[axis])])]
    )


@converts("GatherND")
def gather_nd(n: Node) -> Buffer:
    x, indices, batch = n[0], n[1], n.attr("batch_dims", 0)
    outer = len(indices.shape) - 1
    expect(0 <= batch <= outer, "batch_dims does not fit the indices")
    depth = indices.shape[-1]
    expect(isinstance(depth, int) and batch + depth <= len(x.shape), "its indices are too long")
    assert isinstance(depth, int)
    for axis in range(batch):
        n.graph.unify(x.shape[axis], indices.shape[axis], "the batch sizes")
    sizes = x.shape[batch : batch + depth]
    for size in sizes:
        _require_choices(n, size)

    def element(i: list[Dim]) -> Expr:
        picked = [ir.lookup(indices[[*i[:outer], k]], size) for k, size in enumerate(sizes)]
        return x[[*i[:batch], *picked, *i[outer:]]]

    return n.compute([*indices.shape[:-1], *x.shape[batch + depth :]], element)


@converts("OneHot")
def one_hot(n: Node) -> Buffer:
    indices, depths, values = n[0], n.sizes(1, "depth"), n[2]
    expect(len(depths) == 1 and values.shape == (2,), "it takes one depth and two values")
    axis = axis_in(n.attr("axis", -1), len(indices.shape) + 1)

    def element(i: list[Dim]) -> Expr:
        index = ir.cast(indices[[*i[:axis], *i[axis + 1 :]]], "int64")
        hot = ir.apply("eq", index, ir.index(i[axis]))
        if n.opset >= 11 and not indices.dtype.startswith("uint"):
            hot = ir.apply("or", hot, ir.apply("eq", index, ir.index(i[axis] - depths[0])))
        return ir.select(hot, values[[1]], values[[0]])

    return n.compute([*indices.shape[:axis], depths[0], *indices.shape[axis:]], element)


@converts("ReverseSequence")
def reverse_sequence(n: Node) -> Buffer:
    x, lengths, batch, time = n[0], n[1], n.attr("batch_axis", 1), n.attr("time_axis", 0)
    expect(
        {batch, time} == {0, 1} and len(x.shape) > len(lengths.shape) == 1, "its axes do not fit"
    )
    n.graph.unify(lengths.shape[0], x.shape[batch], "the batches")

    def element(i: list[Dim]) -> Expr:
        length = ir.lookup(lengths[[i[batch]]], x.shape[time] + 1, from_end=False)
        mirrored = ir.index(length) - ir.index(i[time] + 1)
        source = ir.select(ir.apply("lt", mirrored, 0), ir.index(i[time]), mirrored)
        return x[put(i, [time], [ir.lookup(source, x.shape[time], from_end=False)])]

    return n.compute(x.shape, element)


def _require_choices(n: Node, size: Dim) -> None:
    # A kernel replaces a bad index by 0 and reports it, so element 0 must exist.
    count = n[1].size
    n.graph.require(minimum(count, 1), size, "it cannot index an empty axis")
