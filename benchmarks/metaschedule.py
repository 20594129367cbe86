"""TVM's MetaSchedule against our untuned schedules, on one thread. It needs xgboost.

python benchmarks/metaschedule.py [TRIALS [KERNEL...]]
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import build, print_heading, print_row

import tvmpack
from tvmpack.compiler.tvm_import import import_tvm

os.environ["TVM_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
import_tvm()
import tvm  # noqa: E402
from tvm.ir.utils import derived_object  # noqa: E402
from tvm.s_tir import meta_schedule  # noqa: E402

# Handwritten TIR that is no stage, so that a build leaves it to TVM.
RECURRENCE = """
@T.prim_func(s_tir=True)
def main(a: T.Buffer((512, 768), "float32"), x: T.Buffer((512, 768), "float32"),
         h: T.Buffer((512, 768), "float32")):
    for channel in range(768):
        with T.sblock("first"):
            c = T.axis.spatial(768, channel)
            h[0, c] = x[0, c]
    for step, channel in T.grid(511, 768):
        with T.sblock("h"):
            t = T.axis.scan(511, step)
            c = T.axis.spatial(768, channel)
            h[t + 1, c] = a[t + 1, c] * h[t, c] + x[t + 1, c]
"""
SOURCE = f"""
import tvm
from tvm import te

def matmul():
    a, b, k = te.placeholder((128, 768)), te.placeholder((768, 768)), te.reduce_axis((0, 768))
    c = te.compute((128, 768), lambda i, j: te.sum(a[i, k] * b[k, j], k))
    return te.create_prim_func([a, b, c])

def recurrence():
    return tvm.script.from_source({RECURRENCE!r})
"""


def seconds_of(call: Callable[[], object], runs: int = 5) -> float:
    """On this thread's own clock, which other work disturbs least."""
    times = []
    for _ in range(runs):
        start = time.thread_time()
        call()
        times.append(time.thread_time() - start)
    return min(times)


def search(function: Any, arrays: list[Any], trials: int, work: Path) -> list[Any]:
    """Each candidate, compiled."""
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target, built = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": 1}), {}

    @derived_object
    class Builder(meta_schedule.builder.PyBuilder):
        def build(self, inputs: Any) -> Any:
            names = [tempfile.mkdtemp(dir=work) + "/kernel" for _ in inputs]
            built.update(
                (n, tvm.tirx.build(i.mod, target)) for n, i in zip(names, inputs, strict=True)
            )
            return [meta_schedule.builder.BuilderResult(name, None) for name in names]

    @derived_object
    class Finished(meta_schedule.runner.PyRunnerFuture):
        def __init__(self, module: Any) -> None:
            self.seconds = seconds_of(lambda: module(*arrays), runs=3)

        def done(self) -> bool:
            return True

        def result(self) -> Any:
            return meta_schedule.runner.RunnerResult([self.seconds], None)

    @derived_object
    class Runner(meta_schedule.runner.PyRunner):
        def run(self, inputs: Any) -> Any:
            return [Finished(built[str(own.artifact_path)]) for own in inputs]

    options = {"builder": Builder(), "runner": Runner(), "num_tuning_cores": 1, "seed": 1}
    # With the usual population, choosing candidates takes minutes for each round.
    options["strategy"] = meta_schedule.search_strategy.EvolutionarySearch(
        population_size=64, init_min_unmeasured=8, genetic_num_iters=2
    )
    meta_schedule.tune_tir(function, target, str(work), trials, num_trials_per_iter=16, **options)
    return list(built.values())


def compare(name: str, trials: int, folder: Path) -> None:
    functions: dict[str, Any] = {}
    exec(SOURCE, functions)
    (folder / "kernels.py").write_text(SOURCE)
    ours = tvmpack.load(build(folder, name, {"python": f"kernels.py:{name}"}), threads=1)["model"]
    random = np.random.default_rng(0)
    inputs = [random.random(info.shape, "float32") for info in ours.variants[0].inputs]
    wanted = ours(*inputs)
    arrays = [tvm.runtime.tensor(array) for array in (*inputs, wanted)]
    start = time.process_time()
    modules = search(functions[name](), arrays, trials, folder)
    spent = time.process_time() - start
    best = min(modules, key=lambda module: seconds_of(lambda: module(*arrays), runs=2))
    arrays[-1].copyfrom(np.zeros_like(wanted))
    best(*arrays)
    np.testing.assert_allclose(arrays[-1].numpy(), wanted, rtol=1e-4)
    sides = [lambda: ours(*arrays[:-1], out=arrays[-1]), lambda: best(*arrays)]
    turns = [[seconds_of(side) for side in sides] for _ in range(10)]
    times = (f"{min(own) * 1e3:.3f} ms" for own in zip(*turns, strict=True))
    print_row(name, *times, len(modules), f"{spent:.0f} s")


def main() -> None:
    trials = int(sys.argv[1]) if sys.argv[1:] else 48
    print_heading("kernel", "ours, untuned", "MetaSchedule", "its trials", "its CPU time")
    for name in sys.argv[2:] or ["recurrence", "matmul"]:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, trials, Path(folder))


if __name__ == "__main__":
    main()
