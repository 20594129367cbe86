"""Offloads on a real GPU: the example, and wrappers whose host code has effects of its own."""

import shutil
import subprocess
import sys

import cuda_support
import numpy as np
import onnx
import pytest
import support
import yaml

import tvmpack

EXAMPLE = support.ROOT / "configs/offloads/cuda"
WRAPPERS = """
#include <cuda_runtime.h>

static __global__ void shift(const float *x, float *out, long count, float amount) {
    long i = blockIdx.x * 256L + threadIdx.x;
    if (i < count)
        out[i] = x[i] + amount;
}

extern "C" int add_number(const float *x, float *out, long count, float amount, void *stream) {
    shift<<<(count + 255) / 256, 256, 0, (cudaStream_t)stream>>>(x, out, count, amount);
    return cudaGetLastError();
}

/* No stream may be waited for while it is being captured. */
extern "C" int waiting(const float *x, float *out, long count, void *stream) {
    add_number(x, out, count, 1, stream);
    cudaStreamSynchronize((cudaStream_t)stream);
    return cudaGetLastError();
}
"""
HEADER = """#include <cuda_runtime_api.h>
int add_number(const float *, float *, long, float, void *);
int waiting(const float *, float *, long, void *);
"""
# They give the operators other meanings, so that only the wrappers can get the results right.
OFFLOADS = yaml.safe_load("""
own:
  memory: device
  headers: [own.h]
  sources: [own.cu]
  context: struct { int calls; float *spare; }
  init: {call: "cudaMalloc((void **)&{context}.spare, 4)", status: cudaSuccess}
  shutdown: cudaFree({context}.spare)
  rules:
    - {match: sin, call: "add_number({in0}, {out0}, {in0.size}, ++{context}.calls, {stream})"}
    - match: cos
      capture: true
      status: true
      workspace: "{in0.bytes}"
      call: |
        add_number({in0}, {workspace}, {in0.size}, 2, {stream});
        add_number({workspace}, {out0}, {in0.size}, 3, {stream})
    - match: tan
      capture: true
      status: true
      call: waiting({in0}, {out0}, {in0.size}, {stream})
""")
BODIES = {
    "counted": "a = Relu(x) b = Sin(a) y = Neg(b)",
    "captured": "a = Cos(x) b = Neg(a) y = Cos(b)",
    "alone": "y = Cos(x)",
    "uncapturable": "a = Relu(x) b = Tan(a) y = Neg(b)",
}
EXPECTED = {
    "captured": lambda x: -(x + 2 + 3) + 2 + 3,
    "alone": lambda x: x + 2 + 3,
    "uncapturable": lambda x: -(x.relu() + 1),
}


def build_example(folder):
    folder = shutil.copytree(EXAMPLE, folder / "example", ignore=shutil.ignore_patterns("dist"))
    subprocess.run([sys.executable, folder / "models.py"], check=True)
    arch = f"sm_{cuda_support.architecture() or 90}"
    result = support.cli("build", folder / "mixed.yaml", env={"CUDA_ARCH": arch})
    assert result.returncode == 0, result.stderr
    return folder / "dist"


def build_wrappers(folder):
    (folder / "own.cu").write_text(WRAPPERS)
    (folder / "own.h").write_text(HEADER)
    head = "g (float[n] x) => (float[n] y)"
    functions = {name: support.model(f"{head} {{ {body} }}") for name, body in BODIES.items()}
    target = {"target": f"cuda -arch=sm_{cuda_support.architecture() or 90}", "offload": "own"}
    return support.build(folder, functions, targets={"gpu": target}, offloads=OFFLOADS)["gpu"]


pytestmark = cuda_support.needs_gpu
torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return build_example(tmp_path_factory.mktemp("example"))


@pytest.fixture(scope="module")
def wrappers(tmp_path_factory):
    return build_wrappers(tmp_path_factory.mktemp("wrappers"))


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("entry", ["features", "classify"])
def test_the_example_is_right_as_tensors_move(example, entry, cuda_graph):
    proto = onnx.load(example / f"{entry}.onnx")
    values = [support.normal(rows, 64, seed=i) for i, rows in enumerate([5, 5, 5, 300, 1, 5])]
    with tvmpack.load(example / "gpu", cuda_graph=cuda_graph) as library:
        inputs = [torch.from_numpy(x).cuda() for x in values]
        results = [library[entry](x) for x in inputs]
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            results += [library[entry](x) for x in inputs]
        torch.cuda.synchronize()
        results = [y.cpu().numpy() for y in results] + [library[entry](x) for x in values]
    for x, y in zip(values * 3, results, strict=True):
        support.assert_close(np.asarray(y), *support.reference(proto, {"x": x}))


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_wrappers_host_code_runs_at_every_call(wrappers, cuda_graph):
    x, y = torch.randn(2, 1000, device="cuda")
    with tvmpack.load(wrappers, cuda_graph=cuda_graph) as library:
        for calls in range(1, 5):
            library["counted"](x, out=y)
            assert torch.equal(y, -(x.relu() + calls))


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("entry", EXPECTED)
def test_calls_that_may_be_captured_follow_their_tensors(wrappers, entry, cuda_graph):
    """There are more places than graphs, and each place gets new values."""
    places = torch.empty(40, 2, 1000, device="cuda")
    with tvmpack.load(wrappers, cuda_graph=cuda_graph) as library:
        for x, y in [*places, *places]:
            library[entry](x.normal_(), out=y)
            assert torch.equal(y, EXPECTED[entry](x))


def test_only_calls_that_may_be_captured_join_the_callers_graph(wrappers):
    x, y = torch.randn(2, 1000, device="cuda")
    with tvmpack.load(wrappers) as library:
        library["captured"](x, out=y)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            library["captured"](x, out=y)
            with pytest.raises(tvmpack.ArgumentError, match="counted cannot be captured"):
                library["counted"](x, out=y)
        x.normal_()
        graph.replay()
        assert torch.equal(y, EXPECTED["captured"](x))
