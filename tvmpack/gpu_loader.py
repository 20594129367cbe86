"""Call a GPU bundle from Python, on the caller's device and stream."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_char_p, c_int32, c_void_p, py_object
from numbers import Integral
from pathlib import Path
from typing import Any

from tvmpack import dlpack
from tvmpack.bundle import Bundle
from tvmpack.dlpack import DLTensor
from tvmpack.errors import ArgumentError, BundleError
from tvmpack.loader import Function, Library, Options, Signature

_CUDA_DEVICES = (2, 13)  # DLPack's codes for device and managed memory
_MAX_REMEMBERED_SHAPES = 256
_PYTHON_FUNCTIONS = ("PyTuple_Size", "PyTuple_GetItem", "PyEval_SaveThread", "PyEval_RestoreThread")


class _PythonCall(ctypes.Structure):
    """As `tp_python_call` in the runtime."""

    _fields_ = (
        ("model", c_void_p),
        ("entry", c_char_p),
        ("exchange", c_void_p),
        ("python", c_void_p * len(_PYTHON_FUNCTIONS)),
    )


class GpuLibrary(Library):
    """Unless it is given a device, it opens on each GPU when that one's tensors first come."""

    def __init__(
        self,
        bundle: Bundle,
        threads: int | None = None,
        device: Any = None,
        stream: Any = None,
        cuda_graph: bool | None = None,
    ) -> None:
        self._follows = device is None and stream is None
        self._cuda_graph = cuda_graph
        self._others: dict[int, GpuLibrary] = {}
        self._short_ways: dict[str, dict[int, _ShortWay]] = {}
        self.device = _device_number(device)
        self._stream = _stream_handle(stream)
        _preload_from_pip(bundle)
        replays = 0 if cuda_graph is None else 1 if cuda_graph else -1
        super().__init__(bundle, threads, Options(0, 0, self.device, self._stream, replays))
        function = self._api.function
        self._enqueue = function(
            "enqueue", c_int32, c_void_p, c_char_p, c_void_p, c_int32, c_void_p
        )

    def __getitem__(self, name: str) -> GpuFunction:
        return GpuFunction(self, name, self._variants(name))

    def sync(self) -> None:
        for library in (*self._others.values(),):
            library.sync()
        super().sync()

    def close(self) -> None:
        for library in (*self._others.values(),):
            library.close()
        super().close()

    def reopen(self) -> None:
        for ways in self._short_ways.values():
            ways.clear()
        super().reopen()

    def on_device(self, device: int) -> GpuLibrary:
        """If it may not move, the runtime then says which tensor is on another device."""
        if device == self.device or not self._follows:
            return self
        with self._lock:
            if device not in self._others and not self._closed:
                self._others[device] = GpuLibrary(self.bundle, None, device, None, self._cuda_graph)
        return self._others.get(device, self)


class _ShortWay:
    """What a call with plain PyTorch tensors needs, for one function on one device."""

    def __init__(self, library: GpuLibrary, name: str, exchange: int) -> None:
        python = (ctypes.cast(getattr(ctypes.pythonapi, n), c_void_p) for n in _PYTHON_FUNCTIONS)
        self._settings = _PythonCall(library._handle, name.encode(), exchange, tuple(python))
        self.settings = c_void_p(ctypes.addressof(self._settings))
        self.call = library._api.function(
            "python_call", c_int32, c_void_p, py_object, kind=ctypes.PYFUNCTYPE
        )
        # Only the number, so that the library which owns this is freed as soon as it is dropped.
        self.device = library.device
        self.outputs: dict[tuple[Any, ...], list[tuple[tuple[int, ...], Any]]] = {}


