"""The runtime's side of a GPU, against the mock driver: failures, streams, graphs and memory."""

import ctypes
from ctypes import byref

import numpy as np
import pytest
import support
from cuda_emulator import emulated
from mlp import FUNCTIONS, assert_mlp, works

import tvmpack
from tvmpack import ArgumentError, BundleError

NOTHING = (0, 0, 0, 0)
NEWER_PTX = 222
MAX_GRAPHS, IDLE_CALLS = 32, 256


@pytest.fixture(scope="module")
def bundle(gpu, tmp_path_factory):
    return gpu.build(tmp_path_factory.mktemp("host"), FUNCTIONS, cuda_graph=True)


@pytest.fixture(scope="module")
def vendor_bundle(gpu, tmp_path_factory):
    functions = {"mlp": FUNCTIONS["mlp"]}
    return gpu.build(tmp_path_factory.mktemp("libs"), functions, "-arch=sm_80 -libs=cublas")


@pytest.fixture(scope="module")
def two_archs(gpu, tmp_path_factory):
    return gpu.build(tmp_path_factory.mktemp("archs"), {"add": FUNCTIONS["add"]}, archs=["sm_90"])


class Call:
    """Of the MLP, with new tensors on the GPU."""

    def __init__(self, gpu, rows, seed=0, **place):
        self.values = support.normal(rows, 24, seed=seed)
        self.x, self.y = gpu.copy(self.values, **place), gpu.empty((rows, 8), **place)

    def on(self, library):
        library["mlp"](self.x, out=self.y)
        return self

    def on_stream(self, library, stream):
        tensors = (ctypes.c_void_p * 2)(*(ctypes.addressof(t.described) for t in (self.x, self.y)))
        assert library._enqueue(library._handle, b"mlp", tensors, 2, stream) == 0
        return self

    def check(self, stream=None):
        assert_mlp(self.values, self.y.read(stream))


@emulated
def test_each_reason_not_to_open_is_named_and_leaves_nothing(gpu, bundle):
    def refused(message, **options):
        with pytest.raises(BundleError, match=message):
            tvmpack.load(bundle, **options)
        assert gpu.alive() == NOTHING

    state = gpu.state
    state.version = 12080
    refused(r"driver is too old: it is for CUDA 12\.8, and the library needs 13\.0")
    state.version, state.devices = 13000, 0
    refused("finds no GPU")
    state.devices = 2
    refused("there is no GPU 2: the driver finds 2", device=2)
    state.architectures[1] = 75
    refused('no code for GPU 1, Mock GPU B: it is sm_75.* for sm_80; add sm_75 .*"archs"', device=1)
    state.failing, state.failure = b"cuModuleLoadData", NEWER_PTX
    refused("driver is too old")
    state.failing, state.memory_limit = b"", 100
    refused(r"no memory left for \d+ bytes of weights")
    state.memory_limit = 1 << 30
    works(tvmpack.load(bundle))


@emulated
def test_machine_code_is_for_its_family_and_ptx_for_later_gpus(gpu, bundle, two_archs):
    a = support.normal(3, 5)
    for built, own, chosen in [
        (two_archs, 80, (80, False)),
        (two_archs, 89, (80, False)),
        (two_archs, 90, (90, False)),
        (two_archs, 120, (90, True)),
        (bundle, 87, (80, True)),
        (bundle, 90, (80, True)),
    ]:
        gpu.state.architectures[0] = own
        with gpu.counting() as grown, tvmpack.load(built) as library:
            np.testing.assert_array_equal(library["add"](a, a), a + a)
        assert (gpu.state.loaded_architecture, gpu.state.loaded_ptx) == chosen
        assert ("early_launches" in grown) == (chosen[0] == 90)


@emulated
def test_whichever_call_of_the_driver_fails_the_result_is_right_or_an_error(
    gpu, bundle, vendor_bundle
):
    def use(built):
        with tvmpack.load(built, cuda_graph=True) as library:
            for rows in (2, 2, 40):
                try:
                    works(library, rows)
                except BundleError as error:
                    errors.append(str(error))
                    works(library, rows)
            # Closing takes a failure as the sign that the process is ending.
            gpu.state.fail_after, calls = 0, gpu.state.calls
        return calls

    errors = []
    for built in (bundle, vendor_bundle):
        use(built)
        start = gpu.state.calls
        for position in range(use(built) - start):
            gpu.state.fail_after = position + 1
            try:
                use(built)
            except BundleError as error:
                errors.append(str(error))
            assert gpu.alive() == NOTHING, (position, gpu.alive(), errors[-1:])
    assert len(errors) > 50
    assert all("a failure on request" in error or "cuBLAS failed" in error for error in errors)


