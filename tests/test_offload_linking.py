"""Vendors' sources and libraries reach the bundle, and the examples work as their page says."""

import ctypes.util
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import sdks
from classic_executor import GraphExecutor
from support import ROOT, assert_close, build, cli, model, normal, require_program

from tvmpack.bundle import Bundle

EXAMPLES = ROOT / "configs/offloads"
W, X, Y = np.random.default_rng(0).integers(-999, 999, (3, 2, 2), "int32")


@pytest.fixture(scope="module")
def imp(tmp_path_factory):
    """The example's bundles, far from where they and the vendor's libraries were made."""
    root = tmp_path_factory.mktemp("imp")
    folder = shutil.copytree(EXAMPLES / "imp", root / "imp", ignore=shutil.ignore_patterns("dist"))
    require_program("riscv64-linux-gnu-gcc")
    sdk = sdks.poky(root / "sdk")
    subprocess.run([require_program("make"), "-sC", folder], check=True)
    variables = {
        "IMP_CC": str(next(sdk.rglob("aarch64-poky-linux-gcc"))),
        "IMP_SYSROOT": str(sdk / "sysroots/cortexa57-poky-linux"),
    }
    result = cli("build", folder / "imp.yaml", "--out", root / "built", env=variables)
    assert result.returncode == 0, result.stderr
    shutil.rmtree(folder)
    return (root / "built").rename(root / "moved here")


@pytest.mark.parametrize(("target", "machine"), [("board", "aarch64"), ("riscv", "riscv64")])
def test_the_imp_example_runs_on_a_board(imp, target, machine, tmp_path):
    bundle = Bundle.open(imp / target)
    parts = {"imp_compiled.so", "imp_graph.json", "imp_param.params", "libImp.so"}
    assert parts < {file.name for file in bundle.files}
    assert "libImp.so" not in bundle.manifest["needs"]["libraries"]
    assert cli("program", bundle.path).returncode == 0
    files = [tmp_path / f"{name}.npy" for name in ("w", "x", "y", "out")]
    for file, array in zip(files, (W, X, Y), strict=False):
        np.save(file, array)
    qemu = [require_program(f"qemu-{machine}"), "-L", f"/usr/{machine}-linux-gnu"]
    result = subprocess.run(
        [*qemu, bundle.path / "imp-run", "run", "imp", *files[:3], "--outputs", files[3]],
        env={**os.environ, "IMP_REPORT": "1"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "imp: 2 calls\n")
    assert_close(np.load(files[-1]), (W + X) * Y)

    # A runner is sent the vendor's library too.
    np.savez(tmp_path / "in.npz", w=W, x=X, y=Y)
    files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"]
    result = cli("run", bundle.path, "imp", *files)
    assert result.returncode == 0, result.stderr
    assert_close(*np.load(tmp_path / "out.npz").values(), (W + X) * Y)


def test_the_imp_example_needs_no_sdk(tmp_path):
    ignored = shutil.ignore_patterns("dist")
    folder = shutil.copytree(EXAMPLES / "imp", tmp_path / "imp", ignore=ignored)
    require_program("riscv64-linux-gnu-gcc")
    subprocess.run([require_program("make"), "-sC", folder], check=True)
    result = cli("check", folder / "imp.yaml")
    assert result.returncode == 0, result.stderr


def test_the_imp_example_runs_the_classic_way(imp):
    folder = imp / "native"
    executor = GraphExecutor(
        (folder / "imp_graph.json").read_text(),
        folder / "imp_compiled.so",
        (folder / "imp_param.params").read_bytes(),
    )
    calls = ctypes.CDLL(str(folder / "libImp.so")).imp_calls
    before = calls()
    assert_close(*executor.run({"w": W, "x": X, "y": Y}), (W + X) * Y)
    assert calls() == before + 2


def test_the_openblas_example_verifies(tmp_path):
    if not ctypes.util.find_library("openblas"):
        require_program("libopenblas-dev")
    result = cli("verify", EXAMPLES / "openblas/openblas.yaml", "--out", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(cli("inspect", tmp_path / "native", "--json").stdout)
    assert report["entries"]["classify"]["calls"] == {"tvmpack": 3, "openblas": 3}
    assert "libopenblas.so.0" in report["needs"]["libraries"]
    assert not list((tmp_path / "native").glob("libopenblas*"))


SOURCES = {
    "inner.c": "float inner(float x) { return x + 1; }",
    "outer.c": "float inner(float); float outer(float x) { return inner(x) * 2; }",
    "archived.c": "float archived(float x) { return x - 5; }",
    "boxed.cc": """#include <vector>
        extern "C" float boxed(float x) {
            try { return std::vector<float>(2, x).at(x > 1e9 ? 0 : 9); } catch (...) { return -x; }
        }""",
    "vendor.h": "float outer(float), archived(float), boxed(float);",
}


def each_element(expression):
    call = "for (int i = 0; i < {in0.size}; i++) { float x = {in0}[i]; {out0}[i] = @; }"
    return [{"match": "abs", "call": call.replace("@", expression)}]


def test_every_kind_of_part_links_and_needs_only_libc(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    for name, text in SOURCES.items():
        (folder / name).write_text(text)
    gcc = [require_program("gcc"), "-fPIC"]
    require_program("g++")
    for command in (
        [*gcc, "-shared", "inner.c", "-Wl,-soname,libinner.so.3", "-o", "libinner.so"],
        [*gcc, "-shared", "outer.c", "-L.", "-linner", "-o", "nameless.so"],
        [*gcc, "-c", "archived.c"],
        ["ar", "rc", "libarchived.a", "archived.o"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    common = {"headers": "vendor.h", "libraries": ["nameless.so", "libinner.so", "libarchived.a"]}
    offloads = {
        "c": {**common, "rules": each_element("archived(outer(x))")},
        "cxx": {**common, "sources": "boxed.cc", "rules": each_element("boxed(outer(x))")},
    }
    offloads["c"]["targets"] = {"static": {"libraries": [], "sources": list(SOURCES)[:3]}}
    targets = {
        "zig": {"target": "llvm", "offload": "c"},
        "gcc": {"target": "llvm", "offload": "cxx", "toolchain": "gcc"},
        "static": {"target": "llvm", "offload": "c", "library": "static"},
    }
    proto = model("f (float[5] x) => (float[5] y) { y = Abs(x) }")
    bundles = build(
        folder, {"f": proto}, offloads=offloads, targets=targets, out=str(tmp_path / "out")
    )
    shutil.rmtree(folder)
    x = normal(5)
    np.savez(tmp_path / "in.npz", x=x)
    expected = {"zig": (x + 1) * 2 - 5, "gcc": (x + 1) * -2, "static": (x + 1) * 2 - 5}
    for name, bundle in bundles.items():
        files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"]
        result = cli("run", bundle.path, "f", *files)
        assert result.returncode == 0, result.stderr
        assert_close(np.load(tmp_path / "out.npz")["y"], expected[name])
        for library in bundle.manifest["needs"]["libraries"]:
            assert re.match(r"lib(c|m|dl|pthread)\.so|ld-linux", library)
    assert {"nameless.so", "libinner.so.3"} < set(bundles["zig"].manifest["files"])
