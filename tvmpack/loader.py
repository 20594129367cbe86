"""Call a bundle from Python, through its C API."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvmpack.bundle import Bundle
from tvmpack.dlpack import Borrowed, DLDataType
from tvmpack.errors import ArgumentError, BundleError, suggest
from tvmpack.triple import Triple

_BAD_ARGUMENT = 1
_Trace = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_double)


class _Options(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("threads", c_int32), ("device", c_int32), ("stream", c_void_p))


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


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # text where the call decides the size


@dataclass(frozen=True)
class Signature:
    name: str
    function: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


class _Api:
    def __init__(self, bundle: Bundle) -> None:
        library = _open_library(bundle)

        def function(suffix: str, result: Any, *arguments: Any) -> Any:
            name = f"{bundle.manifest['name']}_{suffix}"
            try:
                return ctypes.CFUNCTYPE(result, *arguments)((name, library))
            except (AttributeError, ValueError):
                message = f"{bundle.path}: its library has no function {name}"
                raise BundleError(message, remedy="Copy or build the bundle again.") from None

        self.open = function("open", c_int32, c_char_p, c_void_p, c_void_p)
        self.close = function("close", None, c_void_p)
        self.error = function("error", c_char_p)
        self.run = function("run", c_int32, c_void_p, c_char_p, c_void_p, c_int32)
        self.signature = function("signature", c_void_p, c_int32)
        self.resolve = function("resolve", c_int32, c_char_p, c_void_p, c_int32, c_void_p)
        self.output_shape = function(
            "output_shape", c_int32, c_char_p, c_void_p, c_int32, c_int32, c_void_p
        )
        self.threads = function("threads", c_int32, c_void_p)
        self.arena_size = function("arena_size", c_size_t, c_void_p)
        self.set_trace = function("set_trace", None, c_void_p, c_void_p, c_void_p)

    def check(self, status: int) -> None:
        if status:
            kind = ArgumentError if status == _BAD_ARGUMENT else BundleError
            raise kind(self.error().decode(errors="replace"))


# For each path, the files that have been loaded from it.
_loaded: dict[Path, list[tuple[int, int]]] = {}


def _open_library(bundle: Bundle) -> ctypes.CDLL:
    path, triple = (
        bundle.path / bundle.manifest["library"],
        str(bundle.manifest["target"].get("triple")),
    )
    if not triple.startswith(f"{Triple.host().architecture}-"):
        message = f"{bundle.path} is for {triple}, but this machine is {Triple.host()}"
        raise BundleError(message, remedy="Run it on such a machine, or build for this one.")
    try:
        status, recorded = path.stat(), bundle.manifest["files"].get(path.name)
        # The dynamic loader dies of SIGBUS on a library that is cut short.
        if isinstance(recorded, dict) and status.st_size < _loadable_size(path):
            raise OSError(f"it is cut short, at {status.st_size} of {recorded.get('bytes')} bytes")
        # It also knows libraries by their paths, so a rebuilt one needs a new spelling.
        versions = _loaded.setdefault(path, [])
        if (status.st_dev, status.st_ino) not in versions:
            versions.append((status.st_dev, status.st_ino))
        dots = "./" * versions.index((status.st_dev, status.st_ino))
        return ctypes.CDLL(f"{path.parent}/{dots}{path.name}")
    except OSError as error:
        message = f"cannot load {path}: {error.strerror or error}"
        raise BundleError(message, remedy="Copy or build the bundle again.") from None


def _loadable_size(path: Path) -> int:
    """Where a 64-bit ELF file's section headers start, which is after all that gets loaded."""
    with path.open("rb") as file:
        header = file.read(48)
    return int.from_bytes(header[40:], "little") if header.startswith(b"\x7fELF\x02") else 0


def _signature_at(address: int) -> Signature:
    raw = _Signature.from_address(address)
    tensors = tuple(
        TensorInfo(
            info.name.decode(),
            info.dtype.name,
            tuple(
                info.sizes[a].decode() if info.shape[a] < 0 else info.shape[a]
                for a in range(info.ndim)
            ),
        )
        for info in raw.tensors[: raw.input_count + raw.output_count]
    )
    count = raw.input_count
    return Signature(raw.name.decode(), raw.function.decode(), tensors[:count], tensors[count:])


