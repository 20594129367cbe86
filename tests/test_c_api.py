"""Use bundles from C and C++ programs, with no Python and an empty environment."""

import importlib.util
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from support import ROOT, build, model, require_program

import tvmpack

SOURCES = ROOT / "tests" / "c"
STRICT = ["-Wall", "-Wextra", "-Werror"]
DLPACK = Path(importlib.util.find_spec("tvm_ffi").origin).parent / "include"
ANSWER = "-10 -20 -30 -40\n"

SCHEDULED = """
import tvm
from tvm import te

def scheduled():
    x = te.placeholder((te.var("n", "int64"), 4), "float32", name="x")
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2, name="doubled")
    y = te.compute(x.shape, lambda i, j: doubled[i, j] + 1, name="y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, y]))
    for block in ("doubled", "y"):
        rows, columns = schedule.get_loops(schedule.get_sblock(block))
        schedule.parallel(schedule.split(rows, [None, 3])[0])
        schedule.vectorize(columns)
    return schedule
"""


def scale(factor):
    text = "g (float[n, 4] x) => (float[n, 4] y) { y = Mul(x, w) }"
    return model(text, w=np.arange(1, 5, dtype="float32") * factor)


def odd_names():
    proto = model("g (float[2] a, float[2] b, float[2] c) => (float[2] y) { y = Sum(a, b, c) }")
    names = ['*/ "??/\\', "данные", "数据"]
    for value, name in zip(proto.graph.input, names, strict=True):
        value.name = name
    proto.graph.node[0].input[:] = names
    proto.graph.node[0].name = "%s%n */\n"
    return proto


def first_functions(folder):
    (folder / "kernels.py").write_text(SCHEDULED)
    two_layers = "g (float[n, 4] x) => (float[n, 4] y) { t = MatMul(x, w) y = MatMul(t, w) }"
    return {
        "scale": {
            "model": scale(1),
            "variants": {"scale_any": {}, "scale_one": {"dims": {"n": 1}}},
        },
        "scheduled": {"python": "kernels.py:scheduled"},
        # The runtime has a function of its own that is called run_in_parallel.
        "in_parallel": model(two_layers, w=np.eye(4, dtype="float32")),
        "odd": odd_names(),
        "constant": model("g () => (float y) { y = Identity(w) }", w=np.float32(2)),
    }


