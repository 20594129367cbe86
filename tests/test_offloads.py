"""Offloaded models give the reference's results, and say what went where."""

import ctypes
import json
import shutil

import numpy as np
import pytest
import yaml
from classic_executor import DLTensor, GraphExecutor
from support import ROOT, as_list, assert_close, cli, model, normal, reference, write_recipe

import tvmpack
from tvmpack.bundle import Bundle

OFFLOADS = yaml.safe_load("""
acme:
  headers: [types.h]
  include_dirs: [vendor]
  sources: [vendor/acme.c]
  cflags: [-Wall, -Wextra, -Werror]
  context: acme *
  init: {call: "acme_open(&{context})", status: true}
  shutdown: acme_close({context})
  rules:
    - {match: ADD, dtypes: [float32], call: "acme_add({in0}, {in1}, {out0}, {out0.size})"}
    - {match: add, name: never, call: "abort({in0}, {in1}, {out0})", dtypes: float32}
    - match: LeakyRelu
      call: acme_scale({in0}, {out0}, {in0.bytes} / 4, {attrs.alpha})
    - match: clip
      dtypes: [int64]
      call: |
        int64_t low = {attrs.min}, high = {attrs.max}; // "return" is only a word here
        for (int i = 0; i < {in0.size}; i++)
            {out0}[i] = {in0}[i] < low ? low : {in0}[i] > high ? high : {in0}[i];
    - match: sqrt
      status: ACME_OK
      call: acme_sqrt({context}, {in0}, {out0}, {out0.size}) // a comment with {braces}
    - match: matmul
      shapes: {in0: [m..., k], in1: ["?", "?"]}
      call: acme_dense({in0}, {in1}, 0, {out0}, {m}, {k}, {out0.shape[-1]}, {attrs.transB}, 0)
    - match: [matmul, add, relu]
      name: dense
      call: |
        int64_t rows = {in0.shape[0]}, depth = {in0.shape[1]};
        acme_dense({in0}, {in1}, {in2}, {out0}, rows, depth, {in2.size}, {attrs.trans_b}, 1);
    - match: Conv
      ranks: [4]
      workspace: 8 * {out0.size}
      call: >
        acme_conv({in0}, {in1}, 0, {out0}, {in0.shape}, {in1.shape}, {out0.shape},
        {attrs.strides}, {attrs.pads}, 0, {workspace})
    - match: [conv2d, add, relu]
      name: layer
      constants: [in1]
      workspace: 8 * {out0.size}
      call: >
        acme_conv({in0}, {in1}, {in2}, {out0}, {in0.shape}, {in1.shape}, {out0.shape},
        {attrs.strides}, {attrs.pads}, 1, {workspace})
loops:
  plugin: vendor/plugin.py:Loops
unused:
  optional: true
  headers: [absent.h]
  rules: [{match: cos, call: "absent({in0}, {out0})"}]
""")

MODELS = {
    "network": model(
        """network (float[n, 8, 9, 10] x) => (float[n, 5] y) {
            [first] a = Conv<auto_pad="SAME_LOWER", strides=[2, 2]>(x, w1, b1)
            [act1] b = Relu(a)
            [second] c = Conv<pads=[1, 0, 1, 2]>(b, w2, b2)
            [dilated] d = Conv<dilations=[2, 1]>(c, w2)
            [flat] e = Flatten(d)
            [fc1] f = Gemm<transB=1>(e, w3, b3)
            [act2] g = Relu(f)
            [fc2] y = Gemm(g, w4, b4)
        }""",
        **{"w1": normal(8, 8, 3, 3), "b1": normal(8), "w2": normal(8, 8, 3, 3, seed=1)},
        **{"b2": normal(8, seed=1), "w3": normal(7, 24), "b3": normal(7)},
        **{"w4": normal(7, 5), "b4": normal(5)},
    ),
    # The two adds are neighbours, but one region of them would need its own result.
    "diamond": model("""diamond (float[4, 4] x) => (float[4, 4] y, float[4, 4] c) {
        [top] a = Add(x, x)
        [side] b = Tanh(a)
        [bottom] c = Add(a, b)
        [leak] d = LeakyRelu<alpha=0.3>(c)
        [leak2] e = LeakyRelu(d)
        [last] y = Add(e, c)
    }"""),
    "misfits": model(
        """misfits (float[3, 4] x, int32[2] i) => (float[3, 4] y, float[3, 4] z, int32[2] j) {
            [integers] j = Add(i, i)
            [row] a = Add(x, bias)
            [before_residual] b = MatMul(a, w)
            [residual] c = Add(x, b)
            [act] d = Relu(c)
            [shared] e = MatMul(d, w)
            [bias] z = Add(bias, e)
            [act2] f = Relu(z)
            [scaled] y = Gemm<alpha=2.0>(f, w)
        }""",
        bias=normal(4),
        w=normal(4, 4),
    ),
    "views": model(
        """views (float[2, 6] x) => (float[12] y) {
            a = Reshape(x, matrix)
            [sum] b = Add(a, a)
            y = Reshape(b, vector)
        }""",
        matrix=[3, 4],
        vector=[12],
    ),
    "fused": model("""fused (float[n] x, float[1] one) => (float[n] y, float[n] b) {
        [negate] a = Neg(x)
        [magnitude] b = Abs(a)
        [difference] c = Sub(b, x)
        [less_one] y = Sub(c, one)
    }"""),
    "one_sided": model(
        """one_sided (int64[4] x) => (int64[4] y, int64[4] z) {
            [floor] y = Clip(x, limit)
            [ceiling] z = Clip(x, , limit)
        }""",
        limit=2,
    ),
    "root": model("root (float[n] x) => (float[n] y) { [the_root] y = Sqrt(x) }"),
}
FUNCTIONS = {name: {"python": f"vendor/functions.py:{name}"} for name in ("in_te", "in_relax")}
STRICT = {
    "targets": {"strict": {"target": "llvm", "toolchain": "strict", "offload": "acme"}},
    "toolchains": {"strict": {"cc": "gcc", "cflags": "-O0 -Wall -Wextra -Werror"}},
}


