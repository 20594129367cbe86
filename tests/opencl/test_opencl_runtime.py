"""What only the OpenCL driver does: choosing and fitting a device, buffers, and the cache."""

import dataclasses
import json
import subprocess
from ctypes import c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import mlp
import numpy as np
import opencl_support as cl
import pytest
import spy as spying
import support
from mlp import assert_mlp, works
from streams import enqueue

import tvmpack
from tvmpack import ArgumentError, BundleError
from tvmpack.loader.opencl_tensors import OpenclTensor

FUNCTIONS = {
    **mlp.FUNCTIONS,
    "doubles": support.model("g (double[n] x) => (double[n] y) { y = Sqrt(x) }"),
}
A = support.normal(6, 6)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return cl.build(tmp_path_factory.mktemp("opencl"), FUNCTIONS)


@pytest.fixture(scope="module")
def library(bundle):
    with tvmpack.load(bundle) as opened:
        yield opened


@pytest.fixture(scope="module")
def spy_library(tmp_path_factory):
    return spying.compile_spy(tmp_path_factory.mktemp("spy"))


@pytest.fixture
def spy(bundle, spy_library, tmp_path, monkeypatch):
    """Its `load` opens the bundle. Whatever a test does, it must leave no OpenCL object."""
    spy, copy = spying.Spy(spy_library), spying.Spy.copy_of(bundle, tmp_path)
    monkeypatch.setenv("TVMPACK_OPENCL_LIBRARY", str(spy_library))
    monkeypatch.delenv("TVMPACK_OPENCL_DEVICE", raising=False)
    # Each call then has a launch of its own, on any GPU.
    monkeypatch.setenv("TVMPACK_OPENCL_PORTABLE", "1")
    spy.load = lambda **options: tvmpack.load(copy, **options)
    yield spy
    assert spy.alive == 0


def adds(library):
    np.testing.assert_array_equal(library["add"](A, A), A + A)


def test_a_gpu_is_preferred_and_any_device_can_be_named(spy, monkeypatch):
    def chosen(device=None):
        try:
            with spy.load(device=device) as library:
                return library.device_name
        except BundleError as error:
            return "decoy" if "CL_DEVICE_NOT_AVAILABLE" in str(error) else str(error)

    spy.platforms = ["decoy", "real"]
    spy.answers = {spying.DEVICE_TYPE: c_uint64(4), spying.DEVICE_NAME: b"Fast GPU 3000"}
    spy.answers[spying.PLATFORM_NAME] = b"Portable Computing Language"
    for device in (None, 0, "0", "", "GPU", "1:0", "1:", "fast g", "3000", "pocl", "PoCL:gpu"):
        assert chosen(device) == "Fast GPU 3000", device
    for device in (1, "1", "cpu", "0:0", "decoy", ":idle"):
        assert chosen(device) == "decoy", device
    listed = "; the devices are:\n  1:0  Fast GPU 3000 (gpu, Portable Computing Language)\n"
    listed += "  0:0  Idle Processor (cpu, Decoy Platform)"
    for device in (2, "1:1", "decoy:gpu", "accelerator", "%s%n"):
        assert chosen(device) == f"there is no OpenCL device {json.dumps(device)}{listed}"
    monkeypatch.setenv("TVMPACK_OPENCL_DEVICE", "cpu")
    assert (chosen(), chosen("gpu")) == ("decoy", "Fast GPU 3000")
    assert '1 of "cpu", which TVMPACK_OPENCL_DEVICE names' in chosen(1)


def test_each_reason_not_to_open_is_named(spy, spy_library, monkeypatch):
    def refused(message, **environment):
        with monkeypatch.context() as patch, pytest.raises(BundleError, match=message):
            for name, value in environment.items():
                patch.setenv(f"TVMPACK_OPENCL_{name}", value)
            spy.load()

    refused(r"no OpenCL library can be loaded \(absent.so: .*No such file", LIBRARY="absent.so")
    refused("has no clGetPlatformIDs", LIBRARY="libm.so.6")
    refused('TVMPACK_OPENCL_MAX_GROUP must be .* from 1 up, not "0"', MAX_GROUP="0")
    refused('TVMPACK_OPENCL_PORTABLE must be .*, not "yes"', PORTABLE="yes")
    spy.answers = {spying.DEVICE_VERSION: b"OpenCL 1.1 old"}
    refused("has OpenCL 1.1 old, and the library needs 1.2")
    spy.answers = {spying.MAX_ALLOCATION: c_uint64(100)}
    refused(r"weights need a buffer of \d+ bytes, but .* allows 100 \(CL_DEVICE_MAX_MEM_ALLOC_SIZE")
    spy.platforms = []
    refused("there is no OpenCL platform.*install")


