"""ONNX's own node tests, through the real pipeline: each case is right, or refused by name."""

import re
import warnings

import numpy as np
import onnx
import pytest
import support
from onnx.backend.test.case.node import collect_testcases

import tvmpack
from tvmpack.compiler.frontends.onnx.importer import import_onnx
from tvmpack.compiler.frontends.onnx.node import CONVERTERS
from tvmpack.dtypes import is_float
from tvmpack.job import EntrySpec, OnnxSource

# The inputs that decide a shape or a mode. The cases feed them; models hold them as constants.
CONSTANT_INPUTS = {
    "ConstantOfShape": [0],
    "Dropout": [2],
    "Pad": [1, 3],
    "Range": [0, 1, 2],
    "Resize": [1, 2, 3],
    "Slice": [1, 2, 3, 4],
    **{op: [1] for op in ("Expand", "Reshape", "Split", "Squeeze", "Tile", "Unsqueeze")},
    **{op: [1] for op in CONVERTERS if op.startswith("Reduce")},
}

# What the manual says is refused. Any other refusal is a regression.
KNOWN_REFUSALS = [
    r"tensors of type (float[468]e|u?int[24]\b|string|complex)",
    "inputs that are not tensors",
    "training",
    "MaxPool with output 1",
    "ConvTranspose with dilations",
    "AveragePool with dilations, ceil_mode and count_include_pad",
    "Resize with (mode=cubic|exclude_outside|antialias|keep_aspect)",
    "Resize with (coordinate_trans|align_corners and a scale)",
    "Pad with negative pads",
    "Mod with floats and fmod=0",
    "Pow with a 64-bit integer base",
    "(Erf|Shrink|Reduce.*) with integers",
]


def prepared(case):
    """The model and its remaining inputs."""
    proto = onnx.ModelProto()
    proto.CopyFrom(case.model)
    node, opset = proto.graph.node[0], proto.opset_import[0]
    # A case has the opset in which its operator last changed, which may be one before our first.
    if onnx.defs.get_schema(node.op_type).since_version == opset.version:
        opset.version = max(opset.version, 7)
    inputs = dict(
        zip([value.name for value in proto.graph.input], case.data_sets[0][0], strict=True)
    )
    for position in CONSTANT_INPUTS.get(node.op_type, []):
        if position < len(node.input) and node.input[position] in inputs:
            value = array(inputs.pop(node.input[position]))
            proto.graph.initializer.append(
                onnx.numpy_helper.from_array(value, node.input[position])
            )
    return proto, inputs


def array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value)


def assert_as_expected(actual, expected, case):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if is_float(expected.dtype.name):
        actual, expected = actual.astype("float64"), expected.astype("float64")
        np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol)
    else:
        np.testing.assert_array_equal(actual, expected)


def test_every_case_is_right_or_refused(tmp_path):
    check_node_cases(tmp_path, lambda functions: support.build(tmp_path, functions)["native"])


def check_node_cases(tmp_path, build):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]
    accepted = {}
    for case in cases:
        if case.model.graph.node[0].op_type not in CONVERTERS or "expanded" in case.name:
            continue
        proto, inputs = prepared(case)
        path = tmp_path / f"{case.name}.onnx"
        onnx.save(proto, path)
        try:
            import_onnx(EntrySpec(case.name, case.name, OnnxSource(path)))
        except tvmpack.CompileError as refusal:
            for line in refusal.detail.splitlines():
                assert re.search("|".join(KNOWN_REFUSALS), line), f"{case.name}: {line}"
            continue
        accepted[f"case{len(accepted)}"] = (case, path, inputs)

    covered = {case.model.graph.node[0].op_type for case, _, _ in accepted.values()}
    assert covered == set(CONVERTERS)
    functions = {name: str(path) for name, (_, path, _) in accepted.items()}
    library = tvmpack.load(build(functions))
    wrong = []
    for name, (case, _, inputs) in accepted.items():
        results = support.as_list(library[name]({k: array(v) for k, v in inputs.items()}))
        for actual, expected in zip(results, case.data_sets[0][1], strict=True):
            try:
                assert_as_expected(actual, array(expected), case)
            except AssertionError as error:
                wrong.append(f"{case.name}: {str(error)[:400]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("operator", sorted(CONVERTERS))
def test_the_manual_lists_the_operator(operator):
    assert f"`{operator}`" in (support.ROOT / "docs" / "operators.md").read_text()
