"""TIR that is no plain loop nest gets its threads from us."""

import json
import re

import numpy as np
import pytest
from layer_cases import OPENCL, TOOLCHAINS, verify
from support import ROOT, assert_close, build, model, normal, require_module

import tvmpack

SOURCES = {
    "functions.py": ["running_sum", "scheduled_tir"],
    "handwritten.py": ["tiled", "in_place", "histogram", "segments", "smoothed"],
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    require_module("tvm")
    folder = tmp_path_factory.mktemp("tir")
    functions = {
        name: {"python": f"{ROOT}/tests/data/{file}:{name}"}
        for file, names in SOURCES.items()
        for name in names
    }
    product = model("g (float[3,9] p, float[9,21] q) => (float[3,21] y) { y = MatMul(p, q) }")
    functions["rounded"] = {"model": product, "precision": "tf32"}
    build(folder, functions, targets={"cl": OPENCL}, toolchains=TOOLCHAINS)
    return folder


@pytest.fixture(scope="module")
def library(project):
    with tvmpack.load(project / "dist/cl") as opened:
        yield opened


def test_what_was_scheduled_for_a_cpu(library):
    for rows in (70, 1, 0):
        x, a, b = normal(rows, 64), normal(rows, 9), normal(9, 21)
        assert_close(library["scheduled_tir"](x), np.exp(x) * 3)
        assert_close(library["tiled"](a, b), a @ b + 1)


def test_steps_that_depend_on_each_other(library):
    x = normal(4, 33)
    assert_close(library["running_sum"](x), x.cumsum(axis=1))
    x = np.arange(1500, dtype="int32").reshape(300, 5)
    sums, last = library["in_place"](x)
    np.testing.assert_array_equal(sums, x.cumsum(axis=0))
    np.testing.assert_array_equal(last, x.sum(axis=0)[::-1])
    x = np.arange(500, dtype="int32") ** 2 % 7 // 2
    np.testing.assert_array_equal(library["histogram"](x), np.bincount(x, minlength=4))
    x = wanted = np.arange(300, dtype="int32") ** 2 % 11
    for _ in range(3):
        wanted = np.roll(wanted, 1) + np.roll(wanted, -1)
    np.testing.assert_array_equal(library["smoothed"](x)[3], wanted)


def test_loops_and_indices_that_depend_on_data(library):
    x = np.arange(20, dtype="int32")
    np.testing.assert_array_equal(library["segments"](x, np.int32([1, 9, 9, 20])), [9, -1, 77])
    with pytest.raises(tvmpack.TvmpackError, match="an index is out of range"):
        library["histogram"](np.full(500, 4, "int32"))


def test_independent_steps_and_no_others_get_threads(project):
    plan = json.loads(next(project.glob("dist/cl/*.plan.json")).read_text())

    del plan["entries"]["rounded"]

    def threads(call):
        texts = (plan["sources"][i]["text"] for i in plan["kernels"][call["kernel"]]["sources"])
        return re.search(r"if \(unit\d+ >= (.*)\) return", "".join(texts))[1].removeprefix("(long)")

    assert {name: list(map(threads, e["calls"])) for name, e in plan["entries"].items()} == {
        "running_sum": ["4"], "scheduled_tir": ["size0 * 64"] * 2, "tiled": ["size0 * 3"],
        "in_place": ["5", "5"], "histogram": ["1"], "segments": ["3"], "smoothed": ["1"],
    }  # fmt: skip


def test_verify_allows_what_precision_does(project, tmp_path):
    np.savez(tmp_path / "in.npz", p=normal(3, 9), q=normal(9, 21))
    result = verify(project, "--layers", "--inputs", tmp_path / "in.npz", code=0)
    assert [layer["tolerance"] for layer in result["runs"][0]["layers"]] == [2**-7]
    assert [comparison["tolerance"] for comparison in result["comparisons"]] == [2**-7]
