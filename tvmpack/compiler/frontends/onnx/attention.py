"""Attention and rotary embeddings. Heads are [batch, head, position, feature] throughout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tvmpack import dims
from tvmpack.compiler.frontends.onnx.movement import concatenated, reshaped, transposed
from tvmpack.compiler.frontends.onnx.node import Node, broadcast, converts, dtype_of, expect, put
from tvmpack.compiler.frontends.onnx.reductions import fold
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr, apply, select
from tvmpack.compiler.ir.graph import Unsupported
from tvmpack.dims import Dim
from tvmpack.dtypes import arithmetic_type, is_float


def split_heads(n: Node, x: Buffer, heads: Dim | None) -> Buffer:
    is_fixed = isinstance(heads, int) and heads > 0
    expect(len(x.shape) == 3 and is_fixed, "it needs 3 axes and a fixed number of heads")
    assert heads is not None
    return transposed(n, reshaped(n, x, [*x.shape[:2], heads, x.shape[2] // heads]), [0, 2, 1, 3])


def join_heads(n: Node, x: Buffer) -> Buffer:
    batch, heads, length, features = x.shape
    return reshaped(n, transposed(n, x, [0, 2, 1, 3]), [batch, length, heads * features])


def after(n: Node, past: Buffer | None, x: Buffer) -> Buffer:
    expect(past is None or past.dtype == x.dtype, "its past has another type")
    return x if past is None else concatenated(n, [past, x], 2)


@dataclass
class Weighting:
    """What happens to the scores before the softmax."""

    scale: float | None = None
    softcap: float = 0
    biases: list[Buffer] = field(default_factory=list)
    # Each tells from a score's index whether its key may be seen.
    conditions: list[Callable[[list[Dim]], Expr]] = field(default_factory=list)
    in_float64: bool = False

    def limit_distance(self, first: Callable[[Dim], Expr], behind: int, ahead: int) -> None:
        """`first` gives the position of a batch entry's first query. -1 is no limit."""

        def distance(i: list[Dim]) -> Expr:
            return ir.index(i[3] - i[2]) - first(i[0])

        if behind >= 0:
            self.conditions.append(lambda i: apply("le", -behind, distance(i)))
        if ahead >= 0:
            self.conditions.append(lambda i: apply("le", distance(i), ahead))


