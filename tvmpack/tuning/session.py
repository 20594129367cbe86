"""Tune one target, from top to bottom: rounds of proposing, compiling and measuring."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tvmpack import worker
from tvmpack.bundle import Bundle
from tvmpack.cache import hub
from tvmpack.cache.shared import Cache
from tvmpack.errors import InputError
from tvmpack.job import Job
from tvmpack.loader.samples import Arrays
from tvmpack.machine import usable_cores
from tvmpack.triple import Triple
from tvmpack.tuning import judging, meters, packs, results
from tvmpack.tuning.batch import CURRENT, UNTUNED, Batch, Trial
from tvmpack.tuning.cases import Case, choose_cases, plan_of
from tvmpack.tuning.ledger import Ledger
from tvmpack.tuning.orders import Made, Order, Wish
from tvmpack.tuning.outcome import Outcome, outcome_of, require_sound
from tvmpack.tuning.pace import Pace, Size
from tvmpack.tuning.results import Heading, Results

_NO_RECORDS = Wish({}, {})
_KERNEL_SECONDS = 0.4  # on one core, until it has been measured
# The compiler's process answers each order with what it has made.
Steps = Generator[Order, Made, None]


@dataclass(frozen=True)
class Options:
    budget: float
    threads: int | None = None
    cores: int | None = None
    cpu: str | None = None
    inputs: Arrays | None = None
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    runner: Sequence[str] = ()
    cluster: str | None = None
    pack: Path | None = None
    candidates: int = 12  # in a pack, for each kernel at most


def tune(job: Job, options: Options, cache: Cache, report: Callable[[str], None]) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="tvmpack-") as work:
        return _Session(hub.pinned(job), options, cache, Path(work), report).run()


class _Session:
    def __init__(
        self, job: Job, options: Options, cache: Cache, work: Path, report: Callable[[str], None]
    ) -> None:
        self._job, self._options, self._cache, self._report = job, options, cache, report
        self._cores = options.cores or usable_cores()
        self._pace = Pace(options.budget, _KERNEL_SECONDS / self._cores)
        self._folder, self._measurer = work / "batch", meters.Measurer(job, work)
        self._meter = None if options.pack else self._choose_meter()
        self._cases: list[tuple[Case, Arrays]] = []
        self._stage = "starting"

    def run(self) -> Outcome:
        steps: Steps | None = None
        kernels: dict[str, bytes] = {}

        def answer(request: str, value: Any) -> Any:
            nonlocal steps
            if request == "order":
                if steps is None:
                    steps, value = self._steps(value), None
                try:
                    return steps.send(value)
                except StopIteration:
                    return None
            if request == "cached":
                kernels.update(self._cache.get_kernels([k for k in value if k not in kernels]))
                return {key: kernels[key] for key in value if key in kernels}
            if request == "keep":
                kernels.update([value])
                return self._cache.put_kernels(dict([value]))
            # What the user's Python has read is not followed here, so nothing outlasts the run.
            return str(self._folder) if request == "fingerprint" else self._cores

        is_here = isinstance(self._meter, meters.Here)
        arguments = self._job, self._options.cpu, is_here
        worker.call("tvmpack.tuning.candidates:serve", *arguments, report=self._say, answer=answer)
        self._cache.keep_within_limit()
        return self._outcome

    def _say(self, step: str) -> None:
        self._report(f"{self._stage}: {step}")

    def _choose_meter(self) -> meters.Meter:
        job, options = self._job, self._options
        if options.cluster:
            from tvmpack.tuning.workers import OnWorkers

            return OnWorkers(self._measurer, options.cluster, job, self._cache, self._say)
        if options.runner or job.toolchain.runner:
            return meters.ThroughRunner(self._measurer, options.runner)
        if job.target.triple == Triple.host():
            return meters.Here(self._measurer)
        raise InputError(
            f'target "{job.target_name}" is for {job.target.triple}, so it cannot be timed here',
            remedy="Reach such a machine with --runner or --cluster, or take a --pack to it.",
        )

    def _steps(self, machine: str) -> Steps:
        job, options = self._job, self._options
        assert job.tuning
        shapes = options.inputs and [array.shape for array in options.inputs.values()]
        purpose = packs.PURPOSE if options.pack else (options.threads, options.sizes, shapes)
        self._ledger = ledger = Ledger(job.tuning, machine, purpose, self._cache)
        for problem in ledger.found.problems():
            self._cache.warn(f'tuning records of "{job.target_name}": {problem}')
        ledger.save()  # a file that cannot be written is found now, and not after the work
        yield from self._write_pack(options.pack) if options.pack else self._tune()

    def _survey(self) -> Generator[Order, Made, Trial]:
        """What is on offer with the best settings so far."""
        made = yield Order([_NO_RECORDS, self._ledger.search.current()], None)
        self._ledger.search.conform(current := made.batch.trials[CURRENT])
        return current

    def _tune(self) -> Steps:
        search, rounds = self._ledger.search, 0
        at_first, first_wish = dict(search.records), search.current()
        is_exhausted = False
        while not is_exhausted:
            self._stage = f"round {rounds + 1}"
            current = yield from self._survey()
            if (size := self._pace.next_round()) is None:
                break
            wishes = search.propose(current, size.trials, size.kernels, is_only=False)
            if not (is_exhausted := not wishes):
                yield from self._round(wishes, size)
                rounds += 1

        self._stage = "last check"
        made = yield Order([_NO_RECORDS, search.current(), first_wish], self._folder)
        last = self._measure(made.batch, self._pace.last_seconds, traced=False)
        if reverted := why_worse(last):
            search.records = at_first
        search.reject(judging.Judge(last).rejections())
        self._ledger.save()
        self._outcome = replace(
            outcome_of(search, last, -1 if reverted else CURRENT),
            rounds=rounds,
            is_exhausted=is_exhausted,
            reverted=reverted,
        )

    def _round(self, wishes: list[Wish], size: Size) -> Steps:
        search, pace = self._ledger.search, self._pace
        made = yield Order([_NO_RECORDS, search.current(), *wishes], self._folder)
        measured = self._measure(made.batch, size.seconds, traced=True)
        search.pass_over(wishes, made.batch.trials)
        search.learn(measured)
        self._ledger.save()

        judge = judging.Judge(measured)
        wholes = [judge.whole(number, UNTUNED) for number in range(len(self._cases))]
        pace.run_seconds = sum(judging.typical(list(own.values())) for own in wholes if own)
        pace.other_seconds = made.link_seconds
        if made.kernels >= self._cores:
            pace.kernel_seconds = made.seconds / made.kernels
        won = (search.records.get(key) for key in made.batch.trials[CURRENT].sites)
        count = sum(bool(record and record.settings) for record in won)
        self._say(f"so far {search.measured} measured, {count} kept; {pace.left:.0f} s left")

    def _plan(self, batch: Batch, seconds: float, traced: bool) -> tuple[Bundle, bytes]:
        bundle, options = Bundle.open(self._folder), self._options
        self._cases = self._cases or choose_cases(bundle, batch, options.inputs, options.sizes)
        heading = Heading(self._job.target_name, batch, [case for case, _ in self._cases])
        return bundle, plan_of(heading.line(), batch, self._cases, options.threads, seconds, traced)

    def _measure(self, batch: Batch, seconds: float, traced: bool) -> Results:
        """The compiler's process waits meanwhile, so that nothing else of ours runs."""
        assert self._meter
        self._say(f"checking and timing {len(batch.trials)} trials")
        with closing(self._meter.measure(*self._plan(batch, seconds, traced))) as lines:
            measured = results.parse(lines, "the measuring program's output")
        require_sound(measured, self._cache.warn)
        return measured

    def _write_pack(self, destination: Path) -> Steps:
        search, most = self._ledger.search, self._options.candidates
        self._stage = "packing"
        current = yield from self._survey()
        kernels = max(
            most * sum(site.kind == "kernel" for site in current.sites.values()) // 2, most
        )
        wishes = search.propose(current, most, kernels, is_only=True)
        made = yield Order([_NO_RECORDS, search.current(), *wishes], self._folder)
        search.pass_over(wishes, made.batch.trials)
        self._ledger.save()
        files = self._measurer.complete(*self._plan(made.batch, self._options.budget, traced=True))
        packs.write(files, destination)
        candidates = sum(len(trial.varied) for trial in made.batch.trials[CURRENT + 1 :])
        self._outcome = Outcome(search.machine, candidates=candidates, pack=str(destination))


def why_worse(last: Results) -> str | None:
    """Than with the records that the run began with, which are the last trial."""
    judge, trials = judging.Judge(last), last.heading.batch.trials
    for number, case in enumerate(last.heading.cases):
        if faults := last.faults.get(trials[CURRENT].entries[case.entry].name):
            return f"{case.entry}: {faults[0].reason}"
        is_sound = not last.faults.get(trials[-1].entries[case.entry].name)
        if is_sound and judging.is_faster(judge.whole(number, CURRENT), judge.whole(number, -1)):
            return f"{case.entry} became slower as a whole"
    return None
