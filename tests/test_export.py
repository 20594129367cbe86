"""Exported C builds strictly with stock compilers, and gives the reference's results."""

import json

import exported
import flow_cases
import half_cases
import numpy as np
import pytest
import support
import yaml
from kernel_cases import CASES, Case, quantised
from support import assert_close, model, normal

SCHEDULES = ["stem", "winograd4", "attention", "layer_norm", "joined_columns", "residuals"]
FLOWS = ["branch", "growing_state", "long_scan", "detector"]
FUNCTIONS = support.ROOT / "tests" / "data" / "functions.py"
HALF_FUNCTIONS = FUNCTIONS.with_name("half_functions.py")
ODD_NAME = 'x */ #error "??/\n$(shell false) `é`'
EDGES = np.float32([0, -0.0, 0.5, -1.5, 2.5, 200, -3e9, 1e-40, np.inf, -np.inf, np.nan])
INTEGERS = {
    dtype: Case(
        model(
            f"""g ({dtype}[19] a, {dtype}[19] b) => ({dtype}[19] y) {{
                p = Mul(a, b)  q = Div(p, b)  r = Mod(a, b)  is = Less(a, b)  s = Add(q, r)
                c = Cast<to={code}>(is)  y = Sub(s, c) }}"""
        ),
        [{"a": np.arange(-90, 100, 10).astype(dtype), "b": np.arange(19, 0, -1).astype(dtype)}],
    )
    for dtype, code in {"int8": 3, "uint16": 4, "int32": 6, "uint64": 13}.items()
}
DOUBLES = Case(
    model(
        """g (double[11] x, bool[11] keep) => (double[11] y) {
            a = Abs(x)  r = Sqrt(a)  s = Sin(x)  m = Max(r, s)
            f = Floor(x)  y = Where(keep, m, f) }"""
    ),
    [{"x": EDGES.astype("float64"), "keep": np.arange(11) % 3 > 0}],
)
OTHERS = {
    "doubles": DOUBLES,
    "quantised": quantised("MatMulInteger", [5, 40], [40, 17]),
    "sorted": Case(
        model("g (float[700] x) => (float[99] y, int64[99] at) { y, at = TopK(x, k) }", k=[99]),
        [{"x": normal(700)}],
    ),
}
HALVES = half_cases.through(CASES["odd_dense"], "float16")


