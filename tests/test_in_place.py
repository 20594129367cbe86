"""A product writes over its residual only where nothing needs the old values."""

import json

import pytest
import support
from kernel_cases import ROWS, case, residuals
from support import normal

import tvmpack


def block(middle, rows=70, depth=24, sizes=({},)):
    """`middle` computes r from s, and from t, which has `depth` columns."""
    body = f"s = MatMul(x, w)  t = MatMul(s, down)  {middle}  y = MatMul(r, last)"
    shapes = {"w": (5, 70), "down": (70, depth), "last": (70, 3)}
    shapes |= {"square": (70, 70)} if "square" in middle else {"up": (depth, 70)}
    weights = {name: normal(*shape, scale=shape[0] ** -0.5) for name, shape in shapes.items()}
    return case(body, {"x": [rows, 5]}, sizes, **weights)


RESIDUAL = "p = MatMul(t, up)  r = Add(p, s)"
# Each has the count of calls that write a slot which they read.
CASES = {
    "plain": (block(RESIDUAL), 1),
    "open_rows": (block(RESIDUAL, "m", sizes=ROWS), 1),
    "blocks_of_depth": (block(RESIDUAL, depth=2500), 1),
    "larger_than_the_cache": (block(RESIDUAL, rows=20011), 1),
    "read_twice": (block("p = MatMul(t, up)  q = Mul(p, s)  r = Add(q, s)"), 1),
    "convolutions": (residuals([2, 5, 19, 17]), 2),
    "also_an_operand": (block("p = MatMul(s, square)  r = Add(p, s)"), 0),
    "transposed": (block("p = MatMul(t, up)  u = Transpose(s)  r = Add(p, u)"), 0),
    "read_later": (block("p = MatMul(t, up)  q = Add(p, s)  r = MatMul(q, s)"), 0),
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    models = {name: each.model for name, (each, _) in CASES.items()}
    (built,) = support.build(tmp_path_factory.mktemp("in_place"), models).values()
    return built


@pytest.mark.parametrize("name", CASES)
def test_results_are_right(bundle, name):
    each, _ = CASES[name]
    for threads in (1, 3):
        for feed in each.feeds:
            actual = tvmpack.load(bundle, threads)[name](feed)
            support.assert_close(actual, *support.reference(each.model, feed))


@pytest.mark.parametrize("name", CASES)
def test_which_products_overwrite(bundle, name):
    entry = json.loads((bundle.path / bundle.manifest["plan"]).read_text())["entries"][name]

    def slots(numbers):
        return {entry["tensors"][number]["slot"] for number in numbers} - {None}

    overwriting = [call for call in entry["calls"] if slots(call["reads"]) & slots(call["writes"])]
    assert len(overwriting) == CASES[name][1]
