"""The passes for a GPU, in order, and those that only it needs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from tvmpack import dims
from tvmpack.compiler import choices
from tvmpack.compiler.dump import pass_runner
from tvmpack.compiler.ir import evaluate
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction, any_product, is_move, recognise_attention
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.nest import scattered
from tvmpack.compiler.ir.steps import Stage
from tvmpack.compiler.passes import vendor
from tvmpack.compiler.passes.fold import fold_scales_into_weights
from tvmpack.compiler.passes.fuse import fuse_attention, fuse_producers, inline_moves
from tvmpack.compiler.passes.layout import choose_layouts
from tvmpack.compiler.passes.pack import rearrange_constants
from tvmpack.compiler.passes.siblings import join_siblings
from tvmpack.compiler.passes.views import flatten_and_drop_copies
from tvmpack.compiler.schedules.gpu.alignment import VECTOR_BYTES
from tvmpack.compiler.schedules.gpu.attention import fitting_shapes
from tvmpack.compiler.schedules.gpu.loops import SHORT
from tvmpack.compiler.schedules.gpu.machine import OPENCL_TIERS, Gpu, gpu_for
from tvmpack.compiler.schedules.gpu.operands import PACKING
from tvmpack.compiler.schedules.gpu.products import tiled_product
from tvmpack.dtypes import is_float
from tvmpack.job import GpuTarget

# From this depth, threads that share a matrix-vector product read it best along the depth.
MIN_PACKED_DEPTH = 32
# With more scores, the launches that fused attention saves no longer count, and large tiles win.
MOST_FUSED_SCORES = 1 << 23


def optimise_for_gpu(graph: Graph, opt_level: int, target: GpuTarget) -> None:
    across_operators, run, libraries = opt_level >= 1, pass_runner(graph), target.libraries
    graph.remove_dead_steps()
    if across_operators:
        run(choose_layouts)
        run(_scale_before_moving)
    if "cudnn" in libraries:
        run(vendor.hand_convolutions_to_cudnn)
    run(inline_moves, across_operators)
    run(fuse_producers, across_operators)
    if across_operators:
        run(_fuse_into_concatenations)
    run(_inline_padding, across_operators)
    if opt_level >= 2 and "cublas" not in libraries:
        gpus = [gpu_for(target.architectures)] if target.kind == "cuda" else OPENCL_TIERS
        run(fuse_attention, partial(_attention_suits, gpus))
    run(_recompute_tables)
    run(flatten_and_drop_copies)
    run(fold_scales_into_weights)
    if opt_level >= 2:
        run(join_siblings)
    if "cublas" in libraries:
        run(vendor.hand_products_to_cublas)
    run(_pack_weights)


def _scale_before_moving(graph: Graph) -> None:
    """Attention scales its queries and keys after transposing them. Done before, that is a part of
    their projections, and the product reads through the moves."""
    readers = graph.readers()
    producers = {stage.out: stage for stage in graph.stages}

    def private(buffer: Buffer) -> Stage | None:
        alone = len(readers.get(buffer, ())) == 1 and buffer not in graph.outputs
        return producers.get(buffer) if alone else None

    for stage in graph.stages:
        parts, users = list(ir.walk(stage.expr)), readers.get(stage.out, [])
        indexed = [part for part in parts if part.indices or part.axes]
        if [part.op for part in indexed] != ["load"] or len(parts) == 1 or not users:
            continue
        if not all(is_float(part.dtype) for part in parts) or stage.pinned:
            continue
        if not all(isinstance(user, Stage) and user.nest.contraction for user in users):
            continue
        load, moves = indexed[0], list[Stage]()
        while (source := private(load.data)) and source.expr.op == "load" and not source.pinned:
            load = source.at(load.indices)
            moves.append(source)
        if not moves or not source or load.op != "load" or load.children:
            continue
        if source.out.size == stage.out.size:
            out = Buffer(stage.out.name, stage.out.dtype, source.out.shape, order=source.out.order)
            axes = ir.new_axes(out.shape)
            expr = ir.replace(stage.expr, {indexed[0]: source.out[[axis.dim for axis in axes]]})
            graph.steps.insert(graph.steps.index(stage), Stage(out, axes, expr, stage.origins))
            stage.expr = out[load.indices]
            stage.origins = tuple(origin for move in moves for origin in move.origins)
    graph.remove_dead_steps()


def _fuse_into_concatenations(graph: Graph) -> None:
    """Many small parts, such as the embeddings of each feature, then cost one launch."""
    readers = graph.readers()
    producers = {stage.out: stage for stage in graph.stages}
    for stage in graph.stages:
        guards = ir.find(stage.expr, "guard")
        loads = ir.find(stage.expr, "load")
        guarded = {load for guard in guards for load in ir.find(guard, "load")}
        sizes = dims.total(load.data.size for load in loads if load in guarded)
        if ir.loop_nodes(stage.expr) or not dims.at_most(stage.out.size, sizes):
            continue
        parts = {}
        for load in loads:
            part = producers.get(load.data)
            once = sum(other.data is load.data for other in loads) == 1 and not load.children
            if part and once and load in guarded and readers[part.out] == [stage]:
                steps = dims.total(ir.extent_of(e.axes) for e in ir.loop_nodes(part.expr))
                private = not part.pinned and part.out not in graph.outputs
                if private and dims.at_most(steps, SHORT) and part.out.order == stage.out.order:
                    parts[load] = part
        stage.expr = ir.replace(stage.expr, {r: part.at(r.indices) for r, part in parts.items()})
        origins = [origin for part in parts.values() for origin in part.origins]
        stage.origins = tuple(dict.fromkeys([*origins, *stage.origins]))
    graph.remove_dead_steps()


def _inline_padding(graph: Graph, across_operators: bool) -> None:
    """A test for each read costs a GPU less than a padded copy does."""
    readers = graph.readers()
    for producer in graph.stages:
        padding = producer.expr
        if padding.op != "guard" or not is_move(padding) or producer.out in graph.outputs:
            continue
        loads = ir.find(padding, "load")
        reorders = any(scattered(load, axis) for load in loads for axis in producer.loops[-1:])
        if len(loads) != 1 or (producer.pinned and reorders):
            continue
        for user in readers.get(producer.out, []):
            if isinstance(user, Stage) and (across_operators or user.origins == producer.origins):
                reads = [load for load in ir.find(user.expr, "load") if load.data is producer.out]
                if not any(read.children for read in reads):
                    user.expr = ir.replace(user.expr, {r: producer.at(r.indices) for r in reads})
                    user.origins = tuple(dict.fromkeys(user.origins + producer.origins))
    graph.remove_dead_steps()


def _attention_suits(gpus: Sequence[Gpu], fused: Stage, middle: Stage) -> bool:
    attention = recognise_attention(fused.nest.expr, fused.nest.loops)
    if not attention or middle.out.dtype != attention.output.right.dtype:
        return False
    # The block's tables are gone by the time that its epilogue runs.
    if any(part.op == "at" for part in ir.walk(fused.nest.expr, stop=frozenset({"reduce"}))):
        return False
    if not all(fitting_shapes(attention, gpu) for gpu in gpus if gpu.shared_bytes):
        return False
    default = "fused" if dims.estimate(middle.out.size) <= MOST_FUSED_SCORES else "apart"
    return choices.of_layer(fused).pick("attention", default, ["fused", "apart"]) == "fused"


def _recompute_tables(graph: Graph) -> None:
    """A row's elements are computed again wherever they are read, so rows may have any length."""

    def edit(kept: Collection[Expr], old: Expr, expr: Expr) -> Expr:
        if expr.op != "at" or old.args[0] in kept:
            return expr
        (table,) = expr.args
        return ir.substitute(table.args[0], {table.axes[0]: expr.indices[0]})

    for stage in graph.stages:
        kept, nest = [], stage.nest if ir.find(stage.expr, "table") else None
        if nest and (attention := recognise_attention(nest.expr, nest.loops)):
            stage.become(nest)
            kept = [attention.scores_table, attention.output.left.args[0]]
        stage.expr = ir.Rewriter(edit=partial(edit, kept))(stage.expr)


def _pack_weights(graph: Graph) -> None:
    for stage in graph.stages:
        product, weights = any_product(stage.expr, stage.loops), None
        if product and product.has_weights:
            deep = dims.at_most(MIN_PACKED_DEPTH, ir.extent_of(product.depth))
            weights = _by_depth(product) if deep or tiled_product(stage.nest) else None
        rearrange_constants(stage, product, weights)


def _by_depth(product: Contraction) -> Expr:
    lines, depth = [*product.batch, product.column], product.depth
    values = evaluate.tabulate(product.right, [*lines, *depth])
    matrix = values.reshape([dims.estimate(ir.extent_of(axes)) for axes in (lines, depth)])
    padding = -matrix.shape[1] % (VECTOR_BYTES // matrix.itemsize)
    padded = np.pad(matrix, [(0, 0), (0, padding)])
    buffer = ir.constant_buffer(product.right.data.name, padded, PACKING)
    offset = buffer.offset([ir.position(lines), ir.position(depth)])
    return ir.node("load", buffer.dtype, indices=(offset,), data=buffer)
