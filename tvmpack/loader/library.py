"""Call a bundle from Python, through its C API."""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
import os
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from tvmpack.arrays import numpy_type
from tvmpack.bundle import Bundle
from tvmpack.dtypes import itemsize
from tvmpack.errors import ArgumentError, BundleError, suggest
from tvmpack.loader.dlpack import DLDataType, DLTensor, borrow, to_torch
from tvmpack.loader.found_shapes import Description
from tvmpack.triple import Triple

BAD_ARGUMENT = 1
FROM_DATA = -2  # in a signature's shape
# For timing; runtime/program/library.c has the same.
MIN_RUNS, MAX_RUNS = 5, 100_000
_CACHE_LINE = 64
# Smaller outputs gain less from alignment than it costs to arrange.
_ALIGN_FROM_BYTES = 1 << 16
_pack_pointer = struct.Struct("P").pack
_Trace = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_double)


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


class _Layer(ctypes.Structure):
    _fields_ = (("index", c_int32), ("name", c_char_p), ("build", c_char_p), ("tensor", DLTensor))


_Watch = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(_Layer))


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


@dataclass(frozen=True)
class Timings:
    """In seconds."""

    runs: list[float]
    calls: dict[int, list[float]]  # of each kernel, by its position in the entry


@dataclass
class Watched:
    """The tensors of one run, as far as it got."""

    layers: dict[int, Any] = field(default_factory=dict)  # by their positions in the manifest
    build: str = ""
    outputs: list[Any] = field(default_factory=list)
    error: str = ""


class _Api:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._library, function = bundle, _open_library(bundle), self.function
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
        self.set_trace = function("set_trace", None, c_void_p, c_void_p, c_void_p)

    def function(
        self, suffix: str, result: Any, *arguments: Any, kind: Any = ctypes.CFUNCTYPE
    ) -> Any:
        name = f"{self._bundle.manifest['name']}_{suffix}"
        try:
            return kind(result, *arguments)((name, self._library))
        except (AttributeError, ValueError):
            message = f"{self._bundle.path}: its library has no function {name}"
            raise BundleError(message, remedy="Copy or build the bundle again.") from None

    def check(self, status: int) -> None:
        if status:
            kind = ArgumentError if status == BAD_ARGUMENT else BundleError
            raise kind(self.error().decode(errors="replace"))


# For each path, the files that have been loaded from it.
_loaded: dict[Path, list[tuple[int, int]]] = {}


def _open_library(bundle: Bundle) -> ctypes.CDLL:
    if bundle.triple != Triple.host():
        message = f"{bundle.path} is for {bundle.triple}, but this machine is {Triple.host()}"
        remedy = 'Load it on such a machine, build for this one, or use "tvmpack run".'
        raise BundleError(message, remedy=remedy)
    if bundle.is_static:
        remedy = 'Link it into a program, build it with "library: shared", or use "tvmpack run".'
        raise BundleError(
            f"{bundle.path} is a static library, so it cannot be loaded", remedy=remedy
        )
    path = bundle.whole_library()
    try:
        status = path.stat()
        # The loader knows libraries by their paths, so a rebuilt one needs a new spelling. The
        # plain one is never used, since another loader may have opened an older file by it.
        versions = _loaded.setdefault(path, [])
        if (status.st_dev, status.st_ino) not in versions:
            versions.append((status.st_dev, status.st_ino))
        dots = "./" * (1 + versions.index((status.st_dev, status.st_ino)))
        return ctypes.CDLL(f"{path.parent}/{dots}{path.name}")
    except OSError as error:
        message = f"cannot load {path}: {error.strerror or error}"
        raise BundleError(message, remedy="Copy or build the bundle again.") from None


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
            FROM_DATA in info.shape[: info.ndim],
        )
        for info in raw.tensors[: raw.input_count + raw.output_count]
    )
    count = raw.input_count
    return Signature(raw.name.decode(), raw.function.decode(), tensors[:count], tensors[count:])