def test_an_arena_above_the_limit_is_an_error_and_the_handle_lives_on(spy):
    spy.answers = {spying.MAX_ALLOCATION: c_uint64(1 << 20)}
    with spy.load() as library:
        adds(library)
        with pytest.raises(BundleError, match=r"intermediate results need .* allows 1048576"):
            library["add"](*[np.zeros((1000, 1000), "float32")] * 2)
        adds(library)


def test_a_refused_kernel_shows_the_log_and_never_falls_back(spy):
    with spy.load() as library:
        spy.preface = b"#error the compiler is on strike\n"
        with pytest.raises(BundleError, match=r"refuses the kernel model_(.|\n)*is on strike"):
            works(library)
        assert not spy.calls["clEnqueueNDRangeKernel"]
        spy.preface = b"#undef cl_khr_fp64\n"
        with pytest.raises(BundleError, match=r"log:(.|\n)*cl_khr_fp64"):
            library["doubles"](np.ones(3))
        spy.preface = b""
        np.testing.assert_array_equal(library["doubles"](np.array([4.0, 2])), [2, 2**0.5])


@pytest.mark.parametrize(
    "limits",
    [
        {spying.MAX_GROUP: c_size_t(24)},
        {spying.MAX_ITEMS: (c_size_t * 3)(24, 24, 24)},
        {spying.KERNEL_GROUP: c_size_t(24), spying.REQUIRED_GROUP: (c_size_t * 3)()},
        "the variable",
    ],
    ids=["device", "items", "kernel", "variable"],
)
def test_work_groups_fit_the_limits(spy, limits, monkeypatch):
    if isinstance(limits, dict):
        spy.answers = limits
    else:
        monkeypatch.setenv("TVMPACK_OPENCL_MAX_GROUP", "24")
    with spy.load() as library:
        works(library)
    assert spy.groups == {16}


def test_a_device_without_local_memory_gets_kernels_that_need_none(spy):
    for size in (32768, 0):
        spy.answers, spy.local_bytes = {spying.LOCAL_MEMORY: c_uint64(size)}, set()
        with spy.load() as library:
            works(library)
        # NVIDIA's driver adds a few bytes of its own.
        assert min(size, 17) <= max(spy.local_bytes) <= size + 16


def test_the_build_options_follow_the_device(spy, monkeypatch):
    def first_build():
        spy.builds.clear()
        with spy.load() as library, pytest.raises(BundleError, match="only the options"):
            works(library)
        return spy.builds[0]

    monkeypatch.delenv("TVMPACK_OPENCL_PORTABLE")
    spy.preface = b"#error only the options matter\n"
    spy.answers = {spying.EXTENSIONS: b"", spying.FLOAT_CONFIG: c_uint64(0)}
    assert first_build() == "-w -DTP_ARCH=0"
    spy.answers = {
        spying.EXTENSIONS: b"cl_khr_fp64 cl_nv_device_attribute_query",
        spying.NVIDIA_MAJOR: c_uint32(8),
        spying.NVIDIA_MINOR: c_uint32(6),
        spying.FLOAT_CONFIG: c_uint64(128),
    }
    assert first_build() == "-w -DTP_ARCH=860 -cl-fp32-correctly-rounded-divide-sqrt"
    monkeypatch.setenv("TVMPACK_OPENCL_PORTABLE", "1")
    assert first_build().startswith("-w -DTP_ARCH=0 ")


def test_whichever_call_of_the_driver_fails_the_result_is_right_or_an_error(spy, tmp_path):
    def use():
        with spy.load(opencl_cache=tmp_path / "cache") as library:
            other = cl.Context(library.queue).queue()
            with library.tracing(lambda *_: None):
                survives(lambda: adds(library))
            tensors = [A, A, np.empty_like(A)]
            survives(lambda: enqueue(library, "add", tensors, other))
            np.testing.assert_array_equal(tensors[2], A + A)
            cl.call("clReleaseCommandQueue", c_void_p(other))

    def survives(action):
        try:
            action()
        except BundleError as error:
            errors.append(str(error))
            action()

    errors = []
    use()
    spy.fail_after = 0
    use()
    for position in range(-spy.fail_after):
        spy.fail_after = position + 1
        survives(use)
        assert spy.alive == 0, (position, errors[-1:])
    assert len(errors) > 30
    expected = (str(spying.FAILURE), "no OpenCL platform has a device")
    assert [error for error in errors if not any(part in error for part in expected)] == []


