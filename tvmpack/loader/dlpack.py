"""Borrow any DLPack tensor's memory through ctypes."""

from __future__ import annotations

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from tvmpack.dtypes import DTYPES

_READ_ONLY = 1
_VERSIONED = b"dltensor_versioned"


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


_TENSOR_OFFSET = _Versioned.tensor.offset

# Prototypes of our own, since other packages set different types on `ctypes.pythonapi`.
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def borrow(tensor: Any, for_writing: bool) -> tuple[int, object]:
    """The address of a `DLTensor`, and the object that keeps it valid.

    Raises TypeError, BufferError, or whatever the tensor's own library does.
    """
    torch = sys.modules.get("torch")
    capsule: object
    if isinstance(tensor, np.ndarray):
        try:
            capsule = tensor.__dlpack__(max_version=(1, 0))
        except BufferError:
            if tensor.dtype.name == "bfloat16":
                return _borrow_bfloat16(tensor, for_writing)
            if for_writing:
                raise
            # DLPack has neither byte orders nor strides that split an element.
            copy = np.array(tensor, tensor.dtype.newbyteorder("="), order="C")
            capsule = copy.__dlpack__(max_version=(1, 0))
        if not for_writing or tensor.flags.writeable:
            return _capsule_pointer(capsule, _VERSIONED) + _TENSOR_OFFSET, capsule
    elif torch and isinstance(tensor, torch.Tensor):
        capsule = _from_torch(torch, tensor, for_writing)
    elif isinstance(tensor, np.generic) and not for_writing:
        return borrow(np.asarray(tensor), for_writing)
    elif hasattr(tensor, "__dlpack__"):
        try:
            capsule = tensor.__dlpack__(max_version=(1, 0))
        except TypeError:
            capsule = tensor.__dlpack__()
    else:
        raise TypeError(f"it is a {type(tensor).__name__}, not a NumPy, PyTorch or DLPack tensor")
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name != _VERSIONED:
        return address, capsule
    if for_writing and _Versioned.from_address(address).flags & _READ_ONLY:
        raise BufferError("it is read-only")
    return address + _TENSOR_OFFSET, capsule


def _borrow_bfloat16(array: Any, for_writing: bool) -> tuple[int, object]:
    """NumPy exports only its own types, so export the bits and correct the description."""
    bits = array.view(np.dtype("uint16").newbyteorder(array.dtype.byteorder))
    address, owner = borrow(bits, for_writing)
    DLTensor.from_address(address).dtype.code = DTYPES["bfloat16"].code
    return address, owner


def exchange_table(kind: type) -> int | None:
    """The address of a tensor class's `DLPackExchangeAPI`, if it has one that the runtime knows."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    address: int = _capsule_pointer(capsule, _capsule_name(capsule))
    # After the version, a link and three other functions: those for a tensor and the stream.
    usable = c_int32.from_address(address).value == 1 and all(
        (c_void_p * 7).from_address(address)[5:]
    )
    return address if usable else None


def to_torch(torch: Any, array: Any) -> Any:
    """A tensor that shares the array's memory."""
    if array.dtype.kind == "V":  # bfloat16, which PyTorch does not take from NumPy
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def _from_torch(torch: Any, tensor: Any, for_writing: bool) -> object:
    if tensor.requires_grad or tensor.is_neg():
        if for_writing:
            raise BufferError("it requires a gradient, or is a negated view")
        # A negated view's memory holds the opposite of its values.
        tensor = tensor.detach().resolve_neg()
    # Several times quicker than __dlpack__, whose extra work is for other devices and subclasses.
    plain = type(tensor) is torch.Tensor and (tensor.is_cpu or tensor.is_cuda)
    return torch.to_dlpack(tensor) if plain else tensor.__dlpack__()
