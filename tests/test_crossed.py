"""Winograd's inner product, which tuning may choose, is as exact as a layer has to be."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import support
from kernel_cases import ROWS, SAME, case, convolution, dense
from support import normal

import tvmpack
from tvmpack.compiler.lower import ProgramBuilder
from tvmpack.compiler.schedules.cpu.machine import machine_for
from tvmpack.compiler.tasks import lower
from tvmpack.recipe import load_jobs
from tvmpack.tuning_records import Record

FLAGS = {"avx", "avx2", "fma"}
pytestmark = pytest.mark.skipif(
    not FLAGS.issubset(Path("/proc/cpuinfo").read_text().split()), reason="this CPU lacks avx2"
)
DEPTH, COLUMNS = 1040, 45
PLAIN = normal(DEPTH, COLUMNS)
BY_DEPTH, BY_COLUMN = (10 ** normal(size, scale=4) for size in (DEPTH, COLUMNS))
DENSE = {
    "plain": PLAIN,
    "positive": np.abs(PLAIN),
    "uneven": PLAIN * BY_DEPTH[:, None] * BY_COLUMN,
    "dead": PLAIN * (np.arange(DEPTH) % 2)[:, None].astype("f") * (np.arange(COLUMNS) % 3 > 0),
}
LEFT_ALONE = {
    "identity": np.eye(DEPTH, COLUMNS, dtype="float32"),
    "blocks": PLAIN * (np.arange(DEPTH)[:, None] % 2 == np.arange(COLUMNS) % 2),
    "infinite": np.where(PLAIN > 3.5, np.inf, PLAIN),
}
LAYERS = {
    "rows": dense("m", 48, 70, ROWS),
    "strided": convolution([2, 16, 9, 9], [40, 16, 3, 3], f"{SAME[:-1]}, strides=[2,2]>"),
}
X = normal(7, DEPTH, seed=3)
INPUTS = {
    "normal": X,
    "positive": np.abs(X),
    "one_hot": np.eye(7, DEPTH, dtype="float32"),
    "outliers": X * np.where(np.arange(DEPTH) < 2, 1e4, 1).astype("float32"),
    "against_the_weights": X / BY_DEPTH,
    "rows_of_all_sizes": X * np.float32(10) ** np.arange(-15, 15, 4.5, "float32")[:, None],
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    weights = DENSE | LEFT_ALONE
    models = {n: case("y = MatMul(x, w)", {"x": X.shape}, w=w).model for n, w in weights.items()}
    models |= {name: layer.model for name, layer in LAYERS.items()}
    folder, targets = tmp_path_factory.mktemp("crossed"), {"t": {"target": "llvm -mcpu=x86-64-v3"}}
    recipe = support.write_recipe(folder, models, targets=targets, tuning="all.tuning")
    (job,), level = load_jobs(recipe), SimpleNamespace(machine=machine_for("x86_64", FLAGS))
    entries = lower(job, [level], ProgramBuilder(job, []), {}, lambda _: None)
    lines = (
        Record("x86_64/x86-64-v3", "layer", signature, 1, 1.1, (("sums", "crossed"),)).line()
        for layers in entries
        for signature in layers.choices
    )
    (folder / "all.tuning").write_text("\n".join(lines))
    return tvmpack.load(tvmpack.build(recipe)["t"].path, 3)


def test_only_dense_weights_are_crossed(library):
    entries = library.bundle.manifest["entries"]
    counts = {name: len(entries[name]["calls"]) for name in [*DENSE, *LEFT_ALONE, "rows"]}
    assert counts == dict.fromkeys([*DENSE, "rows"], 2) | dict.fromkeys(LEFT_ALONE, 1)


@pytest.mark.parametrize("name", LAYERS)
def test_layers(library, name):
    for feed in LAYERS[name].feeds:
        support.assert_close(library[name](feed), *support.reference(LAYERS[name].model, feed))


@pytest.mark.parametrize("name", DENSE)
def test_each_result_is_exact_beside_its_own_terms(library, name):
    """That is stricter than beside the tensor's largest: no row or column spoils another."""
    weights = DENSE[name].astype("float64")
    for kind, x in INPUTS.items():
        error = np.abs(library[name](x) - x @ weights)
        # A single term may be small by chance, so each weight counts as a typical one.
        typical = BY_DEPTH[:, None] * BY_COLUMN if name == "uneven" else weights != 0
        assert (error <= 2e-5 * np.sqrt(x.astype("float64") ** 2 @ typical**2.0)).all(), kind


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_what_is_not_finite_stays_so_and_stays_in_its_row(library, special):
    x = X.copy()
    x[2, 5], x[4] = special, 0
    for name in ("plain", "dead"):
        y = library[name](x)
        assert not np.isfinite(y[2]).any()
        assert not y[4].any()
        support.assert_close(np.delete(y, 2, 0), np.delete(x, 2, 0) @ DENSE[name])


def test_results_near_the_largest_float_stay_finite(library):
    x = np.eye(*X.shape, dtype="float32") * np.float32(6e37)
    support.assert_close(library["plain"](x), x @ PLAIN)
