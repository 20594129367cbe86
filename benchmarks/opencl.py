"""OpenCL bundles beside our own float32 CUDA bundles, without -libs or CUDA graphs."""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p
from pathlib import Path
from typing import Any

import gpu
import gpu_models
import numpy as np
import torch
from common import print_heading, print_row, write_recipe

import tvmpack
from tvmpack.loader import dlpack

MODELS = {"resnet50": gpu_models.resnet50, "minilm": gpu_models.minilm}
TOLERANCE = 1e-4
SECONDS_PER_TURN = 0.05


class Side:
    """A bundle with its tensors on the device. It is called through the C API, since Python's
    part of a call differs between the loaders."""

    def __init__(self, library: Any, inputs: Sequence[Any], read: Callable[[Any], Any]) -> None:
        self.library, self._read = library, read
        start = time.perf_counter()
        self._output = library["model"](*inputs)
        library.sync()
        self.first_call = time.perf_counter() - start
        self._tensors = [*inputs, self._output]
        self._borrowed = [dlpack.borrow(tensor, False) for tensor in self._tensors]
        pointers = (c_void_p * len(self._borrowed))(*(address for address, _ in self._borrowed))
        self._arguments = library._handle, b"model", pointers, len(pointers)

    def run(self, calls: int, wait_each: bool) -> float:
        """The microseconds of a call."""
        api, arguments = self.library._api, self._arguments
        start = time.perf_counter()
        for left in reversed(range(calls)):
            if status := api.run(*arguments) or (
                (wait_each or not left) and api.sync(arguments[0])
            ):
                api.check(status)
        return (time.perf_counter() - start) * 1e6 / calls

    def enqueueing(self) -> float:
        """The host's microseconds until a call returns, with the device idle."""
        start = time.perf_counter()
        status = self.library._api.run(*self._arguments)
        taken = time.perf_counter() - start
        self.library._api.check(status)
        self.library.sync()
        return taken * 1e6

    def error(self, exact: Any) -> float:
        return float(np.abs(self._read(self._output) - exact).max() / np.abs(exact).max())

    def kernels(self, rounds: int) -> list[float]:
        times: dict[int, list[float]] = {}
        with self.library.tracing(lambda call, taken: times.setdefault(call, []).append(taken)):
            self.run(rounds, wait_each=True)
        return [statistics.median(own) * 1e6 for own in times.values()]


def build_opencl(model: Path) -> Path:
    target = {"target": "opencl"}
    if not importlib.util.find_spec("ziglang"):
        target["toolchain"] = "gcc"
    name, function = f"{model.stem}_opencl", {"model": model.name}
    recipe = write_recipe(model.parent, name, function, targets={"opencl": target})
    return tvmpack.build(recipe)["opencl"].path


def prepare(name: str, folder: Path, options: argparse.Namespace) -> tuple[dict[str, Side], Any]:
    """The sides, and PyTorch's float64 result."""
    network = MODELS[name]()
    model = network.export(folder / f"{name}.onnx")
    with ThreadPoolExecutor() as pool:
        opencl = pool.submit(build_opencl, model)
        cuda = None if options.no_cuda else pool.submit(gpu.build, model, f"{name}_cuda")
    library: Any = tvmpack.load(opencl.result(), device=options.device)
    inputs = [library.to_device(x.numpy()) for x in network.inputs]
    sides = {"OpenCL": Side(library, inputs, lambda y: y.numpy())}
    if cuda:
        library = tvmpack.load(cuda.result(), cuda_graph=False)
        sides["CUDA"] = Side(library, [x.cuda() for x in network.inputs], lambda y: y.cpu().numpy())
    doubles = (x.double() if x.is_floating_point() else x for x in network.inputs)
    return sides, network.module.double()(*doubles).numpy()


def in_turns(measure: Callable[[Side], float], sides: Sequence[Side], rounds: int) -> list[float]:
    turns = [[measure(side) for side in sides] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*turns, strict=True)]


def print_times(title: str, times: Sequence[float], *more: object) -> None:
    speed = [f"{times[1] / times[0]:.2f}×"] if len(times) > 1 else []
    print_row(title, *(f"{taken:.1f}" for taken in times), *speed, *more)


def compare(name: str, folder: Path, options: argparse.Namespace) -> bool:
    """Whether all results are right."""
    named, exact = prepare(name, folder, options)
    sides, rounds = list(named.values()), options.rounds
    calls = max(1, int(SECONDS_PER_TURN * 1e6 / max(side.run(2, False) for side in sides)))
    columns = [*(f"{label}, µs" for label in named), *["OpenCL's speed"] * (len(sides) - 1)]
    print_heading(f"{name} on {sides[0].library.device_name}", *columns)
    print_times("calls in a row", in_turns(lambda side: side.run(calls, False), sides, rounds))
    print_times("a call and a sync", in_turns(lambda side: side.run(calls, True), sides, rounds))
    print_times("the host's part", in_turns(Side.enqueueing, sides, rounds))
    errors = [side.error(exact) for side in sides]
    print()
    for label, side, error in zip(named, sides, errors, strict=True):
        verdict = "" if error <= TOLERANCE else ", which is WRONG"
        print(f"{label}: error {error:.1e}{verdict}; the first call took {side.first_call:.1f} s")
    if options.kernels:
        names = sides[0].library.bundle.manifest["entries"]["model"]["calls"]
        each = list(zip(*(side.kernels(rounds) for side in sides), strict=True))
        print_heading("kernel", *columns, "calls")
        for kernel in dict.fromkeys(names):
            own = [times for other, times in zip(names, each, strict=True) if other == kernel]
            print_times(kernel, np.mean(own, axis=0).tolist(), len(own))
        print_times("all calls", np.sum(each, axis=0).tolist(), len(each))
    for side in sides:
        side.library.close()
    return all(error <= TOLERANCE for error in errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(MODELS))
    parser.add_argument("--kernels", action="store_true", help="each kernel's time too")
    parser.add_argument("--no-cuda", action="store_true", help="OpenCL alone, as on PoCL")
    parser.add_argument("--device", help="the OpenCL device, such as pocl; by default a GPU")
    parser.add_argument("--rounds", type=int, default=gpu.ROUNDS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"no model is called {', '.join(sorted(unknown))}")
    if not options.no_cuda and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; add --no-cuda")
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as folder:
        right = [compare(name, Path(folder), options) for name in options.names or MODELS]
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
