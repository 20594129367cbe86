"""Call an OpenCL bundle from Python, with tensors on the host or in the device's buffers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from ctypes import c_char_p, c_void_p
from typing import Any

import numpy as np

from tvmpack.bundle import Bundle
from tvmpack.errors import ArgumentError
from tvmpack.loader.api import Options, is_count, stream_handle
from tvmpack.loader.function import Function
from tvmpack.loader.library import Library
from tvmpack.loader.opencl_tensors import OpenclTensor
from tvmpack.loader.signatures import Signature


class OpenclLibrary(Library):
    def __init__(
        self,
        bundle: Bundle,
        threads: int | None = None,
        device: Any = None,
        stream: Any = None,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        if device is not None and stream is not None:
            remedy = "Leave it out: a command queue has its device."
            raise ArgumentError('"device" cannot go with "stream"', remedy=remedy)
        options = Options(stream=stream_handle(stream, "an OpenCL command queue", "int_ptr"))
        if is_count(device):
            options.device = int(device)
        elif isinstance(device, str) and "\0" not in device:
            options.opencl_device = device.encode(errors="replace")
        elif device is not None:
            raise ArgumentError(f'device must be a number, or text such as "gpu", not {device!r}')
        if cache is not None:
            options.opencl_cache = os.fsencode(cache)
        super().__init__(bundle, threads, options)

    def __getitem__(self, name: str) -> Function:
        return _OpenclFunction(self, name, self._variants(name))

    @property
    def device_name(self) -> str:
        name: bytes = self._use(self._api.function("opencl_device", c_char_p, c_void_p))
        return name.decode(errors="replace")

    @property
    def queue(self) -> int:
        """The cl_command_queue that calls go to."""
        return int(self._use(self._api.function("opencl_queue", c_void_p, c_void_p)))

    def empty(self, shape: Sequence[int], dtype: Any = "float32") -> OpenclTensor:
        """A tensor on the device."""
        return OpenclTensor.empty(self.queue, shape, dtype)

    def to_device(self, array: Any) -> OpenclTensor:
        array = np.asarray(array)
        tensor = self.empty(array.shape, array.dtype)
        tensor.write(array)
        return tensor


class _OpenclFunction(Function):
    _library: OpenclLibrary

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """If an input is on the device, so are the outputs, and the call only enqueues work."""
        inputs = self._in_order(args, named)
        if out is None and any(map(_is_on_device, inputs)):
            owners: list[object] = []
            pointers = self._borrow("input", inputs, owners)
            out = self._on_device(self._resolve(pointers, len(inputs)), pointers)
        return super().__call__(*inputs, out=out)

    def _on_device(self, signature: Signature, inputs: bytes) -> list[OpenclTensor]:
        return [
            self._library.empty(self._output_shape(signature, position, inputs), info.dtype)
            for position, info in enumerate(signature.outputs)
        ]

    def _borrow(self, side: str, tensors: Sequence[Any], owners: list[object]) -> bytes:
        seen = [OpenclTensor.of_pyopencl(t) if hasattr(t, "base_data") else t for t in tensors]
        owners_before = len(owners)
        pointers = super()._borrow(side, seen, owners)
        # A capsule of ours does not keep its tensor alive.
        owners[owners_before:] = zip(owners[owners_before:], seen, strict=True)
        return pointers


def _is_on_device(tensor: Any) -> bool:
    return isinstance(tensor, OpenclTensor) or hasattr(tensor, "base_data")
