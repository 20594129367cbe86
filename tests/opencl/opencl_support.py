"""Build for OpenCL, and use its API as a caller of the library does."""

import ctypes
import os
import subprocess
import threading
from ctypes import byref, c_int32, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest
import support

from tvmpack.loader.opencl_tensors import OpenclTensor, driver

STRICT = {"cc": "gcc", "cflags": ["-O0", "-Wall", "-Wextra", "-Werror"]}
READ_WRITE, WRITE_ONLY, READ_ONLY, USES_HOST = 1, 2, 4, 8
OUT_OF_ORDER = 1
_QUEUE_CONTEXT, _QUEUE_DEVICE = 0x1090, 0x1091


def build(folder, functions, offloads=None, **settings):
    """One bundle, which gcc compiles quickly and strictly."""
    target = {"target": "opencl", "toolchain": "strict", **settings}
    keys = {"targets": {"cl": target}, "toolchains": {"strict": STRICT}}
    if offloads:
        target["offload"], keys["offloads"] = list(offloads), offloads
    return support.build(folder, functions, name="model", **keys)["cl"]


def require_headers(folder):
    """A GPU's machine may have only the driver."""
    program = "#include <CL/cl.h>\nint main(void) { return 0; }"
    command = ["gcc", "-xc", "-", "-lOpenCL", "-o", folder / "probe"]
    linked = subprocess.run(command, input=program, capture_output=True, text=True)
    if linked.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("OpenCL's headers are not installed")


def call(function, *arguments):
    assert driver()[function](*arguments) == 0, function


def make(function, *arguments):
    """The object that one of the clCreate functions returns."""
    status, maker = c_int32(), driver()[function]
    maker.restype = c_void_p
    made = c_void_p(maker(*arguments, byref(status)))
    assert status.value == 0, function
    return made


class Context:
    """The context of a command queue, or a new one on its device."""

    def __init__(self, queue, new=False):
        self.handle, self.device = c_void_p(), c_void_p()
        for what, place in ((_QUEUE_CONTEXT, self.handle), (_QUEUE_DEVICE, self.device)):
            room = c_size_t(ctypes.sizeof(place))
            call("clGetCommandQueueInfo", c_void_p(queue), what, room, byref(place), None)
        if new:
            self.handle = make("clCreateContext", None, 1, byref(self.device), None, None)

    def queue(self, properties=0):
        return make("clCreateCommandQueue", self.handle, self.device, c_uint64(properties)).value

    def buffer(self, size, flags=READ_WRITE, host=None):
        arguments = c_uint64(flags), c_size_t(size), c_void_p(host)
        return make("clCreateBuffer", self.handle, *arguments).value

    def hold_back(self, queue, seconds=0.2):
        """Delays the queue's later work. Returns the timer, whose function lets that go."""
        event = make("clCreateUserEvent", self.handle)
        call("clEnqueueBarrierWithWaitList", c_void_p(queue), 1, byref(event), None)
        timer = threading.Timer(seconds, lambda: call("clSetUserEventStatus", event, 0))
        timer.start()
        return timer


def sub_buffer(buffer, start, size):
    region = (c_size_t * 2)(start, size)
    return make("clCreateSubBuffer", c_void_p(buffer), c_uint64(0), 0x1220, region).value


def copy(queue, array):
    array = np.asarray(array)
    tensor = OpenclTensor.empty(queue, array.shape, array.dtype)
    tensor.write(array)
    return tensor