class GpuFunction(Function):
    _library: GpuLibrary

    def __init__(self, library: GpuLibrary, name: str, variants: Sequence[Signature]) -> None:
        self._library, self.name, self.variants = library, name, variants
        self._ways = library._short_ways.setdefault(name, {})

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """With tensors on the GPU it only enqueues work."""
        if not self._ways or named or not args:
            return self._call(args, out, named)
        for tensor in args:
            if type(tensor) not in _plain or tensor.is_neg():
                return self._call(args, out, named)
        way = self._ways.get(args[0].get_device())
        if way is None or len(args) != len(self.variants[0].inputs):
            return self._call(args, out, named)
        outputs: Sequence[Any]
        if out is None:
            wanted = way.outputs.get(self._key(args))
            if wanted is None:
                return self._call(args, out, named)
            outputs = [args[0].new_empty(shape, dtype=dtype) for shape, dtype in wanted]
        else:
            outputs = out if type(out) is tuple or type(out) is list else (out,)
            for tensor in outputs:
                if type(tensor) not in _plain or tensor.requires_grad or tensor.is_neg():
                    return self._call(args, out, named)
        library = self._library
        if way.device != library.device:
            library = library._others[way.device]
        try:
            with library._lock:
                status = -1 if library._closed else way.call(way.settings, (*args, *outputs))
        except (RuntimeError, BufferError):  # PyTorch cannot describe one of them
            status = -1
        if status < 0:
            return self._call(args, out, named)
        if status:
            library._api.check(status)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _key(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """What decides the outputs' shapes and types."""
        if len(self.variants) == 1:
            return tuple([tensor.shape for tensor in inputs])
        return tuple([(tensor.shape, tensor.dtype) for tensor in inputs])

    def _call(self, args: Sequence[Any], out: Any, named: dict[str, Any]) -> Any:
        owners: list[object] = []
        inputs = self._in_order(args, named)
        pointers = self._borrow("input", inputs, owners)
        signature = self._resolve(pointers, len(inputs))
        torch = sys.modules.get("torch")
        given = [] if out is None else list(out) if isinstance(out, (tuple, list)) else [out]
        tensors = [t for t in (*inputs, *given) if torch and isinstance(t, torch.Tensor)]
        example = next((tensor for tensor in tensors if tensor.is_cuda), None)
        outputs, wanted = given, []
        for position, info in enumerate(signature.outputs if out is None else ()):
            if example is None:
                array = self._allocate(signature, position, pointers)
                outputs.append(dlpack.to_torch(torch, array) if tensors else array)
            else:
                shape = tuple(self._output_shape(signature, position, pointers))
                wanted.append((shape, getattr(torch, info.dtype)))
                outputs.append(example.new_empty(shape, dtype=wanted[-1][1]))
        pointers += self._borrow("output", outputs, owners)

        described = map(DLTensor.from_address, memoryview(pointers).cast("P"))
        devices = (tensor.device_id for tensor in described if tensor.device_type in _CUDA_DEVICES)
        library = self._library.on_device(next(devices, self._library.device))
        stream = library._stream
        if torch and example is not None:
            stream = torch.cuda.current_stream(example.device).cuda_stream
        name = signature.name.encode()
        library._api.check(library._use(library._enqueue, name, pointers, len(owners), stream))
        if example is not None and example is inputs[0] and len(tensors) >= len(inputs):
            self._remember(library, torch, inputs, wanted)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _remember(
        self, library: GpuLibrary, torch: Any, inputs: Sequence[Any], outputs: list[Any]
    ) -> None:
        exchange = dlpack.exchange_table(torch.Tensor)
        alike = len({len(variant.inputs) for variant in self.variants}) == 1
        if exchange and alike and library.device not in self._ways:
            _plain.update((torch.Tensor, torch.nn.Parameter))
            self._ways[library.device] = _ShortWay(library, self.name, exchange)
        if outputs and (way := self._ways.get(library.device)):
            if len(way.outputs) >= _MAX_REMEMBERED_SHAPES:
                way.outputs.clear()
            way.outputs[self._key(inputs)] = outputs


# The classes whose objects the exchange table can read; subclasses may hold no memory.
_plain: set[type] = set()


def _device_number(device: Any) -> int:
    """From a number, a torch.device or its text."""
    if isinstance(device, Integral) and 0 <= int(device) < 2**31:
        return int(device)
    kind, _, number = str("cuda" if device is None else device).partition(":")
    if kind != "cuda" or not (number or "0").isdecimal() or len(number) > 4:
        raise ArgumentError(f'device must be a GPU\'s number, or as "cuda:0", not {device!r}')
    torch = sys.modules.get("torch")
    if not number and torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return int(number or 0)


def _stream_handle(stream: Any) -> int:
    """From a number, or PyTorch's or CuPy's stream."""
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream or 0))
    if not isinstance(handle, Integral) or int(handle) < 0:
        raise ArgumentError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return int(handle)


def _preload_from_pip(bundle: Bundle) -> None:
    """The dynamic loader does not search the folders of NVIDIA's packages."""
    needs = bundle.manifest.get("needs")
    gpu = needs.get("gpu") if isinstance(needs, dict) else None
    if not isinstance(gpu, dict) or not isinstance(gpu.get("libraries"), list):
        raise BundleError(f"{bundle.path} has a damaged manifest", remedy="Build it again.")
    spec = importlib.util.find_spec("nvidia") if gpu["libraries"] else None
    for folder in (spec.submodule_search_locations or []) if spec else []:
        for name in ("cublas", "cudnn"):
            found = sorted(Path(folder).glob(f"*/lib/lib{name}.so.*"))
            for path in found[-1:] if name in gpu["libraries"] else []:
                with suppress(OSError):
                    ctypes.CDLL(str(path))
