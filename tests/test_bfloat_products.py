"""`precision: bf16` on CPUs, against ONNX Runtime on operands that were rounded beforehand.

Arm's instructions run under qemu. x86's run where this CPU has them, or under the emulator that
X86_RUNNER names; elsewhere the bundle's older level runs, which widens the same weights.
"""

import os
import shlex

import exported
import numpy as np
import onnx
import pytest
import support
from half_cases import through
from kernel_cases import SAME, Case, case, convolution, dense, separable
from onnx import TensorProto, helper
from support import normal

from tvmpack.runners import open_library

X86_RUNNER = shlex.split(os.environ.get("X86_RUNNER", ""))
RESIDUAL = f"""
    a = Conv(x, first)  b = Relu(a)  c = Conv{SAME}(b, second)  d = Relu(c)
    e = Conv(d, third)  f = Add(e, a)  y = Conv(f, third)
"""
PRODUCTS = {
    "dense": dense("m", 24, 16, [{"m": m} for m in (1, 2, 5, 6, 13)]),
    "deep": dense(7, 2060, 21),
    "half_a_block": dense(3, 10, 16),
    "odd_depth": dense(9, 33, 67),
    "vector_matrix": dense(1, 64, 40),
    "convolution": convolution([1, 12, 3, 5], [20, 12, 3, 3], SAME),
    "grouped": convolution([1, 16, 2, 3], [6, 8, 1, 1], "<group=2>"),
    "two_inputs": case("y = MatMul(a, b)", {"a": [2, 7, 10], "b": [2, 10, 37]}),
    "open_depth": case(
        'y = Einsum<equation="km,nk->mn">(a, b)',
        {"a": ["k", 5], "b": [70, "k"]},
        [{"k": k} for k in (1, 6, 35)],
    ),
}
CHAINS = {
    "residual": case(
        RESIDUAL,
        {"x": [1, 16, 5, 6]},
        first=normal(16, 16, 1, 1, scale=0.25),
        second=normal(16, 16, 3, 3, scale=0.1),
        third=normal(16, 16, 1, 1, scale=0.25, seed=1),
    ),
    "separable": separable([1, 64, 72, 64], 16),
    "joined": case(
        "a = Relu(x)  b = MatMul(x, w)  c = Concat<axis=1>(a, b)  y = MatMul(c, v)",
        {"x": [5, 16]},
        w=normal(16, 16),
        v=normal(32, 16),
    ),
    "attention": case(
        "t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)",
        {"q": [2, 5, 16], "k": [2, "m", 16], "v": [2, "m", 16]},
        [{"m": m} for m in (18, 1, 7)],
    ),
}
LEFT_ALONE = {"stem": convolution([1, 3, 9, 9], [16, 3, 3, 3]), "narrow_odd": dense(4, 33, 16)}
TARGETS = {
    "x86": {"target": "llvm -mtriple=x86_64-linux-gnu", "cpus": ["x86-64-v3", "znver4"]},
    "arm": {"target": "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1"},
}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    cases = {**PRODUCTS, **CHAINS, **LEFT_ALONE}
    functions = {name: {"model": c.model, "precision": "bf16"} for name, c in cases.items()}
    functions["in_16_bits"] = through(PRODUCTS["half_a_block"], "bfloat16").model
    return support.build(tmp_path_factory.mktemp("bfloat"), functions, targets=TARGETS)


@pytest.fixture(scope="module", params=TARGETS)
def library(request, bundles):
    runner = X86_RUNNER if request.param == "x86" else []
    with open_library(bundles[request.param].path, 1 if runner else 2, runner) as opened:
        yield opened


