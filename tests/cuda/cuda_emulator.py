"""Build for the emulated GPU in `emulator/`, and run tests on it, each in a process of its own."""

import copy
import ctypes
import faulthandler
import functools
import importlib
import multiprocessing
import os
import shlex
import subprocess
import sys
import traceback
from contextlib import contextmanager
from ctypes import byref, c_int64, c_size_t, c_void_p
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import support

from tvmpack.loader import dlpack

SOURCES = Path(__file__).parent / "emulator"
_DRIVER = ("devices", "memory", "streams", "kernels", "graphs", "blocks", "warps")
_FLAGS = ("-O2", "-fno-strict-aliasing", "-Wall", "-Wextra", "-Werror")
_CUDA = 2
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def _numbers(names):
    return [(name, c_int64) for name in names.split()]


class State(ctypes.Structure):
    """As `mock_state` in mock.h."""

    _fields_ = (
        *_numbers("version devices"),
        ("architectures", c_int64 * 2),
        *_numbers("memory_limit fail_after failure bytes allocations objects contexts replays"),
        *_numbers("calls refusals waits launches early_launches captures graph_launches updates"),
        ("kernels_run", c_int64 * 2),
        *_numbers("allocated loaded_architecture loaded_ptx"),
        ("failing", ctypes.c_char * 64),
    )


class Emulator:
    """The folder of the mock driver, and of the stand-in for nvcc."""

    def __init__(self, folder):
        self.folder = folder
        support.require_program("g++")
        self._link("libcuda.so.1", *(SOURCES / f"{name}.c" for name in _DRIVER), "-lm", "-ldl")
        self._link("libcublas.so.13", SOURCES / "cublas.c", folder / "libcuda.so.1")
        command = shlex.join(map(str, [sys.executable, "-S", SOURCES / "nvcc.py", folder]))
        (folder / "nvcc").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / "nvcc").chmod(0o755)
        self.environment = {
            "TVMPACK_CUDA_COMPILER": str(folder / "nvcc"),
            "LD_LIBRARY_PATH": str(folder),
        }

    def _link(self, name, *inputs):
        shared = ["-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic", f"-Wl,-soname,{name}"]
        subprocess.run(["gcc", *_FLAGS, *shared, *inputs, "-o", self.folder / name], check=True)

    def build(self, folder, functions, options="-arch=sm_80", offloads=None, **settings):
        target = {"target": f"cuda {options}", "toolchain": "quick", **settings}
        keys = {"toolchains": {"quick": {"cc": "gcc", "cflags": ["-O0"]}}}
        if offloads:
            target["offload"], keys["offloads"] = list(offloads), offloads
        with mock.patch.dict(os.environ, TVMPACK_CUDA_COMPILER=str(self.folder / "nvcc")):
            built = support.build(
                folder, functions, name="emulated", targets={"gpu": target}, **keys
            )
        return built["gpu"]


def hiding(folder, *libraries):
    """An environment in which the libraries cannot be loaded, even where they are installed."""
    for name in libraries:
        (folder / name).touch()
    return {"LD_LIBRARY_PATH": str(folder)}


class Gpu:
    """The mock driver, in this process. A library that asks for libcuda.so.1 then gets it."""

    def __init__(self, emulator):
        self.driver = ctypes.CDLL(str(emulator.folder / "libcuda.so.1"))
        self.cublas = ctypes.CDLL(str(emulator.folder / "libcublas.so.13"))
        self.state = State.in_dll(self.driver, "mock")
        self.build, self._contexts = emulator.build, {}

    def alive(self):
        """What the code under test has allocated or made, unless the test itself has too."""
        state = self.state
        contexts = state.contexts - len(self._contexts)
        return state.bytes, state.allocations, state.objects, contexts

    @contextmanager
    def counting(self):
        """Gives a dictionary that afterwards has each number's growth, if it changed."""
        names = [name for name, kind in State._fields_ if kind is c_int64]
        before, grown = State.from_buffer_copy(self.state), {}
        yield grown
        changes = {name: getattr(self.state, name) - getattr(before, name) for name in names}
        grown.update({name: change for name, change in changes.items() if change})

    def status(self, function, *arguments, device=0):
        """No context stays current, so the code under test must choose its own."""
        if device not in self._contexts:
            self._contexts[device] = c_void_p()
            assert self.driver.cuInit(0) == 0
            assert self.driver.cuDevicePrimaryCtxRetain(byref(self._contexts[device]), device) == 0
        assert self.driver.cuCtxPushCurrent_v2(self._contexts[device]) == 0
        status = self.driver[function](*arguments)
        assert self.driver.cuCtxPopCurrent_v2(byref(c_void_p())) == 0
        return status

    def call(self, function, *arguments, device=0):
        assert self.status(function, *arguments, device=device) == 0, function

    def make(self, function, *arguments, device=0):
        """The object that the function leaves in its first argument."""
        self.call(function, byref(made := c_void_p()), *arguments, device=device)
        return made

    def stream(self, device=0):
        return self.make("cuStreamCreate", 1, device=device)

    def copy(self, array, device=0, shift=0):
        tensor = Tensor(self, array.shape, array.dtype, device, shift)
        tensor.write(array)
        return tensor

    def empty(self, shape, dtype="float32", device=0, shift=0):
        return Tensor(self, shape, dtype, device, shift)


