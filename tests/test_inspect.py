"""The inspect command, on bundles that this machine need not be able to load."""

import json
import shutil

import pytest
import support
from support import cli, model, normal

import tvmpack
from tvmpack.inspection import inspect

DENSE = "g (float[n,8] x) => (float[n,16] y) { p = MatMul(x, w)  y = Relu(p) }"
FUNCTIONS = {
    "dense": {"model": model(DENSE, w=normal(8, 16)), "dims": {"n": "1..32"}},
    "negate": model("g (int32[4] x) => (int32[4] y) { y = Neg(x) }"),
}
TARGETS = {
    "board": {"target": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76", "library": "static"},
    "gpu": {"target": "cuda -libs=cublas", "archs": ["sm_80", "sm_90"], "cuda_graph": True},
}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    return support.build(tmp_path_factory.mktemp("inspect"), FUNCTIONS, targets=TARGETS)


def test_a_foreign_static_library_needs_only_its_manifest(bundles, tmp_path):
    shutil.copy(bundles["board"].path / "manifest.json", tmp_path)
    report = json.loads(cli("inspect", tmp_path, "--json").stdout)
    assert (report["library_kind"], report["target"]["triple"]) == (
        "static",
        "aarch64-unknown-linux-gnu",
    )
    sizes = {file.name: {"bytes": file.stat().st_size} for file in bundles["board"].files[:-1]}
    assert report["files"] == sizes
    assert report["needs"]["gpu"] is None
    assert report["entries"]["negate"]["calls"] == {"tvmpack": 1}
    text = cli("inspect", tmp_path).stdout
    for part in ("cortex-a76", "dotprod", "x: float32[n, 8]", "n: 1..32", "y: int32[4]", "glibc"):
        assert part in text
    assert "CUDA" not in text


def test_a_gpu_bundle_says_where_calls_run_and_why_not_in_a_graph(bundles):
    report = inspect(bundles["gpu"])
    assert report["entries"]["dense"]["calls"] == {"tvmpack": 1, "cublas": 1}
    assert report["needs"]["gpu"]["archs"] == ["sm_80", "sm_90"]
    needs, dense, negate = cli("inspect", bundles["gpu"].path).stdout.split("\nEntry ")
    assert all(part in needs for part in ("sm_80, sm_90", "compute_90", "cuBLAS", "NVIDIA"))
    assert "1 on tvmpack's kernels, 1 on cuBLAS\n  CUDA graph  replayed" in dense
    assert "not replayed: a single kernel" in negate


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield (*path, key)
        if isinstance(item, (dict, list)):
            yield from places(item, (*path, key))


def test_damage_anywhere_in_the_manifest_is_named_or_changes_nothing(bundles, tmp_path):
    whole = {**inspect(bundles["gpu"]), "bundle": str(tmp_path)}
    for *parents, key in places(bundles["gpu"].manifest):
        part = manifest = json.loads(json.dumps(bundles["gpu"].manifest))
        for parent in parents:
            part = part[parent]
        part[key] = 0.5
        (tmp_path / "manifest.json").write_text(json.dumps(manifest))
        try:
            assert inspect(tmp_path) == whole
        except tvmpack.BundleError as error:
            assert "manifest.json is damaged" in str(error)


def test_a_damaged_manifest_gives_a_message_and_an_exit_code(bundles, tmp_path):
    text = (bundles["gpu"].path / "manifest.json").read_text()
    for damaged, detail in [(text[:99], ""), (text.replace('"dims"', '"dim"'), "dense.dims")]:
        (tmp_path / "manifest.json").write_text(damaged)
        result = cli("inspect", tmp_path)
        assert (result.returncode, result.stdout) == (5, "")
        assert "manifest.json is damaged" in result.stderr and detail in result.stderr