def test_a_steady_call_only_launches_and_handles_share_the_rest(spy):
    with spy.load() as library, spy.load() as second:
        values = support.normal(3, 24)
        x, y = library.to_device(values), library.empty((3, 8))
        library["mlp"](x, out=y)
        library.sync()
        spy.calls.clear()
        for _ in range(10):
            library["mlp"](x, out=y)
        kernels = len(library.bundle.manifest["entries"]["mlp"]["calls"])
        del spy.calls["clGetMemObjectInfo"]
        # The only arguments are the caller's two buffers.
        assert spy.calls == {
            "clEnqueueNDRangeKernel": 10 * kernels, "clSetKernelArg": 20, "clFlush": 10
        }  # fmt: skip
        assert_mlp(values, y.numpy())
        spy.calls.clear()
        second["mlp"](x, out=y)
        assert (spy.calls["clBuildProgram"], spy.calls["clCreateBuffer"]) == (0, 1)


def test_compiled_programs_are_cached_and_damage_is_safe(spy, tmp_path, monkeypatch):
    def compiles(**options):
        spy.calls.clear()
        with spy.load(**options) as library:
            adds(library)
        return spy.calls["clCreateProgramWithSource"]

    folder = tmp_path / "new" / "ca%sche ü"
    monkeypatch.setenv("TVMPACK_OPENCL_CACHE", str(folder))
    assert [compiles(), compiles(), compiles(opencl_cache="")] == [1, 0, 1]
    (file,) = folder.iterdir()
    whole = file.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at:][1:] for at in (0, 20, 99, -9)]
    for damaged in (b"", whole[:50], whole[:-1], whole + b"0", *flipped):
        file.write_bytes(damaged)
        assert compiles() == 1
        assert not spy.calls["clCreateProgramWithBinary"]
    assert compiles() == 0
    spy.answers = {spying.DRIVER_VERSION: b"newer"}
    assert [compiles(), compiles(), len(list(folder.iterdir()))] == [1, 0, 2]
    assert compiles(opencl_cache=file / "not a folder") == 1


def test_the_callers_context_queue_and_buffers_are_used_without_waiting(bundle, library):
    context = cl.Context(library.queue, new=True)
    queue, values = context.queue(), support.normal(4, 24)
    x, y = cl.copy(queue, values), cl.copy(queue, np.zeros((3, 8), "float32"))
    lower = dataclasses.replace(x, shape=(3, 24), byte_offset=24 * 4)
    with tvmpack.load(bundle, stream=SimpleNamespace(int_ptr=queue)) as own:
        assert own.queue == queue
        own["mlp"](x, out=own.empty((4, 8)))
        gate = context.hold_back(queue, seconds=60)
        own["mlp"](lower, out=y)
        assert gate.is_alive(), "the call waited for the queue"
        gate.cancel(), gate.function()
        assert_mlp(values[1:], y.numpy())
        with pytest.raises(ArgumentError, match=r'input "x" is in another OpenCL context'):
            library["mlp"](x)
        with pytest.raises(ArgumentError, match="queue is of another OpenCL context"):
            enqueue(own, "add", [A, A, A.copy()], library.queue)
    with pytest.raises(ArgumentError, match="must run its commands in order"):
        tvmpack.load(bundle, stream=context.queue(cl.OUT_OF_ORDER))


def test_buffers_that_cannot_be_used_are_refused(library):
    context, good = cl.Context(library.queue), library.to_device(A)
    for changes, message in [
        ({"byte_offset": 4}, "reaches outside its buffer"),
        ({"byte_offset": 2**64 - 4}, "reaches outside its buffer"),
        ({"strides": (-6, 1)}, "reaches outside its buffer"),
        ({"buffer": 0}, "has no data"),
        ({"buffer": context.buffer(A.nbytes, cl.READ_ONLY)}, "is CL_MEM_READ_ONLY"),
        ({"buffer": context.buffer(A.nbytes, cl.WRITE_ONLY)}, "is CL_MEM_WRITE_ONLY"),
    ]:
        with pytest.raises(ArgumentError, match=f'output "y" {message}'):
            library["add"](A, A, out=dataclasses.replace(good, **changes))


