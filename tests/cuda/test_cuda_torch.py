"""CUDA bundles from inside PyTorch: streams, graphs, torch.compile and other loaders."""

import subprocess
import sys

import cuda_support
import numpy as np
import pytest
import support
from cuda_cases import CASES, narrowed

import tvmpack

pytestmark = cuda_support.needs_gpu
torch = pytest.importorskip("torch")
W1, W2 = support.normal(600, 96, scale=0.05), support.normal(96, 40, scale=0.1)
MLP = """g (float[n,600] x) => (float[n,40] y, float[n,96] h) {
    p = MatMul(x, w1)  h = Relu(p)  q = MatMul(h, w2)  y = Softmax(q) }"""
FUNCTIONS = {
    "mlp": support.model(MLP, w1=W1, w2=W2),
    "bmm": CASES["rows_by_rows"].model,
    "embeddings": CASES["embeddings"].model,
    "add": support.model("g (float[m,n] a, float[m,n] b) => (float[m,n] y) { y = Add(a, b) }"),
    "divide": support.model("g (int32[n] a, int32[n] b) => (int32[n] y) { y = Div(a, b) }"),
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return cuda_support.build(tmp_path_factory.mktemp("torch"), FUNCTIONS)


@pytest.fixture(scope="module")
def vendor_bundle(tmp_path_factory):
    return cuda_support.build(tmp_path_factory.mktemp("libs"), FUNCTIONS, "-libs=cublas")


@pytest.fixture(params=["plain", "graphs", "cublas in graphs"])
def library(request):
    chosen = request.getfixturevalue("vendor_bundle" if "cublas" in request.param else "bundle")
    with tvmpack.load(chosen, cuda_graph=request.param != "plain") as opened:
        yield opened


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def assert_mlp(x, results):
    hidden = (x.double().cpu() @ torch.from_numpy(W1).double()).relu()
    expected = (hidden @ torch.from_numpy(W2).double()).softmax(-1), hidden
    for actual, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(actual.double().cpu(), wanted, atol=2e-5, rtol=0)


def test_moved_tensors_and_changed_shapes(library):
    """More shapes than there are graphs, and results that are read only after later calls."""
    rows = [3, 3, 3, 64, 3, 0, *range(1, 45), 3, 5000, 3, *[70] * 300]
    calls = [(x, library["mlp"](x)) for x in (randn(n, 600) for n in rows)]
    assert all(y.is_cuda for _, results in calls for y in results)
    for x, results in calls:
        assert_mlp(x, results)


def test_unaligned_strided_and_overlapping_tensors(library):
    for shift in (0, 1, 0, 2, 3):
        x = randn(8 * 600 + 4)[shift:][: 8 * 600].view(8, 600)
        out = [randn(8 * n + 4)[shift:][: 8 * n].view(8, n) for n in (40, 96)]
        assert library["mlp"](x, out=out)[0] is out[0]
        assert_mlp(x, out)
    x, out = randn(600, 16).T[::2], (randn(40, 8).T, randn(8, 200)[:, 3:195:2])
    library["mlp"](x, out=out)
    assert_mlp(x, out)
    a, b = randn(33, 70), randn(1, 70).expand(33, 70)
    expected = a + b
    assert torch.equal(library["add"](a, b, out=a), expected)


def test_host_tensors_are_copied(library):
    x = torch.randn(600, 9).T
    assert_mlp(x, results := library["mlp"](x))
    assert not results[0].is_cuda
    a, b = support.normal(4, 5), randn(4, 5)
    assert torch.equal(library["add"](a, b), torch.from_numpy(a).cuda() + b)
    assert torch.equal(library["add"](b, b, out=torch.zeros(4, 5)), 2 * b.cpu())


def test_views_whose_memory_is_not_their_value(library):
    a = randn(4, 5)
    for _ in range(2):
        assert torch.equal(library["add"](a, a), 2 * a)
        assert not library["add"](a, torch._neg_view(a)).any()
        assert torch.equal(library["add"](torch.nn.Parameter(a), a), 2 * a)
        with pytest.raises(tvmpack.ArgumentError, match="gradient"):
            library["add"](a, a, out=torch.nn.Parameter(a.clone()))
        with pytest.raises(tvmpack.ArgumentError, match='input "b"'):
            library["add"](a, a.double())


def test_a_call_follows_the_current_stream_and_does_not_wait(library):
    source, stream = randn(32, 600), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x, out = torch.zeros_like(source), (randn(32, 40), randn(32, 96))
        library["mlp"](x, out=out)
        torch.cuda.synchronize()
        torch.cuda._sleep(2_000_000_000)
        x.copy_(source)
        library["mlp"](x, out=out)
        assert not stream.query()
    stream.synchronize()
    assert_mlp(source, out)


def test_two_streams_share_one_arena(library):
    streams, inputs = [torch.cuda.Stream(), torch.cuda.Stream()], [randn(900, 600) for _ in "ab"]
    torch.cuda.synchronize()
    results = []
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            torch.cuda._sleep(20_000_000 * (turn < 2))
            results.append(library["mlp"](inputs[turn % 2]))
    torch.cuda.synchronize()
    for turn, result in enumerate(results):
        assert_mlp(inputs[turn % 2], result)


def test_inside_the_callers_graph(library):
    x, graph = randn(7, 600), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = library["mlp"](x)
    for rows in (1, 3000):
        library["mlp"](randn(rows, 600))  # the handle's own arena moves
        x.copy_(randn(7, 600))
        graph.replay()
        assert_mlp(x, results)


def test_handles_are_independent_and_agree_exactly(bundle):
    libraries = [tvmpack.load(bundle, cuda_graph=on) for on in (False, True, True)]
    x = randn(17, 600)
    first, *others = (library["mlp"](x)[0] for library in libraries)
    libraries[1].close()
    assert all(torch.equal(first, other) for other in (*others, libraries[2]["mlp"](x)[0]))
    with pytest.raises(tvmpack.BundleError, match="closed"):
        libraries[1]["mlp"](x)


def test_faults_are_reported_and_the_handle_lives_on(library):
    ids = torch.zeros(3, 2, 4, dtype=torch.int64, device="cuda")
    good = library["embeddings"](ids)
    library["embeddings"](ids + 10**9)
    with pytest.raises(tvmpack.ArgumentError, match="index is out of range"):
        library.sync()
    library["divide"](ids.int().flatten(), ids.int().flatten())
    torch.cuda.synchronize()
    with pytest.raises(tvmpack.ArgumentError, match=r"earlier call.*divided by zero.*divide"):
        library["embeddings"](ids)
    assert torch.equal(library["embeddings"](ids), good)


def test_no_memory_left_is_an_error(bundle):
    library = tvmpack.load(bundle)
    huge = randn(1, 1).expand(2**20, 2**20)
    with pytest.raises(tvmpack.BundleError, match="no memory left"):
        library["add"](huge, huge, out=randn(1, 1).expand(2**20, 2**20))
    assert_mlp(x := randn(3, 600), library["mlp"](x))


@pytest.mark.parametrize("name", ["rows_by_rows", "rows_by_columns", "columns_by_columns"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("float32", 2e-6)])
def test_large_products(name, dtype, tolerance, tmp_path):
    proto = narrowed(CASES[name], dtype)[0].model
    function = tvmpack.load(cuda_support.build(tmp_path, {"f": proto}, cuda_graph=True))["f"]
    sizes = [(5, 2040, 1096, 1000), (300, 128, 8, 120), (2, 2048, 256, 1001), (3, 1021, 77, 530)]
    for b, m, k, n in sizes + sizes[-1:] * 3:
        x, y = (t.to(getattr(torch, dtype)) for t in (randn(b, m, k), randn(b, k, n)))
        left = x.mT.contiguous() if name.startswith("columns") else x
        right = y.mT.contiguous() if name.endswith("rows") else y
        expected = x.double() @ y.double()
        actual, scale = function(left, right).double(), float(expected.abs().max())
        torch.testing.assert_close(actual, expected, atol=tolerance * scale, rtol=0)


def test_more_than_two_billion_elements(bundle):
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("there is no GPU with 30 GB free")
    library = tvmpack.load(bundle)
    a, b = randn(3, 30_000, 8), randn(3, 30_000, 8)
    y = library["bmm"](a, b)
    torch.testing.assert_close(y[2, -3:], a[2, -3:] @ b[2].T, atol=1e-4, rtol=0)
    flat = y.view(90_000, 30_000)
    assert torch.equal(library["add"](flat, flat)[-3:], 2 * flat[-3:])


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile(bundle, mode):
    library = tvmpack.load(bundle, cuda_graph=True)
    mlp = library["mlp"].torch_op()
    compiled = torch.compile(lambda x: mlp(x * 2), fullgraph=True, dynamic=True, mode=mode)
    for rows in (5, 5, 5, 5, 9, 9, 9):
        x = randn(rows, 600)
        assert_mlp(x * 2, compiled(x))


def test_tvm_ffi_uses_the_callers_stream(bundle):
    import tvm_ffi

    module = tvm_ffi.load_module(str(bundle.path / bundle.manifest["library"]))
    source, stream = randn(6, 600), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x, out = torch.zeros_like(source), (randn(6, 40), randn(6, 96))
        module["mlp"](x, *out)
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        x.copy_(source)
        module["mlp"](x, *out)
        assert not stream.query()
    stream.synchronize()
    assert_mlp(source, out)


def test_a_process_without_pytorch_or_tvm(vendor_bundle):
    script = (
        "import sys, numpy, tvmpack\n"
        "y, _ = tvmpack.load(sys.argv[1])['mlp'](numpy.ones((2, 600), 'float32'))\n"
        "assert not {'torch', 'tvm'} & set(sys.modules)\n"
        "print(*y[0])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, vendor_bundle.path], text=True)
    expected = support.reference(FUNCTIONS["mlp"], {"x": np.ones((2, 600), "float32")})[0][0]
    support.assert_close(np.array(printed.split(), "float32"), expected)
