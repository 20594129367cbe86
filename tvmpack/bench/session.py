"""Bench one bundle, from top to bottom: time it, race its peers, and hold it to its budget."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tvmpack.bench.budgets import Budget, Check, size_checks
from tvmpack.bench.timing import Measurement, cases, measure
from tvmpack.errors import TvmpackError
from tvmpack.job import Job
from tvmpack.loader.library import Library
from tvmpack.loader.opencl import OpenclLibrary
from tvmpack.loader.samples import Arrays
from tvmpack.runners import open_library

if TYPE_CHECKING:
    from tvmpack.bench.against import Outcome

Note = Callable[[str], None]


@dataclass(frozen=True)
class Settings:
    entry: str | None  # None for all
    sizes: dict[str, int]
    budget: Budget
    max_size: str | None
    peers: Sequence[str]
    models: Sequence[Path]  # for the peers
    given: Arrays | None
    job: Job | None
    runner: Sequence[str]
    threads: int | None
    seconds: float  # for each entry
    profile: bool


@dataclass(frozen=True)
class Findings:
    target: str
    emulator: str | None
    results: list[Measurement]
    checks: list[Check]
    raced: Outcome | None
    uncovered: list[str]  # the entries that the baseline lacks

    @property
    def passed(self) -> bool:
        races = self.raced.races if self.raced else []
        return all(c.passed for c in self.checks) and all(r.agreement.agrees for r in races)


def run(folder: Path, settings: Settings, note: Note) -> Findings:
    budget, seconds, raced = settings.budget, settings.seconds, None
    with open_library(folder, settings.threads, settings.runner, settings.job) as library:
        if isinstance(library, OpenclLibrary):
            note(f"running on {library.device_name}")
        checks = size_checks(library.bundle, settings.max_size)
        chosen = cases(library, settings.entry, settings.given, settings.sizes)
        uncovered = budget.uncovered(list(chosen))
        results = [
            measure(library, name, arrays, seconds, settings.profile, budget.latency_limit(name))
            for name, arrays in chosen.items()
        ]
        if settings.profile:
            results = _with_shares(library, results, settings, note)
        if settings.peers:
            from tvmpack.bench.against import compare

            raced = compare(library, chosen, settings.peers, settings.job, settings.models, seconds)
    checks += [check for result in results for check in budget.checks(result)]
    checks += [] if settings.entry else budget.lost_entries(list(library.signatures))
    target = str(library.bundle.manifest["target"].get("name"))
    return Findings(target, library.emulator, results, checks, raced, uncovered)


def _with_shares(
    library: Library, results: list[Measurement], settings: Settings, note: Note
) -> list[Measurement]:
    """The times are worth having without them."""
    from tvmpack.bench.roofline import with_shares

    try:
        return with_shares(library, results, settings.runner, settings.job)
    except TvmpackError as error:
        note(f"There are no shares of the machine's limits: {error.message}.")
        return results