class Library(Mapping[str, "Function"]):
    """An open bundle: a mapping from its entries' and functions' names to callables."""

    # Where it is open in another process: the command that started that, and what emulates it.
    runner: tuple[str, ...] = ()
    emulator: str | None = None

    def __init__(
        self,
        location: str | os.PathLike[str],
        threads: int | None = None,
        options: Options | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, Integral) and 0 <= threads < 2**31):
            raise ArgumentError(f"threads must be a positive whole number, not {threads!r}")
        self.bundle = Bundle.open(location)
        self._api = api = _Api(self.bundle)
        self._handle = c_void_p()
        self._options = options or Options()
        self._options.size, self._options.threads = ctypes.sizeof(Options), int(threads or 0)
        self._open(self._handle)
        self._close = weakref.finalize(self, api.close, self._handle)
        self._close.atexit = False  # a daemon thread may still be in a call
        self._lock, self._closed = threading.Lock(), False
        _libraries.add(self)
        self._by_address: dict[int, Signature] = {}
        while address := api.signature(len(self._by_address)):
            self._by_address[address] = _signature_at(address)
        self._index(list(self._by_address.values()))

    def _open(self, handle: c_void_p) -> None:
        """Replaces what `handle` held."""
        self._api.close(handle)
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
        with self._lock:
            self._close()
            self._closed = True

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


_libraries: weakref.WeakSet[Library] = weakref.WeakSet()


def _renew_locks() -> None:
    """A lock that was held during a fork would never be released in the child."""
    for library in _libraries:
        library._lock = threading.Lock()


if hasattr(os, "register_at_fork"):  # a wheel may run on Windows
    os.register_at_fork(after_in_child=_renew_locks)


class _UnknownEntry(ArgumentError, KeyError):
    pass


