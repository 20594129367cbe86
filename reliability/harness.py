"""What the runs on the C runtime share: one bundle, programs that use it, and a command line."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import support
from support import model, normal
from test_c_api import SOURCES, STRICT, first_functions

C_FOLDER = Path(__file__).parent / "c"
SANITIZERS = {
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
    "plain": [],
}


def functions(folder):
    """Those that tests/c/whole_api.c calls, and one for each other path through the runtime."""
    return {
        **first_functions(folder),
        "pick": model("g (float[m] x, int64[n] at) => (float[n] y) { y = Gather(x, at) }"),
        "nonzero": model("g (float[n, 4] x) => (int64[2, m] y) { y = NonZero(x) }"),
        "largest": model(
            "g (float[n, 4] x) => (float[n, 2] y, int64[n, 2] at) { y, at = TopK(x, two) }",
            two=np.array([2]),
        ),
        "layers": model(
            """g (float[n, 4] x) => (float[n, 4] y) {
                h = MatMul(x, up)  s = Softmax(h)  y = MatMul(s, down) }""",
            up=normal(4, 8),
            down=normal(8, 4),
        ),
    }


def build(folder, kinds):
    """The folder of a bundle named "first" for each of these keys of SANITIZERS."""
    clang, targets, toolchains = support.require_program("clang"), {}, {}
    for kind in kinds:
        targets[kind] = {"target": "llvm -mcpu=native"}
        if SANITIZERS[kind]:
            coverage = ["-fsanitize=fuzzer-no-link"] * (kind == "address")
            toolchains[kind] = {"cc": clang, "cflags": ["-O1", *SANITIZERS[kind], *coverage]}
            targets[kind]["toolchain"] = kind
    keys = {"name": "first", "targets": targets, "toolchains": toolchains}
    bundles = support.build(folder, functions(folder), **keys)
    return {kind: bundle.path for kind, bundle in bundles.items()}


def compile_c(program, *arguments):
    command = [
        support.require_program("clang"),
        "-O1",
        "-g",
        "-std=gnu2x",
        "-D_GNU_SOURCE=",
        *STRICT,
    ]
    run(*command, f"-I{SOURCES}", *arguments, "-pthread", "-ldl", "-lm", "-o", program)
    return program


def soak_program(program, bundle, *flags):
    return compile_c(program, *flags, C_FOLDER / "soak.c", f"-I{bundle}")


def linking(bundle):
    return [f"-I{bundle}", bundle / "libfirst.so", f"-Wl,-rpath,{bundle}"]


def run(*command, timeout=600, **environment):
    """What it prints. It must succeed."""
    result = subprocess.run(
        list(map(str, command)),
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )
    printed = f"{result.stdout[-1000:]}\n{result.stderr[-6000:]}"
    assert result.returncode == 0, (
        f"{' '.join(map(str, command[:2]))}: {result.returncode} {printed}"
    )
    return result.stdout


class Some(NamedTuple):
    """An option that takes several words, of which only these are the default."""

    usual: list[str]
    every: list[str]


def main(description, function, **options):
    """Calls `function(folder, **options)`, and prints what it yields. Options give defaults."""
    parser = argparse.ArgumentParser(description=description)
    for name, default in options.items():
        settings = {"type": type(default), "default": default}
        if isinstance(default, list | Some):
            usual, every = default if isinstance(default, Some) else (default, default)
            settings = {"nargs": "+", "choices": every, "default": usual}
        parser.add_argument(f"--{name}", help="by default %(default)r", **settings)
    chosen = vars(parser.parse_args())
    with tempfile.TemporaryDirectory(prefix="tvmpack-") as folder:
        for line in function(Path(folder), **chosen):
            print(line, flush=True)
