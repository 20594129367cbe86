"""What an entry takes and gives, and reading that from a library."""

from __future__ import annotations

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int32, c_int64
from dataclasses import dataclass

from tvmpack.loader.dlpack import DLDataType

FROM_DATA = -2  # in a signature's shape


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # text where the call decides the size
    depends_on_data: bool = False  # its shape is known only after the call


@dataclass(frozen=True)
class Signature:
    name: str
    function: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    @functools.cached_property
    def finds_shapes(self) -> bool:
        return any(output.depends_on_data for output in self.outputs)


class _TensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", DLDataType),
        ("ndim", c_int32),
        ("shape", POINTER(c_int64)),
        ("sizes", POINTER(c_char_p)),
    )


class _Signature(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("function", c_char_p),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("tensors", POINTER(_TensorInfo)),
    )


def signature_at(address: int) -> Signature:
    raw = _Signature.from_address(address)
    tensors = tuple(
        TensorInfo(
            info.name.decode(),
            info.dtype.name,
            tuple(
                info.sizes[a].decode() if info.shape[a] < 0 else info.shape[a]
                for a in range(info.ndim)
            ),
            FROM_DATA in info.shape[: info.ndim],
        )
        for info in raw.tensors[: raw.input_count + raw.output_count]
    )
    count = raw.input_count
    return Signature(raw.name.decode(), raw.function.decode(), tensors[:count], tensors[count:])
