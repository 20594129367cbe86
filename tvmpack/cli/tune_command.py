"""The tune command. It imports late, so that --help is quick."""

from __future__ import annotations

import re
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
from tvmpack.errors import InputError, suggest

if TYPE_CHECKING:
    from tvmpack.job import Job
    from tvmpack.tuning.outcome import Outcome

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
    from tvmpack.loader.samples import read_arrays
    from tvmpack.recipe import load_jobs
    from tvmpack.tuning import packs, session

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
    jobs = [_with_entries(job, entry or []) for job in _tunable(jobs, recipe)]
    if pack:
        packs.check_destination(pack)
        if len(jobs) > 1:
            remedy = f"Choose one of {', '.join(job.target_name for job in jobs)} with --only."
            raise InputError("a pack is for one target", remedy=remedy)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    cache = Cache(warn=output.note)
    done = [packs.read_results(results, jobs, cache)] if results else []
    try:
        with output.progress() as report:
            for position, job in enumerate([] if results else jobs):
                share = (deadline - time.monotonic()) / (len(jobs) - position)
                own, say = replace(options, budget=max(share, 0)), partial(report, job.target_name)
                done.append((job, session.tune(job, own, cache, say)))
                say("done")
    except KeyboardInterrupt:
        output.note("Interrupted. The finished rounds are recorded; run it again to go on.")
        raise typer.Exit(128 + signal.SIGINT) from None
    if prune:
        _prune(done)
    if as_json:
        output.print_json({"targets": {job.target_name: _described(job, own) for job, own in done}})
    else:
        for job, outcome in done:
            _print_outcome(job, outcome)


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


def _tunable(jobs: Sequence[Job], recipe: Path) -> list[Job]:
    if not (tunable := [job for job in jobs if job.tuning]):
        remedy = f"Add a line such as: tuning: {jobs[0].name}.tuning"
        raise InputError(f"{recipe} names no file for tuning records", remedy=remedy)
    for job in (job for job in jobs if not job.tuning):
        output.note(f'target "{job.target_name}" is left out, since it has no "tuning"')
    return tunable


def _with_entries(job: Job, names: Sequence[str]) -> Job:
    known = dict.fromkeys(name for spec in job.entries for name in (spec.function, spec.name))
    for name in (name for name in names if name not in known):
        raise InputError(
            f'the recipe has no entry "{name}"', remedy=suggest(name, known, "entries")
        )
    chosen = [spec for spec in job.entries if spec.name in names or spec.function in names]
    # An offload may then have nothing left to take.
    offloads = tuple(replace(offload, optional=True) for offload in job.offloads)
    return replace(job, entries=tuple(chosen), offloads=offloads) if names else job


def _prune(done: Sequence[tuple[Job, Outcome]]) -> None:
    """Only at the end, since targets for one machine may share a file."""
    from tvmpack import tuning_records

    used: dict[tuple[Path, str], set[str]] = {}
    for job, outcome in done:
        assert job.tuning
        used.setdefault((job.tuning.resolve(), outcome.machine), set()).update(outcome.used)
    for (path, machine), signatures in used.items():
        tuning_records.prune(path, machine, signatures)


def _described(job: Job, outcome: Outcome) -> dict[str, object]:
    shown = {name: value for name, value in asdict(outcome).items() if name != "used"}
    return {"records": str(job.tuning), **shown}


def _print_outcome(job: Job, outcome: Outcome) -> None:
    from tvmpack.tuning.batch import settings_text

    count = f"{outcome.candidates} candidate{'s' * (outcome.candidates != 1)}"
    if outcome.pack:
        text = f"Wrote {count} to {outcome.pack}; its README.txt says more."
        print(output.printable(text))
        return
    if outcome.winners:
        rows = [
            (w.name, w.kind, f"{w.speedup:.2f}", settings_text(w.choices)) for w in outcome.winners
        ]
        output.print_table([f"in {job.target_name}", "kind", ">speed-up", "choices"], rows)
        print()
    if outcome.entries:
        unit = "ms (emulated)" if outcome.emulated else "ms"
        times = [
            (
                e.entry,
                output.shapes_text(e.inputs),
                outcome.threads,
                *(f"{value:.3f}" for value in (e.untuned_ms, e.tuned_ms)),
            )
            for e in outcome.entries
        ]
        headings = ["entry", "inputs", ">threads", f">untuned {unit}", f">tuned {unit}"]
        output.print_table(headings, times)
    assert job.tuning
    lines = [
        f"{job.target_name}: measured {count} for {outcome.machine}."
        + " Nothing is left to try." * outcome.is_exhausted,
        f"The records are as they were, since {outcome.reverted}."
        if outcome.reverted
        else f"The records are in {output.shortened(job.tuning)}.",
    ]
    print(output.printable("\n".join(lines)))
