"""Join a depthwise convolution, or a pooling, to the pointwise convolution that reads it.

The product's left-hand side becomes a table, of which the kernel fills a block of rows at a time.
"""

from __future__ import annotations

from tvmpack import dims
from tvmpack.compiler import choices
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.bfloat import BFLOAT, POINTS
from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Stage
from tvmpack.dtypes import itemsize


def fuse_separable(graph: Graph, cache_bytes: int) -> None:
    readers = graph.readers()
    producers = {stage.out: stage for stage in graph.stages}
    for stage in graph.stages:
        product = stage.nest.contraction
        if not product or product.packing not in ("panels", *POINTS) or product.left.op != "load":
            continue
        window = producers.get(between := product.left.data)
        if not window or readers[between] != [stage] or between in graph.outputs:
            continue
        if not _suits(window, stage, product):
            continue
        # The tensor between them would leave the cache, where all the weights now have to stay.
        large = dims.estimate(between.size) * itemsize(between.dtype) >= cache_bytes
        pays = large and product.right.data.data.nbytes <= cache_bytes // 4
        if choices.of_layer(window, stage).pick("fused", pays, [True, False]):
            table = ir.node("table", between.dtype, (window.expr,), axes=window.loops)
            left = ir.node("at", between.dtype, (table,), indices=product.left.indices)
            stage.expr = ir.replace(stage.expr, {product.left: left})
            stage.origins = tuple(dict.fromkeys(window.origins + stage.origins))
    graph.remove_dead_steps()


def _suits(window: Stage, stage: Stage, product: Contraction) -> bool:
    loads = [load for load in ir.find(stage.expr, "load") if load.data is window.out]
    return (
        window.nest.slides_window
        and loads == [product.left]
        and product.left.dtype in (product.reduction.dtype, BFLOAT)
        and not product.batch
        and [axis.extent for axis in product.depth] == [window.loops[-1].extent]
        and product.left.offset == ir.position([*product.rows, *product.depth])
        and ir.extent_of(product.rows) == ir.extent_of(window.loops[:-1])
    )
