"""Build pretrained models, verify them, and time them beside ONNX Runtime.

The exit code is 1 if one differs from its reference or misses the bar for speed.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import models
import numpy as np
import pretrained
import yaml
from common import median_times, print_heading, print_row, session

import tvmpack
from tvmpack.recipe import load_jobs
from tvmpack.verify.entries import verify_all

# Relative to ONNX Runtime, in float32.
LEAST_SPEED, LEAST_MEAN_SPEED = 0.7, 1.0
ROUNDS = 5

Arrays = dict[str, Any]


def normal(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def image(height: int = 224, width: int = 224) -> Arrays:
    return {"pixel_values": normal(1, 3, height, width)}


def tokens(length: int) -> Arrays:
    return {"input_ids": np.random.default_rng(0).integers(1000, 30000, (1, length))}


def text(length: int, *, types: bool = False) -> Arrays:
    mask = np.ones((1, length), "int64")
    return (
        tokens(length) | {"attention_mask": mask} | ({"token_type_ids": mask * 0} if types else {})
    )


def continuation(past: int, length: int) -> Arrays:
    names = [f"past_key_values.{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    return {
        **tokens(length),
        "attention_mask": np.ones((1, past + length), "int64"),
        "position_ids": np.arange(past, past + length)[None],
        **{name: normal(1, 12, past, 64) for name in names},
    }


@dataclass(frozen=True)
class Function:
    title: str
    locate: Callable[[], Path]
    timed: dict[str, Callable[[], Arrays]]  # inputs, by their description
    is_float32: bool = True


_IMAGE = {"224 × 224": image}
_TYPED_TEXT = {"128 tokens": partial(text, 128, types=True)}
# Each library's functions. Every dimension that a model leaves open stays symbolic.
LIBRARIES: dict[str, dict[str, Function]] = {
    "resnet18": {"model": Function("ResNet-18", pretrained.resnet18, _IMAGE)},
    "resnet50": {"model": Function("ResNet-50", pretrained.resnet50, _IMAGE)},
    "vit": {"model": Function("ViT-B/16", pretrained.vit, _IMAGE)},
    "dinov2": {"model": Function("DINOv2-S", pretrained.dinov2, _IMAGE)},
    "detr": {"model": Function("DETR", pretrained.detr, {"480 × 640": partial(image, 480, 640)})},
    "minilm": {"model": Function("MiniLM", models.minilm, _TYPED_TEXT)},
    "minilm_int8": {
        "model": Function("MiniLM, quantised", pretrained.quantised_minilm, _TYPED_TEXT, False)
    },
    "distilbert": {
        "model": Function("DistilBERT", pretrained.distilbert, {"128 tokens": partial(text, 128)})
    },
    "distilgpt2": {
        "model": Function(
            "DistilGPT-2",
            pretrained.distilgpt2,
            {
                "64 tokens, none cached": partial(continuation, 0, 64),
                "1 token, 255 cached": partial(continuation, 255, 1),
            },
        )
    },
    "whisper": {
        "encode": Function(
            "Whisper-tiny's encoder",
            pretrained.whisper_encoder,
            {"30 s": lambda: {"input_features": normal(1, 80, 3000)}},
        ),
        "decode": Function(
            "Whisper-tiny's decoder",
            pretrained.whisper_decoder,
            {"16 tokens": lambda: tokens(16) | {"encoder_hidden_states": normal(1, 1500, 384)}},
        ),
    },
}


def write_recipe(folder: Path, name: str) -> Path:
    functions = {key: {"model": str(f.locate())} for key, f in LIBRARIES[name].items()}
    recipe = folder / f"{name}.yaml"
    recipe.write_text(yaml.safe_dump({"out": name, "functions": functions}))
    return recipe


def measure(folder: Path, name: str, threads: int, speeds: list[float]) -> list[str]:
    """Prints the library's rows, adds to the float32 `speeds`, and returns what is wrong."""
    recipe = write_recipe(folder, name)
    start = time.perf_counter()
    bundle = tvmpack.build(recipe, cache=False)["native"]
    seconds = time.perf_counter() - start
    jobs, library, problems = load_jobs(recipe), tvmpack.load(bundle, threads), []

    def compared(given: Arrays | None, entry: str) -> list[Any]:
        verdict = verify_all(jobs, given, lambda target, step: None)
        return [c for c in verdict.comparisons if entry in ("", c.entry)]

    made_up = compared(None, "")
    for entry, function in LIBRARIES[name].items():
        peer = session(function.locate(), threads)
        for description, make in function.timed.items():
            inputs, title = make(), f"{function.title}, {description}"
            groups = [c for c in made_up if c.entry == entry], compared(inputs, entry)
            comparisons = [c for group in groups for c in group]
            if not all(groups) or not all(c.passed for c in comparisons):
                problems.append(f"{title} does not match its reference")
            error = max((np.inf if c.error is None else c.error for c in comparisons), default=0)
            sides = [partial(peer.run, None, inputs), partial(library[entry], inputs)]
            theirs, own = median_times(sides, ROUNDS)
            if function.is_float32:
                speeds.append(theirs / own)
                problems += [f"{title} is below {LEAST_SPEED}×"] * (speeds[-1] < LEAST_SPEED)
            times = [f"{each * 1e3:.1f}" for each in (theirs, own)]
            cells = [f"{error:.0e}", f"{seconds:.0f}", *times, f"{theirs / own:.2f}×"]
            print_row(function.title, description, *cells)
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(LIBRARIES))
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(LIBRARIES):
        parser.error(f"no model is called {', '.join(sorted(unknown))}")
    speeds: list[float] = []
    problems = []
    print_heading(
        "model", "timed on", "error", "build, s", "ONNX Runtime, ms", "tvmpack, ms", "speed"
    )
    for name in arguments.names or LIBRARIES:
        with tempfile.TemporaryDirectory() as folder:
            problems += measure(Path(folder), name, arguments.threads, speeds)
    if speeds:
        mean = statistics.geometric_mean(speeds)
        print(f"\nIn float32, the geometric mean is {mean:.2f}× and the least {min(speeds):.2f}×.")
        if mean < LEAST_MEAN_SPEED and not arguments.names:
            problems.append(f"the geometric mean is below {LEAST_MEAN_SPEED}×")
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
