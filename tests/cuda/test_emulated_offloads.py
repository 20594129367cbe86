"""Offloads on a GPU target, against the mock driver: copies, streams and graphs."""

from ctypes import byref, c_void_p

import numpy as np
import pytest
import support
import yaml
from cuda_emulator import SOURCES, emulated

import tvmpack

WRAPPER = """
#include <dlfcn.h>
#include "mock.h"

typedef struct { const float *x; float *out; long count; float amount; } shift;

static void run_shift(void *data) {
    shift *own = data;
    for (long i = 0; i < own->count; i++)
        own->out[i] = own->x[i] + own->amount;
}

/* Its "kernel" is work on one of the mock's streams. */
static int add_number(const float *x, float *out, long count, float amount, void *stream) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    __typeof__(mock_work) *make = dlsym(driver, "mock_work");
    __typeof__(mock_enqueue) *enqueue = dlsym(driver, "mock_enqueue");
    return enqueue(stream, make(run_shift, &(shift){x, out, count, amount}, sizeof(shift)));
}
"""
# Sin and Cos get other meanings, so that only the wrapper can get the results right.
OFFLOADS = yaml.safe_load("""
device:
  memory: device
  headers: [wrapper.h]
  context: int
  rules:
    - {match: sin, call: "add_number({in0}, {out0}, {in0.size}, ++{context}, {stream})"}
    - match: cos
      capture: true
      status: true
      workspace: "{in0.bytes}"
      call: |
        add_number({in0}, {workspace}, {in0.size}, 2, {stream});
        add_number({workspace}, {out0}, {in0.size}, 3, {stream})
host:
  rules:
    - match: mul
      shapes: {in0: [m, n], in1: [n]}
      call: for (long i = 0; i < {m} * {n}; i++) {out0}[i] = {in0}[i] * {in1}[i % {n}]
    - match: abs
      status: true
      call: |
        for (long i = 0; i < {in0.size}; i++) {out0}[i] = {in0}[i] < 0 ? -{in0}[i] : {in0}[i];
        {in0.size} > 1000
""")
OFFLOADS["device"]["include_dirs"] = [str(SOURCES)]
W, SCALE = support.normal(8, 8), support.normal(8)
BODIES = {
    "mixed": "a = MatMul(x, w) b = Cos(a) c = Mul(b, scale) d = Abs(c) y = Neg(d)",
    "captured": "a = Cos(x) b = MatMul(a, w) y = Relu(b)",
    "counted": "a = Relu(x) y = Sin(a)",
    "on_host_alone": "y = Abs(x)",
}
EXPECTED = {
    "mixed": lambda x: -abs((x @ W + 5) * SCALE),
    "captured": lambda x: np.maximum((x + 5) @ W, 0),
    "on_host_alone": abs,
}