@emulated
def test_no_memory_left_is_an_error_and_the_handle_lives_on(gpu, bundle):
    with tvmpack.load(bundle) as library:
        works(library)
        gpu.state.memory_limit = gpu.state.bytes + 200_000
        with pytest.raises(BundleError, match=r"no memory left for \d+ bytes of intermediate"):
            library["mlp"](np.zeros((50_000, 24), "float32"))
        works(library)
    assert gpu.alive() == NOTHING


@emulated
def test_a_library_follows_its_tensors_unless_it_is_given_a_device(gpu, bundle):
    library, call = tvmpack.load(bundle), Call(gpu, 3, device=1)
    call.on(library).check()
    assert gpu.state.kernels_run[0] == 0 < gpu.state.kernels_run[1]
    Call(gpu, 3).on(library).check()
    with pytest.raises(ArgumentError, match=r'input "b" is on GPU 0, but .* for GPU 1'):
        library["add"](call.x, Call(gpu, 3).x)
    with pytest.raises(ArgumentError, match=r'input "x" is on GPU 1, but .* for GPU 0'):
        call.on(tvmpack.load(bundle, device="cuda:0"))
    library.close()
    assert gpu.alive()[2:] == (0, 0)


@emulated
def test_handles_on_one_gpu_share_the_weights(gpu, bundle):
    size = (bundle.path / bundle.manifest["params"]).stat().st_size
    first, second, elsewhere = (tvmpack.load(bundle, device=number) for number in (0, 0, 1))
    assert gpu.state.bytes == 2 * size
    first.close()
    works(second), works(elsewhere)
    assert gpu.state.bytes == 2 * size + second.arena_bytes + elsewhere.arena_bytes
    second.close(), elsewhere.close()
    assert gpu.alive() == NOTHING


@pytest.mark.parametrize("cuda_graph", [False, True])
@emulated
def test_calls_only_enqueue_even_as_streams_change(gpu, bundle, cuda_graph):
    library, streams = tvmpack.load(bundle, cuda_graph=cuda_graph), [gpu.stream(), gpu.stream()]
    # The last one outgrows the arena while the others still need it.
    calls = [Call(gpu, rows, seed) for seed, rows in enumerate([5] * 6 + [300])]
    works(library, 5)  # so that the streams start in step
    kernels = gpu.state.kernels_run[0]
    with gpu.counting() as grown:
        for turn, call in enumerate(calls):
            call.on_stream(library, streams[turn % 2])
    assert "waits" not in grown and gpu.state.kernels_run[0] == kernels
    gpu.call("cuCtxSynchronize")
    for call in calls:
        call.check()


@emulated
def test_a_graph_is_captured_once_and_follows_moved_tensors(gpu, bundle):
    library, kernels = tvmpack.load(bundle), len(bundle.manifest["entries"]["mlp"]["calls"])
    first, *moved = (Call(gpu, 4, seed, shift=shift) for seed, shift in enumerate([0, 0, 1, 0]))
    with gpu.counting() as grown:
        for _ in range(5):
            first.on(library)
    assert (grown["captures"], grown["launches"], grown["graph_launches"]) == (1, kernels, 5)
    assert "updates" not in grown
    with gpu.counting() as grown:
        for call in moved:
            call.on(library)
    # Only the first kernel and the last have the caller's tensors.
    assert (grown["updates"], grown["graph_launches"]) == (2 * 3, 3)
    assert not {"captures", "launches"} & set(grown)
    for call in (first, *moved):
        call.check()


@emulated
def test_a_move_may_change_how_many_kernels_a_product_takes(gpu, tmp_path):
    """On sm_90, rows of 65 are padded by a kernel of their own, unless `b` is not aligned."""
    text = """g (float16[768,65] a, float16[65,1024] b)
        => (float16[768,1024] y, float16[768,65] z) {
        y = MatMul(a, b)  z = Neg(a) }"""
    gpu.state.architectures[0] = 90
    built = gpu.build(tmp_path, {"f": support.model(text)}, "-arch=sm_90", cuda_graph=True)
    a, b = (support.normal(*shape).astype("float16") for shape in [(768, 65), (65, 1024)])
    function, kernels = tvmpack.load(built)["f"], []
    for shift in (0, 1, 0, 1):
        before = gpu.state.kernels_run[0]
        out = gpu.empty((768, 1024), "float16"), gpu.empty(a.shape, "float16")
        y, z = function(gpu.copy(a), gpu.copy(b, shift=shift), out=out)
        np.testing.assert_array_equal(z.read(), -a)
        kernels.append(gpu.state.kernels_run[0] - before)
        if shift:
            support.assert_close(y.read().astype("float32"), a.astype("float32") @ b, 1e-3)
    assert kernels == [3, 2, 3, 2]


