"""What the benchmarks share: building a bundle, and timing two sides in turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

import tvmpack
from tvmpack import telemetry

ROUNDS = 9
SECONDS_PER_TURN = 0.4
# A peer's threads spin for a while after a call, and must not take a core from the next turn.
REST_SECONDS = 0.15


def write_recipe(folder: Path, name: str, function: dict[str, Any], **keys: Any) -> Path:
    recipe = folder / f"{name}.yaml"
    recipe.write_text(yaml.safe_dump({"out": name, "functions": {"model": function}, **keys}))
    return recipe


def build(folder: Path, name: str, function: dict[str, Any]) -> Path:
    return tvmpack.build(write_recipe(folder, name, function))["native"].path


def session(model: Path, threads: int) -> Any:
    onnxruntime = telemetry.onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def median_times(sides: Sequence[Callable[[], object]], rounds: int = ROUNDS) -> list[float]:
    """Each side's median in seconds, over turns that alternate."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for call, own in zip(sides, times, strict=True):
            time.sleep(REST_SECONDS)
            call()
            deadline = time.perf_counter() + SECONDS_PER_TURN
            while (start := time.perf_counter()) < deadline:
                call()
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
