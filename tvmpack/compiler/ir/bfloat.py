"""Products on bfloat16, in which a 32-bit word holds two neighbouring points of the depth.

A product is one of them if its left-hand side is stored as bfloat16. It then rounds its right-hand
side to that type too, and attention its probabilities. The sums are float32.
"""

from __future__ import annotations

from dataclasses import dataclass

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction, recognise_attention
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.ir.nest import Nest
from tvmpack.dims import Axis, Dim

BFLOAT = "bfloat16"
# Weights as words in the usual panels. For Arm's bfmmla, each block of two words by four columns
# is stored column by column.
IN_PAIRS, IN_BLOCKS = "bfloat16 pairs", "bfloat16 blocks"
# The innermost loop of the depth is padded to a multiple of so many points.
POINTS = {IN_PAIRS: 2, IN_BLOCKS: 4}


def products_of(nest: Nest) -> list[Contraction]:
    """Those that run on tiles. The first reads its left-hand side from a tensor."""
    if attention := recognise_attention(nest.expr, nest.loops):
        return [attention.scores, attention.output]
    return [nest.contraction] if nest.contraction else []


def multiplies_bfloats(nest: Nest) -> bool:
    return any(product.left.dtype == BFLOAT for product in products_of(nest))


def padded(extent: Dim, packing: str) -> Dim:
    return dims.round_up(extent, POINTS[packing])


@dataclass(frozen=True)
class InWords(Contraction):
    """The same product as a tile sees it: the depth counts words, and `right` gives one."""

    words: tuple[Axis, ...]

    @property
    def depth(self) -> tuple[Axis, ...]:
        return self.words

    @property
    def packing(self) -> str:
        return super().packing or IN_PAIRS


def in_words(product: Contraction) -> InWords:
    *outer, inner = product.depth
    word = Axis(f"{inner.name}w", padded(inner.extent, product.packing or IN_PAIRS) // 2)

    def at(side: Expr, half: int = 0) -> Expr:
        return ir.substitute(side, {inner: 2 * word.dim + half})

    left, right = product.left, at(product.right)
    if left.dtype != BFLOAT:  # attention's probabilities
        table = left.args[0]
        table = ir.node("table", BFLOAT, (narrowed(table.args[0]),), axes=table.axes)
        left = ir.node("at", BFLOAT, (table,), indices=(2 * word.dim,))
    else:
        left = at(left)
    if not product.packing:
        low, high = narrowed(right), narrowed(at(product.right, 1))
        if inner.extent % 2 != 0:
            high = ir.select(ir.inside(2 * word.dim + 1, inner.extent), high, 0, lazy=True)
        right = ir.node("pair", "float32", (low, high))
    parts = product.batch, product.rows, product.column
    return InWords(product.reduction, left, right, *parts, (*outer, word))


def narrowed(value: Expr) -> Expr:
    """As bfloat16. A padded or joined tensor stays a choice between its parts."""
    if value.op == "guard":
        return ir.select(value.args[0], *map(narrowed, value.args[1:]), lazy=True)
    return ir.rounded(ir.widened(value), BFLOAT)
