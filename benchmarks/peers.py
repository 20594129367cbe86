"""Race tvmpack with ONNX Runtime and OpenVINO, and write the benchmark page's table and chart.

Bundles, tuning records and results are kept, so that a run may cover only some models or rows.
The exit code is 1 if results differ or a bar is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import models
import peers_chart
import peers_table
import pretrained
from common import write_recipe
from peers_table import ROWS, Result
from real_models import Arrays, image, normal, text

import tvmpack
from tvmpack.bench.against import agreement
from tvmpack.bench.runtimes import PEERS, Terms, open_bundle
from tvmpack.bench.sides import Side, race
from tvmpack.recipe import load_jobs
from tvmpack.toolchain.host import missing_features
from tvmpack.verify.entries import verify_all

FOLDER = models.FOLDER / "peers"
DOCS = Path(__file__).parent.parent / "docs"
ROUNDS, SECONDS_PER_TURN = 7, 0.25
MOST_TUNING_SECONDS = 600


@dataclass(frozen=True)
class Model:
    title: str
    locate: Callable[[], Path]
    inputs: Callable[[], Arrays]
    dims: dict[str, int] = field(default_factory=dict)
    rows: tuple[str, ...] = ("untuned", "tuned", "bf16")


_ONE, _TOKENS = {"batch_size": 1}, {"batch_size": 1, "sequence_length": 128}
_typed_text, _QUANTISED = partial(text, 128, types=True), ("quantised",)
MODELS = {
    "resnet50": Model("ResNet-50", pretrained.resnet50, image, _ONE),
    "resnet50_b8": Model(
        "ResNet-50, batch 8",
        pretrained.resnet50,
        lambda: {"pixel_values": normal(8, 3, 224, 224)},
        {"batch_size": 8},
    ),
    "mobilenet": Model("MobileNetV2", models.mobilenet_v2, image),
    "minilm": Model("MiniLM", models.minilm, _typed_text, _TOKENS),
    "distilbert": Model("DistilBERT", pretrained.distilbert, partial(text, 128), _TOKENS),
    "vit": Model("ViT-B/16", pretrained.vit, image, _ONE),
    "minilm_int8": Model("MiniLM", pretrained.quantised_minilm, _typed_text, _TOKENS, _QUANTISED),
    "resnet50_qdq": Model("ResNet-50, QDQ", pretrained.quantised_resnet50, image, _ONE, _QUANTISED),
}


class Kept:
    """What earlier runs on this kind of machine have left."""

    def __init__(self) -> None:
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        self.cores = len(os.sched_getaffinity(0))
        self.cpu = f"{names[0] if names else platform.machine()}, {_widest_vectors()}"
        self.folder = FOLDER / re.sub(r"\W+", "-", f"{self.cpu} {self.cores}")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._path = self.folder / "results.json"
        stored = json.loads(self._path.read_text()) if self._path.exists() else {}
        self.tuned_seconds: dict[str, float] = stored.get("tuned_seconds", {})
        self._results = {(r := Result(**each)).key: r for each in stored.get("results", [])}

    @property
    def results(self) -> list[Result]:
        return sorted(
            self._results.values(), key=lambda r: (list(MODELS).index(r.model), r.threads)
        )

    def save(self, results: Sequence[Result] = ()) -> None:
        self._results.update({result.key: result for result in results})
        content = {"tuned_seconds": self.tuned_seconds, "results": list(map(asdict, self.results))}
        self._path.write_text(json.dumps(content, indent=1))


def _widest_vectors() -> str:
    named = {"avx512f": "AVX-512", "avx2": "AVX2", "neon": "NEON"}
    return next((title for feature, title in named.items() if _has(feature)), "no wide vectors")


def _has(feature: str) -> bool:
    is_arm = feature in ("neon", "bf16")
    return is_arm == (platform.machine() == "aarch64") and missing_features([feature]) == []


def build(kept: Kept, name: str, row: str, budget: float, retune: bool) -> Path | None:
    """None for a row that cannot be measured here."""
    model, keys = MODELS[name], dict[str, Any]()
    function = {"model": str(model.locate()), "dims": model.dims}
    if row == "bf16":
        if not (_has("avx512bf16") or _has("bf16")):
            return None
        function["precision"] = "bf16"
    if row == "tuned":
        keys["tuning"] = f"{name}.tuning"
    recipe = write_recipe(kept.folder, f"{name}_{row}", function, **keys)
    if row == "tuned":
        if retune or not (kept.folder / keys["tuning"]).exists():
            (kept.folder / keys["tuning"]).unlink(missing_ok=True)
            kept.tuned_seconds[name] = 0
        _tune(kept, name, recipe, budget)
        if not kept.tuned_seconds[name]:
            return None
    return tvmpack.build(recipe)["native"].path


def _tune(kept: Kept, name: str, recipe: Path, budget: float) -> None:
    """The budget covers all runs together, so that the page can say how long tuning took."""
    left = budget - kept.tuned_seconds.setdefault(name, 0)
    if left < budget / 4 or left <= 0:
        return
    start = time.monotonic()
    try:
        command = [sys.executable, "-m", "tvmpack", "tune", recipe, "--budget", f"{left:.0f}s"]
        subprocess.run(command, stdout=sys.stderr, check=True)
    finally:
        kept.tuned_seconds[name] += time.monotonic() - start
        kept.save()


def measure(kept: Kept, name: str, bundles: dict[str, Path], threads: int) -> Iterator[Result]:
    """All the rows of one model share a race."""
    model = MODELS[name]
    exact = Terms(model.locate(), model.inputs(), threads)
    terms = {row: replace(exact, precision="bf16") if row == "bf16" else exact for row in bundles}
    openers = {
        (row, ""): partial(open_bundle, replace(terms[row], model=bundle), "model")
        for row, bundle in bundles.items()
    }
    for row in bundles:
        for peer in ROWS[row].shown:
            openers[peer, terms[row].precision] = partial(PEERS[peer].open, terms[row])
    with ExitStack() as stack:
        sides = {key: stack.enter_context(Side(key[0], how)) for key, how in openers.items()}
        race([side.open() for side in sides.values()], ROUNDS, SECONDS_PER_TURN)
    for row in bundles:
        ours = sides[row, ""]
        peers = {peer: sides[peer, terms[row].precision] for peer in ROWS[row].shown}
        differs = [p for p in ROWS[row].rivals if not agreement(ours, peers[p], False).agrees]
        if row == "quantised":
            differs = [] if _passes_verify(bundles[row], exact.inputs) else ["its reference"]
        yield Result(
            row,
            name,
            model.title,
            threads,
            ours.median * 1e3,
            {peer: side.median * 1e3 for peer, side in peers.items()},
            {peer: side.version for peer, side in peers.items()},
            differs,
            kept.tuned_seconds[name] if row == "tuned" else 0,
        )


def _passes_verify(bundle: Path, inputs: Arrays) -> bool:
    """Without VNNI, the peers' own sums of bytes saturate, so they cannot be the judge."""
    jobs = load_jobs(bundle.parent.with_suffix(".yaml"))
    comparisons = verify_all(jobs, inputs, lambda target, step: None).comparisons
    return bool(comparisons) and all(comparison.passed for comparison in comparisons)


