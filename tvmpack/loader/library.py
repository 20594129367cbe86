"""An open bundle, which Python calls through its C API."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from ctypes import byref, c_void_p
from typing import Any, NoReturn

from tvmpack.bundle import Bundle
from tvmpack.errors import ArgumentError, BundleError, suggest
from tvmpack.loader.api import Api, Options, is_count
from tvmpack.loader.callbacks import Callbacks
from tvmpack.loader.function import Function
from tvmpack.loader.signatures import Signature, signature_at


class Library(Mapping[str, Function]):
    """An open bundle: a mapping from its entries' and functions' names to callables."""

    # Where it is open in another process: the command that started that, and what emulates it.
    runner: tuple[str, ...] = ()
    emulator: str | None = None

    def __init__(
        self,
        location: str | os.PathLike[str],
        threads: int | None = None,
        options: Options | None = None,
        sibling: Library | None = None,
    ) -> None:
        """With a `sibling` it runs that one's code, even if the bundle has been built again."""
        if threads is not None and not is_count(threads):
            raise ArgumentError(f"threads must be a positive whole number, not {threads!r}")
        self.bundle: Bundle = sibling.bundle if sibling is not None else Bundle.open(location)
        self._api: Api = sibling._api if sibling is not None else Api(self.bundle)
        self._handle, self._callbacks, api = c_void_p(), Callbacks(), self._api
        self._options = options or Options()
        self._options.size, self._options.threads = ctypes.sizeof(Options), int(threads or 0)
        self._close = weakref.finalize(self, api.close, self._handle)
        self._close.atexit = False  # a daemon thread may still be in a call
        self._open(self._handle)
        # A signal's handler may use the library while its thread holds the lock.
        self._lock, self._closed = threading.RLock(), False
        _libraries.add(self)
        self._by_address: dict[int, Signature] = {}
        while address := api.signature(len(self._by_address)):
            self._by_address[address] = signature_at(address)
        self._index(list(self._by_address.values()))

    def _open(self, handle: c_void_p) -> None:
        """Replaces what `handle` held."""
        # Forgotten first, so that an interrupt cannot leave it to be closed twice.
        older, handle.value = handle.value, None
        self._api.close(older)
        params = os.fsencode(self.bundle.path / self.bundle.manifest["params"])
        self._api.check(self._api.open(params, byref(self._options), byref(handle)))

    def _index(self, signatures: Sequence[Signature]) -> None:
        self.bundle.check_entries({s.name: [len(t.shape) for t in s.inputs] for s in signatures})
        self.signatures = {signature.name: signature for signature in signatures}
        self._names: dict[str, list[Signature]] = {}
        for signature in self.signatures.values():
            for name in dict.fromkeys([signature.function, signature.name]):
                self._names.setdefault(name, []).append(signature)

    def __getitem__(self, name: str) -> Function:
        return Function(self, name, self._variants(name))

    def _variants(self, name: str) -> list[Signature]:
        if name not in self._names:
            remedy = suggest(str(name), self._names, "entries")
            raise _UnknownEntry(f'the bundle has no entry "{name}"', remedy=remedy)
        return self._names[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    # A mapping compares its items, and cannot be hashed; a handle is only equal to itself.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __reduce__(self) -> NoReturn:
        remedy = "Call tvmpack.load in each process, as in the initializer of a pool."
        raise TypeError(f"an open library cannot be pickled or copied. {remedy}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __enter__(self) -> Library:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the threads and memory now, once calls in progress have ended."""
        may_free = not self._is_used_by_this_thread()
        with self._lock:
            self._closed = True
            if may_free:
                self._close()

    def _is_used_by_this_thread(self) -> bool:
        """As a signal's handler or a callback finds it. The call beneath needs its handle."""
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def sync(self) -> None:
        """Wait for the work that is enqueued on a GPU, and raise a fault that it found."""
        self._api.check(self._use(self._api.sync))

    def reopen(self) -> None:
        """Start afresh, with no threads and an empty arena."""
        self._use(self._open)

    def _use(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:
            if self._closed:
                raise BundleError("the library has been closed")
            if self._callbacks:
                return self._callbacks.around(function, self._handle, *arguments)
            return function(self._handle, *arguments)

    @property
    def threads(self) -> int:
        return int(self._use(self._api.threads))

    @property
    def arena_bytes(self) -> int:
        """The memory held for intermediate results, which grows to suit the largest call."""
        return int(self._use(self._api.arena_size))

    def tracing(self, on_kernel: Callable[[int, float], None]) -> AbstractContextManager[None]:
        """Within the block, report each kernel's position in its entry and its seconds."""
        return self._calling_back("trace", on_kernel)

    @contextmanager
    def _calling_back(self, kind: str, function: Callable[..., Any]) -> Iterator[None]:
        set_in_library = self._api.function(f"set_{kind}", None, c_void_p, c_void_p, c_void_p)

        def replace(handle: c_void_p, callback: Any) -> None:
            older = self._callbacks.get(kind)  # alive until the library has let go of it
            if callback:
                self._callbacks[kind] = callback
            set_in_library(handle, callback, None)
            if older and not callback:
                del self._callbacks[kind]

        own, blocks = self._callbacks.wrap(kind, function), self._callbacks.of_open_blocks[kind]
        try:
            with self._lock:
                blocks.append(own)
                self._use(replace, own)
            yield
        finally:
            with self._lock:
                blocks[:] = [other for other in blocks if other is not own]
                if not self._closed:
                    self._use(replace, blocks[-1] if blocks else None)


_libraries: weakref.WeakSet[Library] = weakref.WeakSet()


def _renew_locks() -> None:
    """A lock that was held during a fork would never be released in the child."""
    for library in _libraries:
        library._lock, library._callbacks.is_in_a_call = threading.RLock(), False


if hasattr(os, "register_at_fork"):  # a wheel may run on Windows
    os.register_at_fork(after_in_child=_renew_locks)


class _UnknownEntry(ArgumentError, KeyError):
    pass
