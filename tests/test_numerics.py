"""Precision against float64, and the fate of infinities and NaN."""

import math

import numpy as np
import pytest
import support
import torch
from kernel_cases import CASES, GELU, GELU_WEIGHTS, case, convolution

import tvmpack

FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Relu": lambda x: np.maximum(x, 0),
}
WIDE = convolution([1, 256, 14, 14], [64, 256, 3, 3], "<pads=[1,1,1,1]>")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    models = {op: case(f"y = {op}(x)", {"x": ["n"]}, []).model for op in FUNCTIONS}
    models["gelu"] = case(f"h = Identity(x)  {GELU}", {"x": ["n"]}, [], **GELU_WEIGHTS).model
    models["total"] = case("y = ReduceSum(x)", {"x": ["n", "m"]}, []).model
    models["columns"] = case("y = ReduceSum(x, a)", {"x": ["n", 8]}, [], a=[0]).model
    models["wide"] = WIDE.model
    for name in ("max_pool", "softmax", "batch_matmul", "winograd4"):
        models[name] = CASES[name].model
    return tvmpack.load(support.build(tmp_path_factory.mktemp("numerics"), models)["native"])


@pytest.mark.parametrize("op", FUNCTIONS)
def test_functions_are_accurate_over_their_whole_range(library, op):
    sizes = np.concatenate([np.geomspace(1e-44, 3e38, 20000), np.linspace(0, 110, 50001), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype("float32")
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[op](x.astype("float64")).astype("float32")
    np.testing.assert_allclose(library[op](x), expected, rtol=1e-6, atol=1e-38)


def test_gelu_is_zero_far_to_the_left(library):
    np.testing.assert_array_equal(library["gelu"](np.float32([-6, -1e4, -1e30])), 0)


def test_long_sums_do_not_drift(library):
    x = np.full((1 << 20, 8), 0.1, "float32")
    support.assert_close(library["total"](x), np.float32([[x.sum(dtype="float64")]]))
    support.assert_close(library["columns"](x), np.float32([x.sum(0, dtype="float64")]))
    a, b = x[:, :2].T.copy()[None], np.ones((1, 1 << 20, 3), "float32")
    support.assert_close(library["batch_matmul"](a, b), np.float32(a.astype("float64") @ b))


@pytest.mark.parametrize("offset", [0, 5])
def test_winograd_stays_within_the_exact_tolerance(library, offset):
    graph = (library.bundle.path / "wide.graph.json").read_text()
    assert "[36, 4, 256, 16]" in graph
    x = np.maximum(WIDE.feeds[0]["x"], 0) + np.float32(offset)
    weights = [support.onnx.numpy_helper.to_array(t) for t in WIDE.model.graph.initializer]
    operands = [torch.tensor(array, dtype=torch.float64) for array in (x, *weights)]
    exact = torch.nn.functional.conv2d(*operands, padding=1).relu()
    support.assert_close(library["wide"](x), exact.float().numpy())


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_should_not_be_finite_never_is(library, poison):
    x = CASES["winograd4"].feeds[0]["x"].copy()
    x[0, 3, 7, 7] = poison
    (expected,) = support.reference(CASES["winograd4"].model, {"x": x})
    assert not np.isfinite(expected).all()
    assert not np.isfinite(library["winograd4"](x)[~np.isfinite(expected)]).any()
    row = np.zeros((3, 40), "float32")
    row[1, 33] = poison
    assert np.isnan(library["softmax"](row)).all(axis=1).tolist() == [False, True, False]


def test_pooling_keeps_nan(library):
    x = CASES["max_pool"].feeds[0]["x"].copy()
    x[0, 0, 4, 4] = np.nan
    assert np.argwhere(np.isnan(library["max_pool"](x)[0, 0])).tolist() == [[2, 2]]