class Library(Mapping[str, "Function"]):
    """An open bundle: a mapping from its entries' and functions' names to callables."""

    def __init__(self, location: str | os.PathLike[str], threads: int | None = None) -> None:
        if threads is not None and not (isinstance(threads, int) and 0 <= threads < 2**31):
            raise ArgumentError(f"threads must be a positive whole number, not {threads!r}")
        self.bundle = Bundle.open(location)
        self._api = api = _Api(self.bundle)
        self._handle = c_void_p()
        params = os.fsencode(self.bundle.path / self.bundle.manifest["params"])
        options = _Options(ctypes.sizeof(_Options), threads or 0)
        api.check(api.open(params, byref(options), byref(self._handle)))
        self._close = weakref.finalize(self, api.close, self._handle)
        self._close.atexit = False  # a daemon thread may still be in a call
        self._lock, self._process = threading.Lock(), os.getpid()
        self._by_address: dict[int, Signature] = {}
        while address := api.signature(len(self._by_address)):
            self._by_address[address] = _signature_at(address)
        self.signatures = {signature.name: signature for signature in self._by_address.values()}
        self._names: dict[str, list[Signature]] = {}
        for signature in self.signatures.values():
            for name in dict.fromkeys([signature.function, signature.name]):
                self._names.setdefault(name, []).append(signature)

    def __getitem__(self, name: str) -> Function:
        if name not in self._names:
            remedy = suggest(str(name), self._names, "entries")
            raise _UnknownEntry(f'the bundle has no entry "{name}"', remedy=remedy)
        return Function(self, name, self._names[name])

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
        with self._turn():
            self._close()

    def _turn(self) -> threading.Lock:
        # A lock that was held during a fork would never be released in the child.
        if self._process != os.getpid():
            self._lock, self._process = threading.Lock(), os.getpid()
        return self._lock

    def _use(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._turn():
            if not self._close.alive:
                raise BundleError("the library has been closed")
            return function(self._handle, *arguments)

    @property
    def threads(self) -> int:
        return int(self._use(self._api.threads))

    @property
    def arena_bytes(self) -> int:
        """The memory held for intermediate results, which grows to suit the largest call."""
        return int(self._use(self._api.arena_size))

    @contextmanager
    def tracing(self, on_kernel: Callable[[int, float], None]) -> Iterator[None]:
        """Within the block, report each kernel's position in its entry and its seconds."""
        callback = _Trace(lambda _, call, seconds: on_kernel(call, seconds))
        self._use(self._api.set_trace, callback, None)
        try:
            yield
        finally:
            self._use(self._api.set_trace, None, None)


class _UnknownEntry(ArgumentError, KeyError):
    pass


class Function:
    """An entry, or a function that calls the variant that fits."""

    def __init__(self, library: Library, name: str, variants: Sequence[Signature]) -> None:
        self._library, self.name, self.variants = library, name, variants

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """Inputs go by position, by name, or as one mapping. Several outputs come as a tuple."""
        library, api = self._library, self._library._api
        inputs = self._in_order(args, named)
        borrowed = [self._borrow("input", i, tensor) for i, tensor in enumerate(inputs)]
        pointers = _addresses(borrowed)
        signature = self._resolve(pointers)
        name = signature.name.encode()
        if out is None:
            torch = _torch_among(inputs)
            outputs = [
                self._allocate(signature, i, pointers) for i in range(len(signature.outputs))
            ]
        else:
            torch, outputs = None, list(out) if isinstance(out, tuple | list) else [out]
        borrowed += [self._borrow("output", i, tensor) for i, tensor in enumerate(outputs)]
        api.check(library._use(api.run, name, _addresses(borrowed), len(borrowed)))
        results = [torch.from_numpy(array) for array in outputs] if torch else outputs
        return results[0] if len(results) == 1 else tuple(results)

    def resolve(self, /, *args: Any, **named: Any) -> Signature:
        """The entry that these inputs would run."""
        inputs = self._in_order(args, named)
        borrowed = [self._borrow("input", i, tensor) for i, tensor in enumerate(inputs)]
        return self._resolve(_addresses(borrowed))

    def _resolve(self, pointers: ctypes.Array[c_void_p]) -> Signature:
        api, found = self._library._api, c_void_p()
        api.check(api.resolve(self.name.encode(), pointers, len(pointers), byref(found)))
        return self._library._by_address[found.value or 0]

    def _in_order(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        if len(args) == 1 and isinstance(args[0], Mapping):
            args, named = (), {**args[0], **named}
        if not named:
            return list(args)
        orders = [[tensor.name for tensor in v.inputs] for v in self.variants]
        names = max(orders, key=lambda order: set(order[len(args) :]) == set(named))
        for name in named:
            if name not in names:
                remedy = suggest(str(name), names, "inputs")
                raise ArgumentError(f'{self.name} has no input "{name}"', remedy=remedy)
            if name in names[: len(args)]:
                raise ArgumentError(f'{self.name}: input "{name}" is given twice')
        if missing := [f'"{name}"' for name in names[len(args) :] if name not in named]:
            raise ArgumentError(f"{self.name}: no value is given for input {', '.join(missing)}")
        return [*args, *(named[name] for name in names[len(args) :])]

    def _borrow(self, side: str, position: int, tensor: Any) -> Borrowed:
        try:
            borrowed = Borrowed(tensor, for_writing=side == "output")
            if borrowed.read_only and side == "output":
                raise BufferError("it is read-only")
        except (TypeError, BufferError, RuntimeError) as error:
            infos = getattr(self.variants[0], f"{side}s")
            label = f'"{infos[position].name}"' if position < len(infos) else position
            raise ArgumentError(f"{self.name}: {side} {label} cannot be used: {error}") from None
        return borrowed

    def _allocate(self, signature: Signature, position: int, inputs: ctypes.Array[c_void_p]) -> Any:
        api, info = self._library._api, signature.outputs[position]
        shape = (c_int64 * len(info.shape))()
        api.check(api.output_shape(signature.name.encode(), inputs, len(inputs), position, shape))
        try:
            return np.empty(shape[:], info.dtype)
        except (MemoryError, ValueError):
            message = f'{self.name}: out of memory for output "{info.name}" of shape {shape[:]}'
            raise BundleError(message) from None


def _addresses(tensors: Sequence[Borrowed]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(tensors))(*[tensor.address for tensor in tensors])


def _torch_among(tensors: Sequence[Any]) -> Any:
    """The PyTorch module, if one of the tensors is its own."""
    torch = sys.modules.get("torch")
    return torch if torch and any(isinstance(t, torch.Tensor) for t in tensors) else None
