"""TopK as a tournament: each block of candidates sends its best k to the next round."""

from __future__ import annotations

from tvmpack import dims
from tvmpack.compiler.frontends.onnx.node import Node, axis_in, converts, expect, put
from tvmpack.compiler.frontends.onnx.scatter import limit_comparisons
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr, apply
from tvmpack.dims import Dim
from tvmpack.dtypes import is_float

_SMALLEST_BLOCK = 32


def _beats(a: Expr, b: Expr, is_earlier: Expr, largest: bool) -> Expr:
    """NaN counts as the largest value, and of two equal ones the earlier wins."""

    def below(x: Expr, y: Expr) -> Expr:
        if not is_float(x.dtype):
            return apply("lt", x, y)
        return ir.both(apply("eq", x, x), apply("not", apply("le", y, x)))

    a, b = (b, a) if largest else (a, b)
    return ir.select(is_earlier, apply("not", below(b, a)), below(a, b))


def _winners(n: Node, x: Buffer, axis: int, k: Dim, block: Dim, largest: bool) -> Buffer:
    """The positions of each block's best `k`, in order."""
    length = x.shape[axis]
    is_final = block == length
    limit_comparisons(n, length * block)

    def rank(i: list[Dim]) -> Expr:
        def wins(j: list[Dim]) -> Expr:
            at = j[0] if is_final else i[axis] // block * block + j[0]
            is_earlier = apply("lt", ir.index(at), ir.index(i[axis]))
            won = ir.cast(_beats(x[put(i, [axis], [at])], x[i], is_earlier, largest), "int32")
            return ir.select(ir.inside(at, length), won, 0, lazy=True)

        return ir.reduce("add", [block], wins)

    ranks = n.compute(x.shape, rank)

    def holder(i: list[Dim]) -> Expr:
        first, place = (0, i[axis]) if is_final else (i[axis] // k * block, i[axis] % k)

        def if_it_is(j: list[Dim]) -> Expr:
            at = first + j[0]
            found = apply("eq", ranks[put(i, [axis], [at])], ir.index(place, "int32"))
            return ir.select(ir.inside(at, length), ir.select(found, ir.index(at), 0), 0, lazy=True)

        return ir.reduce("max", [block], if_it_is)

    count = k if is_final else length // block * k + dims.minimum(length % block, k)
    return n.compute(put(x.shape, [axis], [count]), holder)


def _picked(n: Node, x: Buffer, axis: int, positions: Buffer) -> Buffer:
    def element(i: list[Dim]) -> Expr:
        return x[put(i, [axis], [ir.lookup(positions[i], x.shape[axis], from_end=False)])]

    return n.compute(positions.shape, element)


@converts("TopK")
def top_k(n: Node) -> list[Buffer]:
    n.ignore("sorted")
    values, largest = n[0], n.attr("largest", 1)
    axis = axis_in(n.attr("axis", -1), len(values.shape))
    counts = [n.attr("k")] if n.opset < 10 else n.sizes(1, "K")
    expect(len(counts) == 1, "it takes one K")
    k, indices = counts[0], None
    n.graph.require(k, values.shape[axis], "K must not exceed the length of its axis")
    while True:
        length = block = values.shape[axis]
        if isinstance(length, int) and isinstance(k, int) and k > 0:
            block = min(length, max(4 * k, _SMALLEST_BLOCK))
        winners = _winners(n, values, axis, k, block, largest)
        values = _picked(n, values, axis, winners)
        indices = winners if indices is None else _picked(n, indices, axis, winners)
        if block == length:
            return [values, indices]
