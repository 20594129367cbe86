"""TE, TIR and Relax from Python, against NumPy and PyTorch."""

import numpy as np
import pytest
import support
import torch
from support import assert_close, normal

import tvmpack

SOURCE = support.ROOT / "tests" / "data" / "functions.py"
NAMES = [
    *("outputs_first", "pairs", "topi_convolution", "embedding", "integer_product"),
    *("plain_tir", "scheduled_tir", "running_sum", "relax_network"),
    *("two_names_for_a_depth", "integer_limits", "open_height"),
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    functions = {name: {"python": f"{SOURCE}:{name}"} for name in NAMES}
    functions["bounded"] = {"python": f"{SOURCE}:outputs_first", "dims": {"n": "2..4"}}
    return tvmpack.load(support.build(tmp_path_factory.mktemp("python"), functions)["native"], 2)


def test_placeholders_are_inputs_and_the_rest_outputs(library):
    x = normal(11, 5)
    largest, doubled = library["outputs_first"](x=x)
    assert_close(largest, x.max(axis=1))
    assert_close(doubled, x * 2)


def test_dims_bound_a_variable_by_name(library):
    assert library["bounded"](normal(4, 5))[0].shape == (4,)
    with pytest.raises(tvmpack.ArgumentError, match=r"n = 5.*2\.\.4"):
        library["bounded"](normal(5, 5))


def test_a_dimension_is_solved_from_its_expression(library):
    x = np.arange(-20, 21, dtype="int32")
    assert_close(library["pairs"](x), x[:-1:2] // 3 - x[2::2] % 5)
    with pytest.raises(tvmpack.ArgumentError, match='"x"'):
        library["pairs"](x[:-1])


def test_topi_convolution(library):
    x, w = normal(1, 9, 10, 11), normal(13, 9, 3, 3)
    expected = torch.nn.functional.conv2d(torch.tensor(x), torch.tensor(w), padding=1).relu()
    assert_close(library["topi_convolution"](x, w), expected.numpy())


def test_an_index_from_data_is_checked(library):
    table = normal(10, 9).astype("float64")
    assert_close(library["embedding"](table, np.array([9, 0, 3])), table[[9, 0, 3]])
    with pytest.raises(tvmpack.ArgumentError, match="out of range"):
        library["embedding"](table, np.array([1, 10]))


def test_a_loop_may_not_outrun_a_tensor(library):
    product, x, z = library["two_names_for_a_depth"], normal(3, 5), normal(5, 4)
    assert_close(product(x, z), x @ z)
    with pytest.raises(tvmpack.ArgumentError, match='of "z"'):
        product(x, z[:2])


def test_integers_near_their_limits(library):
    x = np.int8([-128, -127, -126, -1, 0, 127])
    floors, near, hashes, shares = library["integer_limits"](x)
    assert_close(floors, x // 5)
    assert near.tolist() == [1] * 6
    assert_close(hashes, (np.arange(6) * 2654435761).astype("int32") // 65536)
    assert shares.tolist() == [0, 60, 30, 20, 15, 12]


@pytest.mark.parametrize("height", [1, 7, 40])
def test_relax_with_sizes_that_are_computed_from_an_open_one(library, height):
    x = normal(1, 2, height, 6)
    expected = torch.nn.functional.max_pool2d(torch.tensor(x), 3, 2, 1).softmax(2)
    assert_close(library["open_height"](x), expected.numpy())


def test_integer_product(library):
    a, b = (normal(*shape, scale=50).astype("int32") for shape in [(7, 9), (9, 21)])
    assert_close(library["integer_product"](a, b), a @ b)


@pytest.mark.parametrize("name", ["plain_tir", "scheduled_tir"])
def test_tir_takes_arrays_that_are_not_aligned_to_vectors(library, name):
    x, y = (normal(37 * 64 + 1, seed=seed)[1:].reshape(37, 64) for seed in (0, 1))
    assert x.ctypes.data % 16
    library[name](x, out=y)
    assert_close(y, np.exp(x) * 3)


def test_te_with_hand_written_loops(library):
    x = normal(4, 33)
    assert_close(library["running_sum"](x), x.cumsum(axis=1))


def test_relax_mixes_our_kernels_with_tvms(library):
    x = normal(6, 20)
    weights = torch.linspace(-1, 1, 20 * 12).reshape(20, 12)
    hidden = torch.nn.functional.gelu(torch.tensor(x) @ weights)
    probabilities, sums = library["relax_network"](x)
    assert_close(probabilities, hidden.softmax(1).numpy())
    assert_close(sums, -hidden[:, :6].cumsum(1).numpy())


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("needs_the_runtime", "needs TVM's runtime"),
        ("quarter_precision", "float8_e4m3fn"),
        ("sum_where", "which TVM ignores"),
        ("sum_from", "which TVM ignores"),
        ("accumulates", 'reads "c" before it writes it'),
    ],
)
def test_what_cannot_be_compiled_is_refused(tmp_path, name, reason):
    with pytest.raises(tvmpack.CompileError, match=reason):
        support.build(tmp_path, {name: {"python": f"{SOURCE}:{name}"}})
