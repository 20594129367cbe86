"""Rearrange constants at build time into the order in which kernels read them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvmpack import dims
from tvmpack.compiler import choices, parent
from tvmpack.compiler.ir import evaluate, winograd
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import PANEL, Contraction
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.nest import Nest
from tvmpack.compiler.ir.steps import Stage
from tvmpack.compiler.passes.fold import is_tabulable, stored
from tvmpack.dims import Axis


class _Weights(NamedTuple):
    values: NDArray[Any]
    sizes: list[int]  # of the batch, the depth and the columns
    packing: str | None  # for Winograd


def pack_weights(graph: Graph, use_winograd: bool) -> None:
    products = {stage: stage.nest.contraction for stage in graph.stages}
    unpacked = {
        stage: _weights_of(stage, product, use_winograd)
        for stage, product in products.items()
        if product and product.has_weights and not product.right.data.packing
    }
    # Only arrays go to the threads: expressions are interned, and numbered in order.
    packed = dict(zip(unpacked, parent.on_threads(_packed, unpacked.values()), strict=True))
    for stage, product in products.items():
        weights = None
        if product and stage in packed:
            buffer = ir.constant_buffer(product.right.data.name, *packed[stage])
            weights = _panel_load(buffer, product.batch, product.depth, product.column)
        rearrange_constants(stage, product, weights)


def rearrange_constants(stage: Stage, product: Contraction | None, weights: Expr | None) -> None:
    """Give the product those `weights`, and make the stage's other constants contiguous."""
    nest, packed = stage.nest, {}
    if product and weights:
        # Only inside the sum: the epilogue may hold the very same load.
        packed[product.reduction] = ir.replace(product.reduction, {product.right: weights})
    operands = ir.find(product.reduction, "load") if product else []
    for load, _, axis in nest.reads():
        if axis and load not in operands and dims.stride(load.offset, axis) not in (0, 1):
            packed[load] = _along(nest, load, axis)
    stage.expr = ir.replace(stage.expr, packed)


def _panels_of(matrices: NDArray[Any]) -> NDArray[Any]:
    """[batch, depth, columns] as [batch, panel, depth, PANEL], padded with zeros."""
    batch, depth, columns = matrices.shape
    whole, rest = divmod(columns, PANEL)
    panels = np.zeros((batch, whole + bool(rest), depth, PANEL), matrices.dtype)
    by_depth = panels.transpose(0, 2, 1, 3)
    by_depth[:, :, :whole] = matrices[..., : whole * PANEL].reshape(batch, depth, whole, PANEL)
    by_depth[:, :, whole:, :rest] = matrices[:, :, None, whole * PANEL :]
    return panels


def _sizes(batch: Sequence[Axis], depth: Sequence[Axis], column: Axis) -> list[int]:
    return [dims.estimate(ir.extent_of(axes)) for axes in (batch, depth, [column])]


def _weights_of(stage: Stage, product: Contraction, use_winograd: bool) -> _Weights:
    batch, depth, column = product.batch, product.depth, product.column
    values = evaluate.view(product.right, [*batch, *depth, column])
    packing = None
    if use_winograd and winograd.applies(product):
        best, options = winograd.best_packing(product), [*winograd.PACKINGS, None]
        packing = choices.of_layer(stage).pick("transform", best, options)
    return _Weights(values, _sizes(batch, depth, column), packing)


def _packed(weights: _Weights) -> tuple[NDArray[Any], str]:
    values, sizes, packing = weights
    if packing and np.isfinite(values).all():
        # Winograd's schedule has its own addressing; the load then only names the buffer.
        return _panels_of(winograd.transformed_weights(values, winograd.PACKINGS[packing])), packing
    return _panels_of(values.reshape(sizes)), "panels"


def in_panels(
    name: str,
    matrices: NDArray[Any],
    batch: Sequence[Axis],
    depth: Sequence[Axis],
    column: Axis,
    packing: str,
) -> Expr:
    """A load of a new constant that holds the right-hand side `matrices`."""
    panels = _panels_of(matrices.reshape(_sizes(batch, depth, column)))
    return _panel_load(ir.constant_buffer(name, panels, packing), batch, depth, column)


def _panel_load(buffer: Buffer, batch: Sequence[Axis], depth: Sequence[Axis], column: Axis) -> Expr:
    index = [ir.position(batch), column.dim // PANEL, ir.position(depth), column.dim % PANEL]
    return ir.node("load", buffer.dtype, indices=(buffer.offset(index),), data=buffer)


def _along(nest: Nest, load: Expr, inner: Axis) -> Expr:
    """`load` made contiguous along `inner`, where it reads a constant that would not grow."""
    if not is_tabulable(load):
        return load
    bound = [axis for loop in ir.loop_nodes(nest.expr) for axis in loop.axes]
    outer = [axis for axis in dict.fromkeys([*nest.loops, *bound]) if axis != inner]
    axes = [axis for axis in [*outer, inner] if axis in load.leaves]
    grows = dims.estimate(ir.extent_of(axes)) > load.data.data.size
    return load if grows else stored(load.data.name, load, axes)