def test_views_of_buffers(library):
    values = support.normal(600)
    whole = library.to_device(values)

    def view(start, buffer=whole.buffer, **more):
        return OpenclTensor(buffer, (6, 6), "float32", start, **more)

    def part(start):
        return np.frombuffer(values, "float32", 36, start).reshape(6, 6)

    def doubled(tensor):
        return library["add"](tensor, tensor).numpy()

    np.testing.assert_array_equal(doubled(view(140, strides=(-6, -1))), 2 * part(0)[::-1, ::-1])
    np.testing.assert_array_equal(doubled(view(4)), 2 * part(4))
    # As PyOpenCL describes its arrays.
    array = SimpleNamespace(base_data=SimpleNamespace(int_ptr=whole.buffer), offset=8)
    array.shape, array.strides, array.dtype = A.shape, A.T.strides, A.dtype
    np.testing.assert_array_equal(doubled(array), 2 * part(8).T)
    host = np.concatenate([np.zeros(1, "float32"), values])[1:]
    around = cl.Context(library.queue).buffer(host.nbytes, cl.USES_HOST, host.ctypes.data)
    np.testing.assert_array_equal(doubled(view(0, around)), 2 * part(0))
    cl.call("clReleaseMemObject", c_void_p(around))
    # The output is a sub-buffer, whose handle does not show that it overlaps the input.
    inner = view(0, cl.sub_buffer(whole.buffer, 2048, A.nbytes))
    library["add"](view(2048 - 20), A, out=inner)
    np.testing.assert_array_equal(whole.numpy()[512:548].reshape(6, 6), part(2048 - 20) + A)
    shifted = library.to_device(np.frombuffer(b"\0" + A.tobytes(), "uint8"))
    np.testing.assert_array_equal(doubled(view(1, shifted.buffer)), 2 * A)


def test_tvm_ffi_takes_the_callers_queue_and_buffers(bundle, library, tmp_path):
    support.require_module("tvm_ffi")
    import tvm_ffi

    queue = cl.Context(library.queue, new=True).queue()
    x, y = cl.copy(queue, A), cl.copy(queue, 0 * A)
    path = spying.Spy.copy_of(bundle, tmp_path) / bundle.manifest["library"]
    with tvm_ffi.use_raw_stream(tvm_ffi.device("opencl", 0), queue):
        tvm_ffi.load_module(str(path))["add"](*map(tvm_ffi.from_dlpack, (x, x, y)))
    np.testing.assert_array_equal(y.numpy(), A + A)


def test_the_commands_choose_a_device_also_through_a_runner(bundle, tmp_path):
    support.require_module("ziglang")
    np.savez(tmp_path / "in.npz", a=A, b=A)
    command = ["run", bundle.path, "add", "--inputs", tmp_path / "in.npz"]
    result = support.cli(*command, "--opencl-device", "cpu", "--outputs", tmp_path / "out.npz")
    assert result.returncode == 0, result.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], A + A)
    result = support.cli(*command, "--opencl-device", "abacus", "--runner", "env -i")
    assert result.returncode == 5
    assert 'there is no OpenCL device "abacus"; the devices are' in result.stderr
    assert (
        "any for OpenCL 1.2 or later, with cl_khr_fp64"
        in support.cli("inspect", bundle.path).stdout
    )


def test_a_c_program_links_the_static_library_and_shares_its_queue(tmp_path):
    cl.require_headers(tmp_path)
    built = cl.build(tmp_path, {"add": FUNCTIONS["add"]}, library="static")
    source = Path(__file__).parent / "opencl_api.c"
    command = ["gcc", *cl.STRICT["cflags"], f"-I{built.path}", source, built.whole_library()]
    subprocess.run([*command, "-lOpenCL", "-pthread", "-ldl", "-o", tmp_path / "main"], check=True)
    params = built.path / built.manifest["params"]
    result = subprocess.run(
        [tmp_path / "main", params], capture_output=True, text=True, timeout=300
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "6 8 10 12\n", "")
