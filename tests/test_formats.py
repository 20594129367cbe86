"""The files of a bundle, read as the classic graph executor and other tools read them."""

import hashlib
import json

import numpy as np
import pytest
from classic_executor import GraphExecutor, read_graph, read_params
from support import as_list, assert_close, build, model, normal, reference

import tvmpack

KERNELS = """
import numpy as np
import tvm
from tvm import relax, te

def scheduled():
    x = te.placeholder((64, 8), "float32", name="x")
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2, name="doubled")
    y = te.compute(x.shape, lambda i, j: te.exp(doubled[63 - i, j]), name="y")
    positive = te.compute(x.shape, lambda i, j: x[i, j] > 0, name="positive")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, y, positive]))
    for block in ("doubled", "y"):
        rows, columns = schedule.get_loops(schedule.get_sblock(block))
        schedule.parallel(schedule.split(rows, [None, 4])[0])
        schedule.vectorize(columns)
    return schedule

def masked():
    x, mask = te.placeholder((4,), "float32", name="x"), te.placeholder((4,), "bool", name="mask")
    y = te.compute((4,), lambda i: tvm.tirx.Select(mask[i], x[i], 0.0), name="y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, mask, y]))
    schedule.parallel(schedule.split(schedule.get_loops(schedule.get_sblock("y"))[0], [2, 2])[0])
    builder, vector = relax.BlockBuilder(), relax.TensorType((4,), "float32")
    kernel = builder.add_func(schedule.mod["main"].without_attr("global_symbol"), "select")
    x, mask = relax.Var("x", vector), relax.const(np.array([True, False, True, False]))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.call_tir(kernel, [x, mask], vector)))
    return builder.get()
"""


def odd_names():
    proto = model("g (float[2] a) => (float[2] y) { y = Neg(a) }")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = 'вход/"x":0\\'
    return proto