def moved(bundle, folder):
    return Path(shutil.move(bundle.path, folder / f"moved {bundle.path.name}"))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Built by gcc with warnings as errors, which holds the generated code and the runtime too."""
    folder = tmp_path_factory.mktemp("first")
    bundles = build(
        folder,
        first_functions(folder),
        name="first",
        targets={"gcc": {"target": "llvm -mcpu=native", "toolchain": "strict"}},
        toolchains={"strict": {"cc": require_program("gcc"), "cflags": STRICT}},
    )
    return moved(bundles["gcc"], folder)


@pytest.fixture(scope="module")
def seconds(tmp_path_factory):
    """Built by the bundled compiler, with warnings as errors."""
    folder = tmp_path_factory.mktemp("second")
    x86 = "llvm -mtriple=x86_64-linux-gnu"
    targets = {
        "native": {"target": "llvm -mcpu=native"},
        "haswell": {"target": f"{x86} -mcpu=haswell"},
        "levels": {"target": x86, "cpus": ["x86-64-v2", "x86-64-v4", "x86-64-v3"]},
    }
    bundles = build(
        folder,
        {"scale": scale(-10)},
        name="second",
        targets={name: {**target, "toolchain": "strict"} for name, target in targets.items()},
        toolchains={"strict": {"cflags": STRICT}},
    )
    return {name: moved(bundle, folder) for name, bundle in bundles.items()}


def compile_program(command, source, program, *bundles):
    flags = [*STRICT, "-pthread", "-o", program]
    for folder in bundles:
        library = next(folder.glob("lib*.so"))
        flags += [f"-I{folder}", f"-L{folder}", f"-l{library.stem[3:]}", f"-Wl,-rpath,{folder}"]
    flags.append("-lm")
    result = subprocess.run([*command, source, *flags], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return program


def run(*command):
    return subprocess.run(command, env={}, cwd="/", capture_output=True, text=True, timeout=100)


@pytest.fixture(scope="module")
def whole_api(first):
    command = [require_program("gcc"), "-std=c11"]
    return compile_program(command, SOURCES / "whole_api.c", first.parent / "whole_api", first)


@pytest.mark.parametrize(
    "name", re.findall(r"TEST\((\w+)\);", (SOURCES / "whole_api.c").read_text())
)
def test_the_api(whole_api, first, name):
    result = run(whole_api, name, first / "first.params")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("language", [["gcc", "-std=c99"], ["g++", "-std=c++11", "-xc++"]])
@pytest.mark.parametrize(
    "dlpack",
    [
        [],
        [f"-I{DLPACK}"],
        [f"-I{DLPACK}", "-DDLPACK_AFTER=<dlpack/dlpack.h>"],
        [f'-DDLPACK_BEFORE="{DLPACK}/dlpack/dlpack.h"'],
        [f'-DDLPACK_AFTER="{DLPACK}/dlpack/dlpack.h"'],
    ],
    ids=["without", "on_the_path", "on_the_path_after", "before", "after"],
)
def test_two_bundles_and_dlpack_in_one_program(first, seconds, tmp_path, language, dlpack):
    command = [require_program(language[0]), *language[1:], "-pedantic", *dlpack]
    source, program = SOURCES / "two_bundles.c", tmp_path / "program"
    result = run(compile_program(command, source, program, first, seconds["native"]))
    assert (result.returncode, result.stderr) == (0, "")


def dynamic_symbols(library, defined):
    with library.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        return {s.name for s in symbols if s.name and (s["st_shndx"] != "SHN_UNDEF") == defined}


def test_only_the_header_and_the_loaders_adapters_are_exported(first):
    declared = set(re.findall(r"\b(first_\w+)\(", (first / "first.h").read_text()))
    names = ["scale", "scale_any", "scale_one", "scheduled", "in_parallel", "odd", "constant"]
    adapters = {"__TVMAPISetLastError", *(f"__tvm_ffi_{name}" for name in names)}
    graphs = "".join(path.read_text("utf-8") for path in first.glob("*.graph.json"))
    nodes = set(re.findall(r'"func_name": "(first_node_\w+)"', graphs))
    assert dynamic_symbols(first / "libfirst.so", True) == declared | adapters | nodes


def test_libraries_need_only_libc_and_never_print_or_exit(first, seconds):
    forbidden = {"abort", "exit", "_exit", "printf", "fprintf", "puts", "write", "__assert_fail"}
    for library in [first / "libfirst.so", *(path / "libsecond.so" for path in seconds.values())]:
        with library.open("rb") as file:
            tags = ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
            needed = {tag.needed.partition(".")[0] for tag in tags}
        assert needed <= {"libc", "libm", "libpthread", "libdl"}
        imported = dynamic_symbols(library, False)
        assert not imported & forbidden
        assert not [name for name in imported if "tvm" in name.lower()]


def test_the_runtime_is_small(seconds):
    assert (seconds["native"] / "libsecond.so").stat().st_size <= 64 * 1024


@pytest.fixture(scope="module")
def open_and_run(seconds):
    folder, command = seconds["native"], [require_program("gcc")]
    return compile_program(command, SOURCES / "open_and_run.c", folder.parent / "run", folder)


def flip(data, position, bit=1):
    return data[:position] + bytes([data[position] ^ bit]) + data[position:][1:]


def cancelling(data):
    """Three changes that leave a plain sum and a weighted sum as they were."""
    words = np.frombuffer(data, "<u8", 3, 96) + np.array([1, -2, 1]).astype("<u8")
    return data[:96] + words.tobytes() + data[120:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:20], "cut short"),
        (lambda data: data + b"\0", "bytes, not"),
        (lambda data: data[:100] + b"\r" + data[100:], "copied as text"),
        (lambda data: flip(data, -1), "checksum"),
        (lambda data: flip(data, 100), "checksum"),
        (lambda data: flip(flip(data, 103, 0x80), 119, 0x80), "checksum"),
        (cancelling, "checksum"),
        (lambda data: data[:-16] + data[-8:] + data[-16:-8], "checksum"),
        (lambda data: data.replace(b"__tvmpack.v1.", b"__tvmpack.v2."), "another build"),
        (lambda data: b"", "not a params file"),
        (lambda data: b"version 1\noid sha256:00\n", "not a params file"),
    ],
)
def test_damaged_params_are_refused(open_and_run, seconds, tmp_path, damage, message):
    path = tmp_path / "damaged.params"
    path.write_bytes(damage((seconds["native"] / "second.params").read_bytes()))
    result = run(open_and_run, path)
    assert result.returncode == 2
    assert str(path) in result.stdout and message in result.stdout


def test_params_of_another_build_are_refused(open_and_run, first):
    assert run(open_and_run).stdout == ANSWER
    assert "another build" in run(open_and_run, first / "first.params").stdout


def emulate(cpu, bundle):
    program = compile_program(
        [require_program("gcc")], SOURCES / "open_and_run.c", bundle / "run", bundle
    )
    return run(require_program("qemu-x86_64"), "-cpu", cpu, program)


# The emulated programs use the host's C library.
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")


@x86_only
def test_a_cpu_that_lacks_a_feature_is_refused_by_name(seconds):
    result = emulate("Nehalem", seconds["haswell"])
    assert result.returncode == 3
    assert "this CPU lacks avx, avx2, fma" in result.stdout


@x86_only
@pytest.mark.parametrize("cpu", ["Nehalem", "SandyBridge", "Haswell"])
def test_a_library_with_levels_picks_one_that_runs(seconds, cpu):
    assert emulate(cpu, seconds["levels"]).stdout == ANSWER


@x86_only
def test_a_cpu_below_every_level_is_told_what_the_lowest_needs(seconds):
    result = emulate("core2duo", seconds["levels"])
    assert "lacks sse4.1, sse4.2, popcnt, which" in result.stdout


def test_the_example_program(tmp_path):
    folder = tvmpack.build(ROOT / "configs" / "demo.yaml", out=tmp_path)["native"].path
    source, command = ROOT / "configs" / "demo.c", [require_program("gcc")]
    printed = run(compile_program(command, source, tmp_path / "classify", folder)).stdout
    expected = tvmpack.load(folder)["classify"](np.full((1, 3, 32, 32), 0.5, "float32"))[0]
    assert printed.splitlines() == [f"class {i}: {score:.6f}" for i, score in enumerate(expected)]
