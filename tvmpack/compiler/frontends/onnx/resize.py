"""Nearest and linear resizing, one axis after another, through tables made at build time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack.compiler.frontends.onnx.node import Node, axes_in, converts, expect, put
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Unsupported
from tvmpack.dims import Dim
from tvmpack.dtypes import arithmetic_type, is_float

_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_MAPPINGS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


@converts("Resize")
def resize(n: Node) -> Buffer:
    if n.opset < 11:
        raise Unsupported("the definition of opset 10")
    n.ignore("cubic_coeff_a", "extrapolation_value")
    n.choice("antialias", 0)
    n.choice("exclude_outside", 0)
    n.choice("keep_aspect_ratio_policy", "stretch")
    linear = n.choice("mode", "nearest", "linear") == "linear"
    mapping = n.choice("coordinate_transformation_mode", *_MAPPINGS)
    rounding = n.choice("nearest_mode", *_ROUNDINGS)
    x = n[0]
    if linear and not is_float(x.dtype):
        raise Unsupported("linear mode on integers")
    axes = axes_in(n.attr("axes") or range(len(x.shape)), len(x.shape))
    by_scale = n.optional(2) is not None and n[2].size != 0
    targets = n.array(2, "scales").tolist() if by_scale else n.sizes(3, "sizes")
    expect(len(targets) == len(axes), "it needs one scale or size for each axis")
    for axis, target in zip(axes, targets, strict=True):
        old = x.shape[axis]
        if target == (1 if by_scale else old):
            continue
        factor = _whole_factor(target, old, by_scale)
        if factor and not linear and (mapping, rounding) == ("asymmetric", "floor"):
            x = _repeated(n, x, axis, factor)
            continue
        if not isinstance(old, int) or not isinstance(target, int | float):
            raise Unsupported("a symbolic size on a resized axis")
        expect(target > 0 and old > 0, "its sizes and scales must be positive")
        new = int(np.float32(old) * np.float32(target)) if by_scale else int(target)
        if mapping == "align_corners" and by_scale and new != old * target:
            raise Unsupported("align_corners and a scale that gives no whole size")
        source = _source_positions(mapping, old, new, target if by_scale else new / old)
        if linear:
            x = _blended(n, x, axis, np.clip(source, 0, old - 1))
        else:
            x = _picked(n, x, axis, np.clip(_ROUNDINGS[rounding](source), 0, old - 1))
    return x


def _whole_factor(target: Any, old: Dim, by_scale: bool) -> int:
    factor = int(target) if by_scale else target // old
    exact = target == (factor if by_scale else factor * old)
    return factor if exact and isinstance(factor, int) and factor > 0 else 0


def _source_positions(mapping: str, old: int, new: int, scale: float) -> Any:
    # In float32, as runtimes do it: the rounding decides which neighbour is the nearest.
    at, factor = np.arange(new, dtype="float32"), np.float32(scale)
    if mapping == "asymmetric":
        return at / factor
    if mapping == "align_corners":
        return at * (old - 1) / max(new - 1, 1)
    return at * 0 if mapping == "pytorch_half_pixel" and new == 1 else (at + 0.5) / factor - 0.5


def _repeated(n: Node, x: Buffer, axis: int, factor: int) -> Buffer:
    shape = put(x.shape, [axis], [x.shape[axis] * factor])
    return n.compute(shape, lambda i: x[put(i, [axis], [i[axis] // factor])])


def _through(x: Buffer, table: Buffer, axis: int, i: list[Dim]) -> Expr:
    position = ir.lookup(table[[i[axis]]], x.shape[axis], from_end=False)
    return x[put(i, [axis], [position])]


def _picked(n: Node, x: Buffer, axis: int, source: NDArray[Any]) -> Buffer:
    table = n.constant(source, "int64")
    return n.compute(put(x.shape, [axis], [len(source)]), lambda i: _through(x, table, axis, i))


def _blended(n: Node, x: Buffer, axis: int, source: NDArray[Any]) -> Buffer:
    low, high = n.constant(np.floor(source), "int64"), n.constant(np.ceil(source), "int64")
    shares = n.constant(source - np.floor(source), arithmetic_type(x.dtype))

    def element(i: list[Dim]) -> Expr:
        share = shares[[i[axis]]]
        return _through(x, low, axis, i) * (1 - share) + _through(x, high, axis, i) * share

    return n.compute(put(x.shape, [axis], [len(source)]), element)
