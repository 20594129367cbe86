"""Call bundles through tvmpack.load."""

import ctypes
import gc
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, build, model, normal

import tvmpack
from tvmpack import ArgumentError, BundleError

ODD_NAMES = ["input.1", "input_1", "gpu_0/data", "x:0", "данные", 'a"b\\', "*/", "out", "self"]
WEIGHT, SQUARE = normal(2, 3), normal(96, 96, scale=0.1)
DTYPES = ["bool", "int8", "uint8", "int16", "int32", "int64", "float32", "float64"]


def renamed(proto, names):
    graph = proto.graph
    for value in [*graph.input, *graph.output]:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return proto


def functions():
    plain = [f"x{i}" for i in range(len(ODD_NAMES))]
    inputs = ", ".join(f"float[1] {name}" for name in plain)
    odd = model(f"g ({inputs}) => (float[9] y) {{ y = Concat<axis=0>({', '.join(plain)}) }}")
    onnx_types = [{"float32": "float", "float64": "double"}.get(name, name) for name in DTYPES]
    return {
        "sub": model("g (float[n, m] a, float[n, m] b) => (float[n, m] c) { c = Sub(a, b) }"),
        "bounded": {
            "model": model("g (float[n] x) => (float[n] y) { y = Neg(x) }"),
            "dims": {"n": "2..8"},
        },
        "flip": model("g (float[n, n] x) => (float[n, n] y) { y = Transpose(x) }"),
        "scalar": model("g (float x) => (float y) { y = Neg(x) }"),
        "odd": renamed(odd, {**dict(zip(plain, ODD_NAMES, strict=True)), "y": "输出:0"}),
        "gather": model(
            "g (float[4] table, int64[n] i) => (float[n] y) { [lookup] y = Gather(table, i) }"
        ),
        "divide": model("g (int32[n] a, int32[n] b) => (int32[n] c) { [ratio] c = Div(a, b) }"),
        "echo": model(
            """g (float[2, 3] x) => (float[2, 3] x, float[2, 3] w, float[6] flat_x,
                                     float[6] flat_w, float[2, 3] y, float[2, 3] y) {
                flat_x = Reshape(x, six) flat_w = Reshape(w, six) y = Add(x, w) }""",
            w=WEIGHT,
            six=np.array([6]),
        ),
        "network": model(
            """g (float[n, 96] x) => (float[n, 96] y, float[96] total) {
                h = MatMul(x, w) s = Softmax(h) y = MatMul(s, w)
                total = ReduceSum<keepdims=0>(y, rows) }""",
            w=SQUARE,
            rows=np.array([0]),
        ),
        "outer": model("g (float[n, 1] a, float[1, m] b) => (float[n, m] c) { c = Mul(a, b) }"),
        "window": model(
            "g (float[1, 1, n] x) => (float[1, 1, m] y) { y = MaxPool<kernel_shape=[5]>(x) }"
        ),
        **{
            f"copy_{name}": model(f"g ({t}[n, m] x) => ({t}[n, m] y) {{ y = Identity(x) }}")
            for name, t in zip(DTYPES, onnx_types, strict=True)
        },
    }


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return build(tmp_path_factory.mktemp("api"), functions())["native"].path


@pytest.fixture(scope="module")
def lib(bundle):
    return tvmpack.load(bundle, threads=2)


