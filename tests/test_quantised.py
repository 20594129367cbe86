"""Quantised models run on integers, and give exactly what their floats would."""

import json
import re
from pathlib import Path

import exported
import numpy as np
import pytest
import support
from onnx.reference import ReferenceEvaluator
from quantised_cases import CASES, Net

from tvmpack.compiler.passes.grid import on_grid
from tvmpack.compiler.passes.quads import split
from tvmpack.runners import open_library

FLAGS = Path("/proc/cpuinfo").read_text().split()
FEW = ["open_conv", "small_weights"]


def built(folder, names, target, **settings):
    models, targets = {n: CASES[n].model for n in names}, {"t": {"target": target, **settings}}
    return support.build(folder, models, targets=targets)["t"].path


def check(library, name):
    """By NumPy: without VNNI, ONNX Runtime's products saturate on these."""
    reference = ReferenceEvaluator(CASES[name].model)
    for feed in CASES[name].feeds:
        tolerance = 1e-6 if name == "off_the_grid" else 0
        support.assert_close(library[name](feed), *reference.run(None, feed), tolerance)


def on_arm(cpu):
    return [support.require_program("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu]


def packings(bundle):
    return set(re.findall(r"packed as ([\w+]+)", (bundle / "recipe.plan.json").read_text()))


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return built(tmp_path_factory.mktemp("quantised"), CASES, "llvm -mcpu=native")


@pytest.mark.parametrize("name", CASES)
def test_each_form(native, name):
    check(open_library(native, 3), name)


def test_tensors_and_weights_stay_in_8_bits(native):
    for name in ("residual_network", "pooling"):
        graph = json.loads((native / f"{name}.graph.json").read_text())
        types = zip(graph["nodes"], graph["attrs"]["dltype"][1], strict=True)
        *between, result = (dtype for node, dtype in types if node["op"] != "null")
        assert between and set(between) <= {"int8", "uint8"} and result == "float32"
    graph = json.loads((native / "deep.graph.json").read_text())
    # A byte for each weight, in a panel of 16 columns.
    assert 4403 * 16 <= 4 * max(map(np.prod, graph["attrs"]["shape"][1])) < 4403 * 16 * 1.1


def test_x86_cpus_share_their_weights(tmp_path):
    names = [*FEW, "winograd2"]
    bundle = built(tmp_path, names, "llvm", cpus=["x86-64", "x86-64-v2"])
    assert packings(bundle) == {"quads1+rest", "quads2+rest", "integer_winograd2"}
    for runner in ([], [support.require_program("qemu-x86_64"), "-cpu", "qemu64"]):
        library = open_library(bundle, 1, runner)
        for name in names:
            check(library, name)


@pytest.mark.parametrize(
    ("cpu", "flag"),
    [
        ("x86-64-v4", "avx512bw"),
        ("x86-64-v4 -mattr=+avx512vnni", "avx512_vnni"),
        ("x86-64-v3 -mattr=+avxvnni", "avx_vnni"),
    ],
)
def test_wider_x86(cpu, flag, tmp_path):
    if flag not in FLAGS:
        pytest.skip(f"this CPU lacks {flag}")
    library = open_library(built(tmp_path, FEW, f"llvm -mcpu={cpu}"), 2)
    for name in FEW:
        check(library, name)


def test_arm_with_and_without_dot_products(tmp_path):
    names, cpus = [*FEW, "asymmetric"], ["cortex-a53", "cortex-a76"]
    bundle = built(tmp_path, names, "llvm -mtriple=aarch64-linux-gnu", cpus=cpus)
    for cpu in cpus:
        library = open_library(bundle, 1, on_arm(cpu))
        for name in names:
            check(library, name)


def test_as_c(tmp_path):
    names = [*FEW, "winograd4"]
    tree = exported.export(tmp_path, {name: CASES[name].model for name in names}).make()
    for name in names:
        tree.check_case(name, CASES[name], tolerance=0)


def test_as_c_for_arm(tmp_path):
    case, cpus = CASES["small_weights"], ["cortex-a53", "cortex-a76"]
    tree = exported.export(
        tmp_path, {"f": case.model}, "llvm -mtriple=aarch64-linux-gnu", cpus=cpus
    )
    tree.make(f"CC={support.require_program('aarch64-linux-gnu-gcc')}")
    for cpu in cpus:
        tree.check_case("f", case, tolerance=0, program=[*on_arm(cpu), "./run"])


@pytest.mark.parametrize(("run", "signed"), [(1, False), (2, False), (2, True), (4, True)])
def test_no_input_can_overflow_16_bits(run, signed):
    spreads = np.geomspace(5, 300, 16)[:, None, None]
    weights = np.random.default_rng(run).normal(0, spreads, (1, 16, 40, 4))
    weights = weights.clip(-255, 255).astype("int16")
    kept, entries, places = split(weights, run, signed)
    whole = kept.reshape(2, 8, 40, 4).copy()
    np.add.at(whole, (places[:, 0], slice(None), places[:, 1]), entries)
    np.testing.assert_array_equal(whole.reshape(weights.shape), weights)
    for part, steps in ((kept, run), (entries, 1)):
        assert -128 <= part.min() <= part.max() <= 127
        ends = np.multiply.outer([-128, 127] if signed else [0, 255], part.astype(int))
        for extreme in (ends.min(axis=0), ends.max(axis=0)):
            sums = extreme.reshape(-1, steps, 2, 2).sum(axis=1 if signed else (1, 3))
            assert -(2**15) <= sums.min() <= sums.max() < 2**15


def test_weights_too_large_for_winograds_sums_are_multiplied_directly(tmp_path):
    """All of one sign, they give sums that need more than the 26 bits which it leaves."""
    net = Net([1, 128, 16, 16])
    weights = net.constant(np.full((16, 128, 3, 3), 127, "int8"))
    case = net.case(net.node("ConvInteger", "x", weights), "int32")
    library = open_library(support.build(tmp_path, {"f": case.model})["native"].path)
    assert np.unique(library["f"](case.feeds[-1])).tolist() == [255 * 127 * 9 * 128]


def test_weights_are_found_on_their_grid_or_not_at_all():
    random = np.random.default_rng(0)
    steps = random.integers(-200, 56, (300, 50)) * (random.random((300, 50)) < 0.3)
    steps[0] = 0
    weights = np.float32(steps) * np.float32(random.uniform(1e-6, 10, (300, 1)))
    integers, scales = on_grid(weights)
    np.testing.assert_allclose(integers * scales[:, None], weights, rtol=3e-7)
    for wrong in (weights[7].max() * 1e-3 + weights[7, 13], np.inf, np.nan):
        weights[7, 13] = wrong
        assert on_grid(weights) is None
