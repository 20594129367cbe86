"""The schedule of depthwise convolution and pooling, with the channels innermost.

Away from the borders a padded window needs none of its tests, and neighbouring pixels are computed
together, so that they share the loads of their weights and inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.ir.nest import Nest
from tvmpack.compiler.schedules.code import Memory, all_of, number
from tvmpack.compiler.schedules.cpu.frame import Frame, Range
from tvmpack.compiler.schedules.cpu.scope import MAX_UNROLLED_STEPS, Scope
from tvmpack.dims import Axis, Dim

# Where a pixel's channels go, from its scope and its running number.
Destination = Callable[[Scope, Dim], Memory]


def schedule_windows(frame: Frame) -> None:
    pixels = frame.split(ir.extent_of(frame.nest.loops[:-1]), frame.part, frame.parts)
    store_pixels(frame, frame.nest, pixels, frame.output_row)


def store_pixels(frame: Frame, nest: Nest, pixels: Range, destination: Destination) -> None:
    code, (*outer, across, _) = frame.code, nest.loops
    reductions = ir.find(nest.expr, "reduce")
    window = [axis for reduction in reductions for axis in reduction.axes]
    borders = [t for t in ir.find(nest.expr, "inside") if _is_border(t, nest.loops[:-1], window)]
    interior = ir.replace(nest.expr, dict.fromkeys(borders, ir.const(True, "bool")))
    together = _together(frame, nest, borders)
    for line in code.loop(pixels[0] // across.extent, dims.ceildiv(pixels[1], across.extent)):
        scope, origin = frame.scope.bind_flat(outer, line), code.name(line * across.extent)
        start = code.name(dims.maximum(pixels[0] - origin, 0))
        stop = code.name(dims.minimum(pixels[1] - origin, across.extent))
        undone = code.cell(code.index(start))
        for x in code.loop(start, stop):
            for _ in code.when(code.equal(x, code.local(code.let(undone.get()), (0, 2**62)))):
                x = code.local(code.let(code.index(x)), across.interval)
                run = [scope.bind([across], [x + i]) for i in range(together)]
                ends = [pixel.holds_throughout(borders, window) for pixel in (run[0], run[-1])]
                fits = all_of([code.less(x + together - 1, stop), *ends]) if together > 1 else False
                for whole in code.branches(fits):
                    chosen = run if whole else run[:1]
                    rows = [destination(pixel, origin + x + i) for i, pixel in enumerate(chosen)]
                    undone.set(code.index(x + len(chosen)))
                    if whole:
                        _store_run(run, rows, interior, nest.loops[-1])
                        continue
                    for inside in code.branches(ends[0]):
                        expr, may_join = interior if inside else nest.expr, inside and together > 1
                        _store_pixel(run[0], rows[0], expr, nest.loops[-1], may_join)


def _is_border(test: Expr, pixel: Sequence[Axis], window: Sequence[Axis]) -> bool:
    decided = ir.free_axes(test).issubset({*pixel, *window}) and not test.children
    return decided and all(isinstance(dims.stride(test.indices[0], a), int) for a in window)


def _together(frame: Frame, nest: Nest, borders: Sequence[Expr]) -> int:
    """How many pixels. A test that is linear along the line holds between its two ends."""
    across, (first, *others) = nest.loops[-2], ir.find(nest.expr, "reduce")
    linear = all(isinstance(dims.stride(test.indices[0], across), int) for test in borders)
    has_weights = any(across not in load.leaves for load in ir.find(first, "load"))
    short = dims.at_most(ir.extent_of(first.axes), MAX_UNROLLED_STEPS)
    if others or not (linear and has_weights and short) or dims.at_most(across.extent, 4):
        return 1
    # With a stride, neighbours share little, and memory delivers single pixels faster.
    steps = {dims.stride(load.offset, across) for load in ir.find(first, "load")}
    default = 4 if steps <= {0, nest.loops[-1].extent} else 1
    return frame.choices.pick("pixels", default, [4, 6, 5, 3, 8, 2, 1])


def _store_pixel(pixel: Scope, row: Memory, expr: Expr, channel: Axis, may_join: bool) -> None:
    """One that `may_join` a run, on another count of threads, must round as it would there."""
    pixel = pixel.bind([], [])
    pixel.hoist(expr)
    for vector in pixel.vectors(channel, 0, channel.extent, expr.dtype, 4):
        if may_join and vector.lanes == 1:
            _reduce_in_order([vector], *ir.find(expr, "reduce"))
        pixel.code.store(row, vector.axes[channel], vector.full(expr))


def _store_run(run: Sequence[Scope], rows: Sequence[Memory], expr: Expr, channel: Axis) -> None:
    code, (reduction,) = run[0].code, ir.find(expr, "reduce")
    for first, lanes in code.strips(0, channel.extent, [run[0].machine.lanes(reduction.dtype)]):
        vectors = [pixel.bind_vector(channel, first, lanes) for pixel in run]
        _reduce_in_order(vectors, reduction)
        values = [vector.full(expr) for vector in vectors]
        for row, value in zip(rows, values, strict=True):
            code.store(row, first, value)


def _reduce_in_order(vectors: Sequence[Scope], reduction: Expr) -> None:
    code, identity = vectors[0].code, ir.identity_of(reduction.data, reduction.dtype).data
    totals = [code.cell(number(identity, reduction.dtype, vector.lanes)) for vector in vectors]
    for point in code.grid([axis.extent for axis in reduction.axes], unrolled=True):
        for vector, total in zip(vectors, totals, strict=True):
            vector.bind(reduction.axes, point).accumulate(reduction, total)
    for vector, total in zip(vectors, totals, strict=True):
        vector.ready[reduction] = total.get()
