"""Python functions that a run calls. What they raise, ctypes would only print."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, c_char_p, c_double, c_int32, c_void_p
from typing import Any

from tvmpack.errors import BundleError
from tvmpack.loader.dlpack import DLTensor


class _Layer(ctypes.Structure):
    _fields_ = (("index", c_int32), ("name", c_char_p), ("build", c_char_p), ("tensor", DLTensor))


_SIGNALS: list[int] = sorted(signal.valid_signals())
_PROTOTYPES = {
    "trace": ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_double),
    "watch": ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(_Layer)),
}


class Callbacks(dict[str, Any]):
    """Those that a handle has, by their kinds, for as long as it may call them."""

    def __init__(self) -> None:
        self._raised: list[BaseException] = []
        self.is_in_a_call = False
        # The library calls the last. Blocks on several threads may end in any order.
        self.of_open_blocks: dict[str, list[Any]] = {kind: [] for kind in _PROTOTYPES}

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
        if self.is_in_a_call:
            remedy = "Do that after the call, or load the bundle a second time."
            raise BundleError("a callback cannot use the library that calls it", remedy=remedy)
        with _holding_signals():
            self.is_in_a_call = True
            try:
                result = function(*arguments)
                if self._raised:
                    raise self._raised[0]
                return result
            finally:
                self.is_in_a_call = False
                self._raised.clear()


@contextmanager
def _holding_signals() -> Iterator[None]:
    """A handler would run as a callback starts, ahead of any `try`, and its exception be lost."""
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    held: dict[int, Any] = {}
    try:
        with ExitStack() as restoring:
            for number, handler in handlers.items():
                restoring.callback(signal.signal, number, handler)
                signal.signal(number, held.setdefault)
            yield
    finally:
        for number, frame in held.items():
            handlers[number](number, frame)