MODELS = {
    "network": model(
        """g (float[2, 3, 9, 9] x) => (float[2, 10] y, float[2, 16, 9, 9] h) {
            c = Conv<pads=[1, 1, 1, 1]>(x, w1, bias) h = Relu(c)
            d = Conv<pads=[1, 1, 1, 1]>(h, w2) e = Conv<pads=[1, 1, 1, 1]>(d, w2) r = Add(e, d)
            p = MaxPool<kernel_shape=[3, 3], strides=[3, 3]>(r)
            f = Reshape(p, flat) s = MatMul(f, w3) y = Softmax(s) }""",
        w1=normal(16, 3, 3, 3, scale=0.2),
        bias=normal(16),
        w2=normal(16, 16, 3, 3, scale=0.1),
        w3=normal(144, 10, scale=0.05),
        flat=np.array([2, 144]),
    ),
    "echo": model(
        """g (float[2, 3] x, float[1] unused) => (float[2, 3] x, float[2, 3] w, float[6] flat,
                                                  float[2, 3] y, float[2, 3] y) {
            flat = Reshape(x, six) y = Mul(x, x) }""",
        w=normal(2, 3),
        six=np.array([6]),
    ),
    "masks": model(
        """g (float[5] x) => (bool[5] y, int64[5] i) {
            above = Greater(x, zero) y = And(above, mask) i = Where(y, a, b) }""",
        zero=np.float32(0),
        mask=np.array([True, False, True, True, False]),
        a=np.arange(5),
        b=-np.arange(5),
    ),
    "empty": model("g (float[3, 0] x) => (float[3, 0] y) { y = Relu(x) }"),
    "odd": odd_names(),
}
OTHERS = {
    "scheduled": {"python": "kernels.py:scheduled"},
    "masked": {"python": "kernels.py:masked"},
    "gather": model("g (float[4] x, int64[2] i) => (float[2] y) { y = Gather(x, i) }"),
    "symbolic": {
        "model": model("g (float[n, 2] x) => (float[m, 2] y) { y = Concat<axis=0>(x, x) }"),
        "dims": {"n": "1..8"},
    },
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    (folder / "kernels.py").write_text(KERNELS)
    files = {"library": "{name}_compiled.so", "graph": "{entry}_graph.json", "params": "p.bin"}
    return build(folder, {**MODELS, **OTHERS}, name="net", files=files)["native"]


def executor(bundle, entry):
    graph = (bundle.path / f"{entry}_graph.json").read_text("utf-8")
    params = (bundle.path / "p.bin").read_bytes()
    return GraphExecutor(graph, bundle.path / "net_compiled.so", params)


@pytest.mark.parametrize("entry", MODELS)
def test_the_classic_executor_agrees_with_onnx_runtime_and_the_entry(bundle, entry):
    classic, lib = executor(bundle, entry), tvmpack.load(bundle)
    # Twice, since a run must leave the weights as they were.
    for seed in range(2):
        inputs = {t.name: normal(*t.shape, seed=seed) for t in lib.signatures[entry].inputs}
        results = classic.run(inputs), reference(MODELS[entry], inputs), as_list(lib[entry](inputs))
        for actual, expected, own in zip(*results, strict=True):
            assert_close(actual, expected)
            assert_close(actual, own, 0)


def test_the_classic_executor_runs_a_hand_scheduled_kernel(bundle):
    classic, x = executor(bundle, "scheduled"), normal(64, 8)
    assert [node["attrs"]["num_outputs"] for node in classic.graph["nodes"][1:]] == ["2"]
    for y, positive in (classic.run({"x": x}), tvmpack.load(bundle, 3)["scheduled"](x)):
        assert_close(y, np.exp(2 * x[::-1]))
        assert_close(positive, x > 0)


def test_a_hand_scheduled_kernel_takes_a_bool_weight(bundle):
    x = np.arange(1, 5, dtype="float32")
    for y in (*executor(bundle, "masked").run({"x": x}), tvmpack.load(bundle)["masked"](x)):
        assert y.tolist() == [1, 0, 3, 0]


def test_the_classic_executor_is_told_of_errors(bundle):
    classic, x, i = executor(bundle, "gather"), normal(4), np.array([0, 4])
    with pytest.raises(RuntimeError, match="index is out of range"):
        classic.run({"x": x, "i": i})
    name = classic.graph["nodes"][-1]["attrs"]["func_name"]
    with pytest.raises(RuntimeError, match="takes 3 tensors, but got 2"):
        classic.call(name, [x, i])
    with pytest.raises(RuntimeError, match="argument 0 must be a dense CPU tensor of 16 bytes"):
        classic.call(name, [normal(1)] * 3)
    with pytest.raises(RuntimeError, match="argument 0 must be a dense CPU tensor"):
        classic.call(name, [x, i, normal(2)], code=0)


def test_a_symbolic_graph_says_so(bundle):
    graph = read_graph((bundle.path / "symbolic_graph.json").read_text("utf-8"))
    assert graph["attrs"]["shape"][1] == [[-1, 2], [-1, 2]]
    metadata = graph["metadata"]
    assert (metadata["format_version"], metadata["static"]) == (1, False)
    assert (metadata["shapes"], metadata["output_names"]) == ([["n", 2], ["2 * n", 2]], ["y"])


def test_params_begin_with_a_fingerprint_and_align_their_weights(bundle):
    tensors, offsets = read_params((bundle.path / "p.bin").read_bytes())
    assert next(iter(tensors)).startswith("__tvmpack.v1.")
    weights = [name for name in tensors if not name.startswith("__tvmpack.")]
    assert len(weights) == bundle.manifest["weights"]
    assert {offsets[name] % 64 for name in weights} == {0}


def test_the_manifest_describes_the_bundle(bundle):
    manifest = json.loads((bundle.path / "manifest.json").read_bytes())
    assert manifest["format_version"] == 1
    files = {p.name: p.read_bytes() for p in bundle.path.iterdir() if p.name != "manifest.json"}
    assert manifest["files"] == {
        name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in files.items()
    }
    entry = manifest["entries"]["symbolic"]
    assert entry["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 2]}]
    assert (entry["dims"], entry["graph"]) == ({"n": {"min": 1, "max": 8}}, "symbolic_graph.json")
    assert not any(str(bundle.path.parent.parent).encode() in data for data in files.values())
