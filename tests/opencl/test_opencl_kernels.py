"""Each tier of the OpenCL kernels gives ONNX Runtime's results.

PoCL takes about a second to compile a kernel, so it gets one case for each path, and a GPU all of
them. TVMPACK_TEST_BATCHES asks for all on PoCL too, with that many batches of random graphs.
"""

import os
from functools import partial

import cuda_support
import gpu_tuning
import ml_dtypes
import opencl_support
import pytest
from cuda_cases import CASES, compare, with_twins
from kernel_cases import Case, attention
from test_corner_cases import CASES as CORNERS
from test_corner_cases import check_corner
from test_cuda_kernels import PRODUCTS, check_infinities
from test_onnx_operators import check_node_cases
from test_random_graphs import check_batch

import tvmpack

BATCHES = os.environ.get("TVMPACK_TEST_BATCHES")
everything = cuda_support.needs_gpu if not BATCHES else lambda test: test
TIERS = {
    "best": {},
    "portable": {"TVMPACK_OPENCL_PORTABLE": "1"},
    "ungrouped": {"TVMPACK_OPENCL_MAX_GROUP": "16"},
}


@pytest.fixture(params=TIERS)
def tier(request, monkeypatch):
    for name, value in TIERS[request.param].items():
        monkeypatch.setenv(name, value)


def check(folder, names, tolerance=2e-5, dtype=None, most_feeds=None, **settings):
    pairs = with_twins(names, dtype)
    pairs = {n: (Case(c.model, c.feeds[:most_feeds]), twin) for n, (c, twin) in pairs.items()}
    models = {name: case.model for name, (case, _) in pairs.items()}
    library = tvmpack.load(opencl_support.build(folder, models, **settings))
    compare(pairs, lambda name, feed, _: library[name](feed), tolerance)


def test_one_case_of_each_path(tmp_path):
    names = ["stem", "columns_by_columns", "joined_weights", "integer_matmul", "layer_norm"]
    check(tmp_path, [*names, "middle_softmax", "total", "embeddings", "attention"], most_feeds=2)


def test_a_device_with_small_work_groups(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMPACK_OPENCL_MAX_GROUP", "16")
    check(tmp_path, ["stem", "few_rows", "softmax", "attention"], 3e-3, "float16")


@everything
def test_attention_and_projections_take_few_launches(tmp_path, tier):
    gpu_tuning.check_fusion(opencl_support.build(tmp_path, gpu_tuning.FUSED))


def test_attention_is_one_call_where_it_fits_every_tier(tmp_path):
    models = {"fits": attention(1, 128, 2, 32).model, "wide": attention(1, 128, 2, 128).model}
    entries = opencl_support.build(tmp_path, models).manifest["entries"]
    assert {name: len(entry["calls"]) for name, entry in entries.items()} == {"fits": 1, "wide": 3}


@everything
def test_all_cases(tmp_path, tier):
    check(tmp_path, CASES)


@everything
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 3e-3), (ml_dtypes.bfloat16, 2e-2)])
def test_16_bits(dtype, tolerance, tmp_path, tier):
    check(tmp_path, [*PRODUCTS, "softmax", "transpose"], tolerance, dtype)


@everything
def test_tf32(tmp_path):
    check(tmp_path, PRODUCTS, 2e-3, precision="tf32")


@everything
def test_products_keep_infinities_and_extremes(tmp_path):
    bundle = opencl_support.build(tmp_path, {"f": CASES["rows_by_rows"].model})
    check_infinities(tvmpack.load(bundle)["f"])


@everything
def test_corner_cases(tmp_path):
    bundle = opencl_support.build(tmp_path, {name: own for name, (own, _) in CORNERS.items()})
    library = tvmpack.load(bundle)
    for name in CORNERS:
        check_corner(library, name)


@everything
def test_onnx_node_cases(tmp_path):
    check_node_cases(tmp_path, partial(opencl_support.build, tmp_path))


@everything
@pytest.mark.parametrize("batch", range(int(BATCHES or 3)))
def test_random_graphs(batch, tmp_path):
    check_batch(batch, partial(opencl_support.build, tmp_path))
