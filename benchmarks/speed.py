"""Steady-state latency beside ONNX Runtime and PyTorch, in fp32."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import models
import numpy as np
from common import build, median_times, print_heading, print_row, session, write_recipe

import tvmpack
from tvmpack.toolchain.host import missing_features

THREADS = sorted({1, len(os.sched_getaffinity(0))})
LEVELS = ["x86-64-v2", "x86-64-v3", "x86-64-v4"]
KERNELS = Path(__file__).parent.parent / "configs" / "bmm.yaml"


def image() -> dict[str, Any]:
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), "float32")}


def text(batch: int, length: int) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


# A title, the model, the recipe's dims, and the inputs to run it on.
MODELS: list[tuple[str, Callable[[], Path], dict[str, int], dict[str, Any]]] = [
    ("ResNet-50", models.resnet50, {}, image()),
    ("MiniLM, 128 tokens", models.minilm, {"batch_size": 1, "sequence_length": 128}, text(1, 128)),
    ("MiniLM, symbolic, 1 × 128", models.minilm, {}, text(1, 128)),
    ("MiniLM, symbolic, 4 × 45", models.minilm, {}, text(4, 45)),
    ("MiniLM, symbolic, 1 × 9", models.minilm, {}, text(1, 9)),
    ("MobileNetV2", models.mobilenet_v2, {}, image()),
]


def compare(title: str, threads: int, peer: Callable[[], Any], ours: Callable[[], Any]) -> None:
    expected, actual = np.asarray(peer()), np.asarray(ours())
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    theirs, own = median_times([peer, ours])
    times = [f"{seconds * 1e3:.2f}" for seconds in (theirs, own)]
    print_row(title, threads, *times, f"{theirs / own:.2f}×", f"{error:.0e}")


def whole_models(folder: Path) -> None:
    print_heading("model", "threads", "ONNX Runtime, ms", "tvmpack, ms", "speed", "difference")
    for title, locate, dims, inputs in MODELS:
        bundle = build(folder, "model", {"model": str(locate()), "dims": dims})
        for threads in THREADS:
            peer, ours = session(locate(), threads), tvmpack.load(bundle, threads)["model"]
            compare(title, threads, partial(peer.run, None, inputs), partial(ours, inputs))


def cpu_levels(folder: Path) -> None:
    """One library for several levels of x86-64, beside one for this machine's best level alone."""
    print_heading(
        "model", "level", "threads", "alone, ms", "with the others, ms", "speed", "params, bytes"
    )
    for title, locate, dims, inputs in MODELS[:2]:
        function = {"model": str(locate()), "dims": dims}

        def for_cpus(name: str, cpus: list[str], function: dict[str, Any] = function) -> Any:
            targets = {"cpus": {"target": "llvm", "cpus": cpus}}
            return tvmpack.build(write_recipe(folder, name, function, targets=targets))["cpus"]

        together = for_cpus("together", LEVELS)
        levels = json.loads((together.path / "manifest.json").read_text())["needs"]["cpus"]
        best = next(level["cpu"] for level in levels if not missing_features(level["features"]))
        bundles = [for_cpus("alone", [best]), together]
        sizes = " and ".join(f"{next(b.path.glob('*.params')).stat().st_size:,}" for b in bundles)
        for threads in THREADS:
            calls = [partial(tvmpack.load(b, threads)["model"], inputs) for b in bundles]
            np.testing.assert_array_equal(*(np.asarray(call()) for call in calls))
            one, all_levels = median_times(calls)
            times = [f"{seconds * 1e3:.2f}" for seconds in (one, all_levels)]
            print_row(title, best, threads, *times, f"{one / all_levels:.2f}×", sizes)


def batch_matmul(folder: Path) -> None:
    """Each side writes into an existing tensor, so that neither pays for fresh pages."""
    import torch

    print_heading("kernel", "threads", "torch.bmm, ms", "tvmpack, ms", "speed", "difference")
    bundle = tvmpack.build(KERNELS, out=folder / "bmm")["native"]
    for entry, rows in (("bmm1", 2048), ("bmm2", 1024)):
        a, b = torch.randn(12, rows, 64), torch.randn(12, 512, 64)
        theirs, own = torch.zeros(12, rows, 512), torch.zeros(12, rows, 512)
        for threads in THREADS:
            torch.set_num_threads(threads)
            ours = partial(tvmpack.load(bundle, threads)[entry], a, b, out=own)
            compare(entry, threads, partial(torch.bmm, a, b.mT, out=theirs), ours)
