"""Quick, seeded runs of the scripts in reliability/, on the C runtime and the loader."""

import random
from unittest import mock

import faults
import fuzz_c
import guard_pages
import guarded_models
import harness
import kernel_cases
import pytest
import sanitizers
import soak

from tvmpack import dims


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    return harness.build(tmp_path_factory.mktemp("reliability"), harness.SANITIZERS)


@pytest.mark.parametrize("target", fuzz_c.TARGETS)
def test_fuzzing(bundles, tmp_path, target):
    assert fuzz_c.fuzz(target, bundles["address"], tmp_path, runs=3000) == 3000


@pytest.mark.parametrize("kind", ["address", "thread"])
def test_sanitizers(bundles, tmp_path, kind):
    assert len(sanitizers.check(tmp_path, kind, bundles[kind], 0.005)) >= 12


def test_each_request_may_fail(tmp_path):
    failed = faults.inject(tmp_path, "cpu")
    assert {"calloc", "posix_memalign", "mmap", "pthread_create", "open"} <= set(failed)


@pytest.fixture(scope="module")
def soak_program(bundles):
    return harness.soak_program(bundles["plain"].parent / "soak", bundles["plain"])


@pytest.mark.parametrize("name", soak.IN_C)
def test_long_use_from_c(bundles, soak_program, name):
    rounds = {"calls": 5000, "forks": 5}.get(name, 40)
    soak.in_c(soak_program, name, bundles["plain"], rounds)


@pytest.mark.parametrize("name", soak.IN_PYTHON)
def test_long_use_from_python(bundles, name):
    getattr(soak, name)(bundles["plain"], 5000 if name == "calls" else 40)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """The cases and their bundle, in which the tensors of "control" are said to be too short."""
    chance = random.Random(1)
    layers = {
        **guarded_models.random_layers(chance, 1),
        # Its last channel is summed alone, in pixels that are in a run or not as the work is cut.
        "depthwise": kernel_cases.convolution(
            [1, 33, 7, 31], [33, 1, 5, 5], "<group=33, pads=[2,2,2,2]>"
        ),
        "control": kernel_cases.case("y = Neg(x)", {"x": [1009]}),
    }
    cases = guarded_models.of(layers)
    shortened = mock.Mock(product=lambda shape: dims.product(shape) - int(tuple(shape) == (1009,)))
    with mock.patch.object(guard_pages, "dims", shortened):
        folder = tmp_path_factory.mktemp("guarded")
        return cases, guard_pages.build(folder, cases, "llvm -mcpu=native", choices=1)


def test_kernels_stay_between_their_guard_pages(guarded):
    cases, bundle = guarded
    sound = {name: case for name, case in cases.items() if name != "control"}
    assert guard_pages.check(bundle, sound, seed=1, sizes=8) >= 15


def test_the_guard_pages_catch_one_element_too_many(guarded):
    cases, bundle = guarded
    with pytest.raises(AssertionError, match="touches byte 4032 of the 4032 of its tensor 0"):
        guard_pages.check(bundle, {"control": cases["control"]}, seed=1, sizes=0)
