"""A bundle's C API, through ctypes."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int32, c_size_t, c_void_p
from numbers import Integral
from typing import Any

from tvmpack.bundle import Bundle
from tvmpack.errors import COPY_AGAIN, ArgumentError, BundleError
from tvmpack.loader import shared_library

BAD_ARGUMENT = 1


class Options(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("threads", c_int32),
        ("device", c_int32),
        ("stream", c_void_p),
        ("cuda_graph", c_int32),
        ("opencl_device", c_char_p),
        ("opencl_cache", c_char_p),
    )


def is_count(value: Any) -> bool:
    """Whether it suits `Options` as a count of threads, or as a device's number."""
    return isinstance(value, Integral) and 0 <= int(value) < 2**31


def stream_handle(stream: Any, kind: str, *attributes: str) -> int:
    """From a number, or from another library's object that has it in one of these attributes."""
    handle = next((getattr(stream, a) for a in attributes if hasattr(stream, a)), stream or 0)
    if not isinstance(handle, Integral) or int(handle) < 0:
        raise ArgumentError(f"stream must be {kind} or its handle, not {stream!r}")
    return int(handle)


class Api:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._library, function = bundle, shared_library.load(bundle), self.function
        self.open = function("open", c_int32, c_char_p, c_void_p, c_void_p)
        self.close = function("close", None, c_void_p)
        self.error = function("error", c_char_p)
        self.run = function("run", c_int32, c_void_p, c_char_p, c_void_p, c_int32)
        self.sync = function("sync", c_int32, c_void_p)
        self.signature = function("signature", c_void_p, c_int32)
        self.resolve = function("resolve", c_int32, c_char_p, c_void_p, c_int32, c_void_p)
        self.output_shape = function(
            "output_shape", c_int32, c_char_p, c_void_p, c_int32, c_int32, c_void_p
        )
        self.threads = function("threads", c_int32, c_void_p)
        self.arena_size = function("arena_size", c_size_t, c_void_p)

    def function(
        self, suffix: str, result: Any, *arguments: Any, kind: Any = ctypes.CFUNCTYPE
    ) -> Any:
        name = f"{self._bundle.manifest['name']}_{suffix}"
        try:
            return kind(result, *arguments)((name, self._library))
        except (AttributeError, ValueError):
            message = f"{self._bundle.path}: its library has no function {name}"
            raise BundleError(message, remedy=COPY_AGAIN) from None

    def check(self, status: int) -> None:
        if status:
            kind = ArgumentError if status == BAD_ARGUMENT else BundleError
            raise kind(self.error().decode(errors="replace"))
