"""Borrow any DLPack tensor's memory through ctypes."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from tvmpack.dtypes import DTYPES

_READ_ONLY = 1


class DLDataType(ctypes.Structure):
    _fields_ = (("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16))

    @property
    def name(self) -> str:
        return next(n for n, t in DTYPES.items() if (t.code, t.bits) == (self.code, self.bits))


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", DLDataType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_int32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


# Prototypes of our own, since other packages set different types on `ctypes.pythonapi`.
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed:
    """The address of a `DLTensor`, valid while this object lives. Raises TypeError or BufferError."""

    __slots__ = ("_capsule", "address", "read_only")

    def __init__(self, tensor: Any, *, for_writing: bool = False) -> None:
        if isinstance(tensor, np.generic):
            tensor = np.asarray(tensor)
        if not hasattr(tensor, "__dlpack__"):
            raise TypeError(
                f"it is a {type(tensor).__name__}, not a NumPy, PyTorch or DLPack tensor"
            )
        if getattr(tensor, "requires_grad", False) and not for_writing:
            tensor = tensor.detach()
        if isinstance(tensor, np.ndarray) and not for_writing and not _is_exportable(tensor):
            tensor = np.array(tensor, tensor.dtype.newbyteorder("="), order="C")
        try:
            self._capsule = tensor.__dlpack__(max_version=(1, 0))
        except TypeError:
            self._capsule = tensor.__dlpack__()
        name = _capsule_name(self._capsule)
        self.address: int = _capsule_pointer(self._capsule, name)
        self.read_only = False
        if name == b"dltensor_versioned":
            self.read_only = bool(_Versioned.from_address(self.address).flags & _READ_ONLY)
            self.address += _Versioned.tensor.offset


def _is_exportable(array: np.ndarray[Any, Any]) -> bool:
    """DLPack has neither byte orders nor strides that split an element."""
    size = array.itemsize or 1
    whole = array.flags.c_contiguous or all(step % size == 0 for step in array.strides)
    return array.dtype.isnative and whole
