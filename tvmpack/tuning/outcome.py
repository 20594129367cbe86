"""What tuning one target came to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from tvmpack.errors import BundleError
from tvmpack.tuning import judging
from tvmpack.tuning.batch import UNTUNED, Rejection
from tvmpack.tuning.results import Results
from tvmpack.tuning.search import Search


@dataclass(frozen=True)
class EntryTime:
    entry: str
    inputs: dict[str, list[int]]
    untuned_ms: float
    tuned_ms: float


@dataclass(frozen=True)
class Winner:
    kind: str
    signature: str
    name: str
    speedup: float
    choices: dict[str, str]


@dataclass(frozen=True)
class Outcome:
    machine: str
    candidates: int = 0
    threads: int | None = None
    emulated: bool = False
    entries: list[EntryTime] = field(default_factory=list)
    winners: list[Winner] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    rounds: int = 0
    is_exhausted: bool = False  # nothing is left to try
    reverted: str | None = None  # why this run's records were taken back
    pack: str | None = None
    used: frozenset[str] = frozenset()  # the signatures of its kernels and layers


def outcome_of(search: Search, results: Results, tuned: int | None) -> Outcome:
    """`tuned` is the trial that has the records as they are now, if one has."""
    judge, trials, entries = judging.Judge(results), results.heading.batch.trials, []
    for number, case in enumerate(results.heading.cases):
        series = [judge.whole(number, trial) for trial in (UNTUNED, tuned) if trial is not None]
        if len(series) == 2 and all(series):
            before, after = (judging.typical(list(own.values())) * 1e3 for own in series)
            entries.append(EntryTime(case.entry, case.shapes, before, after))
    used = {key for trial in (trials if tuned is None else [trials[tuned]]) for key in trial.sites}
    winners = [
        Winner(record.kind, signature, record.note, record.speedup, dict(record.settings))
        for signature, record in search.records.items()
        if signature in used and record.settings
    ]
    return Outcome(
        machine=search.machine,
        candidates=search.measured,
        threads=results.threads,
        emulated=bool(results.emulator),
        entries=entries,
        winners=sorted(winners, key=lambda winner: -winner.speedup),
        rejected=search.rejections,
        used=frozenset(used),
    )


def require_sound(results: Results, warn: Callable[[str], None]) -> None:
    """Nothing can be judged without the untuned entries."""
    for entry, variant in results.heading.batch.trials[UNTUNED].entries.items():
        for fault in results.faults.get(variant.name, ()):
            reason = fault.reason.replace(f"{variant.name}: ", "")
            remedy = "If it needs particular inputs, give them with --inputs, or sizes with --dim."
            raise BundleError(f'"{entry}" fails even without tuning: {reason}', remedy=remedy)
    if results.emulator:
        warn(f"these times are under {results.emulator}, and say little about the real machine")
