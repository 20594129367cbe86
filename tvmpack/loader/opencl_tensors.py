"""Tensors in OpenCL buffers, so that Python needs no other package to keep them on the device."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack.arrays import numpy_type
from tvmpack.dtypes import DTYPES
from tvmpack.errors import ArgumentError, BundleError
from tvmpack.loader.dlpack import DLDataType, DLTensor

_OPENCL = 4  # DLPack's code
_QUEUE_CONTEXT, _READ_WRITE = 0x1090, 1
# As TP_OPENCL_LIBRARIES on Linux.
_LIBRARIES = ("libOpenCL.so.1", "libOpenCL.so", "libmali.so")


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("context", c_void_p), ("deleter", c_void_p))


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


@functools.cache
def driver() -> ctypes.CDLL:
    """The OpenCL library that the runtime has opened."""
    named = os.environ.get("TVMPACK_OPENCL_LIBRARY")
    for name in [named] if named else _LIBRARIES:
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        library.clCreateBuffer.restype = c_void_p
        return library
    raise BundleError("no OpenCL library can be loaded", remedy="Install the device's driver.")


def _check(status: int, doing: str) -> None:
    if status:
        raise BundleError(f"OpenCL failed while {doing}: error {status}")


class _Buffer:
    """It holds its queue, so that it can be read after the library is closed."""

    def __init__(self, queue: int, size: int) -> None:
        self.queue, context, status = c_void_p(queue), c_void_p(), c_int32()
        room = c_size_t(ctypes.sizeof(context))
        found = driver().clGetCommandQueueInfo(
            self.queue, _QUEUE_CONTEXT, room, byref(context), None
        )
        _check(found, "asking about the command queue")
        flags, room = c_uint64(_READ_WRITE), c_size_t(max(size, 1))
        self.handle = c_void_p(driver().clCreateBuffer(context, flags, room, None, byref(status)))
        _check(status.value, f"allocating {size} bytes")
        driver().clRetainCommandQueue(self.queue)
        weakref.finalize(self, _release, self.handle, self.queue, os.getpid()).atexit = False

    def transfer(self, function: Any, array: NDArray[Any]) -> None:
        if array.nbytes:
            span = c_size_t(0), c_size_t(array.nbytes), c_void_p(array.ctypes.data)
            _check(function(self.queue, self.handle, 1, *span, 0, None, None), "copying a tensor")


def _release(buffer: c_void_p, queue: c_void_p, process: int) -> None:
    if os.getpid() == process:  # a fork's child has none of the driver's threads
        driver().clReleaseMemObject(buffer)
        driver().clReleaseCommandQueue(queue)


@dataclass(frozen=True, eq=False)
class OpenclTensor:
    """A view of a cl_mem. One that is made from a bare handle does not keep that alive."""

    buffer: int
    shape: tuple[int, ...]
    dtype: str
    byte_offset: int = 0
    strides: tuple[int, ...] | None = None  # in elements
    owner: Any = None

    @staticmethod
    def empty(queue: int, shape: Sequence[int], dtype: Any) -> OpenclTensor:
        name = dtype if dtype in list(DTYPES) and isinstance(dtype, str) else np.dtype(dtype).name
        shape = tuple(map(int, shape))
        if name not in DTYPES or min(shape, default=0) < 0 or math.prod(shape) >> 56:
            raise ArgumentError(f"no tensor can be {name}{list(shape)}")
        memory = _Buffer(queue, math.prod(shape) * np.dtype(numpy_type(name)).itemsize)
        return OpenclTensor(memory.handle.value or 0, shape, name, owner=memory)

    @staticmethod
    def of_pyopencl(array: Any) -> OpenclTensor:
        buffer = getattr(array.base_data, "int_ptr", 0)
        item = array.dtype.itemsize
        if any(stride % item for stride in array.strides):
            raise ArgumentError("a PyOpenCL array's strides must be whole elements")
        strides = tuple(stride // item for stride in array.strides)
        return OpenclTensor(buffer, array.shape, array.dtype.name, array.offset, strides, array)

    def numpy(self) -> NDArray[Any]:
        """A copy, after the work that is enqueued."""
        array = np.empty(self.shape, numpy_type(self.dtype))
        self._whole().transfer(driver().clEnqueueReadBuffer, array)
        return array

    def write(self, values: Any) -> None:
        array = np.empty(self.shape, numpy_type(self.dtype))
        array[...] = values
        self._whole().transfer(driver().clEnqueueWriteBuffer, array)

    def _whole(self) -> _Buffer:
        if not isinstance(self.owner, _Buffer) or self.byte_offset or self.strides:
            raise ArgumentError("only a tensor that the library made can be copied this way")
        return self.owner

    @functools.cached_property
    def _managed(self) -> _Managed:
        if self.dtype not in DTYPES:
            raise TypeError(f"no entry takes {self.dtype}")
        rank, kind = len(self.shape), DTYPES[self.dtype]
        shape = (c_int64 * rank)(*self.shape)
        strides = None if self.strides is None else (c_int64 * rank)(*self.strides)
        dtype = DLDataType(kind.code, kind.bits, 1)
        described = DLTensor(self.buffer, _OPENCL, 0, rank, dtype, shape, strides, self.byte_offset)
        return _Managed(described)

    def __dlpack__(self, **_: Any) -> object:
        """The capsule is valid while this tensor lives."""
        return _new_capsule(ctypes.addressof(self._managed), b"dltensor", None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _OPENCL, 0
