"""A warp's share of a matrix product, for one step of 32 bytes of depth.

Its sums are pieces of 16 x 8, each spread over the lanes as NVIDIA's mma has them. Without tensor
cores, a warp is merely 32 threads.
"""

from __future__ import annotations

from typing import Literal

from tvmpack.compiler.schedules.gpu import arithmetic
from tvmpack.compiler.schedules.gpu.operands import Operand
from tvmpack.compiler.schedules.gpu.tiles import STEP_BYTES, Tile
from tvmpack.compiler.schedules.gpu.writer import Writer, run_type, type_name
from tvmpack.dtypes import is_half, itemsize

Method = Literal["PLAIN", "TENSOR", "TF32", "SPLIT_TF32"]


def method_for(dtype: str, exact: bool) -> Method:
    """The best for operands of this type, on a GPU that has it."""
    if dtype == "float32":
        return "SPLIT_TF32" if exact else "TF32"
    return "TENSOR" if is_half(dtype) else "PLAIN"


def condition_of(method: Method) -> str | bool:
    """For the preprocessor: whether the GPU has it."""
    return method != "PLAIN" and ("TP_FAST_TF32" if method == "SPLIT_TF32" else "TP_TENSOR_CORES")


def write_step(
    code: Writer, left: Operand, right: Operand, tile: Tile, method: Method, stem: str = "step"
) -> str:
    """Names a function of the sums, both tiles, and where in them the warp is."""
    down, across = tile.warp_rows // 16, tile.warp_columns // 8
    sums, element = type_name(left.product.reduction.dtype), type_name(left.dtype)
    parameters = f"{sums} sums[{down}][{across}][4], const SHARED {element} *left,\n"
    parameters += f"    const SHARED {element} *right, int row, int column, int k"
    with code.function(stem, parameters) as (name, own):
        own.line("int lane = THREAD % 32;")
        own.either(
            condition_of(method),
            lambda: _on_tensor_cores(own, left, right, down, across, method),
            lambda: _plainly(own, left, right, down, across),
        )
    return name


def _plainly(code: Writer, left: Operand, right: Operand, down: int, across: int) -> None:
    dtype, wide = left.dtype, left.product.reduction.dtype
    count = 2 if itemsize(dtype) == 8 else 4
    run = run_type(dtype, count)
    code.line("row += lane / 4, column += lane % 4 * 2;")
    with code.rolled(f"int stop = k + {STEP_BYTES // itemsize(dtype)}; k < stop; k += {count}"):
        code.line(f"{run} a, b[{2 * across}];")
        with code.unrolled(f"int j = 0; j < {2 * across}; j++"):
            right.load_run(code, "b[j]", "column + j / 2 * 8 + j % 2", count)
        with code.unrolled(f"int i = 0; i < {2 * down}; i++"):
            left.load_run(code, "a", "row + i * 8", count)
            with (
                code.unrolled(f"int r = 0; r < {count}; r++"),
                code.unrolled(f"int j = 0; j < {2 * across}; j++"),
            ):
                a, b = (arithmetic.convert(f"{x}.lane[r]", dtype, wide) for x in ("a", "b[j]"))
                total = "sums[i / 2][j / 2][i % 2 * 2 + j % 2]"
                code.line(f"{total} = {arithmetic.multiply_add(wide, a, b, total)};")


def _on_tensor_cores(
    code: Writer, left: Operand, right: Operand, down: int, across: int, method: Method
) -> None:
    split = method == "SPLIT_TF32"

    def prepare(high: str, low: str) -> None:
        if method != "TENSOR":
            code.line(f"tp_split_tf32({high}, {low});" if split else f"tp_round_tf32({high});")

    def multiply(sums: str, a: str, b: str) -> None:
        with code.unrolled(f"int j = 0; j < {across}; j++"):
            pair = f"{b}[j / 2][j % 2], {b}[j / 2][j % 2 + 2]"
            code.line(f"tp_mma_{left.dtype}({sums}[j], {a}, {pair});")

    code.line(f"uint a[4], b[{across // 2}][4]{f', a_low[4], b_low[{across // 2}][4]' * split};")
    with code.unrolled(f"int j = 0; j < {across // 2}; j++"):
        right.load_fragment(code, "b[j]", "column + j * 16")
        prepare("b[j]", "b_low[j]")
    with code.unrolled(f"int i = 0; i < {down}; i++"):
        left.load_fragment(code, "a", "row + i * 16")
        prepare("a", "a_low")
        if not split:
            multiply("sums[i]", "a", "b")
            return
        # Tensor cores round their sums towards zero. Each step therefore starts from nothing, and
        # is added outside them; else the error would grow in proportion to the depth.
        code.line(f"float own[{across}][4] = {{{{0}}}};")
        for a, b in (("a_low", "b"), ("a", "b_low"), ("a", "b")):
            multiply("own", a, b)
        with code.unrolled(f"int j = 0; j < {across * 4}; j++"):
            code.line("sums[i][j / 4][j % 4] += own[j / 4][j % 4];")
