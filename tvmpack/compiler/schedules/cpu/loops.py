"""The schedule of everything but products and windows: elementwise work, reductions,
softmax and normalisation.

Outer loops are shared among threads; whatever does not change along a row is computed before it.
"""

from __future__ import annotations

from dataclasses import replace

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.nest import scattered
from tvmpack.compiler.schedules.cpu.frame import Frame

# Long rows are cut into pieces of about this many operations, so that threads can share them.
PIECE_WORK = 8192
# Four of the widest vectors.
MIN_PIECE = 64


def schedule_loops(frame: Frame) -> None:
    nest, code = frame.nest, frame.code
    inner = nest.vector_axis
    loop_nodes = ir.loop_nodes(nest.expr)
    per_row = [len(nest.prefix(e)) for e in loop_nodes if inner not in e.leaves]
    if inner is None:
        shared = nest.loops
    else:
        shared = nest.loops[: max(per_row)] if per_row else nest.loops[:-1]
    rest = nest.loops[len(shared) :]
    sums = any(inner in e.leaves for e in ir.find(nest.expr, "reduce"))

    # A transposition goes down one narrow strip at a time, so that it uses whole cache lines.
    transposes = bool(shared and not loop_nodes and inner and scattered(nest.expr, inner))
    steps = sum(dims.estimate(ir.extent_of(e.axes)) for e in loop_nodes) or 1
    piece = dims.estimate(dims.round_up(max(PIECE_WORK // steps, 1), MIN_PIECE))
    piece = MIN_PIECE if transposes else piece
    cut = inner is not None and not per_row and not dims.at_most(inner.extent, piece)
    rows, pieces = ir.extent_of(shared), dims.ceildiv(nest.loops[-1].extent, piece) if cut else 1

    for unit in frame.share(rows * pieces):
        if cut and transposes:
            number = code.name(unit // rows)
            row = code.name(unit - number * rows)
        else:
            row = code.name(unit // pieces)
            number = unit - row * pieces
        scope = frame.scope.bind_flat(shared, row)
        scope.hoist(nest.expr)
        if inner is None:
            code.store(frame.output_at(scope), 0, scope.value(nest.expr))
            continue
        start = code.name(number * piece) if cut else 0
        stop = code.name(dims.minimum(start + piece, inner.extent)) if cut else inner.extent
        for point in code.grid([axis.extent for axis in rest[:-1]]):
            line = scope.bind(rest[:-1], point)
            line.hoist(nest.expr)
            out = frame.output_row(line)
            out = replace(out, base=code.name(out.base))
            for vector in line.vectors(inner, start, stop, nest.expr.dtype, 4 if sums else 2):
                code.store(out, vector.axes[inner], vector.full(nest.expr))
