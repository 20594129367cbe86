"""Short Fourier transforms, as products with a matrix that is made at build time."""

from __future__ import annotations

import numpy as np

from tvmpack.compiler.frontends.onnx.node import Node, axis_in, converts, expect, put
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Unsupported
from tvmpack.dims import Dim
from tvmpack.dtypes import arithmetic_type

MAX_LENGTH = 2048


def _one_size(n: Node, position: int, what: str, default: Dim) -> Dim:
    sizes = n.sizes(position, what) if n.optional(position) else [default]
    expect(len(sizes) == 1, f'"{what}" must hold one value')
    return sizes[0]


def _transformed(
    n: Node, x: Buffer, axis: int, length: Dim, inverse: bool, one_sided: bool
) -> Buffer:
    """The last axis holds the real part, and perhaps the imaginary one."""
    given, parts = x.shape[axis], x.shape[-1]
    if not isinstance(length, int) or not isinstance(given, int) or length > MAX_LENGTH:
        raise Unsupported(f"a symbolic length, or one above {MAX_LENGTH}")
    expect(length > 0 and parts in (1, 2), "it needs a positive length and 1 or 2 parts")
    assert isinstance(parts, int)
    half = length // 2 + 1
    terms = min(given, half if one_sided and inverse else length)
    results = half if one_sided and not inverse else length
    turns = np.outer(np.arange(terms), np.arange(results)) % length / length
    roots = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    if one_sided and inverse:
        # Each of these stands for its mirror image too.
        roots[1 : (length + 1) // 2] *= 2
    factors = np.stack([roots, 1j * roots][:parts], 1)
    sides = [factors.real] if one_sided and inverse else [factors.real, factors.imag]
    matrix = n.constant(np.stack(sides, -1), arithmetic_type(x.dtype))
    ends = [axis, len(x.shape) - 1]

    def element(i: list[Dim]) -> Expr:
        column = [i[axis], i[-1]]
        return ir.reduce("add", [terms, parts], lambda k: x[put(i, ends, k)] * matrix[k + column])

    return n.compute(put(x.shape, ends, [results, len(sides)]), element)


@converts("DFT")
def dft(n: Node) -> Buffer:
    x, inverse, one_sided = n[0], n.attr("inverse", 0), n.attr("onesided", 0)
    given = n.ints("axis", 2) if n.optional(2) else [n.attr("axis", 1 if n.opset < 20 else -2)]
    expect(given is not None and len(given) == 1, "it takes one axis")
    assert given is not None
    axis = axis_in(given[0], len(x.shape))
    expect(axis < len(x.shape) - 1, "its last axis cannot be transformed")
    default = 2 * (x.shape[axis] - 1) if inverse and one_sided else x.shape[axis]
    return _transformed(n, x, axis, _one_size(n, 1, "dft_length", default), inverse, one_sided)


@converts("STFT")
def stft(n: Node) -> Buffer:
    x, window = n[0], n.optional(2)
    expect(len(x.shape) == 3, "its signal must have 3 axes")
    expect(window is None or len(window.shape) == 1, "its window must have one axis")
    step = _one_size(n, 1, "frame_step", 1)
    length = _one_size(n, 3, "frame_length", window.shape[0] if window else x.shape[1])
    if window:
        n.graph.unify(window.shape[0], length, "the lengths of window and frame")
    n.graph.require(1, step, "frame_step must be positive")
    n.graph.require(length, x.shape[1], "its signal is shorter than a frame")

    def framed(i: list[Dim]) -> Expr:
        value = x[[i[0], i[1] * step + i[2], i[3]]]
        return value * window[i[2:3]] if window else value

    frames = n.compute([x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2]], framed)
    return _transformed(n, frames, 2, length, False, n.attr("onesided", 1))
