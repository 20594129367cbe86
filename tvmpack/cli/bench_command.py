"""The bench command. It imports late, so that --help is quick."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from tvmpack.cli import bench_report, output
from tvmpack.cli.bundle_options import Dims, MaxSize, bundles_job, named_sizes
from tvmpack.cli.options import (
    BundleFolder,
    BundlesRecipe,
    Debug,
    Inputs,
    Json,
    Junit,
    OpenclDevice,
    Runner,
    Threads,
    runner_words,
)
from tvmpack.errors import InputError

if TYPE_CHECKING:
    from tvmpack.bench.budgets import Budget

_SLOWDOWN, _GROWTH = "10%", "2%"


def bench(
    bundle: BundleFolder,
    entry: Annotated[str | None, Argument(help="Default: every entry.")] = None,
    inputs: Inputs = None,
    dim: Dims = None,
    threads: Threads = None,
    seconds: Annotated[float, Option("--seconds", min=0, help="For each entry.")] = 1.0,
    profile: Annotated[
        bool, Option("--profile", help="Time each kernel too, beside the machine's limits.")
    ] = False,
    against: Annotated[
        str | None,
        Option("--against", metavar="PEERS", help="Any of onnxruntime,openvino,torch."),
    ] = None,
    model: Annotated[
        list[Path] | None,
        Option("--model", help="The peers' .onnx or .pt2 file. Default: that of --recipe."),
    ] = None,
    baseline: Annotated[
        Path | None, Option("--baseline", help="Fail if worse than this output of --json.")
    ] = None,
    slowdown: Annotated[
        str | None,
        Option("--max-slowdown", metavar="N%", help=f"Over the baseline. Default: {_SLOWDOWN}."),
    ] = None,
    growth: Annotated[
        str | None,
        Option("--max-growth", metavar="N%", help=f"The same for sizes. Default: {_GROWTH}."),
    ] = None,
    max_ms: Annotated[float | None, Option("--max-ms", min=0, help="Fail if slower.")] = None,
    max_size: MaxSize = None,
    junit_file: Junit = None,
    runner: Runner = None,
    opencl_device: OpenclDevice = None,
    recipe: BundlesRecipe = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Measure latency and memory, on given or made-up inputs, and hold them to budgets."""
    from tvmpack.bench.session import Settings, run
    from tvmpack.loader import samples
    from tvmpack.verify import junit

    with junit.reporting_errors(junit_file, "bench"):
        if inputs and dim:
            raise InputError("--dim sizes made-up inputs, so it cannot go with --inputs")
        settings = Settings(
            entry=entry,
            sizes=named_sizes(dim),
            budget=_budget(baseline, slowdown, growth, max_ms),
            max_size=max_size,
            peers=_peers(against, model or [], recipe),
            models=model or [],
            given=None if inputs is None else samples.read_arrays(inputs),
            job=bundles_job(bundle, recipe),
            runner=runner_words(runner),
            threads=threads,
            seconds=seconds,
            profile=profile,
        )
        findings = run(bundle, settings, output.note)
    if junit_file:
        junit.write(junit_file, "bench", bench_report.junit_cases(findings))
    bench_report.print_findings(findings, as_json)
    if not findings.passed:
        raise typer.Exit(1)


def _budget(
    baseline: Path | None, slowdown: str | None, growth: str | None, max_ms: float | None
) -> Budget:
    from tvmpack.bench.bench_file import read_baseline
    from tvmpack.bench.budgets import Budget, parse_percent

    if baseline is None and (slowdown, growth) != (None, None):
        message = "--max-slowdown and --max-growth are margins over a baseline"
        raise InputError(message, remedy="Give --baseline, or use --max-ms and --max-size.")
    return Budget(
        baseline=read_baseline(baseline) if baseline else {},
        slowdown=parse_percent("--max-slowdown", _SLOWDOWN if slowdown is None else slowdown),
        growth=parse_percent("--max-growth", _GROWTH if growth is None else growth),
        max_ms=max_ms,
    )


def _peers(against: str | None, models: Sequence[Path], recipe: Path | None) -> list[str]:
    if against is None:
        if models:
            raise InputError("--model is for the peers", remedy="Name some with --against.")
        return []
    from tvmpack.bench.against import parse_peers

    peers = parse_peers(against)
    if not models and recipe is None:
        remedy = "Give the bundle's --recipe, or the model's file with --model."
        raise InputError("--against needs the model, which a bundle does not hold", remedy=remedy)
    for model in (model for model in models if not model.is_file()):
        raise InputError(f"--model {model} is not a file")
    return peers
