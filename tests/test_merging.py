"""Several functions and variants in one library: dispatch, and what they share."""

import itertools

import numpy as np
import pytest
from support import assert_close, build, model, normal

import tvmpack

WEIGHT = normal(128, 128)
RANGES = {"fixed": {"dims": {"n": 4}}, "bounded": {"dims": {"n": "1..8"}}, "open": {}}
ORDERS = list(itertools.permutations(RANGES))
NEGATE = model("g (float[n] x) => (float[n] y) { y = Neg(x) }")


def dense(name, weight, rows="n"):
    text = f"g (float[{rows}, 128] x) => (float[{rows}, 128] y) {{ y = MatMul(x, {name}) }}"
    return model(text, **{name: weight})


@pytest.fixture(scope="module")
def lib(tmp_path_factory):
    functions = {
        f"f{i}": {"model": NEGATE, "variants": {f"f{i}_{kind}": RANGES[kind] for kind in order}}
        for i, order in enumerate(ORDERS)
    }
    halves = {"low": {"dims": {"n": "1..8"}}, "high": {"dims": {"n": "8..16"}}}
    functions["halves"] = {"model": NEGATE, "variants": halves}
    settled = {"left": RANGES["bounded"], "right": RANGES["bounded"], "four": RANGES["fixed"]}
    functions["settled"] = {"model": NEGATE, "variants": settled}
    return tvmpack.load(build(tmp_path_factory.mktemp("variants"), functions)["native"])


@pytest.mark.parametrize("number", range(len(ORDERS)))
def test_the_most_specific_variant_runs_whatever_the_order(lib, number):
    function = lib[f"f{number}"]
    for size, kind in [(4, "fixed"), (1, "bounded"), (8, "bounded"), (9, "open"), (0, "open")]:
        x = normal(size)
        assert function.resolve(x).name == f"f{number}_{kind}"
        assert_close(function(x), -x, 0)


def test_a_variant_called_by_name_is_not_dispatched(lib):
    assert lib["f0_open"].resolve(normal(4)).name == "f0_open"
    with pytest.raises(tvmpack.ArgumentError, match=r'f0_fixed: input "x" must be float32\[4\]'):
        lib["f0_fixed"](normal(5))


def test_a_tie_names_the_candidates(lib):
    assert [lib["halves"].resolve(normal(n)).name for n in (7, 9)] == ["low", "high"]
    with pytest.raises(tvmpack.ArgumentError, match="fit equally well: low, high;"):
        lib["halves"](normal(8))


def test_a_tie_among_looser_variants_does_not_matter(lib):
    assert lib["settled"].resolve(normal(4)).name == "four"


def test_when_no_variant_fits_each_says_why(lib):
    with pytest.raises(tvmpack.ArgumentError, match=r"(?s)low: .* 1\.\.8\n.*high: .* 8\.\.16"):
        lib["halves"](normal(17))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    variants = {"varied_few": {"dims": {"n": 3}}, "varied_any": {}}
    functions = {
        "original": dense("w", WEIGHT, 3),
        "renamed": dense("other", WEIGHT, 3),
        "retrained": dense("w", -WEIGHT, 3),
        "varied": {"model": dense("w", WEIGHT), "variants": variants},
    }
    return build(tmp_path_factory.mktemp("shared"), functions)["native"]


def test_identical_kernels_are_compiled_once(shared):
    calls = {name: entry["calls"] for name, entry in shared.manifest["entries"].items()}
    assert calls["original"] == calls["renamed"] == calls["retrained"] == calls["varied_few"]
    assert shared.manifest["kernels"] == len({*calls["original"], *calls["varied_any"]})


def test_identical_weights_are_stored_once(shared):
    assert shared.manifest["weights"] == 2
    assert (shared.path / shared.manifest["params"]).stat().st_size < 2.1 * WEIGHT.nbytes


def test_weights_with_the_same_name_are_kept_apart(shared):
    lib, x = tvmpack.load(shared), normal(3, 128)
    for name in lib:
        assert_close(lib[name](x), np.dot(x, -WEIGHT if name == "retrained" else WEIGHT))
