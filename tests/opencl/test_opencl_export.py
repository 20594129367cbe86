"""Exported OpenCL trees, on the machine's best device."""

import shutil

import exported
import flow_cases
import numpy as np
import opencl_support
import pytest
import support
import torch
from support import assert_close, model, normal, require_module
from test_opencl_offloads import COMMON, RULES, VENDOR

RECIPE = support.ROOT / "configs" / "opencl.yaml"
HOST_RULE = {
    "match": "abs",
    "call": "for (int i = 0; i < {in0.size}; i++) {out0}[i] = 2 * {in0}[i]",
}


@pytest.fixture(scope="module", autouse=True)
def _headers(tmp_path_factory):
    opencl_support.require_headers(tmp_path_factory.mktemp("probe"))


def conv_block(x):
    """As configs/convnet.py draws its weights."""
    random = np.random.default_rng(0)

    def drawn(*shape, low=-0.5, high=0.5):
        return torch.tensor(random.uniform(low, high, shape).astype("float32"))

    y = torch.conv2d(torch.tensor(x), drawn(16, 3, 3, 3), padding=1) + drawn(1, 16, 1, 1)
    scale, variance = (drawn(16, low=0.5, high=1.5) for _ in range(2))
    shift, mean = drawn(16), drawn(16)
    return torch.nn.functional.batch_norm(y, mean, variance, scale, shift).relu().numpy()


@pytest.mark.parametrize("target", ["unfused", "fused"])
def test_convolution_batch_norm_and_relu(target, tmp_path):
    require_module("tvm")
    x = normal(1, 3, 224, 224)
    tree = exported.Tree.of(RECIPE, target, tmp_path).make()
    assert_close(*tree.run("conv_block", [x]), conv_block(x))


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    (folder / "vendor.h").write_text(VENDOR)
    functions = {
        "mixed": model("g (float[n] x) => (float[n] y) { a = Cos(x)  b = Abs(a)  y = Sin(b) }"),
        "gather": model("g (float[3] x, int64[2] at) => (float[2] y) { y = Gather(x, at) }"),
        **flow_cases.functions(["branch_on_a_length"]),
    }
    offloads = {"device": {**COMMON, "rules": RULES}, "host": {"rules": [HOST_RULE]}}
    keys = {"offloads": offloads}
    return exported.export(folder, functions, "opencl", keys=keys, offload=list(offloads)).make()


def test_offloads_on_the_device_and_on_the_host(tree):
    assert_close(*tree.run("mixed", [normal(7)]), (normal(7) + 5) * 2 + 1)


def test_a_branch(tree):
    tree.check_case("branch_on_a_length", flow_cases.CASES["branch_on_a_length"])


def test_a_fault_is_reported(tree):
    assert tree.run("gather", [np.float32([4, 5, 6]), [2, 0]])[0].tolist() == [6, 4]
    assert "index is out of range in Gather_0" in tree.refusal("gather", [normal(3), [0, 3]])


def test_a_missing_device_is_explained(tree, tmp_path):
    inputs = [normal(3), [0, 1]]
    assert "the devices are:\n  0:0" in tree.refusal("gather", inputs, "--device", "abacus", code=5)
    bare = exported.Tree(tree.path, {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""})
    assert "no OpenCL platform" in bare.refusal("gather", inputs, code=5)


def test_an_edit_that_the_driver_refuses_shows_its_log(tree):
    originals = {path: path.read_text() for path in tree.path.glob("kernels/*Gather*.cl")}
    try:
        for path, text in originals.items():
            path.write_text(f"{text}\nnot_a_type x;\n")
        assert "not_a_type" in tree.make().refusal("gather", [normal(3), [0, 1]], code=5)
    finally:
        for path, text in originals.items():
            path.write_text(text)
        tree.make()


def test_cmake_notices_an_edit_in_a_folder_of_an_odd_name(tree, tmp_path):
    copy = exported.Tree(shutil.copytree(tree.path, tmp_path / "c d,$x#%é[1]"), tree.environment)
    program, inputs = [copy.cmake()], [np.float32([4, 5, 6]), [2, 0]]
    assert copy.run("gather", inputs, program=program)[0].tolist() == [6, 4]
    for path in copy.path.glob("kernels/*Gather*.cl"):
        path.write_text(f"{path.read_text()}\nnot_a_type x;\n")
    copy.cmake()
    assert "not_a_type" in copy.command(*copy.words("gather", inputs, program=program)).stderr