def build(gpu, folder, names, offloads):
    (folder / "wrapper.h").write_text(WRAPPER)
    head = "g (float[n, 8] x) => (float[n, 8] y)"
    functions = {n: support.model(f"{head} {{ {BODIES[n]} }}", w=W, scale=SCALE) for n in names}
    target = {"target": "cuda -arch=sm_80 -libs=cublas", "cuda_graph": True, "toolchain": "quick"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVMPACK_CUDA_COMPILER", str(gpu.folder / "nvcc"))
        return support.build(
            folder,
            functions,
            targets={"gpu": {**target, "offload": list(offloads)}},
            toolchains={"quick": {"cc": "gcc", "cflags": ["-O0", "-Wall", "-Wextra", "-Werror"]}},
            offloads=offloads,
        )["gpu"]


@pytest.fixture(scope="module")
def bundle(gpu, tmp_path_factory):
    return build(gpu, tmp_path_factory.mktemp("offloads"), BODIES, OFFLOADS)


@pytest.fixture(scope="module")
def without_kernels(gpu, tmp_path_factory):
    return build(
        gpu, tmp_path_factory.mktemp("bare"), ["on_host_alone"], {"host": OFFLOADS["host"]}
    )


@emulated
def test_results_are_right_as_tensors_move_and_nothing_is_left(gpu, bundle):
    for cuda_graph in (False, True):
        with tvmpack.load(bundle, cuda_graph=cuda_graph, stream=gpu.stream().value) as library:
            for entry, expected in EXPECTED.items():
                for seed, rows in enumerate([3, 3, 40, 0, 3]):
                    x = support.normal(rows, 8, seed=seed)
                    on_gpu, y = gpu.copy(x), gpu.empty(x.shape)
                    library[entry](on_gpu, out=y)
                    library.sync()
                    support.assert_close(y.read(), expected(x))
                    support.assert_close(library[entry](x), expected(x))
    before = gpu.alive()
    with tvmpack.load(bundle) as library:
        library["mixed"](support.normal(3, 8))
    assert gpu.alive() == before


@emulated
def test_only_what_the_recipe_allows_is_replayed(gpu, bundle):
    library, x = tvmpack.load(bundle), support.normal(3, 8)
    on_gpu, y = gpu.copy(x), gpu.empty(x.shape)
    for entry, described in bundle.manifest["entries"].items():
        with gpu.counting() as grown:
            for calls in (1, 2, 3):
                library[entry](on_gpu, out=y)
                expected = np.maximum(x, 0) + calls if entry == "counted" else EXPECTED[entry](x)
                support.assert_close(y.read(), expected)
        assert grown.get("graph_launches", 0) == 3 * (entry == "captured")
        assert described["cuda_graph"]["replayed"] == (entry == "captured")
    reasons = {name: e["cuda_graph"]["reason"] for name, e in bundle.manifest["entries"].items()}
    assert '"host" runs on the host' in reasons["mixed"]
    assert '"device" has no "capture: true"' in reasons["counted"]


@emulated
def test_a_region_on_the_host_copies_once_each_way(gpu, bundle):
    library, x = tvmpack.load(bundle), support.normal(3, 8)
    on_gpu, y = gpu.copy(x), gpu.empty(x.shape)
    placed = bundle.manifest["entries"]["mixed"]["placement"]["placed"]
    assert [(p["offload"], p["region"]) for p in placed] == [("device", 0), *[("host", 1)] * 2]
    waits = []
    for entry in ("on_host_alone", "mixed"):
        library[entry](on_gpu, out=y)
        with gpu.counting() as grown:
            library[entry](on_gpu, out=y)
        waits.append(grown["waits"])
        assert "allocated" not in grown
    assert waits == [2, 2]


@emulated
def test_the_callers_capture_is_refused_where_it_would_skip_code(gpu, bundle):
    stream = gpu.stream()
    library, x = tvmpack.load(bundle, stream=stream.value), gpu.copy(support.normal(3, 8))
    y = gpu.empty((3, 8))
    gpu.call("cuStreamBeginCapture_v2", stream, 2)
    library["captured"](x, out=y)
    for entry in ("counted", "on_host_alone"):
        with pytest.raises(tvmpack.ArgumentError, match=f"{entry} cannot be captured"):
            library[entry](x, out=y)
    gpu.call("cuStreamEndCapture", stream, byref(c_void_p()))


@emulated
def test_a_bundle_without_kernels_runs_and_reports_a_status(gpu, without_kernels):
    library, x = tvmpack.load(without_kernels), support.normal(3, 8)
    with pytest.raises(tvmpack.BundleError, match=r"the call of host\.abs .* with status 1"):
        library["on_host_alone"](support.normal(200, 8))
    support.assert_close(library["on_host_alone"](x), abs(x))


def test_a_cu_source_without_nvcc_is_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMPACK_CUDA_COMPILER", "nvrtc")
    (tmp_path / "kernel.cu").touch()
    proto = support.model("g (float[3] x) => (float[3] y) { y = Abs(x) }")
    offloads = {"host": {**OFFLOADS["host"], "sources": ["kernel.cu"]}}
    targets = {"gpu": {"target": "cuda -arch=sm_80", "offload": "host"}}
    with pytest.raises(tvmpack.ToolchainError, match=r"needs nvcc(.|\n)*- kernel\.cu"):
        support.build(tmp_path, {"f": proto}, targets=targets, offloads=offloads)
