"""Recognise matrix products in all their forms: matmul, batch matmul, convolution, einsum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Expr
from tvmpack.dims import Axis, Dim

# Constant right-hand sides are stored in panels of this many columns, whatever the CPU, so that
# one params file serves every vector width.
PANEL = 16
# The packing of a product whose sides both hold two int16 in each element.
PAIRS = "pairs"


@dataclass(frozen=True)
class Contraction:
    """`sum over depth of left[batch, rows, depth] * right[batch, depth, column]`."""

    reduction: Expr
    left: Expr
    right: Expr
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    column: Axis

    @property
    def depth(self) -> tuple[Axis, ...]:
        return self.reduction.axes

    @property
    def packing(self) -> str:
        return self.right.data.packing if self.right.op == "load" else ""

    @property
    def has_weights(self) -> bool:
        """Whether the right-hand side is a constant, and so can be packed at build time."""
        if self.right.op != "load":
            return False
        source = self.right.data
        static = all(isinstance(leaf, Axis) for leaf in self.right.leaves) and not any(
            dims.leaves(axis.extent) for axis in (*self.batch, *self.depth, self.column)
        )
        return bool(self.packing) or (source.data is not None and static)

    @property
    def computes_left(self) -> bool:
        """Whether the kernel makes the left-hand side itself, as of a fused depthwise layer."""
        return self.left.op == "at"

    def left_stride(self, axis: Axis) -> Dim:
        step = dims.stride(self.left.offset, axis)
        assert step is not None
        return step

    @property
    def depth_loops(self) -> list[tuple[Dim, Dim]]:
        """The extent and the left-hand stride of each, with contiguous ones merged."""
        loops: list[tuple[Dim, Dim]] = []
        for axis in self.depth:
            extent, step = axis.extent, self.left_stride(axis)
            if loops and loops[-1][1] == extent * step:
                extent = extent * loops.pop()[0]
            loops.append((extent, step))
        return loops


def factors(reduction: Expr) -> tuple[Expr, Expr] | None:
    """The two tensors, each perhaps padded, of a sum of products. 16-bit ones keep their type."""
    if reduction.op != "reduce" or reduction.data != "add" or reduction.args[0].op != "mul":
        return None
    a, b = map(ir.unwidened, reduction.args[0].args)
    return (a, b) if a is not b and all(x.op == "at" or is_move(x) for x in (a, b)) else None


def is_move(expr: Expr) -> bool:
    """Whether `expr` only picks elements by their position."""
    ops = {part.op for part in ir.walk(expr)}
    plain = all(part.children == part.args for part in ir.walk(expr))
    return expr.op in ("load", "guard") and plain and ops <= _MOVE_OPS


_MOVE_OPS = {"load", "guard", "inside", "and", "const"}


def any_product(expr: Expr, loops: Sequence[Axis]) -> Contraction | None:
    """The contraction in `expr`, if it has one whose columns are the innermost loop."""
    reductions = [e for e in ir.walk(expr, stop=ir.LOOPS) if e.op == "reduce"]
    pair = factors(reductions[0]) if len(reductions) == 1 and loops else None
    if pair is None or not reductions[0].leaves.issuperset(loops):
        return None
    reduction, column = reductions[0], loops[-1]
    left, right = pair[::-1] if column in pair[0].leaves else pair
    if column in left.leaves:
        return None
    if any(reduction in ir.walk(guard) for guard in ir.find(expr, "guard")):
        return None
    batch = tuple(axis for axis in loops[:-1] if axis in right.leaves)
    rows = tuple(axis for axis in loops[:-1] if axis not in right.leaves)
    return Contraction(reduction, left, right, batch, rows, column)


def recognise(expr: Expr, loops: Sequence[Axis]) -> Contraction | None:
    """The same, if it suits a CPU's tiles, which read the left-hand side in place."""
    found = any_product(expr, loops)
    if found is None or found.left.op == "guard" or found.right.op == "at":
        return None
    steps = [dims.stride(found.left.offset, axis) for axis in found.depth]
    if any(step is None or any(isinstance(x, Axis) for x in dims.leaves(step)) for step in steps):
        return None
    # Packing a matrix at run time for a single row costs more than the product itself.
    return found if found.rows or found.has_weights else None


@dataclass(frozen=True)
class Attention:
    """Two contractions, joined by a computation on each row of the first one's result."""

    scores: Contraction
    scores_table: Expr
    output: Contraction


def recognise_attention(expr: Expr, loops: Sequence[Axis]) -> Attention | None:
    output = recognise(expr, loops)
    if (
        output is None
        or not output.computes_left
        or output.left.offset != ir.position(output.depth)
    ):
        return None
    for table in ir.find(output.left, "table"):
        scores = recognise(table.args[0], [*loops[:-1], *table.axes])
        if scores and scores.rows == output.rows and len(ir.loop_nodes(table)) == 2:
            return Attention(scores, table, output)
    return None