def recipe_in(folder, functions, offloads, **keys):
    shutil.copytree(ROOT / "tests/data/vendor", folder / "vendor")
    return write_recipe(folder, functions, offloads=offloads, **keys)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    recipe = recipe_in(tmp_path_factory.mktemp("offloads"), {**MODELS, **FUNCTIONS}, OFFLOADS)
    result = cli("build", recipe)
    assert result.returncode == 0, result.stderr
    return recipe, Bundle.open(recipe.parent / "dist/native"), result.stdout


def placed(bundle, entry):
    items = bundle.manifest["entries"][entry]["placement"]["placed"]
    return [(item["region"], item["rule"], *item["nodes"]) for item in items]


INPUTS = {
    "network": {"x": normal(3, 8, 9, 10)},
    "diamond": {"x": normal(4, 4)},
    "misfits": {"x": normal(3, 4), "i": np.array([1, 2], "int32")},
    "views": {"x": normal(2, 6)},
    "fused": {"x": normal(9), "one": normal(1)},
    "one_sided": {"x": np.array([-(2**63), 1, 3, 2**63 - 1])},
    "root": {"x": abs(normal(5))},
}


@pytest.mark.parametrize("entry", INPUTS)
def test_results_are_the_references(built, entry):
    bundle, inputs = built[1], INPUTS[entry]
    expected = reference(MODELS[entry], inputs)
    results = [as_list(tvmpack.load(bundle)[entry](inputs))]
    if not bundle.manifest["entries"][entry]["dims"]:
        graph = (bundle.path / f"{entry}.graph.json").read_text()
        params = (bundle.path / "recipe.params").read_bytes()
        results.append(GraphExecutor(graph, bundle.path / "librecipe.so", params).run(inputs))
    for outputs in results:
        for ours, theirs in zip(outputs, expected, strict=True):
            assert_close(ours.reshape(theirs.shape), theirs)


