"""Hand matrix products to cuBLAS and convolutions to cuDNN. Their epilogues stay with us."""

from __future__ import annotations

from collections.abc import Callable

from tvmpack import dims
from tvmpack.compiler.ir import evaluate
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import any_product, factors, is_move
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Foreign, Stage, Step
from tvmpack.compiler.passes.fold import is_tabulable, stored
from tvmpack.compiler.schedules.gpu.products import as_matrix
from tvmpack.program import VendorCall

_CUBLAS_TYPES = ("float32", "float64", "float16", "bfloat16")
_CUDNN_TYPES = ("float32", "float16", "bfloat16")
_CHANNELS_LAST = (0, 2, 3, 1)


def _expand(graph: Graph, steps_for: Callable[[Stage], list[Step] | None]) -> None:
    expanded = [(steps_for(s) if isinstance(s, Stage) else None) or [s] for s in graph.steps]
    graph.steps = [step for steps in expanded for step in steps]
    graph.remove_dead_steps()


def hand_products_to_cublas(graph: Graph) -> None:
    """Stages must be flat. An operand that is no strided matrix is copied into one."""
    _expand(graph, _with_cublas)


def _with_cublas(stage: Stage) -> list[Step] | None:
    product = any_product(stage.expr, stage.loops)
    if product is None or not product.left.op == product.right.op == "load":
        return None
    left, right, reduction = product.left, product.right, product.reduction
    if left.dtype != right.dtype or left.dtype not in _CUBLAS_TYPES:
        return None
    if product.has_weights and is_tabulable(right):
        right = stored(right.data.name, right, [*product.batch, product.column, *product.depth])
    steps: list[Step] = []
    buffers, layouts = [], []
    for side, lines in ((left, product.rows), (right, (product.column,))):
        if as_matrix(side, product, lines) is None:
            loops = (*product.batch, *lines, *product.depth)
            # A convolution's windows overlap, and a copy of them all would cost too much.
            if not dims.at_most(ir.extent_of(loops), side.data.size):
                return None
            copy = Buffer(side.data.name, side.dtype, (ir.extent_of(loops),))
            steps.append(Stage(copy, loops, side, stage.origins, flat=True))
            side = ir.node("load", side.dtype, indices=(ir.position(loops),), data=copy)
        buffers.append(side.data)
        layout = as_matrix(side, product, lines)
        assert layout is not None
        layouts += [layout.start, layout.batch_stride, int(layout.by_depth), layout.leading]
    axes = (*product.batch, *product.rows, product.column)
    sizes = map(ir.extent_of, (product.batch, product.rows, [product.column], product.depth))
    call = VendorCall("cublas", (*sizes, *layouts))
    rounded = stage.expr.op == "cast" and stage.expr.dtype == left.dtype
    if axes == stage.loops and (stage.expr.args[0] if rounded else stage.expr) is reduction:
        return [*steps, Foreign(call, buffers, [stage.out], stage.origins)]
    sums = Buffer(stage.out.name, reduction.dtype, (ir.extent_of(axes),))
    load = ir.node("load", sums.dtype, indices=(ir.position(axes),), data=sums)
    stage.expr = ir.replace(stage.expr, {reduction: load})
    return [*steps, Foreign(call, buffers, [sums], stage.origins), stage]


def hand_convolutions_to_cudnn(graph: Graph) -> None:
    """Stages must still be their operators'. It takes those in two dimensions."""
    producers = {stage.out: stage for stage in graph.stages}
    _expand(graph, lambda stage: _with_cudnn(stage, producers))


def _with_cudnn(stage: Stage, producers: dict[Buffer, Stage]) -> list[Step] | None:
    reductions = ir.find(stage.expr, "reduce")
    pair = factors(reductions[0]) if len(reductions) == 1 and len(stage.axes) == 4 else None
    if pair is None or any(side.op != "load" or len(side.indices) != 4 for side in pair):
        return None
    (image, filters), (n, k, y, x) = pair, (axis.dim for axis in stage.axes)
    source, weights = image.data, filters.data
    _, each, height, width = weights.shape
    if weights.data is None or image.dtype != filters.dtype or image.dtype not in _CUDNN_TYPES:
        return None
    if not isinstance(source.shape[1], int) or not each or source.shape[1] % each:
        return None
    groups, (_, c, r, s) = source.shape[1] // each, filters.indices
    geometry = [
        dims.step(index, along)
        for index, both in zip(image.indices[2:], ((y, r), (x, s)), strict=True)
        for along in both
    ]
    down, tall, across, wide = geometry
    expected = (n, k // (weights.shape[0] // groups) * each + c, y * down + r * tall)
    window = {axis.dim for axis in reductions[0].axes}
    if image.indices != (*expected, x * across + s * wide) or filters.indices[0] != k:
        return None
    if window != {c, r, s} - {0} or ir.extent_of(reductions[0].axes) != each * height * width:
        return None
    spans = [(height - 1) * tall + 1, (width - 1) * wide + 1]
    fitted = [(source.shape[2 + i] - spans[i]) // step + 1 for i, step in enumerate((down, across))]
    if stage.out.shape != (source.shape[0], weights.shape[0], *fitted):
        return None
    if source.order not in (None, _CHANNELS_LAST):
        return None

    source, pads = _unpadded(source, producers.get(source))
    last = source.order == _CHANNELS_LAST
    axes = ir.new_axes(weights.shape)
    values = evaluate.tabulate(weights[[a.dim for a in axes]], source.in_memory_order(axes))
    sums = Buffer(stage.out.name, image.dtype, stage.out.shape, order=source.order)
    sizes = (*source.shape, *stage.out.shape[1:], height, width, groups, int(last))
    call = VendorCall("cudnn", (*sizes, *pads, down, across, tall, wide))
    load = ir.cast(sums[[n, k, y, x]], reductions[0].dtype)
    stage.expr = ir.replace(stage.expr, {reductions[0]: load})
    reads = [source, ir.constant_buffer(weights.name, values)]
    return [Foreign(call, reads, [sums], stage.origins), stage]


def _unpadded(source: Buffer, producer: Stage | None) -> tuple[Buffer, list[int]]:
    """The tensor that `source` surrounds with zeros, evenly on both sides, and with how many."""
    if producer and producer.expr.op == "guard" and is_move(producer.expr):
        test, load, outside = producer.expr.args
        points = [axis.dim for axis in producer.axes]
        if load.op == "load" and len(load.indices) == 4 and load.data.order == source.order:
            inner = load.data
            pads = [point - index for point, index in zip(points, load.indices, strict=True)]
            whole = [pad for pad in pads if isinstance(pad, int) and pad >= 0]
            grown = tuple(size + 2 * pad for size, pad in zip(inner.shape, pads, strict=True))
            tests = {ir.inside(*pair) for pair in zip(load.indices, inner.shape, strict=True)}
            plain = set(ir.find(test, "inside")) <= tests and outside is ir.const(0, load.dtype)
            if plain and len(whole) == 4 and whole[:2] == [0, 0] and grown == source.shape:
                return inner, whole[2:]
    return source, [0, 0]
