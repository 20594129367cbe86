"""A rule declines whatever its call would get wrong, and takes its plain twin."""

import numpy as np
import pytest
from support import ROOT, model, write_recipe

from tvmpack.compiler.frontends.onnx.importer import import_onnx
from tvmpack.compiler.frontends.python.importer import import_python
from tvmpack.compiler.offload import Placer
from tvmpack.recipe import load_jobs


def rule(match, inputs, more="", **keys):
    tensors = ", ".join(f"{{in{i}}}" for i in range(inputs))
    return {"match": match, "call": f"f({tensors}, {{out0}} {more})", **keys}


def graph(inputs, nodes, opset=17, outputs="float[] y", **weights):
    return model(f"f ({inputs}) => ({outputs}) {{ {nodes} }}", opset, **weights)


def conv(attributes):
    return graph("float[1,2,6,6] x, float[4,2,3,3] w", f"y = Conv<{attributes}>(x, w)")


def conv_add(shape):
    inputs = f"float[1,2,6,6] x, float[4,2,3,3] w, float[{shape}] b"
    return graph(inputs, "c = Conv(x, w) y = Add(c, b)")


def dequantise(shape):
    return graph(f"int8[2,3] x, float{shape} s", "y = DequantizeLinear(x, s)")


def quantised_conv(shape):
    inputs = f"uint8[1,2,6,6] x, uint8[4,2,3,3] w, float s, uint8 z, float{shape} ws"
    return graph(inputs, "y = QLinearConv(x, s, z, w, ws, z, s, z)", outputs="uint8[] y")


def quantised_product(batch):
    inputs = f"uint8[2,3] a, uint8[{batch}3,4] b, float s, uint8 z"
    return graph(inputs, "y = QLinearMatMul(a, s, z, b, s, z, s, z)", outputs="uint8[] y")


def layer_norm(shape):
    return graph(f"float[2,3] x, float[{shape}] s", "y = LayerNormalization(x, s)")


def integer_product(batch):
    inputs = f"int8[{batch}2,3] a, int8[3,4] b"
    return graph(inputs, "y = MatMulInteger(a, b)", outputs="int32[] y")


def dense(batch):
    inputs = f"float[{batch}2,3] a, float[{batch}3,4] b, float[4] c"
    return graph(inputs, "p = MatMul(a, b) y = Add(p, c)")


def add(a, b):
    return graph(f"float[{a}] a, float[{b}] b", "y = Add(a, b)")


def split(*sizes):
    outputs = "float[] y, float[] z"
    return graph("float[4] x", "y, z = Split(x, s)", outputs=outputs, s=np.array(sizes))


def pool(order):
    nodes = f"y, i = MaxPool<kernel_shape=[2,2], storage_order={order}>(x)"
    return graph("float[1,1,4,4] x", nodes, outputs="float[] y, int64[] i")


def in_te(name):
    return {"python": f"{ROOT}/tests/data/vendor/functions.py:{name}"}


