"""Tune several targets: choose them, share the time between them, and prune their records."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tvmpack import tuning_records
from tvmpack.cache.shared import Cache
from tvmpack.errors import InputError, suggest
from tvmpack.job import Job
from tvmpack.tuning import packs, session
from tvmpack.tuning.outcome import Outcome


def choose(
    jobs: Sequence[Job], entries: Sequence[str], recipe: Path, note: Callable[[str], None]
) -> list[Job]:
    """Those that have a file for records, with only these entries if any are named."""
    if not (tunable := [job for job in jobs if job.tuning]):
        remedy = f"Add a line such as: tuning: {jobs[0].name}.tuning"
        raise InputError(f"{recipe} names no file for tuning records", remedy=remedy)
    for job in (job for job in jobs if not job.tuning):
        note(f'target "{job.target_name}" is left out, since it has no "tuning"')
    return [_with_entries(job, entries) for job in tunable]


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


def check_pack(jobs: Sequence[Job], folder: Path) -> None:
    packs.check_destination(folder)
    if len(jobs) > 1:
        remedy = f"Choose one of {', '.join(job.target_name for job in jobs)} with --only."
        raise InputError("a pack is for one target", remedy=remedy)


def tune_all(
    jobs: Sequence[Job],
    options: session.Options,
    deadline: float,
    cache: Cache,
    progress: Callable[[str, str], None],
) -> list[tuple[Job, Outcome]]:
    """Each has an equal share of the time that is left, by the monotonic clock."""
    done = []
    for position, job in enumerate(jobs):
        share = (deadline - time.monotonic()) / (len(jobs) - position)
        own, report = replace(options, budget=max(share, 0)), partial(progress, job.target_name)
        done.append((job, session.tune(job, own, cache, report)))
        report("done")
    return done


def prune(done: Sequence[tuple[Job, Outcome]]) -> None:
    """Only at the end, since targets for one machine may share a file."""
    used: dict[tuple[Path, str], set[str]] = {}
    for job, outcome in done:
        assert job.tuning
        used.setdefault((job.tuning.resolve(), outcome.machine), set()).update(outcome.used)
    for (path, machine), signatures in used.items():
        tuning_records.prune(path, machine, signatures)