def attend(n: Node, q: Buffer, k: Buffer, v: Buffer, how: Weighting) -> list[Buffer]:
    """The output, then the scores: scaled, capped, masked, and after the softmax.

    Fusion turns the steps into one kernel, unless the scores are used elsewhere too.
    """
    expect(len(q.shape) == len(k.shape) == len(v.shape) == 4, "its inputs have different ranks")
    expect(q.dtype == k.dtype and is_float(q.dtype), "its inputs must be floats of one type")
    if v.dtype != q.dtype:
        raise Unsupported("values of another type than the queries")
    unify, dtype = n.graph.unify, arithmetic_type(q.dtype)
    batch = unify(q.shape[0], unify(k.shape[0], v.shape[0], "the batches"), "the batches")
    keys = unify(k.shape[2], v.shape[2], "the numbers of keys and values")
    depth = unify(q.shape[3], k.shape[3], "the sizes of queries and keys")
    key_heads = unify(k.shape[1], v.shape[1], "the heads of keys and values")
    group = q.shape[1] // key_heads
    unify(group * key_heads, q.shape[1], "the query heads and a multiple of the key heads")
    shape = [batch, q.shape[1], q.shape[2], keys]

    def product(i: list[Dim]) -> Expr:
        row = [i[0], i[1] // group, i[3]]
        total = ir.reduce("add", [depth], lambda d: q[i[:3] + d] * k[row + d])
        return total * (1 / apply("sqrt", ir.index(depth, dtype)) if scale is None else scale)

    scale = how.scale if how.scale is not None or not isinstance(depth, int) else depth**-0.5
    scaled = capped = n.compute(shape, product)
    if how.softcap > 0:
        capped = n.map(lambda s: apply("tanh", s / how.softcap) * how.softcap, scaled)
    masked = _masked(n, capped, how)
    wide = n.map(lambda s: ir.cast(s, "float64"), masked) if how.in_float64 else masked
    weights = _softmax(n, wide, dtype)

    def output(i: list[Dim]) -> Expr:
        head = [i[0], i[1] // group]
        return ir.reduce("add", [keys], lambda j: weights[i[:3] + j] * v[[*head, *j, i[3]]])

    return [n.compute([*shape[:3], v.shape[3]], output), scaled, capped, masked, weights]


def _masked(n: Node, scores: Buffer, how: Weighting) -> Buffer:
    for bias in how.biases:
        expect(len(bias.shape) <= 4, "its mask has too many axes")
        for size, wanted in zip(bias.shape[::-1], scores.shape[::-1], strict=False):
            if size != 1:
                n.graph.unify(size, wanted, "the sizes of the mask and the scores")

    def element(i: list[Dim]) -> Expr:
        score, visible = scores[i], [condition(i) for condition in how.conditions]
        for bias in (broadcast(buffer, i) for buffer in how.biases):
            if bias.dtype == "bool":
                visible.append(bias)
            else:
                # A hidden key has no effect, even if its score is infinite or NaN.
                visible.append(apply("ne", bias, -math.inf))
                score = score + ir.cast(bias, score.dtype)
        return select(ir.both(*visible), score, -math.inf)

    return n.compute(scores.shape, element) if how.biases or how.conditions else scores


def _softmax(n: Node, scores: Buffer, dtype: str) -> Buffer:
    """A query that sees no key gives zeros."""
    top = fold(n, "max", scores, [3])
    top = n.map(lambda t: select(apply("eq", t, -math.inf), 0, t), top)
    powers = n.map(lambda s, t: apply("exp", s - t), scores, top)

    def share(power: Expr, total: Expr) -> Expr:
        return ir.cast(power * select(apply("eq", total, 0), 0, 1 / total), dtype)

    return n.map(share, powers, fold(n, "add", powers, [3]))


def in_type(n: Node, x: Buffer, dtype: str) -> Buffer:
    return x if x.dtype == dtype else n.graph.rounded(x, dtype)


@converts("Attention")
def attention(n: Node) -> list[Buffer]:
    q, k, v, mask, lengths = n[0], n[1], n[2], n.optional(3), n.optional(6)
    query_heads, key_heads, packed = n.attr("q_num_heads"), n.attr("kv_num_heads"), len(q.shape) < 4
    if packed:
        q, k, v = (split_heads(n, *x) for x in [(q, query_heads), (k, key_heads), (v, key_heads)])
    past = n.optional(4)
    expect((past is None) == (n.optional(5) is None), "it needs both past keys and past values")
    k, v = after(n, past, k), after(n, n.optional(5), v)
    expect(len(k.shape) == 4, "its inputs have different ranks")
    how = Weighting(n.attr("scale"), n.attr("softcap", 0))
    how.in_float64 = dtype_of(n.attr("softmax_precision", 1)) == "float64"
    if mask is not None:
        how.biases.append(_full_length(n, mask, k.shape[2]))
    if lengths is not None:
        expect(past is None and len(lengths.shape) == 1, "nonpad_kv_seqlen does not fit")
        n.graph.unify(lengths.shape[0], q.shape[0], "the batches")
        how.conditions.append(lambda i: apply("lt", ir.index(i[3]), lengths[i[:1]]))

    def first(entry: Dim) -> Expr:
        if lengths is not None:
            return lengths[[entry]] - ir.index(q.shape[2])
        return ir.index(past.shape[2] if past else 0)

    ahead = n.attr("right_window_size", -1)
    how.limit_distance(first, n.attr("left_window_size", -1), 0 if n.attr("is_causal") else ahead)
    output, *scores = attend(n, q, k, v, how)
    shown = scores[n.choice("qk_matmul_output_mode", 0, 1, 2, 3)]
    return [join_heads(n, output) if packed else output, k, v, shown]


def _full_length(n: Node, mask: Buffer, keys: Dim) -> Buffer:
    """Keys beyond the end of a mask are hidden."""
    if not mask.shape or not (is_float(mask.dtype) or mask.dtype == "bool"):
        raise Unsupported("a mask of integers, or without axes")
    if mask.shape[-1] == 1 and keys != 1 and n.opset < 24:
        raise Unsupported("a mask of one key, which opset 23 may broadcast or pad")
    length = mask.shape[-1]
    if length == keys:
        return mask
    n.graph.require(length, keys, "its mask must not be longer than its keys")
    n.graph.require(dims.minimum(keys, 1), length, "its mask must not be empty")
    hidden = ir.const(False if mask.dtype == "bool" else -math.inf, mask.dtype)

    # Not a padding, whose guard would keep the scores out of the attention schedule.
    def element(i: list[Dim]) -> Expr:
        nearest = mask[[*i[:-1], dims.minimum(i[-1], length - 1)]]
        return select(ir.inside(i[-1], length), nearest, hidden)

    return n.compute([*mask.shape[:-1], keys], element)


def rotated(
    n: Node,
    x: Buffer,
    tables: Sequence[Buffer],
    row: Callable[[Dim, Dim], list[Dim]],
    interleaved: bool,
) -> Buffer:
    """Turn pairs of features. `row` finds a batch entry's position in the cosines and sines."""
    expect(all(t.dtype == x.dtype for t in tables), "its cosines and sines have another type")
    expect(tables[0].shape == tables[1].shape, "its cosines and sines differ in shape")
    half, features, dtype = tables[0].shape[-1], x.shape[3], arithmetic_type(x.dtype)
    n.graph.require(2 * half, features, "it cannot rotate more features than a head has")

    def element(i: list[Dim]) -> Expr:
        pair, side = (i[3], i[4]) if interleaved else (i[4], i[3])
        cos, sin = (table[[*row(i[0], i[2]), pair]] for table in tables)
        own, other = (2 * pair + s if interleaved else s * half + pair for s in (side, 1 - side))
        return x[[*i[:3], own]] * cos + x[[*i[:3], other]] * sin * ir.index(2 * side - 1, dtype)

    pairs = n.compute([*x.shape[:3], *([half, 2] if interleaved else [2, half])], element)
    turned = reshaped(n, in_type(n, pairs, x.dtype), [*x.shape[:3], 2 * half])
    if features == 2 * half:
        return turned
    rest_shape = put(x.shape, [3], [features - 2 * half])
    rest = n.compute(rest_shape, lambda i: x[[*i[:3], i[3] + 2 * half]])
    return concatenated(n, [turned, rest], 3)


def row_by_id(n: Node, x: Buffer, ids: Buffer, table: Buffer) -> Callable[[Dim, Dim], list[Dim]]:
    expect(len(ids.shape) == len(table.shape) == 2, "its position ids and tables must be matrices")
    _unify_positions(n, x, ids)
    n.graph.require(1, table.shape[0], "its tables must not be empty")
    return lambda b, s: [ir.lookup(broadcast(ids, [b, s]), table.shape[0], from_end=False)]


def _unify_positions(n: Node, x: Buffer, table: Buffer) -> None:
    if table.shape[0] != 1:
        n.graph.unify(table.shape[0], x.shape[0], "the batches")
    n.graph.unify(table.shape[1], x.shape[2], "the numbers of positions")


@converts("RotaryEmbedding")
def rotary_embedding(n: Node) -> Buffer:
    cos, ids, heads = n[1], n.optional(3), n.attr("num_heads")
    x = n[0] if len(n[0].shape) == 4 else split_heads(n, n[0], heads)

    def own_row(b: Dim, s: Dim) -> list[Dim]:
        return [0 if cos.shape[0] == 1 else b, s]

    if ids is None:
        expect(len(cos.shape) == 3, "without position ids its tables must have 3 axes")
        _unify_positions(n, x, cos)
    row = own_row if ids is None else row_by_id(n, x, ids, cos)
    size = n.attr("rotary_embedding_dim") or x.shape[3]
    n.graph.unify(size, 2 * cos.shape[-1], "the rotated features and twice the tables' width")
    result = rotated(n, x, [cos, n[2]], row, n.attr("interleaved", 0))
    return result if x is n[0] else join_heads(n, result)
