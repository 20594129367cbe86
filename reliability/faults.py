"""Fail each allocation, mapping, file, key and thread that the C runtime asks for, in turn."""

import os
import re
import subprocess
from collections import Counter
from unittest import mock

import harness
import numpy as np
import support
from cuda_emulator import Emulator
from exported import export

SANITIZE = harness.SANITIZERS["address"]
FLAGS = [*SANITIZE, "-include", str(harness.C_FOLDER / "failing.h")]
FAILING = harness.C_FOLDER / "failing.c"
SUBJECTS = ["cpu", "cuda", "opencl", "exported"]
OFFLOADS = {
    "negate": {
        "rules": [
            {
                "match": "Neg",
                "call": "for (int64_t i = 0; i < {in0.size}; i++) {out0}[i] = -{in0}[i];",
            }
        ]
    }
}
# It holds two workspaces at once, and asks for a third inside a parallel loop.
NESTED = """
import tvm
from tvm import te

def nested():
    n = te.var("n", "int64")
    stages = [te.placeholder((n, 4), "float32", name="x")]
    for name, change in zip("abc", (lambda v: v * 4, lambda v: v / 2, lambda v: v + 2)):
        stages.append(te.compute((n, 4), lambda i, j: change(stages[-1][i, j]), name=name))
    y = te.compute((n, 4), lambda i, j: stages[-1][i, j] - 1 + 0 * stages[-1][0, j], name="y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([stages[0], y]))
    rows, columns = schedule.get_loops(schedule.get_sblock("y"))
    schedule.reorder(columns, rows)
    schedule.compute_at(schedule.get_sblock("c"), columns)
    schedule.parallel(columns)
    return schedule
"""


def functions(folder, subject):
    chosen = {name: harness.functions(folder)[name] for name in ("scale", "in_parallel")}
    chosen["offloaded"] = support.model("g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }")
    if subject in ("cpu", "exported"):
        (folder / "nested.py").write_text(NESTED)
        chosen["scheduled"] = harness.functions(folder)["scheduled"]
        chosen["nested"] = {"python": "nested.py:nested"}
    return chosen


def library(folder, subject):
    """A command that uses one, and its environment."""
    target, environment = "llvm -mcpu=native", {}
    if subject == "cuda":
        target, environment = "cuda -arch=sm_80", Emulator(folder).environment
    if subject == "opencl":
        target, environment = "opencl", {"TVMPACK_OPENCL_CACHE": str(folder / "kernels")}
    with mock.patch.dict(os.environ, environment):
        bundle = support.build(
            folder,
            functions(folder, subject),
            name="first",
            targets={"t": {"target": target, "toolchain": "failing", "offload": ["negate"]}},
            toolchains={
                "failing": {"cc": support.require_program("clang"), "cflags": ["-O0", *FLAGS]}
            },
            offloads=OFFLOADS,
        )["t"].path
    sources = [harness.C_FOLDER / "faults.c", FAILING]
    program = harness.compile_c(folder / "faults", *SANITIZE, "-rdynamic", f"-I{bundle}", *sources)
    rows = 50_000 if subject == "cpu" else 40
    return [program, bundle / "libfirst.so", bundle / "first.params", rows], environment


def exported(folder):
    keys = {"name": "first", "offloads": OFFLOADS}
    tree = export(folder, functions(folder, "exported"), keys=keys, offload=["negate"])
    failing = folder / "failing.o"
    harness.run("clang", "-c", FAILING, "-o", failing)
    tree.make("CC=clang", f"LDFLAGS={failing}", flags=" ".join(["-O0", *FLAGS]))
    x = np.arange(200_000, dtype="float32").reshape(-1, 4)
    for entry, expected in {"in_parallel": x, "offloaded": -x, "nested": 2 * x + 1}.items():
        yield tree, [*tree.words(entry, [x]), "--threads", 3, "--repeat", 1], expected


def each_failure(command, environment, judge, lasting=(False, True), cwd=None):
    """Returns how often each kind of request was failed."""

    def attempt(number, lasts=False):
        settings = {"FAIL_AT": str(number), **({"FAIL_ALL": "1"} if lasts else {})}
        # Its own count of what is held is exact, and leaves out the drivers' memory.
        settings["ASAN_OPTIONS"] = "detect_leaks=0"
        result = subprocess.run(
            list(map(str, command)),
            cwd=cwd,
            env=os.environ | environment | settings,
            capture_output=True,
            text=True,
            timeout=300,
        )
        report = re.search(r"requests=(\d+) failed=(\w+) held=(.*)", result.stdout)
        problem = f"{settings}: {result.returncode} {result.stdout[-300:]}\n{result.stderr[:3000]}"
        assert report and judge(result) and not report[3], problem
        return int(report[1]), report[2]

    attempt(0)  # which fills any cache
    total, failed = attempt(0)[0], Counter()
    for lasts in lasting:
        failed.update(attempt(number, lasts)[1] for number in range(1, total + 1))
    return failed


def inject(folder, subject, lasting=(False, True)):
    if subject != "exported":
        return each_failure(*library(folder, subject), lambda r: not r.returncode, lasting)
    failed = Counter()
    for tree, command, expected in exported(folder):

        def judge(result, output=tree.path / "data" / "out0.bin", expected=expected):
            if result.returncode:
                return result.returncode in (2, 5) and result.stderr.startswith("error: ")
            found = np.fromfile(output, "float32")
            output.unlink()
            return np.array_equal(found, expected.ravel())

        failed += each_failure(command, {}, judge, lasting, tree.path)
    return failed


def run(folder, subjects):
    for subject in subjects:
        (folder / subject).mkdir()
        failed = inject(folder / subject, subject)
        del failed["nothing"]
        kinds = ", ".join(f"{count} {name}" for name, count in failed.most_common())
        yield f"{subject}: {failed.total()} faults: {kinds}"


if __name__ == "__main__":
    harness.main(__doc__, run, subjects=SUBJECTS)
