"""Branches, loops, and sizes that depend on the data, on a CPU."""

import json

import flow_cases
import numpy as np
import onnx
import pytest
import support
import torch
from classic_executor import GraphExecutor
from flow_cases import CASES, case
from support import assert_close, normal

import tvmpack
from tvmpack.compiler.frontends.onnx.importer import import_onnx
from tvmpack.job import EntrySpec, OnnxSource
from tvmpack.runners.remote import RemoteLibrary
from tvmpack.verify.difference import relative_error

STRICT = {"cc": "gcc", "cflags": ["-O1", "-Wall", "-Wextra", "-Werror"]}
OTHERS = {
    "ratio": support.model("""g (float[n] x, float[m] z) => (int64[1] y) {
        a = Shape(x)  b = Shape(z)  y = Div(a, b) }"""),
    "misfit": support.model("""g (bool c, float[2,3] x) => (float[2,3] y) {
        y = If<then_branch=a () => (float[2,3] r) { r = Neg(x) },
               else_branch=b () => (float[2,3] r) { r = MatMul(x, x) }>(c) }"""),
    "low_branch": {
        "model": support.model("""g (float[n] x, bool c) => (float[?] y) {
            y = If<then_branch=a () => (float[?] r) { r = Concat<axis=0>(x, x) },
                   else_branch=b () => (float[?] r) { r = Neg(x) }>(c) }"""),
        "dims": {"If_0.size": "0..4"},
    },
    "low_stack": {
        "model": support.model("""g (float[n,8] x, bool[8] mask) => (float[?,?] y) {
            y = Scan<num_scan_inputs=1, body=b (float[8] row) => (float[?] r) {
                r = Compress(row, mask) }>(x) }"""),
        "dims": {"Scan_0.size": "0..4"},
    },
    "open_shape": {
        "model": support.model(
            "g (float[n,m] x, int64[2] to) => (float[?,?] y) { y = Reshape(x, to) }"
        ),
        "dims": {"Reshape_0.shape": "0..9", "Reshape_0.shape2": "0..9"},
    },
    "left_open": support.model("""g (float[n] x) => (float[?] y, int64[?] counts, float mean) {
        y, firsts, groups, counts = Unique(x)  mean = ReduceMean<keepdims=0>(x) }"""),
    "order": support.model(
        """g (double[n] x, uint64[n] z) => (double[n] y, int64[n] a, uint64[n] w, int64[n] b) {
            k = Shape(x)  y, a = TopK(x, k)  w, b = TopK<largest=0>(z, k) }"""
    ),
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    targets = {"cpu": {"target": "llvm -mcpu=native", "toolchain": "strict"}}
    functions = {**flow_cases.functions(), **OTHERS}
    folder = tmp_path_factory.mktemp("flow")
    return support.build(folder, functions, targets=targets, toolchains={"strict": STRICT})["cpu"]


@pytest.fixture(scope="module")
def library(bundle):
    return tvmpack.load(bundle, 2)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(library, name):
    flow_cases.check(library, name)


def test_long_inputs_agree_too(library):
    for name, feeds in flow_cases.long_feeds().items():
        flow_cases.check(library, name, feeds)


def test_nan_is_largest_and_equal_values_keep_their_order(library):
    x = np.array([0.0, -np.inf, np.nan, -0.0, 1e-320, np.inf, -np.nan, 0.0, -2.0] * 7)
    z = np.array([2**63, 0, 2**64 - 1, 5, 2**63 - 1, 5, 1, 0, 9] * 7, "uint64")
    _, down, _, up = library["order"](x, z)
    ranks = [3, 0, 6, 3, 4, 5, 6, 3, 1] * 7
    assert down.tolist() == sorted(range(63), key=lambda i: -ranks[i])
    assert up.tolist() == np.argsort(z, kind="stable").tolist()


def test_a_zero_from_the_data_never_gives_another_shape(library):
    assert library["open_shape"](normal(0, 3), np.int64([0, 5])).shape == (0, 5)
    with pytest.raises(tvmpack.ArgumentError, match="cannot copy the size of axis 0"):
        library["open_shape"](normal(3, 0), np.int64([0, 0]))


def test_what_onnx_leaves_open_is_as_in_numpy(library):
    x = np.float32([1, np.nan, 2, np.nan, 1])
    np.testing.assert_equal(library["left_open"](x)[:2], np.unique(x, return_counts=True))
    assert np.isnan(library["left_open"](x[:0])[2])


def test_a_loop_may_take_no_turn(library):
    x = normal(3)
    for most, start in [(0, True), (-5, True), (7, False)]:
        last, seen = library["loop_with_early_exit"](np.int64(most), np.bool_(start), x)
        assert_close(last, x)
        assert seen.shape == (0, 3)
    assert relative_error(seen, np.zeros((0, 0), "float32")) == 0
    assert relative_error(seen, np.zeros((0, 4), "float32")) == np.inf


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("branch", {"at": [4, 0]}, "an index is out of range in Gather"),
        ("branch", {"c": False, "by": 0}, "divided by zero in Div"),
        ("loop_with_early_exit", {"most": 65, "x": np.zeros(2, "float32")}, "outside its range"),
        ("rows_by_slices", {"count": 6}, "same shape at each step"),
        ("rows_by_slices", {"count": 9}, "Loop_0.trips = 9, outside its range"),
        ("top_k_from_data", {"k": [2]}, "TopK_0.count = 2, outside its range 0..1"),
        ("top_k_from_data", {"k": [-1]}, "TopK_0.K = -1, outside"),
        ("shapes_from_values", {"rows": [2]}, "element counts before and after"),
        ("shapes_from_values", {"lengths": np.int32([21])}, "Range_2.limit = 21"),
        ("squeeze_of_an_open_axis", {"x": normal(2, 1)}, "change the rank of its result"),
    ],
)
def test_values_that_do_not_fit_fail_the_call(library, name, changes, message):
    feed = {**CASES[name].feeds[0], **{key: np.asarray(x) for key, x in changes.items()}}
    with pytest.raises(tvmpack.ArgumentError, match=message):
        library[name](feed)
    flow_cases.check(library, name)


