"""What fails a pipeline: budgets, and JUnit reports as a CI system reads them."""

import json
import shutil

import pytest
import shipping
from junitparser import JUnitXml
from shipping import answer, command
from support import model, write_recipe

from tvmpack.loader import function as loader


@pytest.fixture
def bundle(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shipping.project(tmp_path_factory) / "dist/vendor"


@pytest.fixture
def clock(monkeypatch):
    """The milliseconds of the next measurements. The last one stays."""
    coming = [1.0]

    def time(self, inputs, seconds):
        self(inputs)
        return loader.Timings([(coming.pop(0) if coming[1:] else coming[0]) / 1e3] * 5, {})

    monkeypatch.setattr(loader.Function, "time", time)
    return coming


def record(bundle, change=lambda entry: None):
    baseline = answer("bench", bundle, "--threads", 1)
    change(baseline["entries"][0])
    with open("baseline.json", "w") as file:
        json.dump(baseline, file)
    return ["--threads", 1, "--baseline", "baseline.json"]


def failed(result):
    assert result["passed"] == all(check["passed"] for check in result["budgets"])
    return [(check["entry"], check["figure"]) for check in result["budgets"] if not check["passed"]]


def outcomes(path):
    report = JUnitXml.fromfile(str(path))
    cases = [case for suite in report for case in suite]
    found = {(c.classname, c.name): c.result[0] if c.result else None for c in cases}
    kinds = [type(result).__name__ for result in found.values()]
    counts = [len(found), *map(kinds.count, ("Failure", "Error", "Skipped"))]
    assert counts == [report.tests, report.failures, report.errors, report.skipped]
    return found


def test_latency_may_grow_by_its_margin_and_a_passing_disturbance_is_forgiven(bundle, clock):
    compare = ["bench", bundle, "scale", *record(bundle)]
    for times, options, code in [
        ([1.09], [], 0),
        ([1.11], [], 1),
        ([5, 5, 1], [], 0),
        ([1.4], ["--max-slowdown", "50%"], 0),
        ([1.0], ["--max-ms", 0.9], 1),
    ]:
        clock[:] = times
        assert failed(answer(*compare, *options, code=code)) == [("scale", "median_ms")] * code
    clock[:] = [2]
    code, table, message = command(*compare, "--junit", "reports/bench.xml")
    assert code == 1 and "+100.0%  FAILED" in table and "latency of scale is 2.000 ms" in message
    [failure] = filter(None, outcomes("reports/bench.xml").values())
    assert "over 1.100 ms" in failure.message


@pytest.mark.parametrize("figure", ["library_bytes", "params_bytes", "arena_bytes"])
def test_each_size_may_grow_by_its_margin(bundle, clock, figure):
    options = record(bundle, lambda entry: entry.update({figure: entry[figure] * 9 // 10}))
    assert failed(answer("bench", bundle, *options, code=1)) == [("scale", figure)]
    assert answer("bench", bundle, *options, "--max-growth", "12%")["passed"]


def test_the_size_on_the_device_counts_libraries_and_params(bundle, clock):
    names = ["libsecond.so", "libadder.so.1", "second.params"]
    size = sum((bundle / name).stat().st_size for name in names)
    for name in ("inspect", "bench"):
        assert answer(name, bundle, "--max-size", size)["passed"]
        result = answer(name, bundle, "--max-size", f"{(size - 1) / 1000}kB", code=1)
        assert failed(result) == [(None, "device_bytes")]


def test_an_older_baseline_serves_and_a_lost_entry_fails(bundle, clock):
    options = record(bundle, lambda entry: entry.pop("library_bytes"))
    assert answer("bench", bundle, *options)["passed"]
    options = record(bundle, lambda entry: entry.update(entry="gone"))
    code, _, message = command("bench", bundle, *options)
    assert code == 1 and "gone is in the baseline" in message and "scale is not in" in message


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        (["--threads", 2], "Give --threads 1"),
        (["--dim", "n=3"], "same --dim"),
        (["--max-slowdown", "0.1"], "takes a percentage"),
        (["--max-size", "big"], "takes a size"),
        (["--baseline", "nothing.json"], "cannot read"),
        (["--baseline", __file__], "is no baseline"),
    ],
)
def test_what_cannot_be_compared_never_passes(bundle, clock, options, hint):
    code, _, message = command("bench", bundle, *record(bundle), *options, "--junit", "r.xml")
    assert code == 2 and hint in message
    assert hint in outcomes("r.xml")["tvmpack", "bench"].text


def test_a_baseline_of_other_entries_is_refused(bundle, clock):
    options = record(bundle, lambda entry: entry.update(entry="gone"))
    code, _, message = command("bench", bundle, "scale", *options)
    assert code == 2 and "has none of scale" in message


def test_verify_reports_each_outcome_as_junit(tmp_path_factory, tmp_path):
    project = shutil.copytree(shipping.project(tmp_path_factory), tmp_path / "project")
    changed = model("g (float[n,4] x) => (float[n,4] y) { y = Neg(x) }")
    targets = {name: {"target": "llvm"} for name in ("plain", "vendor")}
    targets["mac"] = {"target": "llvm -mtriple=arm64-apple-darwin"}
    functions = {"scale": changed, "branches": shipping.branches()}
    recipe = write_recipe(project, functions, name="second", targets=targets)
    (project / "dist/vendor/libsecond.so").unlink()

    assert command("verify", recipe, "--junit", tmp_path / "r.xml")[0] == 1
    found = outcomes(tmp_path / "r.xml")
    odd = shipping.ODD.replace("\x1b", "\\x1b")
    assert found["plain", f"branches: y for {odd}[2, 64]"] is None
    assert "against ONNX Runtime" in found["plain", "scale: y for x[7, 4]"].message
    assert type(found["mac", "all entries"]).__name__ == "Skipped"
    broken = found["vendor", "all entries"]
    assert type(broken).__name__ == "Error" and "libsecond.so" in broken.text

    assert command("verify", tmp_path / "none.yaml", "--junit", tmp_path / "r.xml")[0] == 2
    assert list(outcomes(tmp_path / "r.xml")) == [("tvmpack", "verify")]
