"""Run bundles under qemu, under Wine, and through scripts that stand for a board."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, assert_close, cli, model, normal, reference, require_program, write_recipe
from test_c_api import SOURCES, STRICT, first_functions

import tvmpack
from tvmpack.recipe import load_jobs
from tvmpack.runners import launch, open_library
from tvmpack.toolchain.driver import Driver

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")

# Several types, a scalar, two outputs, libm, and an index that can be out of range.
MIXED = model(
    """g (float[n, 32] x, int64[k] rows, float limit) => (float[k, 24] y, bool[k, 24] above) {
        t = MatMul(x, w)  e = Sin(t)  y = Gather(e, rows)  above = Greater(y, limit)
    }""",
    w=normal(32, 24, scale=0.1),
)
# Enough work for several threads, and more bytes than a pipe holds.
INPUTS = {"x": normal(900, 32), "rows": np.array([899, 0, -2]), "limit": np.float32(0.1)[...]}
TARGETS = {
    "aarch64": {"target": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76"},
    "armv7": {"target": "llvm -mtriple=armv7a-linux-gnueabihf -mattr=+neon"},
    "riscv": {"target": "llvm -mtriple=riscv64-linux-gnu -mattr=+v,+zvl256b", "toolchain": "gcc"},
    "musl": {"target": "llvm -mtriple=armv7a-linux-musleabihf"},
    "static": {"target": "llvm -mtriple=aarch64-linux-gnu", "library": "static", "toolchain": "a"},
    "windows": {"target": "llvm -mtriple=x86_64-windows-gnu"},
    "macos": {"target": "llvm -mtriple=arm64-apple-macos"},
    "haswell": {"target": "llvm -mcpu=haswell"},
}


def toolchains():
    """With warnings as errors, which holds the runtime and the program to that on each system."""
    return {
        "strict": {"cflags": STRICT},
        "gcc": {"cc": require_program("riscv64-linux-gnu-gcc"), "cflags": STRICT},
        "a": {"cc": require_program("aarch64-linux-gnu-gcc"), "cflags": STRICT},
    }


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    require_program("qemu-aarch64"), require_program("wine")
    folder = tmp_path_factory.mktemp("runners") / "données 数据"
    folder.mkdir()
    needed = ("scale", "scheduled", "in_parallel")
    functions = {name: f for name, f in first_functions(folder).items() if name in needed}
    targets = {name: {"toolchain": "strict", **target} for name, target in TARGETS.items()}
    keys = {"name": "first", "targets": targets, "toolchains": toolchains()}
    tvmpack.build(write_recipe(folder, {**functions, "mixed": MIXED}, **keys), jobs=2)
    np.savez(folder / "in.npz", **INPUTS)
    return folder


def job_of(project, target):
    return load_jobs(project / "recipe.yaml", [target])[0]


def answer(folder, *arguments, code=0, env=None):
    result = cli(*arguments, "--json", cwd=folder, env=env)
    assert result.returncode == code, result.stderr
    return json.loads(result.stdout)


def assert_right(outputs):
    for actual, expected in zip(outputs, reference(MIXED, INPUTS), strict=True):
        assert_close(actual, expected)


def run_mixed(project, tmp_path, target, *options, code=0, env=None):
    files = ["--inputs", project / "in.npz", "--outputs", tmp_path / "out.npz"]
    bundle = project / "dist" / target
    result = answer(tmp_path, "run", bundle, "mixed", *files, *options, code=code, env=env)
    if code == 0:
        assert_right(np.load(tmp_path / "out.npz").values())
    return result


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(body if body.startswith("#!") else f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("target", "emulator"),
    [
        ("aarch64", "qemu-aarch64"),
        ("armv7", "qemu-arm"),
        ("riscv", "qemu-riscv64"),
        ("musl", "qemu-arm"),
        ("static", "qemu-aarch64"),
        ("windows", "wine"),
    ],
)
def test_a_bundle_alone_finds_its_emulator(project, target, emulator):
    with open_library(project / "dist" / target, threads=3) as library:
        assert (library.runner, library.threads) == ((emulator,), 3)
        assert library.emulator.startswith(emulator)
        assert library.signatures["mixed"].inputs[0].shape == ("n", 32)
        with pytest.raises(tvmpack.ArgumentError, match="an index is out of range"):
            library["mixed"]({**INPUTS, "rows": np.array([900])})
        with pytest.raises(tvmpack.ArgumentError, match=r"but is float64\[900, 32\]"):
            library["mixed"]({**INPUTS, "x": INPUTS["x"].astype("float64")})
        with pytest.raises(tvmpack.ArgumentError, match='input "x" cannot be used'):
            library["scale"](np.array(["text"]))
        assert_right(library["mixed"]({**INPUTS, "x": np.asfortranarray(INPUTS["x"])}))
        x = normal(1000, 4)
        assert_close(library["scheduled"](x), x * 2 + 1)
        assert library["scale"].resolve(x[:1]).name == "scale_one"
        assert library["scale"](x[:0]).shape == (0, 4)


def test_verify_uses_each_toolchain_and_outlasts_a_failing_runner(project, tmp_path):
    log = tmp_path / "log"
    script(tmp_path / "tools/board", f'echo "$PWD $2" > "{log}"; exec qemu-riscv64 "$@"')
    chains = toolchains()
    chains["gcc"]["runner"], chains["broken"] = ["tools/board"], {"runner": ["false"]}
    targets = {"aarch64": {**TARGETS["aarch64"], "toolchain": "broken"}}
    targets |= {name: TARGETS[name] for name in ("riscv", "static", "macos")}
    write_recipe(tmp_path, {"mixed": MIXED}, name="first", targets=targets, toolchains=chains)
    result = answer("/", "verify", tmp_path / "recipe.yaml", "--out", project / "dist", code=5)
    assert {c["target"] for c in result["comparisons"]} == {"riscv", "static"}
    assert all(c["passed"] for c in result["comparisons"])
    assert [item["target"] for item in result["not_checked"]] == ["aarch64", "macos"]
    assert '"false" ended with code 1' in result["error"]["message"]
    assert result["targets"]["static"] == {"runner": ["qemu-aarch64"], "emulated": True}
    assert log.read_text() == f"{tmp_path} serve\n"


def test_verify_fails_on_a_stale_foreign_bundle(project, tmp_path):
    changed = type(MIXED).FromString(MIXED.SerializeToString())
    changed.graph.node[1].op_type = "Cos"
    write_recipe(tmp_path, {"mixed": changed}, targets={"aarch64": TARGETS["aarch64"]})
    result = answer(tmp_path, "verify", "recipe.yaml", "--out", project / "dist", code=1)
    assert not result["passed"]


def test_only_emulated_times_are_labelled(project, tmp_path):
    bench = ["bench", "dist/haswell", "mixed", "--seconds", 0, "--threads", 2, "--profile"]
    disguised = script(tmp_path / "my board", 'exec qemu-x86_64 -cpu Haswell "$@"')
    [local] = answer(project, *bench)["entries"]
    for runner, emulated in [("env", False), (disguised, True)]:
        [entry] = answer(project, *bench, "--runner", runner)["entries"]
        assert (entry["emulated"], entry["runner"]) == (emulated, [str(runner)])
        for key in ("inputs", "threads", "runs", "params_bytes", "arena_bytes"):
            assert entry[key] == local[key]
        assert {k["kernel"] for k in entry["kernels"]} == {k["kernel"] for k in local["kernels"]}
        assert 0 < entry["min_ms"] <= entry["median_ms"] <= entry["p90_ms"]
    assert (local["emulated"], local["runner"]) == (False, [])
    assert "median ms (emulated)" in cli(*bench, "--runner", disguised, cwd=project).stdout


# While a command runs on this "board", the bundle and tvmpack's temporary files are gone.
BOARD = """
echo "Welcome to the board"
mv "$OURS" "$OURS.hidden"
cd "$ON_DEVICE" && env -i PATH="$PATH" TMPDIR="$ON_DEVICE" sh -c "$3"
code=$?
mv "$OURS.hidden" "$OURS"
exit $code
"""


@pytest.mark.parametrize("tool", ["ssh", "adb"])
def test_the_documented_scripts_need_no_shared_files(project, tmp_path, tool):
    manual = (ROOT / "docs/boards.md").read_text()
    runner = script(tmp_path / "run", re.search(f"#!/bin/sh\n# over-{tool}\n[^`]*", manual)[0])
    script(tmp_path / "bin" / tool, f'[ "$1" = push ] && exec cp "$2" "$3"\n{BOARD}')
    ours, board = tmp_path / "ours", tmp_path / "board"
    shutil.copytree(project / "dist/haswell", ours / "dist/haswell")
    shutil.copy(project / "in.npz", ours)
    board.mkdir()
    variables = {"OURS": ours, "TMPDIR": ours, "ON_DEVICE": board, "BOARD": "stand-in"}
    env = {name: str(value) for name, value in variables.items()}
    env["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    assert not run_mixed(ours, tmp_path, "haswell", "--runner", runner, env=env)["emulated"]
    assert not list(board.iterdir())


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("echo 'no route to host' >&2; exit 255", ["ended with code 255", "no route to host"]),
        ("echo 'who are you?'", ["ended with code 0 before", "who are you?"]),
        ("kill -ILL $$", ["died of signal 4"]),
        ("exec sleep 60 >&-", ["hung up"]),
        ("exec sleep 60", ["no answer in 3 seconds"]),
        ("exec yes", ["no answer in 3 seconds"]),
        ('exec "$@" </dev/null', ["before the program answered"]),
        ('"$@" | stdbuf -o0 tr "\\r" "\\n"', ["changed the program's output"]),
        ('stdbuf -o0 tr "\\r" "\\n" | { "$@"; kill $$; }', ["input was changed"]),
        ('stdbuf -o0 head -c 5000 | "$@"', ["while the bundle was in use", "cut short"]),
        (
            f"exec '{sys.executable}' -c 'import os, sys; [*map(os.dup2, os.openpty(), [9, 0])]; "
            'os.execv(sys.argv[1], sys.argv[1:])\' "$@"',
            ["ssh -T"],
        ),
    ],
)
def test_a_faulty_runner_is_explained(project, tmp_path, body, words):
    runner, env = script(tmp_path / "runner", body), {"TVMPACK_RUNNER_TIMEOUT": "3"}
    error = run_mixed(project, tmp_path, "haswell", "--runner", runner, code=5, env=env)["error"]
    assert all(text in f"{error['message']} {error['detail']}" for text in words), error
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize(
    ("target", "runner", "code", "hint"),
    [
        ("haswell", "qemu-x86_64 -cpu Nehalem", 5, "this CPU lacks avx, avx2, fma"),
        ("aarch64", "qemu-aarch64 -cpu cortex-a53", 5, "this CPU lacks fullfp16"),
        ("armv7", "qemu-arm -cpu cortex-a9,neon=off", 5, "this CPU lacks neon"),
        ("riscv", "qemu-riscv64 -cpu rv64,v=false", 5, "this CPU lacks v, zvl256b"),
        ("riscv", "qemu-riscv64 -cpu rv64,v=true,vlen=128", 5, "this CPU lacks zvl256b,"),
        ("haswell", "qemu-aarch64", 5, "before the program answered"),
        ("haswell", "absent-runner", 5, 'cannot start the runner "absent-runner"'),
        ("haswell", "'open", 2, "no closing quotation"),
        ("haswell", " ", 2, "is empty"),
        ("macos", None, 5, "can only be linked"),
    ],
)
def test_refusals(project, tmp_path, target, runner, code, hint):
    options = ["--runner", runner] if runner else []
    assert hint in run_mixed(project, tmp_path, target, *options, code=code)["error"]["message"]


@pytest.mark.parametrize(("target", "package"), [("armv7", "qemu-user"), ("windows", "wine")])
def test_a_missing_emulator_is_named(project, tmp_path, target, package):
    error = run_mixed(project, tmp_path, target, code=5, env={"PATH": str(tmp_path)})["error"]
    assert f"Install {package}" in error["remedy"]


@pytest.mark.parametrize(
    ("target", "file", "change", "hint"),
    [
        ("armv7", "first.params", lambda b: b[:-1] + b"?", "first.params fails its checksum"),
        ("armv7", "libfirst.so", lambda b: b[:5000], "cut short"),
        ("armv7", "libfirst.so", lambda b: b"text" * 100, "cannot load libfirst.so"),
        ("musl", "libfirst.so", lambda b: b"text" * 100, "libfirst.so cannot be run"),
        ("static", "manifest.json", lambda b: b.replace(b'"first"', b'"a();b"'), "is damaged"),
    ],
)
def test_a_damaged_foreign_bundle(project, tmp_path, target, file, change, hint):
    bundle = shutil.copytree(project / "dist" / target, tmp_path / "bundle")
    (bundle / file).write_bytes(change((bundle / file).read_bytes()))
    with pytest.raises(tvmpack.BundleError, match=hint):
        open_library(bundle)


@pytest.mark.parametrize("target", ["musl", "windows", "static"])
def test_load_refuses_what_needs_a_runner(project, target):
    with pytest.raises(tvmpack.BundleError, match="tvmpack run"):
        tvmpack.load(project / "dist" / target)


def on_target(driver, *command, cwd):
    how = launch.choose(driver, [], [])
    env = {**how.environment, "LC_ALL": "C.UTF-8"}  # Wine reads file names by the locale
    # Into files, since Wine's server would keep a pipe open.
    with (cwd / "stdout").open("w+") as out, (cwd / "stderr").open("w+") as errors:
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": errors}
        code = subprocess.call([*how.prefix, *command], cwd=cwd, env=env, timeout=200, **streams)
    return code, (cwd / "stdout").read_text("utf-8"), (cwd / "stderr").read_text("utf-8")


@pytest.mark.parametrize("target", ["armv7", "windows", "static"])
def test_the_program_by_hand(project, tmp_path, target):
    bundle = shutil.copytree(project / "dist" / target, tmp_path / "my 板")
    program = answer(project, "program", bundle, "--recipe", "recipe.yaml")["program"]
    driver = Driver.for_job(job_of(project, target), tmp_path)

    def run(*arguments):
        return on_target(driver, program, *arguments, cwd=tmp_path)

    inputs = [f"{name} é.npy" for name in INPUTS]
    for file, array in zip(inputs, INPUTS.values(), strict=True):
        np.save(tmp_path / file, array)
    assert "mixed: input rows int64[k]\n" in run("list")[1]
    code, printed, _ = run("run", "mixed", *inputs, "--outputs", "y ü.npy", "above.npy")
    assert (code, printed.splitlines()[0]) == (0, "mixed: output y float32[3, 24]")
    assert_right([np.load(tmp_path / "y ü.npy"), np.load(tmp_path / "above.npy")])
    printed = run("bench", "mixed", *inputs, "--seconds", "0", "--threads", "2")[1]
    assert "runs 5, threads 2" in printed and "emulated by" in printed
    if target != "armv7":
        return
    np.save(tmp_path / "columns.npy", np.asfortranarray(normal(3, 4)))
    (tmp_path / "short.npy").write_bytes((tmp_path / inputs[0]).read_bytes()[:-1])
    for arguments, expected, hint in [
        ([], 2, "usage"),
        (["run", "mixed", inputs[0]], 2, "takes 3 inputs"),
        (["run", "mixed", *inputs, "--outputs", "y.npy"], 2, "has 2 outputs"),
        (["run", "scale", "columns.npy"], 2, "row-major"),
        (["run", "scale", "short.npy"], 2, "cut short"),
        (["run", "scale", program], 2, "not an .npy file"),
        (["list", "--threads", "many"], 2, "takes a number"),
        (["list", "--bundle", "."], 5, "cannot load"),
    ]:
        code, _, message = run(*arguments)
        assert code == expected and hint in message, arguments


def test_the_program_links_for_macos_and_spares_the_bundle(project, tmp_path):
    answer(project, "program", "dist/macos", "-o", tmp_path, "--recipe", "recipe.yaml")
    assert (tmp_path / "first-run").read_bytes().startswith(b"\xcf\xfa\xed\xfe")
    result = answer(project, "program", "dist/haswell", "-o", "dist/haswell/first.params", code=2)
    assert "part of the bundle" in result["error"]["message"]


@pytest.mark.parametrize("target", ["armv7", "windows"])
def test_the_whole_c_api(project, tmp_path, target):
    """Threads, each thread's errors, and the params beside a library in a folder like this."""
    job = job_of(project, target)
    bundle = shutil.copytree(job.out, tmp_path / "données 数据")
    driver, program = Driver.for_job(job, tmp_path), bundle / "whole_api.exe"
    library = bundle / (job.files.import_library or job.files.library)
    flags = ["-std=c11", "-O2", "-s", *STRICT, f"-I{bundle}", "-pthread", "-Wl,-rpath,$ORIGIN"]
    driver.run("the test did not link", [*flags, SOURCES / "whole_api.c", library, "-o", program])
    names = re.findall(r"TEST\((\w+)\);", (SOURCES / "whole_api.c").read_text())
    # Windows has no fork, and qemu-user cannot start threads in the child of a threaded program.
    for name in [name for name in names if name != "fork"]:
        code, _, message = on_target(driver, program, name, "first.params", cwd=bundle)
        assert code == 0, (name, message)


def test_a_static_library_asks_for_its_params(project, tmp_path):
    job = job_of(project, "static")
    driver, program = Driver.for_job(job, tmp_path), tmp_path / "program"
    files = [SOURCES / "whole_api.c", job.out / job.files.library]
    driver.run("the test did not link", [f"-I{job.out}", *files, "-lm", "-pthread", "-o", program])
    code, _, message = on_target(driver, program, "views", "unused", cwd=tmp_path)
    assert code == 1 and "static library has no folder of its own; give the path" in message