def python(script, *arguments, **environment):
    """What the script prints, in a new process."""
    inherited = {k: v for k, v in os.environ.items() if k != "TVMPACK_NUM_THREADS"}
    result = subprocess.run(
        [sys.executable, "-c", f"import os, sys, tvmpack, numpy as np\n{script}", *arguments],
        env={**inherited, **environment},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_inputs_by_position_name_and_mapping(lib):
    a, b, sub = normal(3, 5), normal(3, 5, seed=1), lib["sub"]
    for result in (sub(a, b), sub(b=b, a=a), sub(a, b=b), sub({"b": b, "a": a})):
        assert_close(result, a - b, 0)


def test_names_are_kept_exactly(lib):
    signature = lib.signatures["odd"]
    assert [t.name for t in signature.inputs + signature.outputs] == [*ODD_NAMES, "输出:0"]
    values = {name: np.full(1, i, "float32") for i, name in reversed(list(enumerate(ODD_NAMES)))}
    assert lib["odd"](values).tolist() == list(range(9))
    with pytest.raises(ArgumentError, match='input "данные" must be float32'):
        lib["odd"]({**values, "данные": np.zeros(1)})


def test_a_library_is_a_mapping_of_its_entries(lib):
    assert list(lib) == list(functions())
    assert "sub" in lib and "add" not in lib and lib.get("add") is None
    assert {lib: 1}[lib] == 1
    assert lib.signatures["gather"].inputs[1].shape == ("n",)
    with pytest.raises(KeyError, match='Did you mean "gather"'):
        lib["gahter"]


X = normal(2, 3)


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ([X], {}, r"sub takes 2 inputs \(a, b\), but got 1"),
        ([X], {"out": (X.copy(), X.copy())}, "takes 2 inputs"),
        ([X] * 40, {}, "but got 40"),
        ([X, X], {"out": ()}, r"takes 3 tensors, inputs then outputs \(a, b, c\)"),
        ([X, X[:1]], {}, r'input "b" must be float32\[n, m\], with n = 2, m = 3, but is .*\[1, 3'),
        ([X[0], X], {}, r'input "a" must be float32\[n, m\], but is float32\[3\]'),
        ([X, X.astype("float64")], {}, 'input "b" must be float32.*but is float64'),
        ([X, X.astype("complex64")], {}, 'input "b" must be float32.*but is complex64'),
        ([X, X.astype(str)], {}, 'input "b" cannot be used'),
        ([X.tolist(), X], {}, 'input "a" cannot be used: it is a list'),
        ([X, None], {}, 'input "b" cannot be used'),
        ([X], {"a": X}, 'input "a" is given twice'),
        ([], {"a": X}, 'no value is given for input "b"'),
        ([X], {"B": X}, 'no input "B"\n.*Did you mean "b"'),
        ([X, X], {"out": X.T.copy()}, 'output "c" must be'),
        ([X, X], {"out": np.broadcast_to(X, (2, 3))}, 'output "c" cannot be used: it is read-only'),
        ([X, X], {"out": X.astype(">f4")}, 'output "c" cannot be used'),
    ],
)
def test_bad_calls_name_the_argument(lib, args, named, message):
    with pytest.raises(ArgumentError, match=message):
        lib["sub"](*args, **named)


@pytest.mark.parametrize("size", [0, 1, 9])
def test_a_dimension_out_of_its_range(lib, size):
    with pytest.raises(ArgumentError, match=rf'input "x" has n = {size} .* range 2\.\.8'):
        lib["bounded"](normal(size))
    assert [len(lib["bounded"](normal(n))) for n in (2, 8)] == [2, 8]


def test_sizes_that_do_not_suit_the_model(lib):
    with pytest.raises(ArgumentError, match="do not suit the model, with n = 2"):
        lib["window"](normal(1, 1, 2))


def test_an_absurd_size_is_an_error(lib):
    tall = np.broadcast_to(np.float32(1), (2**31 - 1, 1))
    with pytest.raises(BundleError, match='out of memory for output "c"'):
        lib["outer"](tall, tall.T)


@pytest.mark.parametrize("count", [3, 300_000])
@pytest.mark.parametrize("index", [4, -5, 2**32, -(2**63)])
def test_an_index_out_of_range(lib, index, count):
    table, indices = normal(4), np.full(count, -1)
    with pytest.raises(ArgumentError, match=r"index is out of range in .*lookup"):
        lib["gather"](table, np.append(indices, index))
    assert_close(lib["gather"](table, indices), table[indices], 0)


