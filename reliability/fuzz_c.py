"""Run libFuzzer, with the address and undefined-behaviour sanitizers, on each parser in C."""

import os
import re
import shutil
import signal
import struct
import subprocess
import tempfile
import time
import zlib
from pathlib import Path

import harness
import numpy as np
from exported import Tree

from tvmpack.emit import RUNTIME_FOLDER
from tvmpack.runners.program import FUNCTIONS
from tvmpack.tuning.batch import Batch, Trial, Variant
from tvmpack.tuning.cases import Case, plan_of

FLAGS = ["-fsanitize=fuzzer", *harness.SANITIZERS["address"]]
X = np.arange(8, dtype="float32").reshape(2, 4)


def params(work, bundle):
    """Like the next, it gives the compiler's arguments, and the inputs to start from."""
    return harness.linking(bundle), [(bundle / "first.params").read_bytes()]


def calls(work, bundle):
    return harness.linking(bundle), [bytes([entry] + [0] * 31) for entry in range(16)]


def npy(work, bundle):
    seeds = []
    for array in (X, X.T, X[:0], X.astype(">f8"), np.array(True), np.arange(3, dtype="uint16")):
        for version in ((1, 0), (2, 0)):
            with tempfile.TemporaryFile() as file:
                np.lib.format.write_array(file, array, version)
                file.seek(0)
                seeds.append(file.read())
    return _runner(work, bundle), seeds


def requests(work, bundle):
    def numbers(*values):
        return struct.pack(f"<{len(values)}q", *values)

    tensor = numbers(2, 32, X.ndim, *X.shape) + X.tobytes()
    seeds = [b"\0echo", b"\1", b"\4"]
    seeds.append(b"\xff" + f"tvmpack 00 {4:016x} {zlib.adler32(b'echo'):08x};echo".encode() * 2)
    for name in (b"scale", b"nonzero", b"largest", b"layers"):
        call = numbers(len(name)) + name + numbers(1) + tensor
        seeds += [b"\5" + call, b"\6" + call, b"\x08" + call + numbers(0) + tensor]
    return _runner(work, bundle), seeds


def plan(work, bundle):
    """Of tuning. Any entries that take the same inputs can stand for candidates."""
    seeds = []
    for text in ("layers in_parallel scheduled", "nonzero scale_any", "scale_any largest nonzero"):
        names = text.split()
        batch = Batch("", [Trial({}, {"f": Variant(name, [], True)}, []) for name in names])
        cases = [(Case("f", {}, is_timed), {"x": X}) for is_timed in (True, False)]
        seeds.append(plan_of("heading", batch, cases, threads=1, seconds=1, traced=True))
    return _runner(work, bundle), seeds


def _runner(work, bundle):
    texts = {"NAME": "first", "LIBRARY": "libfirst.so", "PARAMS": "first.params", "TARGET": "t"}
    lines = [f'#define BUNDLE_{key} "{text}"' for key, text in texts.items()]
    lines += ["#define BUNDLE_LINKED 1", f"#define BUNDLE_FUNCTIONS {len(FUNCTIONS)}"]
    lines.append("#define LINKED " + ", ".join(f"(any_function)first_{f}" for f in FUNCTIONS))
    (work / "bundle.h").write_text("\n".join([*lines, ""]))
    return [f"-I{work}", f"-I{RUNTIME_FOLDER}", *harness.linking(bundle)]


def opencl_cache(work, bundle):
    """It writes its own first input."""
    return [f"-I{RUNTIME_FOLDER}", f"-I{bundle}"], []


def exported_params(work, bundle):
    tree = _tree(bundle)
    return _model(tree), [(tree / "first.params").read_bytes()]


def exported_shapes(work, bundle):
    tree = _tree(bundle)
    seeds = [bytes([entry, 2, 32] + [0] * 16) for entry in range(16)]
    return [*_model(tree), tree / "support" / "shapes.c"], seeds


def _tree(bundle):
    folder = bundle.parent.parent
    if not (folder / "tree").exists():
        Tree.of(folder / "recipe.yaml", bundle.name, folder / "tree")
    return folder / "tree"


def _model(tree):
    """No kernel is called, so none is compiled."""
    sources = [tree / "model.c", tree / "support" / "common.c"]
    return [f"-I{tree}", "-fwrapv", *sources, "-no-pie", "-Wl,--unresolved-symbols=ignore-all"]


_ALL = (params, calls, npy, requests, plan, opencl_cache, exported_params, exported_shapes)
TARGETS = {target.__name__: target for target in _ALL}


def fuzz(name, bundle, work, seconds=None, runs=-1, seed=1):
    """Until it has had `seconds` of CPU time, or tried `runs` inputs. Returns how many it tried."""
    (corpus := work / "corpus").mkdir(parents=True)
    arguments, seeds = TARGETS[name](work, bundle)
    for number, content in enumerate(seeds):
        (corpus / str(number)).write_bytes(content)
    source = harness.C_FOLDER / f"fuzz_{name}.c"
    program = harness.compile_c(work / "fuzz", *FLAGS, source, *arguments)
    options = {"seed": seed, "runs": runs, "timeout": 60, "close_fd_mask": 3, "len_control": 0}
    command = [program, corpus, "-print_final_stats=1", *(f"-{k}={v}" for k, v in options.items())]
    environment = {
        "FUZZ_ORIGINAL": str(corpus / "0"),
        "FUZZ_PARAMS": str(bundle / "first.params"),
        "ASAN_OPTIONS": "allocator_may_return_null=1",
    }
    with (work / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=work, env=os.environ | environment, stderr=log)
    try:
        while seconds and process.poll() is None and _cpu_seconds(process.pid) < seconds:
            time.sleep(0.5)
        if seconds:
            process.send_signal(signal.SIGUSR1)
        process.wait(600)
    finally:
        process.kill()
    log = (work / "log").read_text(errors="replace")
    if process.returncode:
        kept = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
        for found in work.glob("*-*"):
            shutil.copy(found, kept)
        raise AssertionError(f"{name} failed on the input in {kept}:\n{log[-6000:]}")
    return int(re.search(r"number_of_executed_units: (\d+)", log)[1])


def _cpu_seconds(process):
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def run(folder, targets, seconds, seed):
    bundle = harness.build(folder, ["address"])["address"]
    for name in targets:
        tried = fuzz(name, bundle, folder / f"fuzz_{name}", seconds, seed=seed)
        yield f"{name}: {tried:,} inputs in {seconds} CPU-seconds"


if __name__ == "__main__":
    harness.main(__doc__, run, targets=list(TARGETS), seconds=600, seed=1)
