"""Each GPU schedule gives ONNX Runtime's results."""

import os
from functools import partial

import cuda_support
import ml_dtypes
import numpy as np
import pytest
import support
from cuda_cases import CASES, compare, with_twins
from test_onnx_operators import check_node_cases
from test_random_graphs import check_batch

import tvmpack

pytestmark = cuda_support.needs_gpu
PRODUCTS = [
    "stem", "pointwise", "winograd_symbolic", "dilated", "grouped", "depthwise", "odd_dense",
    "vector_matrix", "rows_by_rows", "rows_by_columns", "columns_by_columns",
    "large_dense", "few_rows",
    "deep_convolution", "attention", "attention_symbolic", "long_attention", "projections",
]  # fmt: skip


def check(folder, names, tolerance=2e-5, dtype=None, **settings):
    pairs = with_twins(names, dtype)
    models = {name: case.model for name, (case, _) in pairs.items()}
    library = tvmpack.load(cuda_support.build(folder, models, **settings))
    compare(pairs, lambda name, feed, _: library[name](feed), tolerance)
    return library


def test_all_cases(tmp_path):
    check(tmp_path, CASES, cuda_graph=True)


def test_onnx_node_cases(tmp_path):
    check_node_cases(tmp_path, partial(cuda_support.build, tmp_path))


@pytest.mark.parametrize("batch", range(int(os.environ.get("TVMPACK_TEST_BATCHES", "3"))))
def test_random_graphs(batch, tmp_path):
    check_batch(batch, partial(cuda_support.build, tmp_path))


def test_without_fusion(tmp_path):
    check(tmp_path, ["stem", "attention", "layer_norm", "gelu", "embeddings"], opt_level=0)


def test_without_tensor_cores(tmp_path):
    """The driver compiles the PTX of an older architecture for this one."""
    check(tmp_path, PRODUCTS, arch=75)


def test_tf32(tmp_path):
    check(tmp_path, PRODUCTS, 2e-3, precision="tf32")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 3e-3), (ml_dtypes.bfloat16, 2e-2)])
def test_16_bits(dtype, tolerance, tmp_path):
    check(tmp_path, [*PRODUCTS, "softmax", "transpose"], tolerance, dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 2e-5), ("float16", 3e-3)])
def test_vendor_libraries(dtype, tolerance, tmp_path):
    names = PRODUCTS if dtype else [*PRODUCTS, "double_matmul", "conv1d", "batch_matmul"]
    library = check(
        tmp_path, names, tolerance, dtype, options="-libs=cublas,cudnn", cuda_graph=True
    )
    manifest = library.bundle.manifest
    assert manifest["needs"]["gpu"]["libraries"] == ["cublas", "cudnn"]
    for name, vendor in [("grouped", "cudnn"), ("stem", "cudnn"), ("attention_symbolic", "cublas")]:
        assert any(call.startswith(vendor) for call in manifest["entries"][name]["calls"])


def test_split_products_keep_infinities_and_extremes(tmp_path):
    proto = CASES["rows_by_rows"].model
    function = tvmpack.load(cuda_support.build(tmp_path, {"f": proto}))["f"]
    check_infinities(function)


def check_infinities(function):
    for shape in [(1, 40, 2048), (140, 128, 8)]:
        a, b = support.normal(*shape), support.normal(*shape, seed=1, scale=0.1)
        a[0, 1, 2], a[0, 2, 3], a[0, 3, 4] = np.inf, np.nan, np.finfo("float32").max
        b[0, 5, 6] = -np.inf
        with np.errstate(invalid="ignore"):
            expected = np.einsum("bmk,bnk->bmn", a.astype("float64"), b.astype("float64"))
        np.testing.assert_allclose(function(a, b), expected, rtol=1e-5, atol=1e-4)


def test_errors_do_not_grow_with_the_depth(tmp_path):
    function = tvmpack.load(cuda_support.build(tmp_path, {"f": CASES["rows_by_rows"].model}))["f"]
    a, b = (np.abs(support.normal(1, 32, 30_000, seed=seed)) for seed in (0, 1))
    expected = a.astype("float64") @ b.astype("float64").mT
    support.assert_close(function(a, b).astype("float64"), expected, 2e-6)