def test_integer_division_never_traps(lib):
    a = np.array([7, -7, -(2**31)], "int32")
    with pytest.raises(ArgumentError, match=r"divided by zero in .*ratio"):
        lib["divide"](a, np.array([1, 0, 1], "int32"))
    assert lib["divide"](a, np.array([2, 2, -1], "int32"))[:2].tolist() == [3, -3]


def at_offset(array, offset):
    memory = np.zeros(array.nbytes + 128, "uint8")
    moved = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
    moved[...] = array
    return moved


def in_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", "uint8")])
    records["value"] = array
    return records["value"]


WRITABLE_LAYOUTS = {
    "element_aligned": lambda x: at_offset(x, x.itemsize),
    "unaligned": lambda x: at_offset(x, 1),
    "by_column": np.asfortranarray,
    "every_other": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "part_of_each_row": lambda x: np.tile(x, 2)[:, : x.shape[1]],
    "backwards": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
}
LAYOUTS = {
    **WRITABLE_LAYOUTS,
    "read_only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "big_endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "in_records": in_records,
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_in_any_layout(lib, layout):
    x = LAYOUTS[layout](normal(37, 96))
    for actual, expected in zip(lib["network"](x), network(x), strict=True):
        assert_close(actual, expected)
    for dtype in DTYPES:
        x = LAYOUTS[layout]((np.arange(35).reshape(5, 7) % 11).astype(dtype))
        assert_close(lib[f"copy_{dtype}"](x), x.astype(dtype), 0)


def network(x):
    powers = np.exp(x.astype("float64") @ SQUARE)
    y = powers / powers.sum(1, keepdims=True) @ SQUARE
    return y.astype("float32"), y.sum(0).astype("float32")


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
def test_outputs_in_any_layout(lib, layout, dtype):
    x = np.arange(35, dtype=dtype).reshape(5, 7)
    out = WRITABLE_LAYOUTS[layout](np.zeros_like(x))
    assert lib[f"copy_{dtype}"](x, out=out) is out
    assert_close(out, x, 0)


def test_scalars(lib):
    assert_close(lib["scalar"](np.float32(2)), np.array(-2, "float32"))
    with pytest.raises(ArgumentError, match='output "y" cannot be used'):
        lib["scalar"](np.float32(2), out=np.float32(0))


def test_outputs_that_are_inputs_weights_or_repeats_keep_their_values(lib):
    x = X.copy()
    results = lib["echo"](x)
    x[...] = 0
    for later in lib["echo"](x):
        later[...] = 7
    expected = [X, WEIGHT, X.ravel(), WEIGHT.ravel(), X + WEIGHT, X + WEIGHT]
    for kept in (results, lib["echo"](X)):
        for actual, wanted in zip(kept, expected, strict=True):
            assert_close(actual, wanted, 0)


def test_an_output_may_overlap_an_input(lib):
    x = normal(41, 40)
    same, shifted = x[:40].copy(), x.copy()
    lib["flip"](same, out=same)
    lib["flip"](shifted[:40], out=shifted[1:])
    assert_close(same, x[:40].T, 0)
    assert_close(shifted[1:], x[:40].T, 0)


def test_outputs_may_interleave_but_not_coincide(lib):
    others, pair = lib["echo"](X)[:4], np.zeros((2, 3, 2), "float32")
    lib["echo"](X, out=[*others, pair[..., 0], pair[..., 1]])
    assert_close(pair, np.stack([X + WEIGHT] * 2, axis=2), 0)
    for out in (X.copy(), pair[..., 0]):
        with pytest.raises(ArgumentError, match='output "y" shares memory with another output'):
            lib["echo"](X, out=[*others, out, out])


@pytest.mark.parametrize("strides", [(0, 40), (4, 4)])
def test_an_output_may_not_overlap_itself(lib, strides):
    out = np.lib.stride_tricks.as_strided(np.zeros(30, "float32"), (2, 3), strides)
    with pytest.raises(ArgumentError, match="two elements in one place"):
        lib["sub"](X, X, out=out)


def test_large_outputs_start_a_cache_line(lib):
    result = lib["flip"](normal(300, 300))
    assert result.ctypes.data % 64 == 0 and result.flags.writeable and result.flags.c_contiguous


def assert_used_in_place(lib, wrap):
    """A copy would be made before the first kernel, or be written back after the last."""
    x, y = at_offset(normal(8, 96), 4), at_offset(np.zeros((8, 96), "float32"), 4)
    expected, seen = network(x)[0], []
    with lib.tracing(lambda call, seconds: seen.append(y.copy())):
        lib["network"](wrap(x), out=(wrap(y), np.zeros(96, "float32")))
    assert_close(seen[-1], expected)

    x = at_offset(np.zeros((2, 3), "float32"), 4)
    with lib.tracing(lambda call, seconds: x.fill(1)):
        outputs = lib["echo"](wrap(x))
    assert 1 in outputs[0] or 1 in outputs[2]


def test_numpy_arrays_are_not_copied(lib):
    assert_used_in_place(lib, lambda array: array)


@pytest.mark.parametrize("versioned", [True, False])
def test_any_dlpack_tensor_is_not_copied(lib, versioned):
    class Tensor:
        def __init__(self, array):
            self.__dlpack__ = array.__dlpack__ if versioned else lambda: array.__dlpack__()

    assert_used_in_place(lib, Tensor)


def test_calls_keep_no_reference_to_their_tensors(lib):
    a, out = normal(2, 2), normal(2, 2)
    before = sys.getrefcount(a), sys.getrefcount(out)
    lib["sub"](a, a, out=out)
    assert (sys.getrefcount(a), sys.getrefcount(out)) == before


def test_pytorch(lib):
    import torch

    assert_used_in_place(lib, torch.from_numpy)
    a, b = torch.arange(6.0).reshape(2, 3), torch.ones(2, 3)
    negated_view = torch.complex(a, a).conj().imag
    for x in (a, a.T.contiguous().T, torch.nn.Parameter(a), a[:1].expand(2, 3), negated_view):
        assert torch.equal(lib["sub"](x, b), x.detach() - b)
    assert torch.equal(lib["sub"](a.numpy(), b), a - b)
    assert torch.equal(lib["copy_bool"](a > 2), a > 2)
    assert lib["sub"](a[:0], b[:0]).shape == (0, 3)
    out = torch.empty(2, 3)
    assert lib["sub"](a, b, out=out) is out and torch.equal(out, a - b)
    for bad in (a.bfloat16(), a.to("meta"), a.to_sparse()):
        with pytest.raises(ArgumentError, match='input "a"'):
            lib["sub"](bad, b)
    with pytest.raises(ArgumentError, match='output "c" cannot be used'):
        lib["sub"](a, b, out=torch.nn.Parameter(out))


def test_results_are_the_same_on_any_count_of_threads(bundle):
    x = normal(1001, 96)
    results = [tvmpack.load(bundle, threads)["network"](x) for threads in (1, 2, 3, 7)]
    assert len({y.tobytes() + total.tobytes() for y, total in results}) == 1
    assert_close(results[0][0], network(x)[0])


def test_calls_from_several_threads(lib):
    inputs = [normal(200 + 50 * i, 96) for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y, _) in zip(inputs, pool.map(lib["network"], inputs), strict=True):
            assert_close(y, network(x)[0])


def test_a_forked_child_runs_and_sizes_its_pool_again(bundle):
    script = """
import threading
x = np.ones((1000, 96), "float32")
chosen, default = tvmpack.load(sys.argv[1], 3), tvmpack.load(sys.argv[1])
expected = chosen["network"](x)[0].tobytes()
default["network"](x)
# The fork comes while another thread is in a call.
inside, forked = threading.Event(), threading.Event()
def call():
    with chosen.tracing(lambda *_: inside.is_set() or (inside.set(), forked.wait())):
        chosen["network"](x)
threading.Thread(target=call).start()
inside.wait()
if os.fork() == 0:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for lib in (chosen, default):
        print(lib.threads, lib["network"](x)[0].tobytes() == expected, flush=True)
        lib.close()
    os._exit(0)
forked.set()
print(os.wait()[1], chosen["network"](x)[0].tobytes() == expected)
"""
    assert python(script, bundle) == ["3", "True", "1", "True", "0", "True"]


@pytest.mark.parametrize(("setting", "expected"), [("", "1"), ("5", "5"), ("many", "1")])
def test_threads_follow_the_caller_then_the_environment_then_affinity(bundle, setting, expected):
    script = """
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(tvmpack.load(sys.argv[1]).threads, tvmpack.load(sys.argv[1], np.int64(2)).threads)
"""
    assert python(script, bundle, TVMPACK_NUM_THREADS=setting) == [expected, "2"]


@pytest.mark.parametrize("threads", [-1, 1.5, "2", 5000, 2**32 + 1])
def test_a_bad_count_of_threads(bundle, threads):
    with pytest.raises(ArgumentError, match="threads must be"):
        tvmpack.load(bundle, threads)


def test_loading_imports_neither_tvm_nor_the_compiler(bundle):
    modules = python("tvmpack.load(sys.argv[1]); print(*sys.modules)", bundle)
    heavy = {"tvm", "tvm_ffi", "onnx", "torch", "pydantic", "tvmpack.compiler", "tvmpack.recipe"}
    assert not heavy & set(modules)


def test_handles_share_their_weights_until_the_last_is_closed(bundle, tmp_path):
    def mappings():
        with open("/proc/self/maps") as maps:
            return sum(str(tmp_path) in line and ".params" in line for line in maps)

    copy = shutil.copytree(bundle, tmp_path / "copy")
    with tvmpack.load(copy) as first:
        echo = tvmpack.load(copy)["echo"]
        assert mappings() == 1
    with pytest.raises(BundleError, match="closed"):
        first["echo"](X)
    assert_close(echo(X)[1], WEIGHT, 0)
    del echo
    gc.collect()
    assert mappings() == 0


def test_a_rebuilt_bundle_gives_the_new_code(tmp_path):
    def built(operator):
        text = f"g (float[2, 3] x) => (float[2, 3] y) {{ y = {operator}(x) }}"
        return build(tmp_path, {"f": model(text)})["native"]

    bundle = built("Neg")
    # Another loader has the file open under its plain name.
    ctypes.CDLL(str(bundle.path / bundle.manifest["library"]))
    second = tvmpack.load(built("Abs"))
    third = tvmpack.load(built("Relu"))
    assert_close(second["f"](X), abs(X), 0)
    assert_close(third["f"](X), np.maximum(X, 0), 0)


def set_field(path, **fields):
    path.write_text(json.dumps({**json.loads(path.read_bytes()), **fields}))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("manifest.json", lambda p: set_field(p, format_version=2), "format version 2"),
        ("manifest.json", lambda p: set_field(p, name="other"), "has no function other_open"),
        ("manifest.json", lambda p: set_field(p, target={"triple": "arm-linux"}), "this machine"),
        ("lib*.so", lambda p: p.write_bytes(p.read_bytes()[:9000]), "cut short"),
        ("lib*.so", lambda p: p.write_text("text"), "cannot load"),
        ("lib*.so", lambda p: p.unlink(), "cannot load"),
        ("*.params", lambda p: p.write_bytes(p.read_bytes()[:-1]), "cut short"),
        ("*.params", lambda p: p.write_bytes(p.read_bytes().replace(b"\n", b"\r\n")), "as text"),
        ("*.params", lambda p: p.unlink(), "cannot open the params"),
    ],
)
def test_a_bundle_that_cannot_be_used_is_refused(bundle, tmp_path, file, damage, message):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    damage(next(copy.glob(file)))
    with pytest.raises(BundleError, match=message):
        tvmpack.load(copy)
