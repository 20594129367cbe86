"""The element types that tensors may have, and their spellings in C and DLPack."""

from __future__ import annotations

from typing import NamedTuple


class DType(NamedTuple):
    code: int  # DLPack's type code
    bits: int
    c_type: str


DTYPES = {
    "float16": DType(2, 16, "uint16_t"),
    "bfloat16": DType(4, 16, "uint16_t"),
    "float32": DType(2, 32, "float"),
    "float64": DType(2, 64, "double"),
    **{f"int{bits}": DType(0, bits, f"int{bits}_t") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": DType(1, bits, f"uint{bits}_t") for bits in (8, 16, 32, 64)},
    "bool": DType(6, 8, "uint8_t"),
}


def itemsize(dtype: str) -> int:
    return DTYPES[dtype].bits // 8


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat"))


def is_half(dtype: str) -> bool:
    return dtype in ("float16", "bfloat16")


def arithmetic_type(dtype: str) -> str:
    """The 16-bit floats are only stored; what is computed from them is float32."""
    return "float32" if is_half(dtype) else dtype