BIASED = graph("float[1,2,6,6] x, float[4,2,3,3] w, float[4] b", "y = Conv(x, w, b)")
# A rule, what it takes, what it declines, and why.
CASES = {
    "uneven pads": (
        rule("conv2d", 2, ", {attrs.pads[0]}, {attrs.pads[1]}"),
        conv("pads=[1,2,1,2]"),
        conv("pads=[0,0,1,1]"),
        "pads is [0, 0, 1, 1], of which the call passes only a part",
    ),
    "uneven strides": (
        rule("conv2d", 2, ", {attrs.strides[-1]}"),
        conv("strides=[2,2]"),
        conv("strides=[2,1]"),
        "strides is [2, 1], of which",
    ),
    "attribute of the workspace": (
        rule("conv2d", 2, ", {workspace}", workspace="8 * {attrs.strides[0]}"),
        conv("strides=[1,1]"),
        conv("strides=[2,2]"),
        'strides is [2, 2], which is in neither "call" nor "attrs"',
    ),
    "scale for each channel": (
        rule("DequantizeLinear", 2),
        dequantise(""),
        dequantise("[3]"),
        "in1 is [3], rule wants one value",
    ),
    "filters with a scale each": (
        rule("QLinearConv", 8),
        quantised_conv(""),
        quantised_conv("[4]"),
        "in4 is [4], rule wants one value",
    ),
    "batch of quantised products": (
        rule("QLinearMatMul", 8),
        quantised_product(""),
        quantised_product("5,"),
        "rule wants matrices in a batch of [5]",
    ),
    "batch of integer products": (
        rule("MatMulInteger", 2),
        integer_product(""),
        integer_product("5,"),
        "in0 is [5, 2, 3], rule wants a matrix",
    ),
    "broadcast scale": (
        rule("layer_norm", 2),
        layer_norm("3"),
        layer_norm("1"),
        "in1 is [1], rule wants [3]",
    ),
    "rank of the bias alone": (
        rule(["matmul", "add"], 3, ranks={"in2": [1]}),
        dense(""),
        dense("5,"),
        "in0 is [5, 2, 3], rule wants a matrix",
    ),
    "outer sum": (
        rule("add", 2, ", {n}", shapes={"in0": ["n..."], "in1": ["n..."]}),
        add("1,3", "3"),
        add("3,1", "3"),
        "add broadcasts its inputs against each other",
    ),
    "bias that does not broadcast": (
        rule(["conv2d", "add"], 3, ", {in2.shape}, {in2.rank}", broadcast=True),
        conv_add("4,1,1"),
        BIASED,
        "in2 is a bias",
    ),
    "row that looks like a bias": (
        rule(["conv2d", "add"], 3, shapes={"in2": ["c"]}),
        BIASED,
        conv_add("4"),
        "in2 is added to each row",
    ),
    "result that is a bias": (
        rule(["relu", "add"], 2),
        graph("float[1,4] a, float[1,4] b", "r = Relu(a) y = Add(b, r)"),
        graph("float[1,4] a, float[4,4] w", "r = Relu(a) y = Gemm(a, w, r)"),
        "the result of relu is the bias of",
    ),
    "old hardmax": (
        rule("hardmax", 1, ", {attrs.axis}"),
        graph("float[2,3,4] x", "y = Hardmax(x)", 13),
        graph("float[2,3,4] x", "y = Hardmax(x)", 11),
        "flatten is 1",
    ),
    "uneven split": (
        rule("split", 1, ", {out1}"),
        split(2, 2),
        split(1, 3),
        "split is [1, 3]",
    ),
    "indices by column": (
        rule("max_pool2d", 1, ", {out1}, {attrs.kernel_shape}"),
        pool(0),
        pool(1),
        "storage_order is 1",
    ),
    "repeated product": (
        rule("matmul", 2, shapes={"in0": ["m...", "k"], "in1": ["k", "n"]}),
        in_te("product"),
        in_te("repeated_product"),
        None,
    ),
}


def placement(folder, function, rule):
    offloads = {"acme": {"rules": [rule]}}
    (job,) = load_jobs(write_recipe(folder, {"f": function}, offloads=offloads))
    (spec,) = job.entries
    made = (import_python if isinstance(function, dict) else import_onnx)(spec)
    made.remove_dead_steps()
    return Placer(job).place(spec, made)


@pytest.mark.parametrize("case", CASES)
def test_a_rule_declines_what_its_call_would_get_wrong(tmp_path, case):
    rule, plain, other, reason = CASES[case]
    taken, left = placement(tmp_path, plain, rule), placement(tmp_path, other, rule)
    assert taken.placed, taken.declined
    assert not left.placed
    assert reason is None or reason in left.declined[0].reason


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("uneven pads", {"attrs": {"pads": "any"}}),
        ("scale for each channel", {"shapes": {"in1": ["c"]}}),
        ("batch of integer products", {"shapes": {"in0": ["m...", "k"], "in1": ["k", "n"]}}),
        ("broadcast scale", {"broadcast": True}),
        ("outer sum", {"broadcast": True}),
        ("uneven split", {"attrs": {"split": [1, 3]}}),
    ],
)
def test_a_rule_that_speaks_of_the_difference_takes_it(tmp_path, case, keys):
    rule, _, other, _ = CASES[case]
    assert placement(tmp_path, other, rule | keys).placed
