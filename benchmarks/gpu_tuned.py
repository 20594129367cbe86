"""Tune batch matmuls and float16 models on this GPU, and hold them to their bars beside PyTorch.

The exit code is 1 if a bar is missed.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gpu
import gpu_models
import torch
from common import print_heading, print_row

import tvmpack

BATCH, DEPTH, COLUMNS = 12, 64, 512
NETWORKS = {"resnet50": "ResNet-50", "minilm": "MiniLM"}


class Row(NamedTuple):
    title: str
    microseconds: list[float]  # of PyTorch, untuned and tuned
    errors: list[float]  # likewise
    bar: float


def untuned_and_tuned(recipe: Path, budget: str, *options: str) -> list[Any]:
    tuning = f"tuning={recipe.stem}.tuning"
    command = [sys.executable, "-m", "tvmpack", "tune", recipe, "--set", tuning, *options]
    subprocess.run([*command, "--budget", budget], stdout=sys.stderr, check=True)
    builds = (
        tvmpack.build(recipe, out=recipe.parent / name, settings=settings)
        for name, settings in (("untuned", []), ("tuned", [tuning]))
    )
    return [tvmpack.load(built[recipe.stem]) for built in builds]


def batch_matmuls(folder: Path, budget: str) -> Iterator[Row]:
    """configs/bmm_cuda.yaml's products, in ONNX, which a machine without TVM can compile."""
    cases = {
        f"{name}{suffix}": (rows, dtype, bar)
        for suffix, dtype, bar in (("", torch.float32, 1.6), ("_half", torch.float16, 1.0))
        for name, rows in (("bmm1", 2048), ("bmm2", 1024))
    }
    for name, (rows, dtype, _) in cases.items():
        kind = "float" if dtype == torch.float32 else "float16"
        text = (
            f"g ({kind}[b,{rows},k] x, {kind}[b,{COLUMNS},k] y) => ({kind}[b,{rows},{COLUMNS}] z)"
        )
        gpu.save_onnx(
            f"{text} {{t = Transpose<perm=[0,2,1]>(y) z = MatMul(x, t)}}", folder / f"{name}.onnx"
        )
    recipe = gpu.write_recipe({name: folder / f"{name}.onnx" for name in cases}, "bmm")
    libraries = untuned_and_tuned(recipe, budget, f"--dim=b={BATCH}", f"--dim=k={DEPTH}")
    for name, (rows, dtype, bar) in cases.items():
        x, y = (torch.randn(BATCH, n, DEPTH, dtype=dtype, device="cuda") for n in (rows, COLUMNS))
        out, exact = x.new_empty(BATCH, rows, COLUMNS), x.double() @ y.double().mT
        sides = [partial(torch.bmm, x, y.mT, out=out)]
        sides += [partial(library[name], x, y, out=out) for library in libraries]
        times = gpu.medians(gpu.device_time, [gpu.captured(side, 10) for side in sides])
        errors = [gpu.error(partial(side, out=torch.zeros_like(out))(), exact) for side in sides]
        yield Row(name, [time / 10 for time in times], errors, bar)


def network(folder: Path, budget: str, name: str) -> Row:
    make = getattr(gpu_models, name)
    model = make().export(folder / f"{name}.onnx", torch.float16)
    recipe = gpu.write_recipe({"model": model}, name, cuda_graph=True)
    functions = [library["model"] for library in untuned_and_tuned(recipe, budget)]
    peer = gpu.in_pytorch(make(), "float16")
    results = [function(*peer.inputs) for function in functions]
    ours = [partial(f, *peer.inputs, out=y) for f, y in zip(functions, results, strict=True)]
    times = gpu.medians(gpu.device_time, [peer.replay, *ours])
    errors = [gpu.error(y, peer.exact) for y in (peer.result, *results)]
    return Row(f"{NETWORKS[name]}, float16", times, errors, 1.25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(["bmm", *NETWORKS]))
    parser.add_argument("--budget", default="2m", help="of tuning, for each")
    parser.add_argument("--keep", type=Path, help="a folder for the recipes and their records")
    options = parser.parse_args()
    if unknown := set(options.names) - {"bmm", *NETWORKS}:
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    gpu.prepare_pytorch()
    times, misses = [f"{side}, µs" for side in ("PyTorch", "untuned", "tuned")], []
    print_heading("work", *times, "speed, tuned", "bar", "error: PyTorch", "tuned")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in options.names or ["bmm", *NETWORKS]:
            where = folder, options.budget
            for row in batch_matmuls(*where) if name == "bmm" else [network(*where, name)]:
                speed = row.microseconds[0] / row.microseconds[2]
                verdict = f"{row.bar:.2f}×: {'met' if speed >= row.bar else '**missed**'}"
                errors = (f"{error:.0e}" for error in row.errors[::2])
                cells = (f"{time:.1f}" for time in row.microseconds)
                print_row(row.title, *cells, f"{speed:.2f}×", verdict, *errors)
                misses += [f"{row.title} is below {row.bar}×"] * (speed < row.bar)
                if not row.errors[2] <= 4 * row.errors[0]:
                    misses.append(f"{row.title} has over four times PyTorch's error")
    sys.exit("\n".join(misses) or 0)


if __name__ == "__main__":
    main()
