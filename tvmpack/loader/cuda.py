"""Call a GPU bundle from Python, on the caller's device and stream."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_char_p, c_int32, c_void_p, py_object
from pathlib import Path
from typing import Any

from tvmpack.bundle import Bundle
from tvmpack.errors import ArgumentError, BundleError
from tvmpack.loader import dlpack
from tvmpack.loader.api import Options, is_count, stream_handle
from tvmpack.loader.dlpack import DLTensor
from tvmpack.loader.function import Function
from tvmpack.loader.library import Library

_CUDA_DEVICES = (2, 13)  # DLPack's codes for device and managed memory
# In the order of `tp_python` in the runtime.
_PYTHON_FUNCTIONS = (
    "PyTuple_New", "PyTuple_Size", "PyTuple_GetItem", "PyTuple_SetItem", "PyLong_FromLongLong",
    "PyObject_CallFunctionObjArgs", "PyObject_GetAttr", "PyObject_Type", "Py_IncRef", "Py_DecRef",
    "PyErr_Clear", "PyEval_SaveThread", "PyEval_RestoreThread",
)  # fmt: skip


class GpuLibrary(Library):
    """Unless it is given a device, it opens on each GPU when that one's tensors first come."""

    def __init__(
        self,
        bundle: Bundle,
        threads: int | None = None,
        device: Any = None,
        stream: Any = None,
        cuda_graph: bool | None = None,
        sibling: GpuLibrary | None = None,
    ) -> None:
        self._follows = device is None and stream is None
        self._cuda_graph = cuda_graph
        self._others: dict[int, GpuLibrary] = {}
        self._short_ways: dict[str, _ShortWay] = {}
        self._own_ways: dict[str, _ShortWay] = {}
        self.device = _device_number(device)
        self._stream = stream_handle(stream, "a CUDA stream", "cuda_stream", "ptr")  # PyTorch, CuPy
        _preload_from_pip(bundle)
        replays = 0 if cuda_graph is None else 1 if cuda_graph else -1
        options = Options(device=self.device, stream=self._stream, cuda_graph=replays)
        super().__init__(bundle, threads, options, sibling)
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
        with self._lock:
            self._short_ways.clear()
            self._closed = True
        for library in () if self._is_used_by_this_thread() else (*self._others.values(),):
            library.close()
        super().close()

    def reopen(self) -> None:
        self._short_ways.clear()
        self._own_ways.clear()
        super().reopen()

    def on_device(self, device: int) -> GpuLibrary:
        """If it may not move, the runtime then says which tensor is on another device."""
        if device == self.device or not self._follows:
            return self
        with self._lock:
            if device not in self._others and not self._closed:
                self._others[device] = GpuLibrary(
                    self.bundle, device=device, cuda_graph=self._cuda_graph, sibling=self
                )
        return self._others.get(device, self)

    def _open_short_way(self, library: GpuLibrary, name: str, torch: Any) -> None:
        """For the device that the function ran on last."""
        way = library._own_ways.get(name)
        if way is None and (exchange := dlpack.exchange_table(torch.Tensor)):
            way = library._own_ways[name] = _ShortWay(library, name, torch, exchange)
        with self._lock:
            if way and not self._closed:
                self._short_ways[name] = way


class _ShortWay:
    """What runtime/gpu/python.c needs, for one function on one device."""

    def __init__(self, library: GpuLibrary, name: str, torch: Any, exchange: int) -> None:
        def empty(shape: Any, strides: Any, dtype: Any) -> Any:
            return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

        # What torch.compile's own code allocates with. It takes a third of the time.
        quicker = getattr(getattr(torch._C._dynamo, "guards", None), "_empty_strided_cuda", empty)
        entries = library.signatures.values()
        dtypes = tuple(tuple(getattr(torch, t.dtype, None) for t in e.outputs) for e in entries)
        self._name = c_char_p(name.encode())
        self._objects = [None, False, tuple, torch.Tensor, torch.nn.Parameter, torch.Tensor.is_neg]
        self._objects += ["requires_grad", quicker, dtypes]
        functions = [getattr(ctypes.pythonapi, function) for function in _PYTHON_FUNCTIONS]
        words: list[Any] = [
            library._handle,
            self._name,
            exchange,
            *map(id, self._objects),
            *functions,
        ]
        self.settings = (c_void_p * len(words))(*(ctypes.cast(word, c_void_p) for word in words))
        self.call = library._api.function(
            "python_call", py_object, c_void_p, py_object, py_object, kind=ctypes.PYFUNCTYPE
        )


class GpuFunction(Function):
    _library: GpuLibrary

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """With tensors on the GPU it only enqueues work."""
        library = self._library
        if not named and not library._callbacks:
            # It also keeps the handles of the other devices open.
            with library._lock:
                way = library._short_ways.get(self.name)
                result = way.call(way.settings, args, out) if way else -1
            if type(result) is not int:
                return result
            if result > 0:
                library._api.check(result)
        return self._call(args, out, named)

    def _call(self, args: Sequence[Any], out: Any, named: dict[str, Any]) -> Any:
        owners: list[object] = []
        inputs = self._in_order(args, named)
        pointers = self._borrow("input", inputs, owners)
        signature = self._resolve(pointers, len(inputs))
        torch = sys.modules.get("torch")
        given = [] if out is None else list(out) if isinstance(out, (tuple, list)) else [out]
        tensors = [t for t in (*inputs, *given) if torch and isinstance(t, torch.Tensor)]
        example = next((tensor for tensor in tensors if tensor.is_cuda), None)
        outputs = given
        for position, info in enumerate(signature.outputs if out is None else ()):
            if example is None:
                array = self._allocate(signature, position, pointers)
                outputs.append(dlpack.to_torch(torch, array) if tensors else array)
            else:
                shape = self._output_shape(signature, position, pointers)
                outputs.append(example.new_empty(shape, dtype=getattr(torch, info.dtype)))
        pointers += self._borrow("output", outputs, owners)

        described = map(DLTensor.from_address, memoryview(pointers).cast("P"))
        devices = (tensor.device_id for tensor in described if tensor.device_type in _CUDA_DEVICES)
        library = self._library.on_device(next(devices, self._library.device))
        stream = library._stream
        if torch and example is not None:
            stream = torch.cuda.current_stream(example.device).cuda_stream
        name = signature.name.encode()
        if signature.finds_shapes:
            outputs = self._finding_shapes(
                signature, pointers, outputs, library, library._enqueue, stream
            )
        else:
            library._api.check(library._use(library._enqueue, name, pointers, len(owners), stream))
        is_plain = not named and not any(variant.finds_shapes for variant in self.variants)
        if example is not None and inputs and is_plain:
            self._library._open_short_way(library, self.name, torch)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _device_number(device: Any) -> int:
    """From a number, a torch.device or its text."""
    if is_count(device):
        return int(device)
    kind, _, number = str("cuda" if device is None else device).partition(":")
    if kind != "cuda" or not (number or "0").isdecimal() or len(number) > 4:
        raise ArgumentError(f'device must be a GPU\'s number, or as "cuda:0", not {device!r}')
    torch = sys.modules.get("torch")
    if not number and torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return int(number or 0)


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
