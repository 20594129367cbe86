"""The tune command. It imports late, so that --help is quick."""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tvmpack.cli import output
from tvmpack.cli.bundle_options import named_sizes
from tvmpack.cli.options import (
    Debug,
    Inputs,
    Json,
    Only,
    OpenclDevice,
    Recipe,
    Set,
    Threads,
    runner_words,
)
from tvmpack.errors import InputError

_UNITS = {"s": 1, "m": 60, "h": 3600, "": 1}
_LONGEST_BUDGET = 7 * 24 * 3600


def tune(
    recipe: Recipe,
    budget: Annotated[
        str, Option("--budget", metavar="TIME", help="For all targets, as 90s, 10m or 1h30m.")
    ] = "10m",
    only: Only = None,
    entry: Annotated[
        list[str] | None, Option("--entry", help="Just this entry or function; may be repeated.")
    ] = None,
    threads: Threads = None,
    dim: Annotated[
        list[str] | None, Option("--dim", help="NAME=SIZE; repeat a name for several sizes.")
    ] = None,
    inputs: Inputs = None,
    cpu: Annotated[
        str | None, Option("--cpu", help='Which of a target\'s "cpus" to tune for.')
    ] = None,
    runner: Annotated[
        str | None, Option("--runner", metavar="CMD", help="Measure through this command.")
    ] = None,
    cluster: Annotated[
        str | None, Option("--cluster", metavar="ADDRESS", help="Measure on Dask's workers.")
    ] = None,
    pack: Annotated[
        Path | None, Option("--pack", metavar="DIR", help="Write candidates to measure elsewhere.")
    ] = None,
    candidates: Annotated[
        int, Option("--candidates", min=1, max=200, help="In a pack, the most for one kernel.")
    ] = 12,
    results: Annotated[
        Path | None, Option("--results", metavar="FILE", help="Read what a pack has printed.")
    ] = None,
    prune: Annotated[
        bool, Option("--prune", help="Drop this machine's records that no tuned target uses.")
    ] = False,
    cores: Annotated[
        int | None, Option("-j", "--jobs", min=1, help="The cores to compile on. Default: all.")
    ] = None,
    settings: Set = None,
    opencl_device: OpenclDevice = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Search for faster schedules, and record them in the recipe's "tuning" file."""
    from tvmpack.cache.shared import Cache
    from tvmpack.cli import tune_report
    from tvmpack.loader.samples import read_arrays
    from tvmpack.recipe import load_jobs
    from tvmpack.tuning import packs, session, targets

    _exclusive(runner=runner, cluster=cluster, pack=pack, results=results)
    _exclusive(prune=prune, entry=entry)
    _exclusive(prune=prune, pack=pack, results=results)
    _exclusive(inputs=inputs, dim=dim)
    if results:
        _note_unused(dim=dim, threads=threads, inputs=inputs, cpu=cpu, entry=entry)
    deadline = time.monotonic() + _seconds(budget)
    options = session.Options(
        budget=0,
        threads=threads,
        cores=cores,
        cpu=cpu,
        inputs=None if inputs is None else read_arrays(inputs),
        sizes=_sizes(dim or []),
        runner=runner_words(runner),
        cluster=cluster,
        pack=pack,
        candidates=candidates,
    )
    jobs = load_jobs(recipe, only or (), settings=settings or (), need_sources=not results)
    jobs = targets.choose(jobs, entry or [], recipe, output.note)
    if pack:
        targets.check_pack(jobs, pack)
    cache = Cache(warn=output.note)
    done = [packs.read_results(results, jobs, cache)] if results else []
    try:
        with output.progress() as report:
            done = done or targets.tune_all(jobs, options, deadline, cache, report)
    except KeyboardInterrupt:
        output.note("Interrupted. The finished rounds are recorded; run it again to go on.")
        raise typer.Exit(128 + signal.SIGINT) from None
    if prune:
        targets.prune(done)
    tune_report.print_outcomes(done, as_json)


def _exclusive(**given: object) -> None:
    if len(names := [f"--{name}" for name, value in given.items() if value]) > 1:
        raise InputError(f"{names[0]} cannot go with {names[1]}", remedy="Give one of them.")


def _note_unused(**given: object) -> None:
    for name in (name for name, value in given.items() if value):
        output.note(f"warning: --{name} has no effect with --results; give it with --pack")


def _seconds(text: str) -> float:
    part = r"(\d{1,9}(?:\.\d{1,9})?)([smh]|$)"
    total = sum(float(count) * _UNITS[unit] for count, unit in re.findall(part, text))
    if not re.fullmatch(f"(?:{part}){{1,3}}", text) or not 0 < total <= _LONGEST_BUDGET:
        remedy = "Give up to a week, as in 90s, 10m or 1h30m."
        raise InputError(f'--budget is "{text}", which is no such time', remedy=remedy)
    return total


def _sizes(texts: Sequence[str]) -> dict[str, list[int]]:
    sizes: dict[str, list[int]] = {}
    for text in texts:
        ((name, size),) = named_sizes([text]).items()
        sizes.setdefault(name, []).append(size)
    return sizes
