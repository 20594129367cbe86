"""`bench --profile` beside the machine's limits, and `bench --against` beside other runtimes."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import support
from shipping import command
from support import cli, model, normal

import tvmpack
from tvmpack.bench import against, limits, roofline, runtimes, timing
from tvmpack.bench.sides import Side, SideError, race
from tvmpack.errors import BundleError

QUANTISED = """g (float[4, 32] x) => (float[4, 16] y) {
    q = QuantizeLinear(x, step, zero)  p = MatMulInteger(q, w, zero)  f = Cast<to=1>(p)
    y = Mul(f, scale) }"""
# Pairs of these, times bytes near 200, overflow 16 bits.
BYTES = {
    "w": np.int8(127 * np.sign(normal(32, 16))),
    "step": np.float32(1 / 32),
    "zero": np.uint8(200),
}
DENSE = "g (float[n, 32] x) => (float[n, 48] y) {p = MatMul(x, w)\n y = Relu(p)}"
FUNCTIONS = {
    "quantised": model(QUANTISED, **BYTES, scale=np.float32(1)),
    "dense": model(DENSE, w=normal(32, 48)),
    "rows": model(
        "g (int64[n] ids) => (float[n, 16] y) {y = Gather(table, ids)}", table=normal(1000, 16)
    ),
    "conv": model(
        "g (float[1, 64, 34, 34] x) => (float[1, 64, 32, 32] y) {y = Conv(x, w)}",
        w=normal(64, 64, 3, 3),
    ),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    support.build(folder, FUNCTIONS)
    return folder


def bench(project, *options, code=0, env=None):
    arguments = ["bench", "dist/native", *options, "--seconds", 0, "--threads", 1]
    result = cli(*arguments, cwd=project, env=env)
    assert result.returncode == code, result.stdout + result.stderr
    return result


def test_a_profile_counts_work_and_bytes_at_the_calls_sizes(project):
    printed = bench(project, "--profile", "--dim", "n=10", "--json").stdout
    entries = {entry["entry"]: entry for entry in json.loads(printed)["entries"]}
    (dense,), (rows,) = entries["dense"]["kernels"], entries["rows"]["kernels"]
    assert dense["operations"] == 2 * 10 * 32 * 48
    assert dense["bytes"] == 4 * (10 * 32 + 32 * 48 + 10 * 48)
    assert (rows["bytes"], rows["bound"]) == (8 * 10 + 2 * 4 * 10 * 16, "bandwidth")
    conv = max(entries["conv"]["kernels"], key=lambda kernel: kernel["operations"])
    # Winograd's multiplications are what the CPU does: 36 for 16 outputs, or 16 for 4.
    assert conv["operations"] / (2 * 32 * 32 * 64 * 64) in (36 / 16, 16 / 4)
    peak = entries["conv"]["limits"]["operations_per_second"]["float32"]
    assert conv["bound"] == "compute"
    assert conv["share_of_limit"] == pytest.approx(
        conv["operations"] / peak / conv["total_ms"] * 1e3
    )


def test_weights_move_at_the_rate_of_the_whole_models_footprint(project):
    library = tvmpack.load(project / "dist/native", 1)
    result = timing.measure(library, "dense", {"x": normal(1, 32)}, 0, profile=True)
    (kernel,) = result.kernels
    result = replace(result, kernels=[replace(kernel, total_ms=1000)], call_runs=[2, 0])
    demands = [roofline.Demand(kernel.kernel, 1, "float32", 100, 200)]
    demands.append(roofline.Demand("never run", 0, "float32", 5000, 0))
    found = limits.Limits({"float32": 1e9}, {128: 8000.0, 4096: 1000.0, 8192: 10.0})
    (judged,) = roofline.judged(result, demands, found).kernels
    assert (judged.bound, judged.bytes) == ("bandwidth", 600)
    assert judged.share_of_limit == pytest.approx(2 * (100 / 1000 + 200 / 8000))


def test_an_older_bundle_still_has_its_times(project, tmp_path):
    bundle = shutil.copytree(project / "dist/native", tmp_path / "dist/native")
    manifest = json.loads((bundle / "manifest.json").read_text())
    plan = json.loads((bundle / manifest["plan"]).read_text())
    for call in (call for entry in plan["entries"].values() for call in entry["calls"]):
        del call["cost"]
    (bundle / manifest["plan"]).write_bytes(content := json.dumps(plan).encode())
    identity = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    manifest["files"][manifest["plan"]] = identity
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    result = bench(tmp_path, "dense", "--profile")
    assert "kernel of dense" in result.stdout and "of limit" not in result.stdout
    assert "too old" in result.stderr


def test_a_runner_measures_the_limits_and_its_failure_is_said(project, tmp_path):
    bundle = tvmpack.load(project / "dist/native").bundle
    found = limits.of_cpu(bundle, 2, [1 << 14], ["env"], None)
    assert found.operations_per_second["float32"] > 0 and list(found.bytes_per_second) == [1 << 14]
    with pytest.raises(BundleError, match="no result"):
        limits.of_cpu(bundle, 1, [1 << 14], ["false"], None)


@pytest.mark.parametrize("prefix", ["", "aarch64-linux-gnu-", "riscv64-linux-gnu-"])
def test_the_probe_compiles_cleanly(prefix, tmp_path):
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-c", "-o", tmp_path / "limits.o"]
    source = Path(limits.__file__).with_suffix(".c")
    subprocess.run([support.require_program(f"{prefix}gcc"), *flags, source], check=True)


def test_peers_agree_and_send_no_telemetry(project, tmp_path):
    support.require_module("openvino")
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(tmp_path / 'sent')!r}, 'w')")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    options = ["dense", "--against", "onnxruntime,openvino,torch", "--recipe", "recipe.yaml"]
    result = json.loads(bench(project, *options, "--json", env=env).stdout)
    assert [race["peer"] for race in result["peers"]] == ["onnxruntime", "openvino"]
    for each in result["peers"]:
        assert each["agreement"]["difference"] < 1e-5 and each["precision"] == "exact"
        assert each["speed"] == pytest.approx(each["median_ms"] / each["tvmpack_ms"])
    (missing,) = result["not_run"]
    assert missing["peer"] == "torch" and ".pt2" in missing["reason"]
    assert not (tmp_path / "sent").exists()
    subprocess.run([sys.executable, "-c", "import openvino"], env=os.environ | env, check=True)
    assert (tmp_path / "sent").exists()


def test_onnx_runtime_is_silenced_before_it_loads(tmp_path):
    (tmp_path / "onnxruntime.py").write_text(
        "import os; print(os.environ['ORT_DISABLE_TELEMETRY'])\n"
        "def disable_telemetry_events(): print('off')"
    )
    env = {**os.environ, "ORT_DISABLE_TELEMETRY": "0"}
    command = [sys.executable, "-c", "from tvmpack import telemetry; telemetry.onnxruntime()"]
    assert subprocess.check_output(command, cwd=tmp_path, env=env).split() == [b"1", b"off"]
    sources = [p for top in ("tvmpack", "benchmarks") for p in (support.ROOT / top).rglob("*.py")]
    plain = [f"{how} {name}" for how in ("import", "from") for name in ("onnxruntime", "openvino")]
    lines = [line.strip() for path in sources for line in path.read_text().splitlines()]
    assert not [line for line in lines if line.startswith(tuple(plain))]


def test_another_model_differs(project):
    onnx.save(model(DENSE, w=normal(32, 48) * 1.001), project / "other.onnx")
    options = ["--against", "onnxruntime", "--model", "other.onnx", "--junit", "peers.xml"]
    result = bench(project, "dense", *options, code=1)
    assert 'failures="1"' in (project / "peers.xml").read_text()
    assert "DIFFERS" in result.stdout and "differ by 1e-03" in result.stderr


def test_a_quantised_model_is_judged_as_verify_judges_it(project, tmp_path):
    def judged(*options, code=0):
        printed = bench(folder, "quantised", "--against", "onnxruntime", *options, code=code).stdout
        return json.loads(printed)["peers"][0]["agreement"]

    folder = shutil.copytree(project, tmp_path / "project")
    assert judged("--json", "--model", "quantised.onnx")["verified"] is True
    # Within the limit for peers, but wrong.
    onnx.save(model(QUANTISED, **BYTES, scale=np.float32(1.02)), folder / "quantised.onnx")
    assert judged("--json", "--recipe", "recipe.yaml", code=1)["verified"] is False
    assert cli("verify", "recipe.yaml", cwd=folder).returncode == 1


@pytest.mark.parametrize(("scale", "result"), [(1, "verified"), (2, "DIFFERS")])
def test_a_peer_that_is_far_off_fails_no_right_bundle(
    project, tmp_path, monkeypatch, scale, result
):
    """Whether a real peer's sums saturate depends on the CPU, so this one's results are spoilt."""

    def spoiling(sides, *arguments):
        race(sides, *arguments)
        sides[1].outputs[0] = -sides[1].outputs[0]

    monkeypatch.setattr(against, "race", spoiling)
    onnx.save(model(QUANTISED, **BYTES, scale=np.float32(scale)), path := tmp_path / "q.onnx")
    options = "--against", "onnxruntime", "--model", path, "--seconds", 0, "--threads", 1
    code, printed, said = command("bench", project / "dist/native", "quantised", *options)
    assert code == (result == "DIFFERS")
    assert printed.split()[-1] == result and ("passes verify's check" in said) == (scale == 1)


def test_torch_runs_its_own_file(project):
    import torch

    layers = torch.nn.Sequential(torch.nn.Linear(32, 48, bias=False), torch.nn.ReLU())
    layers[0].weight.data = torch.from_numpy(normal(32, 48).T.copy())
    torch.export.save(torch.export.export(layers, (torch.zeros(5, 32),)), project / "dense.pt2")
    terms = runtimes.Terms(project / "dense.pt2", {"x": normal(5, 32)}, torch.get_num_threads())
    with torch.enable_grad():
        (result,) = runtimes.open_torch(terms).run()
    support.assert_close(result, np.maximum(normal(5, 32) @ normal(32, 48), 0))


def test_missing_peers_and_models_are_named(project, monkeypatch):
    library = tvmpack.load(project / "dist/native", 1)
    cases = {"dense": {"x": normal(2, 32)}}
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(tvmpack.InputError, match="pip install openvino"):
        against.compare(library, cases, ["openvino"], None, [project / "dense.onnx"], 0)
    with pytest.raises(tvmpack.InputError, match="openvino"):
        against.parse_peers("openvin")
    assert "--recipe" in bench(project, "--against", "torch", code=2).stderr


def test_rounded_results_are_judged_by_their_mean_difference():
    def side(values, precision="exact"):
        return SimpleNamespace(outputs=[np.array(values, "float32")], precision=precision)

    assert not against.agreement(side([1, 2]), side([1, 2.01]), False).agrees
    assert against.agreement(side([1, 2]), side([1, 2.01], "bf16"), False).agrees
    assert not against.agreement(side([1, 2]), side([2, 1]), True).agrees
    assert against.agreement(side([1, 2]), side([1, np.nan]), True).difference is None


def test_a_side_is_stopped_between_turns_and_its_death_is_an_error(project):
    terms = runtimes.Terms(project / "dist/native", {"x": normal(2, 32)}, 2)
    with Side("ours", partial(runtimes.open_bundle, terms, "dense")) as side:
        race([side.open()], 2, 0)
        status, deadline = Path(f"/proc/{side._process.pid}/status"), time.monotonic() + 20
        while "T (stopped)" not in status.read_text():
            assert time.monotonic() < deadline
        assert len(side.times) == 2
        side._process.kill()
        with pytest.raises(SideError, match="ours died"):
            side.take_turn(0)


def test_onnx_runtime_gets_the_sizes_that_the_bundle_fixes(project):
    terms = runtimes.Terms(project / "dense.onnx", {"x": normal(5, 32)}, 1)
    (result,) = runtimes.open_onnxruntime(terms).run()
    support.assert_close(result, np.maximum(normal(5, 32) @ normal(32, 48), 0))


def test_the_benchmark_page_shows_a_missed_bar(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(support.ROOT / "benchmarks")
    from peers_table import ROWS, Result, markdown, misses, put_into

    times = {"onnxruntime": 13.0, "openvino": 11.0}
    results = [
        Result(row, "resnet50", "R", 1, 10, times, {}, [], 0) for row in ("untuned", "tuned")
    ]
    assert list(misses(results)) == ["float32, tuned: R on 1 thread is 1.100×, below 1.20×"]
    assert len(list(misses([replace(results[0], ms=12)]))) == 1  # the mean's bar alone
    page = shutil.copy(support.ROOT / "docs/benchmarks.md", tmp_path / "page.md")
    for _ in range(2):
        put_into(page, markdown(results, dict.fromkeys(ROWS, 1), "a CPU", 1))
    assert page.read_text().count("| 10.00 | 1.10× | 1.20×: **missed** |") == 1
