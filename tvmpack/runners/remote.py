"""A bundle that is open in another process, and perhaps on another machine."""

from __future__ import annotations

import math
import os
import struct
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack.arrays import numpy_type
from tvmpack.bundle import Bundle
from tvmpack.dtypes import DTYPES, itemsize
from tvmpack.errors import COPY_AGAIN, ArgumentError, BundleError, NoRunnerError
from tvmpack.job import Job
from tvmpack.loader.api import BAD_ARGUMENT
from tvmpack.loader.dlpack import DLDataType
from tvmpack.loader.function import Function, Timings, Watched
from tvmpack.loader.library import Library
from tvmpack.loader.signatures import FROM_DATA, Signature, TensorInfo
from tvmpack.runners import launch, program
from tvmpack.runners.channel import Channel, Request

_WHOLE_RUN = -1
# DLPack's codes for NumPy's kinds that no entry takes, so that the library can name them.
_OTHER_KINDS = {"f": 2, "c": 5}


class RemoteLibrary(Library):
    """For NumPy's arrays, from one thread. Times are taken on the other side."""

    def __init__(
        self, bundle: Bundle, threads: int | None, runner: Sequence[str], job: Job | None
    ) -> None:
        self.bundle, self._threads = bundle, threads or 0
        runs_here = not (runner or (job and job.toolchain.runner))
        if runs_here:
            launch.emulator_for(bundle.triple)  # says first what no toolchain can mend
        with ExitStack() as stack:
            work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tvmpack-")))
            driver = program.driver_for(bundle, job, work)
            is_musl = bundle.triple.abi == "musl"
            if runs_here and is_musl and bundle.is_for_opencl and not launch.libc_root(driver):
                message = "an OpenCL driver cannot be loaded without musl's own dynamic loader"
                remedy = "Give --runner a command that reaches a machine which has both."
                raise NoRunnerError(message, remedy=remedy)
            features = max(bundle.cpu_features, key=len, default=[])
            how = launch.choose(driver, features, runner)
            libraries = [] if bundle.is_static else libraries_of(bundle)
            params = _read(bundle.path / bundle.manifest["params"])
            self._channel = Channel(how, program.build_program(bundle, driver))
            stack.callback(self._channel.close)
            self.runner = how.prefix
            self.emulator = _Reader(self._channel.greeting).text() or None
            self._index(list(self._ask(Request.LOAD, *libraries).signatures()))
            self._ask(Request.PARAMS, params)
            self.reopen()
            self._resources = stack.pop_all()

    def __getitem__(self, name: str) -> Function:
        return _RemoteFunction(self, name, self._variants(name))

    def close(self) -> None:
        self._resources.close()

    def reopen(self) -> None:
        # A runner need not pass the environment on.
        device = os.fsencode(os.environ.get("TVMPACK_OPENCL_DEVICE", ""))
        self._ask(Request.OPEN, numbers(self._threads, len(device)), device)

    @property
    def threads(self) -> int:
        return self._ask(Request.STATE).numbers(2)[0]

    @property
    def arena_bytes(self) -> int:
        return self._ask(Request.STATE).numbers(2)[1]

    def _ask(self, request: Request, *parts: bytes | memoryview) -> _Reader:
        status, reply = self._channel.ask(request, *parts)
        if status == BAD_ARGUMENT:
            raise ArgumentError(_Reader(reply).text())
        if status:
            params = str(self.bundle.path / self.bundle.manifest["params"])
            raise BundleError(_Reader(reply).text().replace("the given memory", params))
        return _Reader(reply)


