"""What a ResNet-50 bundle costs besides its latency: start-up, memory, size and build time."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import models
import onnx
from common import build, print_heading, print_row, write_recipe
from speed import THREADS

HERE = Path(__file__).parent
ROUNDS = 7

# Each prints its seconds. The time to start Python and to import the peer is left out.
_PEER_START = """
import sys, time, common, speed
inputs, start = speed.image(), time.perf_counter()
common.session(sys.argv[1], int(sys.argv[2])).run(None, inputs)
print(time.perf_counter() - start)
"""
_PEER_BUILD = """
import sys, time, onnx, tvm
from tvm.relax.frontend.onnx import from_onnx
target = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}
module = from_onnx(onnx.load(sys.argv[1]))
start = time.perf_counter()
tvm.compile(module, tvm.target.Target(target))
print(time.perf_counter() - start)
"""


def _output(*command: object, env: dict[str, str] | None = None) -> str:
    arguments = list(map(str, command))
    return subprocess.check_output(arguments, text=True, cwd=HERE, env=env, stderr=subprocess.PIPE)


def start_up(folder: Path) -> None:
    model = models.resnet50()
    bundle = build(folder, "first", {"model": str(model)})
    program = bundle / "first_result"
    link = [f"-L{bundle}", "-lfirst", "-Wl,-rpath,$ORIGIN", "-o", program]
    _output("cc", "-O2", f"-I{bundle}", HERE / "first_result.c", *link)
    params = (bundle / "first.params").stat().st_size
    print_heading(
        *("threads", "ONNX Runtime's first result, ms", "tvmpack's, ms", "share"),
        *("peak memory, MB", "above the params, MB"),
    )
    for threads in THREADS:
        theirs, ours, peaks = [], [], []
        for _ in range(ROUNDS):
            theirs.append(float(_output(sys.executable, "-c", _PEER_START, model, threads)))
            start = time.monotonic()
            finished, peak = _output(program, threads).split()
            ours.append(float(finished) - start)
            peaks.append(int(peak))
        peer, own = statistics.median(theirs), statistics.median(ours)
        memory = [f"{size / 1e6:.1f}" for size in (max(peaks), max(peaks) - params)]
        print_row(threads, f"{peer * 1e3:.0f}", f"{own * 1e3:.0f}", f"{own / peer:.2f}", *memory)


def runtime_size(folder: Path) -> None:
    """A library with one trivial kernel is nearly all runtime."""
    text = '<ir_version: 10, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Neg(x)}'
    onnx.save(onnx.parser.parse_model(text), folder / "tiny.onnx")
    library = build(folder, "tiny", {"model": "tiny.onnx"}) / "libtiny.so"
    print_heading("a whole library with one trivial kernel, kB")
    print_row(f"{library.stat().st_size / 1e3:.1f}")


def build_time(folder: Path) -> None:
    """Ours is the whole command with an empty cache; TVM's is the one call, without imports."""
    model = models.resnet50()
    recipe = write_recipe(folder, "cold", {"model": str(model)})
    theirs, ours = [], []
    for turn in range(3):
        theirs.append(float(_output(sys.executable, "-c", _PEER_BUILD, model)))
        start = time.perf_counter()
        empty_cache = {**os.environ, "TVMPACK_CACHE": str(folder / f"cache{turn}")}
        _output(sys.executable, "-m", "tvmpack", "build", recipe, env=empty_cache)
        ours.append(time.perf_counter() - start)
    peer, own = statistics.median(theirs), statistics.median(ours)
    print_heading("tvm.compile, s", "tvmpack build, s", "ratio")
    print_row(f"{peer:.1f}", f"{own:.1f}", f"{own / peer:.1f}×")