def test_the_short_way_of_a_typed_function_takes_only_plain_tensors(built):
    library, handle = ctypes.CDLL(str(built[1].path / "librecipe.so")), ctypes.c_void_p()
    assert library.recipe_open(None, None, ctypes.byref(handle)) == 0

    def run(*arrays):
        tensors = []
        for array in arrays:
            numbers = ctypes.c_int64 * array.ndim
            strides = numbers(*(step // 4 for step in array.strides))
            kind = (2 * (array.dtype.kind == "f"), 32, 1)
            layout = (numbers(*array.shape), ctypes.addressof(strides))
            tensors.append(
                (DLTensor(array.ctypes.data, (1, 0), array.ndim, *kind, *layout), strides)
            )
        return library.recipe_run_diamond(handle, *(ctypes.byref(t) for t, _ in tensors))

    y, c = np.empty((2, 4, 4), "float32")
    for x in (normal(4, 4), normal(4, 4, seed=1), normal(4, 4).T, normal(4, 8)[:, ::2], c):
        expected = reference(MODELS["diamond"], {"x": x.copy()})
        assert run(x, y, c) == 0
        assert_close(y, expected[0])
        assert_close(c, expected[1])
    x = normal(4, 4)
    for misfit in [(x, y, y), (x[:3], y, c), (x.view("int32"), y, c), (x, y, c.reshape(-1))]:
        assert run(*misfit) == 1
    library.recipe_close(handle)


def test_python_functions_verify(built):
    recipe = yaml.safe_load(built[0].read_text()) | {"functions": FUNCTIONS}
    path = built[0].with_name("python.yaml")
    path.write_text(yaml.safe_dump(recipe))
    result = cli("verify", path, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    assert {c["entry"] for c in json.loads(result.stdout)["comparisons"]} == set(FUNCTIONS)
    rules = {entry: [item[1] for item in placed(built[1], entry)] for entry in FUNCTIONS}
    assert sorted(rules["in_te"]) == ["acme.conv", "acme.dense"]
    assert rules["in_relax"] == ["acme.layer", "acme.leakyrelu", "acme.add"]


def test_the_longest_match_wins_and_a_bias_may_stay_behind(built):
    assert placed(built[1], "network") == [
        (0, "acme.layer", "first", "act1"),
        (0, "acme.conv", "second"),
        (1, "acme.dense", "fc1", "act2"),
        (1, "acme.matmul", "fc2"),
    ]
    kept = built[1].manifest["entries"]["network"]["placement"]["kept"]
    assert kept == ["second (bias)", "dilated", "flat", "fc2 (bias)"]


def test_regions_stop_where_they_would_make_a_cycle(built):
    regions = [(region, node) for region, _, node in placed(built[1], "diamond")]
    assert regions == [(0, "top"), (1, "bottom"), (1, "leak"), (1, "leak2"), (1, "last")]


def test_a_clip_of_integers_is_offloaded_with_one_limit(built):
    assert [node for _, _, node in placed(built[1], "one_sided")] == ["floor", "ceiling"]


def test_reshapes_around_a_call_copy_nothing(built):
    assert len(built[1].manifest["entries"]["views"]["calls"]) == 1


def test_build_and_inspect_say_why_operators_were_declined(built):
    inspected = cli("inspect", built[1].path).stdout
    for line in [
        "acme.dense: fc1 + act2",
        "integers: int32, rule wants float32 (acme.add)",
        "row: in1 is [4], rule wants [3, 4]",
        "before_residual: in2 is [3, 4], rule wants a bias of 4",
        "shared: the result of add is needed outside the chain (acme.dense)",
        'scaled: alpha is 2, which is in neither "call" nor "attrs" (acme.matmul)',
        "dilated: dilations is [2, 1], which",
        "less_one: it broadcasts (loops.plugin)",
    ]:
        assert line in built[2] and line in inspected


def test_a_plugin_gets_whole_regions(built):
    nodes = ["negate", "magnitude", "difference"]
    assert placed(built[1], "fused") == [(0, "loops.plugin", node) for node in nodes]
    with pytest.raises(tvmpack.BundleError, match=r"fused: a call of loops\.plugin .* status 1"):
        tvmpack.load(built[1])["fused"](normal(1001), normal(1))


def test_each_handle_has_a_context_and_a_status_is_an_error(built, tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_LOG", str(tmp_path / "log"))
    first, second = tvmpack.load(built[1]), tvmpack.load(built[1])
    message = r"root: the call of acme\.sqrt for the_root failed with status -3"
    with pytest.raises(tvmpack.BundleError, match=message):
        first["root"](np.array([-1], "float32"))
    assert first["root"](np.array([9], "float32")) == 3
    first.close()
    second.close()
    monkeypatch.setenv("ACME_ABSENT", "1")
    with pytest.raises(tvmpack.BundleError, match=r"acme\.init failed with status 19"):
        tvmpack.load(built[1])
    assert (tmp_path / "log").read_text() == "open 0\nopen 0\nclose 2\nclose 0\n"


def test_verify_names_the_rule_whose_call_is_wrong(tmp_path):
    wrong = {
        "leaky_relu": "acme_scale({in0}, {out0}, {in0.size}, -{attrs.alpha})",
        "mul": "for (int i = 0; i < 4; i++) {out0}[i] = {in0}[i] & {in1}[i]",  # right on 0 and 1
    }
    rules = [OFFLOADS["acme"]["rules"][0], *({"match": m, "call": c} for m, c in wrong.items())]
    product = model("g (int32[4] a, int32[4] b) => (int32[4] c) { [times] c = Mul(a, b) }")
    functions = {"diamond": MODELS["diamond"], "product": product}
    recipe = recipe_in(
        tmp_path, functions, {"acme": {**OFFLOADS["acme"], "rules": rules}}, **STRICT
    )
    result = cli("verify", recipe, "--json")
    found = json.loads(result.stdout)["wrong_rules"]
    assert [(item["entry"], item["rule"], item["nodes"]) for item in found] == [
        ("diamond", "acme.leaky_relu", ["leak", "leak2"]),
        ("product", "acme.mul", ["times"]),
    ]
    assert result.returncode == 1 and "-{attrs.alpha}" in found[0]["where"]
    assert "the call of acme.leaky_relu is wrong" in result.stderr
