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


def _require_choices(n: Node, size: Dim) -> None:
    # A kernel replaces a bad index by 0 and reports it, so element 0 must exist.
    count = n[1].size
    n.graph.require(minimum(count, 1), size, "it cannot index an empty axis")