def oddly_named():
    proto = model("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[0].name = ODD_NAME
    return proto


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    functions = {
        **{name: CASES[name].model for name in SCHEDULES},
        **{name: case.model for name, case in (INTEGERS | OTHERS).items()},
        **flow_cases.functions(FLOWS),
        "halves": HALVES.model,
        "casts": model(
            """g (float[11] x) => (int32[11] i, bfloat16[11] b) {
                i = Cast<to=6>(x)  b = Cast<to=16>(x) }"""
        ),
        "odd": oddly_named(),
        "sums": {
            "model": model("g (float[m,n] x, float[n] b) => (float[m,n] y) { y = Add(x, b) }"),
            "variants": {"sums_any": {}, "sums_one": {"dims": {"m": 1}}},
        },
        "open": {
            "model": model("g (float[m,n] x) => (float[n,m] y) { y = Transpose(x) }"),
            "dims": {"m": "0..8"},
        },
        **{
            n: {"python": f"{FUNCTIONS}:{n}"} for n in ("scheduled_tir", "running_sum", "embedding")
        },
        "half_tir": {"python": f"{HALF_FUNCTIONS}:scheduled", "args": {"dtype": "float16"}},
    }
    return exported.export(tmp_path_factory.mktemp("export"), functions).make()


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_schedule(tree, name):
    tree.check_case(name, CASES[name], "--threads", 3)


@pytest.mark.parametrize("name", FLOWS)
def test_branches_loops_and_found_sizes(tree, name):
    tree.check_case(name, flow_cases.CASES[name])


def test_other_types(tree):
    for name, case in (INTEGERS | OTHERS).items():
        tree.check_case(name, case, tolerance=1e-15)
    wide = half_cases.through(CASES["odd_dense"], "float16", "float32")
    [actual] = tree.run("halves", list(HALVES.feeds[0].values()))
    assert actual.dtype == "float16"
    assert_close(actual.astype("float32"), *support.reference(wide.model, wide.feeds[0]), 2**-10)
    integers, rounded = tree.run("casts", [EDGES], outputs=2)
    assert integers.tolist() == [0, 0, 0, -1, 2, 200, -(2**31), 0, 2**31 - 1, -(2**31), 0]
    np.testing.assert_array_equal(rounded.astype("f"), EDGES.astype("bfloat16").astype("f"))


def test_tir_that_its_author_scheduled(tree):
    x, rows, halves = normal(70, 64), normal(4, 33), normal(5, 64).astype("float16")
    assert_close(*tree.run("scheduled_tir", [x], "--threads", 3), np.exp(x) * 3)
    assert_close(*tree.run("running_sum", [rows]), rows.cumsum(axis=1))
    assert_close(*tree.run("half_tir", [halves], "--threads", 3), halves * halves, 0)


def test_faults_are_reported_and_nothing_is_written(tree):
    (tree.path / "data/out0.bin").unlink(missing_ok=True)
    assert "index is out of range" in tree.refusal("embedding", [np.ones((10, 9)), [1, 10]])
    assert "divided by zero in Mul_0" in tree.refusal("int32", [np.zeros(19, "int32")] * 2)
    assert not (tree.path / "data/out0.bin").exists()


def test_sizes_follow_from_the_files_where_only_one_answer_fits(tree):
    for x in (normal(6, 4), normal(1, 4), normal(0, 4)):
        assert_close(*tree.run("sums", [x, normal(4)]), x + normal(4))
    assert_close(*tree.run("open", [normal(2, 6)], "--dim", "n=6"), normal(2, 6).T)
    # The bound on m rules out 11 x 1.
    assert_close(*tree.run("open", [normal(1, 11)]), normal(1, 11).T)
    for x in (normal(2, 6), normal(0, 6)):
        assert "more than one shape; give the sizes" in tree.refusal("open", [x])


@pytest.mark.parametrize(
    ("entry", "inputs", "options", "message"),
    [
        ("sums", [normal(7), normal(2)], [], "x: float32[m, n], and data/in0.bin has 28 bytes"),
        ("sums", [normal(2)], [], "takes 3 files, not 2"),
        ("sum", [], [], 'no entry "sum"; the entries are: stem, '),
        ("open", [normal(9)], ["--dim", "m=9"], "m from 0 to 8, given as 9"),
        ("open", [normal(9)], ["--dim", "k=9"], 'no size called "k"'),
        ("open", [normal(9)], ["--dim", "m"], "needs NAME=N"),
        ("odd", [normal(3)], ["--threads", "0"], "--threads needs a whole number"),
        ("odd", [normal(3)], ["--fast", "1"], "no option --fast"),
    ],
)
def test_bad_arguments(tree, entry, inputs, options, message):
    assert message in tree.refusal(entry, inputs, *options)


def test_other_params_are_refused(tree, tmp_path):
    program, params, *rest = tree.words("odd", [normal(3)])
    content = (tree.path / params).read_bytes()
    for other in (content[:-1], content + b"0", content.replace(b"tvmpack.v1.", b"tvmpack.v1_")):
        (tmp_path / "other").write_bytes(other)
        result = tree.command(program, tmp_path / "other", *rest)
        assert (result.returncode, "is not the params file" in result.stderr) == (5, True)


def test_names_stay_text(tree):
    assert_close(*tree.run("odd", [normal(3)]), -normal(3))


def test_the_graphs_name_the_kernels_files_and_their_layers(tree):
    nodes = json.loads((tree.path / "stem.graph.json").read_text())["nodes"]
    kernels = [node["attrs"]["func_name"] for node in nodes if node["op"] == "tvm_op"]
    assert any(name.endswith("Conv_0_Relu_1") for name in kernels)
    for name in kernels:
        assert f"void {name}(" in (tree.path / f"kernels/{name}.c").read_text()
        assert name in (tree.path / "stem.graph.txt").read_text()


def test_an_edited_kernel_takes_effect(tree):
    [kernel] = tree.path.glob("kernels/*shell_false*.c")
    original = kernel.read_text()
    try:
        kernel.write_text(original.removesuffix("}\n") + "    out0[1] = 42;\n}\n")
        assert tree.make().run("odd", [normal(3)])[0][1] == 42
    finally:
        kernel.write_text(original)
        tree.make()


def test_clang_and_cmake_with_code_for_several_cpus(tmp_path):
    cases = {"gelu": CASES["gelu"], "doubles": DOUBLES}
    tree = exported.export(
        tmp_path,
        {name: case.model for name, case in cases.items()},
        "llvm -mtriple=x86_64-linux-gnu",
        cpus=["x86-64", "x86-64-v3", "x86-64-v4"],
    )
    clang = support.require_program("clang")
    program = tree.cmake(f"-DCMAKE_C_COMPILER={clang}", f"-DCMAKE_C_FLAGS={exported.STRICT}")
    for runner in ([], [support.require_program("qemu-x86_64"), "-cpu", "qemu64"]):
        for name, case in cases.items():
            tree.check_case(name, case, program=[*runner, program])


OFFLOAD = yaml.safe_load("""
headers: [api.h]
include_dirs: [sdk/include]
sources: [sdk/add.c]
cflags: ['-DEXTRA=(1 + 1)']
context: int
init: "{context} = 40"
rules:
  - {match: sin, status: true, call: "add({in0}, {out0}, {in0.size}, {context})"}
""")
SDK = {
    "include/api.h": '#include "detail/types.h"\nint add(const real *, real *, long, int);\n',
    "include/detail/types.h": "typedef float real;\n",
    "add.c": """#include <api.h>
        int add(const real *x, real *y, long count, int more) {
            for (long i = 0; i < count; i++) y[i] = x[i] + more + EXTRA;
            return count > 9 ? 7 : 0;
        }""",
}


def test_a_cross_target_with_an_offload_needs_none_of_the_recipes_files(tmp_path):
    support.require_program("aarch64-linux-gnu-gcc")
    program = [support.require_program("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", "./run"]
    for name, text in SDK.items():
        (tmp_path / "sdk" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sdk" / name).write_text(text)
    shifted = model("g (float[n] x) => (float[n] y) { s = Sin(x)  y = Neg(s) }")
    tree = exported.export(
        tmp_path,
        {"gelu": CASES["gelu"].model, "shifted": shifted},
        "llvm -mtriple=aarch64-linux-gnu",
        keys={"offloads": {"sdk": OFFLOAD}},
        offload=["sdk"],
    )
    (tmp_path / "sdk").rename(tmp_path / "gone")
    tree.make().check_case("gelu", CASES["gelu"], program=program)
    assert_close(*tree.run("shifted", [normal(5)], program=program), -(normal(5) + 42))
    failed = tree.command(*tree.words("shifted", [normal(10)], program=program))
    assert (failed.returncode, "failed with status 7" in failed.stderr) == (5, True)


def test_tir_that_needs_tvms_runtime_is_refused(tmp_path):
    recipe = support.write_recipe(tmp_path, {"f": {"python": f"{FUNCTIONS}:needs_the_runtime"}})
    result = support.cli("export", recipe, "--out", tmp_path / "tree")
    assert (result.returncode, "cannot be exported as C" in result.stderr) == (3, True)
    assert not (tmp_path / "tree").exists()