class Tensor:
    """In the mock's memory, `shift` elements before a guard page. It starts as garbage."""

    def __init__(self, gpu, shape, dtype, device, shift):
        self._gpu, self._device, self._host = gpu, device, np.empty(shape, dtype)
        size = c_size_t(max(self._host.nbytes + shift * self._host.itemsize, 16))
        self._memory = gpu.make("mock_allocate", size, c_size_t(1), device=device)
        self._address = self._memory.value + size.value - self._host.nbytes
        self._address -= shift * self._host.itemsize
        address, self._owner = dlpack.borrow(self._host, False)
        self.described = dlpack.DLTensor.from_address(address)
        self.described.data, self.described.byte_offset = self._address, 0
        self.described.device_type, self.described.device_id = _CUDA, device

    def __dlpack__(self, **_):
        return _new_capsule(ctypes.addressof(self.described), b"dltensor", None)

    def transposed(self):
        """A view of a square matrix."""
        view = copy.copy(self)
        view.described = dlpack.DLTensor.from_buffer_copy(self.described)
        view.described.strides = (c_int64 * 2)(1, len(self._host))
        return view

    def _transfer(self, function, to, source, stream):
        if size := self._host.nbytes:
            arguments = c_void_p(to), c_void_p(source), c_size_t(size), stream
            self._gpu.call(function, *arguments, device=self._device)

    def write(self, array, stream=None):
        """On a stream it is only enqueued."""
        self._host[...] = array
        self._transfer("cuMemcpyHtoDAsync_v2", self._address, self._host.ctypes.data, stream)
        if stream is None:
            self._gpu.call("cuStreamSynchronize", None, device=self._device)

    def read(self, stream=None):
        """It waits for that stream alone."""
        self._transfer("cuMemcpyDtoHAsync_v2", self._host.ctypes.data, self._address, stream)
        self._gpu.call("cuStreamSynchronize", stream, device=self._device)
        return self._host.copy()

    def free(self):
        self._gpu.call("cuMemFree_v2", self._memory, device=self._device)


def emulated(test):
    """Runs the test in a new process, where its argument `gpu` is a `Gpu`.

    The mock must stay out of this one, which may have the real driver, or need to find none.
    """

    @functools.wraps(test)
    def in_new_process(**fixtures):
        # A server's children start quickly, and have nothing of this process.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["onnx", "onnxruntime", "pytest", "tvmpack.loader.cuda"])
        failures, report = context.Pipe(duplex=False)
        arguments = (test.__module__, test.__name__, fixtures, report)
        process = context.Process(target=_run, args=arguments)
        process.start()
        report.close()
        try:
            failure = failures.recv() if failures.poll(600) else "it did not end"
        except EOFError:
            process.join()
            failure = f"the process ended with {process.exitcode}; see its stderr"
        finally:
            process.kill()
            process.join()
        if failure:
            pytest.fail(failure, pytrace=False)

    return in_new_process


def _run(module, name, fixtures, report):
    faulthandler.enable()
    try:
        gpu = fixtures["gpu"] = Gpu(fixtures["gpu"])
        getattr(importlib.import_module(module), name).__wrapped__(**fixtures)
        assert not gpu.state.refusals, "the driver was misused; see stderr"
        report.send(None)
    except BaseException:
        report.send(traceback.format_exc())
