"""Python functions that a run calls. What they raise, ctypes would only print."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_double, c_int32, c_void_p
from typing import Any

from tvmpack.loader.dlpack import DLTensor


class _Layer(ctypes.Structure):
    _fields_ = (("index", c_int32), ("name", c_char_p), ("build", c_char_p), ("tensor", DLTensor))


_PROTOTYPES = {
    "trace": ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_double),
    "watch": ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(_Layer)),
}


class Callbacks(dict[str, Any]):
    """Those that a handle has, by their kinds, for as long as it may call them."""

    def __init__(self) -> None:
        self._raised: list[BaseException] = []

    def wrap(self, kind: str, function: Callable[..., Any]) -> Any:
        raised = self._raised

        def callback(_: object, *arguments: Any) -> Any:
            try:
                return not raised and function(*arguments)
            except BaseException as error:
                raised.append(error)
                return False

        return _PROTOTYPES[kind](callback)

    def around(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call into the library, and then raise what a callback raised."""
        try:
            with _holding_interrupts():
                result = function(*arguments)
            if self._raised:
                raise self._raised[0]
            return result
        finally:
            self._raised.clear()


@contextmanager
def _holding_interrupts() -> Iterator[None]:
    """Python would raise one that came during a kernel as a callback starts, ahead of any `try`."""
    handler, held = signal.getsignal(signal.SIGINT), list[Any]()
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    for arguments in held[:1]:
        handler(*arguments)