def with_rounded_operands(original):
    proto, nodes = onnx.ModelProto(), []
    proto.CopyFrom(original)
    for node in proto.graph.node:
        rounds = node.op_type in ("MatMul", "Conv", "Einsum") and "depthwise" not in node.input
        for i in range(2 * rounds):
            half, wide = (f"{node.output[0]}_{i}_{bits}" for bits in (16, 32))
            nodes.append(helper.make_node("Cast", [node.input[i]], [half], to=TensorProto.BFLOAT16))
            nodes.append(helper.make_node("Cast", [half], [wide], to=TensorProto.FLOAT))
            node.input[i] = wide
        nodes.append(node)
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    return proto


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_rounds_its_operands_and_nothing_else(library, name):
    rounding = with_rounded_operands(PRODUCTS[name].model)
    for feed in PRODUCTS[name].feeds:
        support.assert_close(library[name](feed), *support.reference(rounding, feed))


@pytest.mark.parametrize("name", CHAINS)
def test_so_do_products_in_a_row(library, name):
    """A sum that is near a tie may be rounded the other way for the next product."""
    model = CHAINS[name].model
    for feed in CHAINS[name].feeds:
        (exact,), (rounded,) = (
            support.reference(each, feed) for each in (model, with_rounded_operands(model))
        )
        distance = np.linalg.norm(library[name](feed) - rounded)
        assert distance < 0.2 * np.linalg.norm(exact - rounded)


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_product_that_would_gain_nothing_stays_exact(library, name):
    (feed,) = LEFT_ALONE[name].feeds
    support.assert_close(library[name](feed), *support.reference(LEFT_ALONE[name].model, feed))


def test_a_bfloat16_model_needs_no_setting(library):
    wide = through(PRODUCTS["half_a_block"], "bfloat16", "float32")
    (feed,) = wide.feeds
    actual = library["in_16_bits"](feed["x"].astype("bfloat16"))
    support.assert_close(actual.astype("float32"), *support.reference(wide.model, feed), 2.0**-8)


@pytest.mark.parametrize(("name", "depth"), [("dense", 24), ("odd_depth", 33)])
def test_infinity_and_nan_stay_in_their_rows(library, name, depth):
    x = normal(9, depth)
    x[1, 0], x[4, -1], x[8, 3] = np.inf, np.nan, -np.inf
    (exact,) = support.reference(PRODUCTS[name].model, {"x": x})
    np.testing.assert_array_equal(np.isfinite(library[name](x)), np.isfinite(exact))


def stored_types(bundle, entry):
    layers = bundle.manifest["entries"][entry]["layers"]["tensors"]
    return {layer["name"]: layer["stored_dtype"] for layer in layers}


def test_weights_take_two_bytes_and_tensors_are_rounded_once(bundles):
    for bundle in bundles.values():
        entry = bundle.manifest["entries"]["residual"]
        stored = stored_types(bundle, "residual")
        assert (stored["a"], stored["d"], stored["f"]) == ("float32", "bfloat16", "bfloat16")
        assert not any(name.startswith("round") for name in entry["calls"])
        assert len(bundle.manifest["entries"]["separable"]["precision"]["calls"]) == 1
        assert "r" not in stored_types(bundle, "separable")
        # The largest weights, in two panels of 16 columns, are most of the file.
        assert 1 < (bundle.path / "recipe.params").stat().st_size / (2060 * 32 * 2) < 1.5


@pytest.mark.parametrize("target", TARGETS)
def test_an_exported_tree_computes_the_same(target, tmp_path):
    names = ["odd_depth", "two_inputs"]
    functions = {name: PRODUCTS[name].model for name in names}
    tree = exported.export(tmp_path, functions, precision="bf16", **TARGETS[target])
    program = [*X86_RUNNER, "./run"]
    if target == "arm":
        qemu = support.require_program("qemu-aarch64")
        program = [qemu, "-L", "/usr/aarch64-linux-gnu", "./run"]
    tree.make(*[f"CC={support.require_program('aarch64-linux-gnu-gcc')}"] * (target == "arm"))
    for name in names:
        rounding = Case(with_rounded_operands(PRODUCTS[name].model), PRODUCTS[name].feeds)
        tree.check_case(name, rounding, "--threads", 1, program=program)
