"""Resizing, one axis after another. With fixed sizes, its tables are made at build time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, cast

import numpy as np

from tvmpack import dims
from tvmpack.compiler.frontends.onnx.elementwise import clamp
from tvmpack.compiler.frontends.onnx.node import Node, axes_in, converts, expect, put
from tvmpack.compiler.frontends.onnx.reductions import fold
from tvmpack.compiler.frontends.onnx.sampling import REACH, tap_weight
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr, apply, select
from tvmpack.compiler.ir.graph import Unsupported
from tvmpack.dims import Dim
from tvmpack.dtypes import arithmetic_type, is_float

_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: apply("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: apply("floor", x + 0.5),
    "floor": lambda x: apply("floor", x),
    "ceil": lambda x: apply("ceil", x),
}
_MAPPINGS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "asymmetric",
    "align_corners",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
# A symbolic size times a scale must be exact in float32, as runtimes compute it so.
_FINEST_SYMBOLIC_SCALE = 64


def _real(size: Dim) -> Expr:
    # In float32, as runtimes do it: the rounding decides which neighbour is the nearest.
    return ir.index(size, "float32")


@dataclass
class _Stretch:
    axis: int
    old: Dim
    new: Dim
    given_scale: float | None
    crop: tuple[Expr, Expr] | None = None

    @property
    def scale(self) -> Expr:
        if self.given_scale is None:
            return _real(self.new) / _real(self.old)
        return ir.const(self.given_scale, "float32")

    def source(self, mapping: str, i: list[Dim]) -> Expr:
        at, last, new = _real(i[0]), _real(self.old - 1), _real(self.new)
        steps, is_single = _real(dims.maximum(self.new - 1, 1)), apply("eq", new, 1)
        centred = (at + 0.5) / self.scale - 0.5
        if self.crop:
            start, end = self.crop
            spread = start * last + at * (end - start) * last / steps
            return select(is_single, (start + end) * last * 0.5, spread)
        return {
            "asymmetric": at / self.scale,
            "align_corners": at * last / steps,
            "tf_half_pixel_for_nn": (at + 0.5) / self.scale,
            "pytorch_half_pixel": select(is_single, 0, centred),
            "half_pixel_symmetric": centred + (_real(self.old) - new / self.scale) * 0.5,
            "half_pixel": centred,
        }[mapping]


@converts("Resize", "Upsample")
def resize(n: Node) -> Buffer:
    x, is_early = n[0], n.opset < 11 or n.op == "Upsample"
    n.ignore("cubic_coeff_a", "extrapolation_value", "exclude_outside", "antialias")
    mode = n.choice("mode", "nearest", "linear", "cubic")
    mapping = "asymmetric" if is_early else n.choice("coordinate_transformation_mode", *_MAPPINGS)
    rounding = "floor" if is_early else n.choice("nearest_mode", *_ROUNDINGS)
    if mode != "nearest" and not is_float(x.dtype):
        raise Unsupported(f"{mode} mode on integers")
    outside = []
    for stretch in _stretches(n, is_early, mapping == "tf_crop_and_resize"):
        if stretch.new == stretch.old and stretch.given_scale in (None, 1) and not stretch.crop:
            continue
        if is_early and mode == "nearest" and (stretch.given_scale or 1) < 1:
            raise Unsupported("nearest shrinking before opset 11, whose rounding is not defined")
        factor = _whole_factor(stretch)
        if factor and (mode, mapping, rounding) == ("nearest", "asymmetric", "floor"):
            x = _repeated(n, x, stretch.axis, factor)
            continue
        n.graph.require(
            dims.minimum(stretch.new, 1), stretch.old, "it cannot enlarge an empty axis"
        )
        sources = n.compute([stretch.new], partial(stretch.source, mapping))
        if mode == "nearest":
            x = _picked(n, x, stretch, sources, _ROUNDINGS[rounding])
        else:
            x = _blended(n, x, stretch, sources, mode)
        if stretch.crop:
            outside.append((stretch, sources))

    def cropped(i: list[Dim]) -> Expr:
        pairs = [(sources[[i[s.axis]]], _real(s.old - 1)) for s, sources in outside]
        within = ir.both(*(apply("eq", clamp(at, 0, last), at) for at, last in pairs))
        return select(within, x[i], n.attr("extrapolation_value", 0.0))

    return n.compute(x.shape, cropped) if outside else x


def _stretches(n: Node, is_early: bool, crops: bool) -> list[_Stretch]:
    axes = axes_in(n.attr("axes") or range(len(n[0].shape)), len(n[0].shape))
    olds: list[Any] = [n[0].shape[axis] for axis in axes]
    policy = n.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    at = 1 if is_early else 2
    by_scale = is_early or (n.optional(at) is not None and n[at].size != 0)
    targets: Any = n.attr("scales")
    if targets is None:
        targets = cast(
            Any, n.array(at, "scales").ravel().tolist() if by_scale else n.sizes(3, "sizes")
        )
    expect(len(targets) == len(axes), "it needs one scale or size for each axis")
    scales: list[Any] = [None] * len(axes)
    news = targets
    if by_scale:
        scales, news = targets, list(map(_scaled, olds, targets))
    elif policy != "stretch":
        if not all(isinstance(size, int) and size > 0 for size in (*olds, *targets)):
            raise Unsupported("an aspect policy on a symbolic or empty axis")
        ratios = [new / old for new, old in zip(targets, olds, strict=True)]
        scales = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
        news = [int(scale * old + 0.5) for scale, old in zip(scales, olds, strict=True)]
    stretches = list(map(_Stretch, axes, olds, news, scales))
    if crops:
        roi = n[1]
        expect(roi.shape == (2 * len(axes),), "it needs a start and an end for each axis")
        if by_scale:
            raise Unsupported("cropping with scales, for which runtimes disagree on the size")
        for k, stretch in enumerate(stretches):
            start, end = (ir.cast(roi[[k + side]], "float32") for side in (0, len(axes)))
            is_whole = start.op == end.op == "const" and (start.data, end.data) == (0, 1)
            stretch.crop = None if is_whole and stretch.new == stretch.old else (start, end)
    return stretches


def _scaled(old: Dim, scale: float) -> Dim:
    expect(0 < scale < math.inf, "its scales must be positive")
    if isinstance(old, int):
        return old if scale == 1 else int(np.float32(old) * np.float32(scale))
    ratio = Fraction(scale)
    if ratio.denominator > _FINEST_SYMBOLIC_SCALE:
        raise Unsupported("a symbolic size and a scale that is no multiple of 1/64")
    return old * ratio.numerator // ratio.denominator


def _whole_factor(stretch: _Stretch) -> int:
    factor = 0 if stretch.old == 0 else stretch.new // stretch.old
    exact = stretch.new == factor * stretch.old and stretch.given_scale in (None, factor)
    return factor if exact and isinstance(factor, int) and factor > 0 else 0


def _repeated(n: Node, x: Buffer, axis: int, factor: int) -> Buffer:
    shape = put(x.shape, [axis], [x.shape[axis] * factor])
    return n.compute(shape, lambda i: x[put(i, [axis], [i[axis] // factor])])


def _position(at: Expr, size: Dim) -> Expr:
    return clamp(ir.cast(at, "int64"), 0, ir.index(size - 1))


def _read(x: Buffer, i: list[Dim], axis: int, position: Expr) -> Expr:
    return x[put(i, [axis], [ir.lookup(position, x.shape[axis], from_end=False)])]


def _picked(
    n: Node, x: Buffer, stretch: _Stretch, sources: Buffer, rounded: Callable[[Expr], Expr]
) -> Buffer:
    axis, table = stretch.axis, n.map(lambda at: _position(rounded(at), stretch.old), sources)
    shape = put(x.shape, [axis], [stretch.new])
    return n.compute(shape, lambda i: _read(x, i, axis, table[[i[axis]]]))


def _blended(n: Node, x: Buffer, stretch: _Stretch, sources: Buffer, mode: str) -> Buffer:
    axis, antialias, exclude = stretch.axis, n.attr("antialias"), n.attr("exclude_outside")
    reach: Dim = REACH[mode]
    if antialias and stretch.given_scale:
        reach = math.ceil(REACH[mode] / min(stretch.given_scale, 1))
    elif antialias:
        reach = dims.maximum(dims.ceildiv(reach * stretch.old, dims.maximum(stretch.new, 1)), reach)

    def tap(i: list[Dim]) -> Expr:
        return apply("floor", sources[i[:1]]) + _real(i[1] + 1 - reach)

    def weight(i: list[Dim]) -> Expr:
        distance = ir.cast(tap(i) - sources[i[:1]], arithmetic_type(x.dtype))
        if antialias:
            distance = distance * ir.cast(apply("min", stretch.scale, 1), distance.dtype)
        value = tap_weight(mode, distance, n.attr("cubic_coeff_a", -0.75))
        is_inside = apply("eq", clamp(tap(i), 0, _real(stretch.old - 1)), tap(i))
        return select(is_inside, value, 0) if exclude else value

    positions = n.compute([stretch.new, 2 * reach], lambda i: _position(tap(i), stretch.old))
    weights = n.compute(positions.shape, weight)
    if antialias or exclude:
        weights = n.map(Expr.__truediv__, weights, fold(n, "add", weights, [1]))

    def element(i: list[Dim]) -> Expr:
        def term(k: list[Dim]) -> Expr:
            return _read(x, i, axis, positions[[i[axis], *k]]) * weights[[i[axis], *k]]

        return ir.reduce("add", [2 * reach], term)

    return n.compute(put(x.shape, [axis], [stretch.new]), element)