class Function:
    """An entry, or a function that calls the variant that fits."""

    def __init__(self, library: Library, name: str, variants: Sequence[Signature]) -> None:
        self._library, self.name, self.variants = library, name, variants

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """Inputs go by position, by name, or as one mapping. Several outputs come as a tuple."""
        library, variants = self._library, self.variants
        owners: list[object] = []
        inputs = self._in_order(args, named)
        pointers = self._borrow("input", inputs, owners)
        # The run checks the rest, but cannot tell a missing input from a missing output.
        known = len(variants) == 1 and len(inputs) == len(variants[0].inputs)
        signature = variants[0] if known else self._resolve(pointers, len(inputs))
        if out is None:
            count = len(signature.outputs)
            outputs = [self._allocate(signature, i, pointers) for i in range(count)]
        else:
            outputs = list(out) if isinstance(out, (tuple, list)) else [out]
        pointers += self._borrow("output", outputs, owners)
        if signature.finds_shapes:
            outputs = self._finding_shapes(signature, pointers, outputs, library, library._api.run)
        elif status := library._use(
            library._api.run, signature.name.encode(), pointers, len(owners)
        ):
            library._api.check(status)
        if out is None and (torch := _torch_among(inputs)):
            outputs = [to_torch(torch, array) for array in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _finding_shapes(
        self,
        signature: Signature,
        pointers: bytes,
        outputs: list[Any],
        library: Library,
        run: Any,
        *more: Any,
    ) -> list[Any]:
        """Make the call, and return the parts of the outputs that it has filled."""
        addresses = memoryview(pointers).cast("P").tolist()
        inputs = addresses[: len(addresses) - len(outputs)]
        copies = [Description(address) for address in addresses[len(inputs) :]]
        pointers = b"".join(map(_pack_pointer, [*inputs, *(copy.address for copy in copies)]))
        name = signature.name.encode()
        library._api.check(library._use(run, name, pointers, len(addresses), *more))
        return [copy.view_of(output) for copy, output in zip(copies, outputs, strict=True)]

    def resolve(self, /, *args: Any, **named: Any) -> Signature:
        """The entry that these inputs would run."""
        inputs = self._in_order(args, named)
        owners: list[object] = []
        return self._resolve(self._borrow("input", inputs, owners), len(inputs))

    def torch_op(self) -> Any:
        """The function as a PyTorch operator, which torch.compile keeps in its graph."""
        from tvmpack.loader import torch_op

        entries = self._library.bundle.manifest["entries"]
        return torch_op.register(importlib.import_module("torch"), self, entries)

    def time(self, inputs: Any, seconds: float, *, kernels: bool = False) -> Timings:
        """After one warm-up, call it on a mapping of inputs for about `seconds`."""
        outputs, timings = self(inputs), Timings([], {})
        outputs = None if self.resolve(inputs).finds_shapes else outputs
        runs, deadline = timings.runs, time.perf_counter() + seconds

        def record(call: int, taken: float) -> None:
            timings.calls.setdefault(call, []).append(taken)

        with self._library.tracing(record) if kernels else nullcontext():
            while len(runs) < MIN_RUNS or (time.perf_counter() < deadline and len(runs) < MAX_RUNS):
                start = time.perf_counter()
                self(inputs, out=outputs)
                runs.append(time.perf_counter() - start)
        return timings

    def watch(self, inputs: Sequence[Any], replaced: Mapping[int, Any] | None = None) -> Watched:
        """Run it on NumPy's arrays. After a layer in `replaced`, it goes on with that array."""
        library, run, raised = self._library, Watched(), list[BaseException]()

        def show(_: object, layer: Any) -> bool:
            try:
                index, array = layer.contents.index, _as_array(layer.contents.tensor)
                run.build, run.layers[index] = layer.contents.build.decode(), array.copy()
                if (given := (replaced or {}).get(index)) is None or given.shape != array.shape:
                    return False
                array[...] = given
            except BaseException as error:  # ctypes would only print it
                raised.append(error)
            return not raised

        self.resolve(*inputs)
        set_watch = library._api.function("set_watch", None, c_void_p, c_void_p, c_void_p)
        library._use(set_watch, callback := _Watch(show), None)
        try:
            result = self(*inputs)
            run.outputs = list(result) if isinstance(result, tuple) else [result]
        except (ArgumentError, BundleError) as error:
            run.error = error.message
        finally:
            library._use(set_watch, None, None)
            del callback
        if raised:
            raise raised[0]
        return run

    def _resolve(self, pointers: bytes, count: int) -> Signature:
        api, found = self._library._api, c_void_p()
        api.check(api.resolve(self.name.encode(), pointers, count, byref(found)))
        return self._library._by_address[found.value or 0]

    def _in_order(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        if len(args) == 1 and type(args[0]) is not np.ndarray and isinstance(args[0], Mapping):
            named, args = {**args[0], **named}, []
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

    def _borrow(self, side: str, tensors: Sequence[Any], owners: list[object]) -> bytes:
        """A C array of `DLTensor` pointers. What keeps each one valid is added to `owners`."""
        pointers = b""
        for position, tensor in enumerate(tensors):
            try:
                address, owner = borrow(tensor, side == "output")
            except (TypeError, ValueError, BufferError, RuntimeError) as error:
                label = self._label(side, position)
                message = f"{self.name}: {side} {label} cannot be used: {error}"
                raise ArgumentError(message) from None
            owners.append(owner)
            pointers += _pack_pointer(address)
        return pointers

    def _label(self, side: str, position: int) -> str:
        infos = getattr(self.variants[0], f"{side}s")
        return f'"{infos[position].name}"' if position < len(infos) else str(position)

    def _output_shape(self, signature: Signature, position: int, inputs: bytes) -> Any:
        shape = signature.outputs[position].shape
        if str not in map(type, shape):
            return shape
        api, sizes = self._library._api, (c_int64 * len(shape))()
        name, count = signature.name.encode(), len(signature.inputs)
        api.check(api.output_shape(name, inputs, count, position, sizes))
        return sizes[:]

    def _allocate(self, signature: Signature, position: int, inputs: bytes) -> Any:
        info, shape = signature.outputs[position], self._output_shape(signature, position, inputs)
        try:
            return _empty(shape, info.dtype)
        except (MemoryError, ValueError):
            message = f'{self.name}: out of memory for output "{info.name}" of shape {list(shape)}'
            raise BundleError(message) from None


def _empty(shape: Sequence[int], dtype: str) -> Any:
    """NumPy puts a large array 16 bytes into a cache line, where every wide store spans two."""
    size = math.prod(shape) * itemsize(dtype)
    if size < _ALIGN_FROM_BYTES:
        return np.empty(shape, numpy_type(dtype))
    memory = np.empty(size + _CACHE_LINE, "uint8")
    return np.ndarray(shape, numpy_type(dtype), memory, -memory.ctypes.data % _CACHE_LINE)


def _as_array(tensor: DLTensor) -> Any:
    """A view of a dense tensor on the host."""
    shape, dtype = tensor.shape[: tensor.ndim] if tensor.ndim else [], tensor.dtype.name
    memory = (ctypes.c_char * (math.prod(shape) * itemsize(dtype))).from_address(tensor.data)
    return np.ndarray(shape, numpy_type(dtype), memoryview(memory))


def _torch_among(tensors: Sequence[Any]) -> Any:
    """The PyTorch module, if one of the tensors is its own."""
    torch = sys.modules.get("torch")
    return torch if torch and any(isinstance(t, torch.Tensor) for t in tensors) else None
