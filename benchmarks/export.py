"""Exported trees beside their bundles. Both sides get their tensors from the host's memory."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import CDLL, c_void_p
from pathlib import Path
from typing import Any

import gpu_models
import numpy as np
import torch
from common import REST_SECONDS, print_heading, print_row, write_recipe

import tvmpack
from tvmpack.export import export_job
from tvmpack.loader import dlpack
from tvmpack.recipe import load_jobs

MODELS = {"resnet50": gpu_models.resnet50, "minilm": gpu_models.minilm}
KINDS = ("cpu", "cuda", "cuda-graph", "cuda-libs", "opencl")
TOLERANCE = 1e-4
SECONDS_PER_TURN = 0.5
CORES = len(os.sched_getaffinity(0))


def target_settings(kind: str) -> dict[str, Any]:
    settings: dict[str, Any] = {"target": "opencl" if kind == "opencl" else "llvm -mcpu=native"}
    if kind.startswith("cuda"):
        settings["target"] = "cuda -arch=sm_{}{}".format(*torch.cuda.get_device_capability())
        settings["target"] += " -libs=cublas,cudnn" * (kind == "cuda-libs")
        settings["cuda_graph"] = kind == "cuda-graph"
    if not importlib.util.find_spec("ziglang"):
        settings["toolchain"] = "gcc"
    return settings


def command(*words: object, **options: Any) -> str:
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    if result.returncode:
        sys.exit(f"{words[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


class BundleSide:
    """It is called through the C API, so that Python's part of a call does not count."""

    def __init__(self, bundle: Path, inputs: list[Any], threads: int | None) -> None:
        self.library: Any = tvmpack.load(bundle, threads)
        self._tensors = [*inputs, self.library["model"](*inputs)]
        self._borrowed = [dlpack.borrow(tensor, False) for tensor in self._tensors]
        pointers = (c_void_p * len(self._borrowed))(*(address for address, _ in self._borrowed))
        self._arguments = self.library._handle, b"model", pointers, len(pointers)

    def median(self, calls: int) -> float:
        """In milliseconds. With tensors on the host, a call returns when its result is there."""
        times, run = [], self.library._api.run
        for _ in range(calls):
            start = time.perf_counter()
            status = run(*self._arguments)
            times.append(time.perf_counter() - start)
            self.library._api.check(status)
        return statistics.median(times) * 1e3

    def output(self) -> Any:
        return self._tensors[-1].reshape(-1)


class TreeSide:
    def __init__(self, tree: Path, inputs: list[Any], threads: int | None) -> None:
        names = [f"in{i}.bin" for i in range(len(inputs))]
        for name, array in zip(names, inputs, strict=True):
            array.tofile(tree / name)
        self._tree, [params] = tree, tree.glob("*.params")
        self._words = ["./run", params, "model", *names, "out.bin", "--threads", threads or 1]
        # PyTorch's copies of cuBLAS and cuDNN, which the bundle finds in this process.
        folders = map(str, Path(torch.__file__).parent.parent.glob("nvidia/*/lib"))
        paths = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders])
        self._environment = {**os.environ, "LD_LIBRARY_PATH": ":".join(paths)}

    def median(self, calls: int) -> float:
        printed = command(*self._words, "--repeat", calls, cwd=self._tree, env=self._environment)
        return float(re.findall(r"median: (\S+) ms", printed)[0])

    def output(self) -> Any:
        return np.fromfile(self._tree / "out.bin", "float32")


def opencl_loader() -> str:
    """Its path, since a machine that only runs OpenCL has no libOpenCL.so to link."""
    CDLL("libOpenCL.so.1")
    return str(re.findall(r"/\S*/libOpenCL\.so\S*", Path("/proc/self/maps").read_text())[0])


def build_both(model: Path, kind: str, compiler: str) -> tuple[Path, Path]:
    name, function = f"{model.stem}_{kind.replace('-', '_')}", {"model": model.name}
    recipe = write_recipe(model.parent, name, function, targets={"t": target_settings(kind)})
    tree = model.with_name(f"{name}_tree")
    with ThreadPoolExecutor() as pool:
        bundle = pool.submit(tvmpack.build, recipe)
        export_job(*load_jobs(recipe), tree)
        variables = [f"OPENCL_LIBRARY={opencl_loader()}"] if kind == "opencl" else []
        command("make", f"-j{CORES}", f"CC={compiler}", *variables, cwd=tree)
    return bundle.result()["t"].path, tree


def compare(name: str, folder: Path, options: argparse.Namespace) -> bool:
    """Whether all results are right."""
    network, right = MODELS[name](), True
    model, inputs = network.export(folder / f"{name}.onnx"), [x.numpy() for x in network.inputs]
    doubles = (x.double() if x.is_floating_point() else x for x in network.inputs)
    exact = network.module.double()(*doubles).numpy().reshape(-1)
    for kind in options.kinds:
        bundle, tree = build_both(model, kind, options.cc)
        for threads in sorted({1, CORES}) if kind == "cpu" else [None]:
            sides = BundleSide(bundle, inputs, threads), TreeSide(tree, inputs, threads)
            calls = max(int(SECONDS_PER_TURN * 1e3 / sides[0].median(3)), 3)
            turns = []
            for side in sides * options.rounds:
                time.sleep(REST_SECONDS)
                turns.append(side.median(calls))
            times = [statistics.median(turns[i::2]) for i in range(2)]
            errors = [np.abs(side.output() - exact).max() / np.abs(exact).max() for side in sides]
            verdicts = [f"{e:.1e}{'' if e <= TOLERANCE else ', WRONG'}" for e in errors]
            right &= all(error <= TOLERANCE for error in errors)
            label = f"{kind}, {threads} of {CORES} cores" if threads else kind
            speed = f"{times[0] / times[1]:.2f}×"
            print_row(name, label, *(f"{taken:.3f}" for taken in times), speed, *verdicts)
            sides[0].library.close()
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="|".join(KINDS), default=["cpu"])
    parser.add_argument("--model", action="append", choices=list(MODELS), help="default: all")
    parser.add_argument("--cc", default="gcc", help="the tree's C compiler")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"no kind of target is called {', '.join(sorted(unknown))}")
    if any(kind.startswith("cuda") for kind in options.kinds) and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    torch.set_grad_enabled(False)
    print_heading(
        "model", "target", "bundle, ms", "tree, ms", "the tree's speed", "bundle's error", "tree's"
    )
    with tempfile.TemporaryDirectory() as folder:
        right = [compare(name, Path(folder), options) for name in options.model or MODELS]
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
