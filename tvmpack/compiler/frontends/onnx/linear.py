"""Matrix products."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from tvmpack.compiler.frontends.onnx.node import Node, broadcast, broadcast_index, converts, expect
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Unsupported
from tvmpack.dims import Dim
from tvmpack.dtypes import is_float


class _Operand:
    """A tensor, perhaps seen with its last two axes swapped."""

    def __init__(self, buffer: Buffer, swapped: bool = False) -> None:
        self._buffer, self._swapped = buffer, swapped
        self.shape = self._ordered(buffer.shape)

    def _ordered(self, items: Sequence[Dim]) -> Sequence[Dim]:
        return [*items[:-2], items[-1], items[-2]] if self._swapped else items

    def __getitem__(self, index: Sequence[Dim]) -> Expr:
        return self._buffer[self._ordered(index)]


@converts("MatMul")
def matmul(n: Node) -> Buffer:
    return _product(n, _Operand(n[0]), _Operand(n[1]))


def _product(n: Node, a: _Operand, b: _Operand) -> Buffer:
    expect(bool(a.shape and b.shape), "its inputs must not be scalars")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    depth = n.graph.unify(a.shape[-1], b.shape[-1 - len(columns)], "the inner sizes")
    batch = n.broadcast_shape(a.shape[:-2], b.shape[:-2])

    def element(i: list[Dim]) -> Expr:
        outer, inner = i[: len(batch)], i[len(batch) :]
        left = [*broadcast_index(a.shape[:-2], outer), *inner[: len(rows)]]
        right, column = broadcast_index(b.shape[:-2], outer), inner[len(rows) :]
        return ir.reduce("add", [depth], lambda k: a[left + k] * b[right + k + column])

    return n.compute([*batch, *rows, *columns], element)


@converts("Gemm")
def gemm(n: Node) -> Buffer:
    a, b, c = n[0], n[1], n.optional(2)
    rank = len(a.shape)
    expect(len(b.shape) == 2 and (rank == 2 or n.opset >= 29), "its inputs must be matrices")
    alpha, beta = n.attr("alpha", 1.0), n.attr("beta", 1.0)
    if not is_float(a.dtype) and (alpha, beta) != (1, 1):
        raise Unsupported("scaled integers")
    swap_a, swap_b = n.attr("transA", 0) and rank > 1, n.attr("transB", 0)
    product = _product(n, _Operand(a, swap_a), _Operand(b, swap_b))
    if c is None or beta == 0:
        return n.map(lambda x: x * alpha, product)
    for size, wanted in zip(c.shape[::-1], product.shape[::-1], strict=False):
        if size != 1:
            n.graph.unify(size, wanted, "the sizes of C and the product")
    return n.compute(product.shape, lambda i: product[i] * alpha + broadcast(c, i) * beta)


def _labels(term: str, rank: int) -> list[str]:
    """One label for each axis. Those under an ellipsis are numbered from the right."""
    head, ellipsis, tail = term.partition("...")
    hidden = rank - len(head) - len(tail)
    expect(hidden >= 0 if ellipsis else hidden == 0, f'"{term}" does not fit {rank} axes')
    return [*head, *(f".{k}" for k in reversed(range(hidden))), *tail]


@converts("Einsum")
def einsum(n: Node) -> Buffer:
    equation = n.attr("equation").replace(" ", "")
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    valid = all(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", term) for term in [*terms, right])
    expect(valid and len(terms) == len(n.inputs), f'"{equation}" does not fit its inputs')
    operands = [(x, _labels(t, len(x.shape))) for x, t in zip(n.inputs, terms, strict=True)]
    sizes: dict[str, Dim] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.shape, strict=True):
            sizes[label] = n.broadcast_shape([sizes.get(label, 1)], [size])[0]
    if not arrow:
        right = "..." + "".join(sorted(c for c in sizes if c.isalpha() and left.count(c) == 1))
    hidden = sum(label.startswith(".") for label in sizes) if "..." in right else 0
    kept = _labels(right, len(right.replace("...", "")) + hidden)
    expect(len(set(kept)) == len(kept) and set(kept) <= set(sizes), f'"{right}" is no valid result')
    summed = [label for label in sizes if label not in kept]

    def term(index: list[Dim]) -> Expr:
        at = dict(zip(kept + summed, index, strict=True))
        loads = [broadcast(x, [at[label] for label in labels]) for x, labels in operands]
        return functools.reduce(Expr.__mul__, loads)

    return n.compute(
        [sizes[label] for label in kept],
        lambda i: ir.reduce("add", [sizes[label] for label in summed], lambda k: term(i + k)),
    )
