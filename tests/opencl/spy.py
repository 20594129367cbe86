"""An OpenCL library that passes each call on to the real one: it counts, fails on request, and
makes the device look like another."""

import ctypes
import re
import shutil
import subprocess
from collections import Counter
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_ssize_t, c_uint32, c_uint64

import support

from tvmpack.emit import RUNTIME_FOLDER
from tvmpack.loader.opencl_tensors import driver

DEVICE_TYPE, MAX_GROUP, MAX_ITEMS, MAX_ALLOCATION = 0x1000, 0x1004, 0x1005, 0x1010
LOCAL_MEMORY, DEVICE_NAME, DRIVER_VERSION, DEVICE_VERSION = 0x1023, 0x102B, 0x102D, 0x102F
PLATFORM_NAME, KERNEL_GROUP, REQUIRED_GROUP = 0x902, 0x11B0, 0x11B1
FLOAT_CONFIG, EXTENSIONS, NVIDIA_MAJOR, NVIDIA_MINOR = 0x101B, 0x1030, 0x4000, 0x4001
_KERNEL_LOCAL_MEMORY = 0x11B2
FAILURE = -9999
# Listed before the real device: a platform and a CPU that cannot be started.
_DECOY = 64
_DECOYS_ANSWERS = {
    PLATFORM_NAME: b"Decoy Platform",
    DEVICE_NAME: b"Idle Processor",
    DEVICE_TYPE: c_uint64(2),
}
# OpenCL's functions take only pointers and integers, and at most nine, so one type serves all.
_Function = ctypes.CFUNCTYPE(c_ssize_t, *[c_ssize_t] * 9)
_Hook = ctypes.CFUNCTYPE(c_ssize_t, c_char_p, POINTER(c_ssize_t))
_SOURCE = """
long (*hook)(const char *name, long *arguments);
#define X(name) long name(long a, long b, long c, long d, long e, long f, long g, long h, long i) \\
    { return hook(#name, (long[]){a, b, c, d, e, f, g, h, i}); }
"""
# The position of the place for a status, or for an event.
_STATUS_AT = {
    "clCreateContext": 5, "clCreateCommandQueue": 3, "clCreateBuffer": 4, "clCreateKernel": 2,
    "clCreateProgramWithSource": 4, "clCreateProgramWithBinary": 6,
}  # fmt: skip
_EVENT_AT = {"clEnqueueMarkerWithWaitList": 3, "clEnqueueNDRangeKernel": 8}
_QUESTION_AT = {"clGetPlatformInfo": 1, "clGetDeviceInfo": 1, "clGetKernelWorkGroupInfo": 2}


def compile_spy(folder):
    names = re.findall(r", (cl[A-Z]\w+),", (RUNTIME_FOLDER / "opencl" / "driver.c").read_text())
    (folder / "spy.c").write_text(_SOURCE + "".join(f"X({name})\n" for name in names))
    command = [support.require_program("gcc"), "-shared", "-fPIC", "spy.c", "-o", "spy.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "spy.so"


class Spy:
    """It shows only the last real platform, which is the GPU's where PoCL is installed too."""

    def __init__(self, library):
        self._real = driver()
        self.calls, self.alive = Counter(), 0
        self.groups, self.local_bytes = set(), set()  # of the kernels that were launched
        self.answers = {}  # in place of the device's
        self.platforms = ["real"]
        self.preface = b""  # put before each program's source
        self.fail_after = 0
        self.builds = []  # each one's options
        self._hook = _Hook(lambda name, given: self._call(name.decode(), given[:9]))
        hook = ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "hook")
        hook.value = ctypes.cast(self._hook, ctypes.c_void_p).value

    @staticmethod
    def copy_of(bundle, folder):
        """A library opens OpenCL once, so the spy needs one that nobody has used."""
        return shutil.copytree(bundle.path, folder / "copy")

    def _call(self, name, given):
        self.calls[name] += 1
        releases = name.startswith("clRelease")
        self.fail_after -= not releases
        if self.fail_after == 0 and not releases:
            if name in _STATUS_AT and given[_STATUS_AT[name]]:
                c_int32.from_address(given[_STATUS_AT[name]]).value = FAILURE
            if name == "clFinish":  # a queue that has failed no longer touches the host's memory
                self._forward(name, given)
            return 0 if name in _STATUS_AT else FAILURE
        result = self._pretend(name, given)
        result = self._forward(name, given) if result is None else result
        if name in _STATUS_AT:
            self.alive += result != 0
        elif c_int32(result).value == 0:
            has_event = name in _EVENT_AT and given[_EVENT_AT[name]] != 0
            self.alive += has_event + name.startswith("clRetain") - releases
        return result

    def _forward(self, name, given):
        return _Function((name, self._real))(*given)

    def _pretend(self, name, given):
        if name == "clGetPlatformIDs":
            real, count = (c_size_t * 32)(), c_uint32()
            self._real.clGetPlatformIDs(32, real, ctypes.byref(count))
            listed = [real[count.value - 1] if p == "real" else _DECOY for p in self.platforms]
            (c_size_t * len(listed)).from_address(given[1])[:] = listed
            c_uint32.from_address(given[2]).value = len(listed)
            return 0 if listed else -1001
        if name == "clGetDeviceIDs" and given[0] == _DECOY:
            c_size_t.from_address(given[3]).value = _DECOY
            c_uint32.from_address(given[4]).value = 1
            return 0
        if name in _QUESTION_AT:
            what, _, place, size = given[_QUESTION_AT[name] :][:4]
            answer = (_DECOYS_ANSWERS if given[0] == _DECOY else self.answers).get(what % 2**32)
            if answer is not None:
                content = answer + b"\0" if isinstance(answer, bytes) else bytes(answer)
                if place:
                    ctypes.memmove(place, content, len(content))
                if size:
                    c_size_t.from_address(size).value = len(content)
                return 0
            return -2 if given[0] == _DECOY else None
        if name == "clBuildProgram":
            self.builds.append(c_char_p(given[3]).value.decode())
        if name == "clCreateProgramWithSource" and self.preface:
            sources = (c_char_p * 3)(self.preface, *(c_char_p * 2).from_address(given[2]))
            return self._forward(name, [given[0], 3, ctypes.addressof(sources), *given[3:]])
        if name == "clEnqueueNDRangeKernel":
            self.groups.add(c_size_t.from_address(given[5]).value)
            used = c_uint64()
            question = [given[1], 0, _KERNEL_LOCAL_MEMORY, 8, ctypes.addressof(used), 0, 0, 0, 0]
            self._forward("clGetKernelWorkGroupInfo", question)
            self.local_bytes.add(used.value)
        return None