def test_a_lowered_bound_is_checked_before_anything_is_written_past_it(library):
    for name, inputs, shape in [
        ("low_branch", (normal(4), np.True_), [4]),
        ("low_stack", (normal(1, 8), np.ones(8, "bool")), [1, 4]),
    ]:
        memory = np.zeros(8, "float32")
        with pytest.raises(tvmpack.ArgumentError, match=r"_0\.size .*outside its range 0\.\.4"):
            library[name](*inputs, out=memory[:4].reshape(shape))
        assert not memory[4:].any()
    assert library["low_branch"](np.float32([1, 2]), np.True_).tolist() == [1, 2, 1, 2]


def test_a_branch_that_is_not_valid_fails_only_when_it_is_taken(library):
    x = normal(2, 3)
    assert_close(library["misfit"](np.True_, x), -x)
    with pytest.raises(tvmpack.ArgumentError, match="the branch that it takes is not valid"):
        library["misfit"](np.False_, x)


def test_a_size_cannot_be_divided_by_an_empty_one(library):
    assert library["ratio"](normal(7), normal(2)).tolist() == [3]
    with pytest.raises(tvmpack.ArgumentError, match="divides by m, which is 0"):
        library["ratio"](normal(7), normal(0))


def test_given_outputs_have_the_bound_and_the_results_are_views(library):
    x = np.int32(normal(2, 3, 5))
    expected = np.array(np.nonzero(x))
    dense, strided = np.zeros((3, 30), "int64"), np.zeros((30, 3), "int64").T
    for out in (dense, strided, torch.from_numpy(dense), torch.from_numpy(strided)):
        result = np.asarray(library["non_zero"](x, out=out))
        assert_close(result, expected)
        assert tuple(out.shape) == (3, 30) and np.shares_memory(result, np.asarray(out))
    with pytest.raises(tvmpack.ArgumentError, match=r"at its largest, which is \[3, 30\]"):
        library["non_zero"](x, out=expected.copy())


def test_the_bundle_says_what_depends_on_the_data(bundle, library):
    (output,) = library.signatures["non_zero"].outputs
    assert (output.shape, output.depends_on_data) == ((3, "NonZero_0.count"), True)
    entry = bundle.manifest["entries"]["non_zero"]
    assert entry["measured_dims"] == {"NonZero_0.count": {"max": "3 * a * b"}}
    assert "give y as [3, 3 * a * b]" in (bundle.path / bundle.manifest["header"]).read_text()
    assert not library.signatures["branch_on_a_length"].finds_shapes


def test_a_runner_returns_real_shapes_and_can_repeat_a_call(bundle, library):
    with RemoteLibrary(bundle, 1, ["env"], None) as remote:
        assert remote.signatures == library.signatures
        flow_cases.check(remote, "detector")
        assert remote["non_zero"].time(CASES["non_zero"].feeds[0], 0).runs


def test_a_profile_counts_every_turn_and_no_untaken_branch(library):
    timings = library["while_loop"].time({"first": np.array(8)}, 0, kernels=True)
    names = library.bundle.manifest["entries"]["while_loop"]["calls"]
    turns = {names[call]: len(each) // len(timings.runs) for call, each in timings.calls.items()}
    assert [count for name, count in turns.items() if name.startswith("div")] == [3]
    assert [name for name in names if name.startswith("mul")] == [*set(names) - set(turns)]


def test_torch_compile_keeps_a_size_from_the_data(library):
    operator, x = library["non_zero"].torch_op(), torch.from_numpy(np.int32(normal(2, 3, 5)))
    compiled = torch.compile(lambda x: operator(x) + 1, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x).numpy(), x.nonzero().T.numpy() + 1)