class _RemoteFunction(Function):
    _library: RemoteLibrary

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        reply = self._ask(Request.RUN, self._in_order(args, named))
        outputs = [reply.array() for _ in self._library.signatures[reply.text()].outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def resolve(self, /, *args: Any, **named: Any) -> Signature:
        reply = self._ask(Request.RESOLVE, self._in_order(args, named))
        return self._library.signatures[reply.text()]

    def time(self, inputs: Any, seconds: float, *, kernels: bool = False) -> Timings:
        options = numbers(int(min(seconds * 1e9, 2**62)), kernels)
        reply = self._ask(Request.TIME, self._in_order([inputs], {}), options)
        by_call: dict[int, list[float]] = {}
        for call, taken in struct.iter_unpack("<qd", reply.data):
            by_call.setdefault(call, []).append(taken)
        return Timings(by_call.pop(_WHOLE_RUN), by_call)

    def watch(self, inputs: Sequence[Any], replaced: Mapping[int, Any] | None = None) -> Watched:
        options = [
            part
            for index, array in sorted((replaced or {}).items())
            for part in (numbers(index), *self._packed(index, array))
        ]
        reply, run = self._ask(Request.WATCH, inputs, *options), Watched()
        while (index := reply.numbers(1)[0]) != _WHOLE_RUN:
            run.build, run.layers[index] = reply.text(), reply.array()
        if reply.numbers(1)[0]:
            run.error = reply.text()
        else:
            run.outputs = [reply.array() for _ in self._library.signatures[reply.text()].outputs]
        return run

    def _ask(
        self, request: Request, inputs: Sequence[Any], *options: bytes | memoryview
    ) -> _Reader:
        name = self.name.encode()
        parts: list[bytes | memoryview] = [numbers(len(name)), name, numbers(len(inputs))]
        for position, given in enumerate(inputs):
            kind, content = self._packed(position, given)
            parts += [kind] if request == Request.RESOLVE else [kind, content]
        return self._library._ask(request, *parts, *options)

    def _packed(self, position: int, given: Any) -> tuple[bytes, memoryview]:
        array = np.asarray(given, order="C")
        code = self._type_code(position, array)
        kind = numbers(code, array.itemsize * 8, array.ndim, *array.shape)
        return kind, array.reshape(-1).view("uint8").data

    def _type_code(self, position: int, array: NDArray[Any]) -> int:
        if array.dtype.name in DTYPES:
            return DTYPES[array.dtype.name].code
        if array.dtype.kind in _OTHER_KINDS and array.itemsize <= 16:
            return _OTHER_KINDS[array.dtype.kind]
        label = self._label("input", position)
        raise ArgumentError(f"{self.name}: input {label} cannot be used: it holds {array.dtype}")


class _Reader:
    def __init__(self, data: bytearray) -> None:
        self.data, self._at = memoryview(data), 0

    def _take(self, size: int) -> memoryview:
        self._at += size
        return self.data[self._at - size : self._at]

    def numbers(self, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}q", self._take(8 * count))

    def text(self) -> str:
        return str(self._take(*self.numbers(1)), "utf-8", "replace")

    def _kind(self) -> tuple[str, tuple[int, ...]]:
        code, bits, ndim = self.numbers(3)
        return DLDataType(code, bits, 1).name, self.numbers(ndim)

    def array(self) -> NDArray[Any]:
        dtype, shape = self._kind()
        content = self._take(math.prod(shape) * itemsize(dtype))
        return np.frombuffer(content, numpy_type(dtype)).reshape(shape).copy()

    def _tensor_info(self) -> TensorInfo:
        name, (dtype, shape) = self.text(), self._kind()
        axes = [(size, self.text()) for size in shape]
        sizes = tuple(text if size < 0 else size for size, text in axes)
        return TensorInfo(name, dtype, sizes, FROM_DATA in shape)

    def signatures(self) -> Iterator[Signature]:
        while self._at < len(self.data):
            name, function, (inputs, outputs) = self.text(), self.text(), self.numbers(2)
            tensors = tuple(self._tensor_info() for _ in range(inputs + outputs))
            yield Signature(name, function, tensors[:inputs], tensors[inputs:])


def numbers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def libraries_of(bundle: Bundle) -> list[bytes]:
    paths = [*bundle.vendor_libraries, bundle.whole_library()]
    parts = [part for path in paths for part in (path.name.encode(), _read(path))]
    return [numbers(len(paths)), *(item for part in parts for item in (numbers(len(part)), part))]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        message = f"cannot read {path}: {error.strerror}"
        raise BundleError(message, remedy=COPY_AGAIN) from None