def _seconds(text: str) -> float:
    return float(text.rstrip("sm")) * (60 if text.endswith("m") else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="|".join(MODELS))
    add("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    add("--threads", nargs="+", type=int, help="default: 1 and all cores")
    add("--budget", type=_seconds, default="10m", help="of tuning for each model, over all runs")
    add("--retune", action="store_true", help="forget the kept tuning records")
    add("--only", choices=["build", "report"], help="tune and build; or report the kept results")
    add("--docs", type=Path, default=DOCS, help="the folder of benchmarks.md and peers.svg")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"no model is called {', '.join(sorted(unknown))}")
    if options.budget > MOST_TUNING_SECONDS:
        parser.error("the bars allow at most 10 minutes of tuning for each model")
    kept = Kept()
    for name in (options.names or MODELS) if options.only != "report" else ():
        rows = [row for row in MODELS[name].rows if row in options.rows]
        built = {row: build(kept, name, row, options.budget, options.retune) for row in rows}
        bundles = {row: bundle for row, bundle in built.items() if bundle}
        for threads in options.threads or sorted({1, kept.cores}):
            if bundles and not options.only:
                kept.save(results := list(measure(kept, name, bundles, min(threads, kept.cores))))
                for r in results:
                    print(f"{name}, {r.row}, {r.threads} threads: {r.speed:.2f}×", file=sys.stderr)
    if options.only == "build":
        return
    if not kept.results:
        sys.exit("Nothing has been measured on this machine.")
    wanted = {
        row: sum(row in m.rows for m in MODELS.values()) * len({1, kept.cores}) for row in ROWS
    }
    print(table := peers_table.markdown(kept.results, wanted, kept.cpu, kept.cores))
    peers_table.put_into(options.docs / "benchmarks.md", table)
    peers_chart.draw(kept.results, kept.cpu, options.docs / "peers.svg")
    sys.exit("\n".join(peers_table.misses(kept.results)) or 0)


if __name__ == "__main__":
    main()
