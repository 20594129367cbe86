"""One call: its inputs in order, room for its outputs, and timing or watching it."""

from __future__ import annotations

import ctypes
import importlib
import math
import struct
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from ctypes import byref, c_int64, c_void_p
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tvmpack.arrays import numpy_type
from tvmpack.dtypes import itemsize
from tvmpack.errors import ArgumentError, BundleError, suggest
from tvmpack.loader.dlpack import DLTensor, borrow, to_torch
from tvmpack.loader.found_shapes import Description
from tvmpack.loader.signatures import Signature

if TYPE_CHECKING:
    from tvmpack.loader.library import Library

# For timing; runtime/program/library.c has the same.
MIN_RUNS, MAX_RUNS = 5, 100_000
_CACHE_LINE = 64
# Smaller outputs gain less from alignment than it costs to arrange.
_ALIGN_FROM_BYTES = 1 << 16
_pack_pointer = struct.Struct("P").pack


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
        torch = importlib.import_module("torch")
        return torch_op.register(torch, self.name, self.__call__, self.variants, entries)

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
        run = Watched()

        def show(layer: Any) -> bool:
            index, array = layer.contents.index, _as_array(layer.contents.tensor)
            run.build, run.layers[index] = layer.contents.build.decode(), array.copy()
            if (given := (replaced or {}).get(index)) is None or given.shape != array.shape:
                return False
            array[...] = given
            return True

        self.resolve(*inputs)
        with self._library._calling_back("watch", show):
            try:
                result = self(*inputs)
                run.outputs = list(result) if isinstance(result, tuple) else [result]
            except (ArgumentError, BundleError) as error:
                run.error = error.message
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