def test_tvm_ffi_is_refused_outputs_that_it_cannot_shorten(bundle):
    import tvm_ffi

    module = tvm_ffi.load_module(str(bundle.path / bundle.manifest["library"]))
    with pytest.raises(ValueError, match="sizes depend on the data"):
        module["non_zero"](np.zeros((1, 3, 1), "int32"), np.zeros((3, 3), "int64"))


@pytest.mark.parametrize("name", ["branch", "while_loop", "smallest_of_columns"])
def test_the_classic_executor_runs_a_static_entry(bundle, name):
    graph = (bundle.path / f"{name}.graph.json").read_text()
    assert json.loads(graph)["metadata"]["static"]
    files = (bundle.path / bundle.manifest[part] for part in ("library", "params"))
    classic = GraphExecutor(graph, next(files), next(files).read_bytes())
    for feed in CASES[name].feeds:
        expected = support.reference(CASES[name].model, feed)
        for ours, theirs in zip(classic.run(feed), expected, strict=True):
            assert_close(ours, theirs)


def imported(folder, model, **dims):
    onnx.save(model, folder / "m.onnx")
    return import_onnx(EntrySpec("f", "f", OnnxSource(folder / "m.onnx"), dims=(*dims.items(),)))


@pytest.mark.parametrize("name", ["loop_with_early_exit", "rows_by_slices", "shapes_from_values"])
def test_a_size_without_a_bound_is_refused_with_its_name(tmp_path, name):
    with pytest.raises(tvmpack.CompileError, match="with no bound") as caught:
        imported(tmp_path, CASES[name].model)
    wanted = caught.value.detail.partition(":")[0]
    assert f"dims: {{{wanted}: 0..1000}}" in caught.value.remedy
    imported(tmp_path, CASES[name].model, **{wanted: (0, 1000)})


def test_a_misspelt_bound_is_an_error(tmp_path):
    with pytest.raises(tvmpack.InputError, match="no dimension") as caught:
        imported(tmp_path, CASES["non_zero"].model, **{"NonZero_0.cuont": (0, 5)})
    assert "NonZero_0.count" in caught.value.remedy


def test_a_rank_that_depends_on_the_data_is_refused(tmp_path):
    model = case("""g (bool c, float[1,3] x) => (float y) {
        y = If<then_branch=a () => (float r) { r = Squeeze(x) },
               else_branch=b () => (float r) { r = Neg(x) }>(c) }""").model
    with pytest.raises(tvmpack.CompileError, match="If with results whose rank"):
        imported(tmp_path, model)


def test_a_short_loop_whose_state_grows_keeps_its_static_shape(tmp_path):
    model = case(
        """g (float[2] x) => (float y) {
            y = Loop<body=b (int64 i, bool go, float[?] s) => (bool on, float next) {
                on = Identity(go)  next = Concat<axis=0>(s, s) }>(three, "", x) }""",
        three=3,
    ).model
    assert imported(tmp_path, model).outputs[0].shape == (16,)


def test_offloads_reach_into_loops_and_follow_measured_sizes(tmp_path):
    (tmp_path / "v.h").write_text(
        "static void twice(const float *x, const float *y, float *z, long n) {\n"
        "    while (n--) z[n] = 2 * x[n] * y[n]; }\n"
    )
    rule = {"match": "mul", "call": "twice({in0}, {in1}, {out0}, {out0.size})"}
    model = case(
        """g (float[n] x, int64 count) => (float y) {
            mask = Greater(x, zero)  kept = Compress(x, mask)  first = Mul(kept, kept)
            y = Loop<body=b (int64 i, bool go, float[?] s) => (bool on, float next) {
                on = Identity(go)  next = Mul(s, kept) }>(count, "", first) }""",
        zero=np.float32(0),
    ).model
    offloads = {"v": {"headers": ["v.h"], "include_dirs": ["."], "rules": [rule]}}
    targets = {"cpu": {"target": "llvm", "offload": ["v"]}}
    bundle = support.build(tmp_path, {"f": model}, offloads=offloads, targets=targets)["cpu"]
    placed = bundle.manifest["entries"]["f"]["placement"]["placed"]
    assert [each["region"] for each in placed] == [0, 1]
    y = tvmpack.load(bundle)["f"](np.float32([1, -4, 3, 0]), np.int64(2))
    assert y.tolist() == [8, 8 * 3**4]