@emulated
def test_tensors_that_cublas_has_bring_a_graph_of_their_own(gpu, vendor_bundle):
    library = tvmpack.load(vendor_bundle, cuda_graph=True)
    calls = [Call(gpu, 4, seed) for seed in range(3)]
    calls[2].values, calls[2].x = calls[0].values, calls[0].x
    with gpu.counting() as grown:
        for call in calls * 2:
            call.on(library)
    assert (grown["captures"], grown["graph_launches"]) == (2, 6)
    for call in calls:
        call.check()


@emulated
def test_the_set_of_graphs_is_bounded_and_idle_ones_give_way(gpu, bundle):
    library = tvmpack.load(bundle)
    for rows in range(MAX_GRAPHS + 8, 0, -1):
        works(library, rows)
    assert gpu.state.captures == gpu.state.replays == MAX_GRAPHS
    call = Call(gpu, 1)
    for _ in range(IDLE_CALLS):
        call.on(library)
    assert (gpu.state.captures, gpu.state.replays) == (MAX_GRAPHS + 1, MAX_GRAPHS)
    call.check()


@emulated
def test_the_option_overrides_the_recipe_and_the_manifest_is_true(gpu, bundle, vendor_bundle):
    def replays(built, name, *inputs, **options):
        with gpu.counting() as grown:
            tvmpack.load(built, **options)[name](*inputs)
        return "graph_launches" in grown

    x = support.normal(3, 24)
    for built, name, inputs in [
        (bundle, "mlp", [x]),
        (bundle, "add", [x, x]),
        (vendor_bundle, "mlp", [x]),
    ]:
        said = built.manifest["entries"][name]["cuda_graph"]["replayed"]
        assert replays(built, name, *inputs) == said == (built is bundle and name == "mlp")
    assert not replays(bundle, "mlp", x, cuda_graph=False)
    assert replays(vendor_bundle, "mlp", x, cuda_graph=True)


@emulated
def test_what_cannot_be_captured_or_updated_runs_plainly(gpu, bundle):
    for function in (
        b"cuStreamBeginCapture_v2",
        b"cuStreamGetCaptureInfo_v3",
        b"cuGraphInstantiateWithFlags",
        b"cuGraphExecKernelNodeSetParams",
    ):
        gpu.state.failing = function
        with gpu.counting() as grown, tvmpack.load(bundle) as library:
            for seed in range(2):
                Call(gpu, 3, seed).on(library).check()
        assert grown.get("graph_launches", 0) == (b"SetParams" in function)
        assert "objects" not in grown


@emulated
def test_a_call_joins_the_callers_capture(gpu, bundle):
    library, stream, call = tvmpack.load(bundle), gpu.stream(), Call(gpu, 7)
    on_stream = tvmpack.load(bundle, stream=stream.value)
    gpu.call("cuStreamBeginCapture_v2", stream, 0)
    call.on_stream(library, stream)
    with pytest.raises(ArgumentError, match=r"being captured.*tensors on the GPU"):
        works(on_stream)
    works(library)  # another stream goes on meanwhile, and its arena grows
    gpu.call("cuStreamEndCapture", stream, byref(graph := ctypes.c_void_p()))
    replay = gpu.make("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
    on_stream.close()
    for rows in (1, 300):
        works(library, rows)
        call.values = support.normal(7, 24, seed=rows)
        call.x.write(call.values)
        gpu.call("cuGraphLaunch", replay, stream)
        call.check(stream)


@emulated
def test_opening_does_not_spoil_a_capture_in_progress(gpu, bundle):
    """tvm_ffi opens at its first call, and so does a library that follows its tensors."""
    gpu.call("cuStreamBeginCapture_v2", gpu.stream(), 0)
    with tvmpack.load(bundle) as library:
        works(library)


@emulated
def test_steady_calls_allocate_nothing(gpu, bundle):
    library = tvmpack.load(bundle)
    calls = [Call(gpu, rows, seed) for seed, rows in enumerate([2, 2, 1])]
    for call in calls:
        call.on(library)
    with gpu.counting() as grown:
        for call in calls * 100:
            call.on(library)
        library.sync()
    assert set(grown) == {"calls", "graph_launches", "updates", "waits"}
    assert grown["waits"] == 1
    for call in calls:
        call.check()
