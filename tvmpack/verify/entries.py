"""Compare a bundle's results with an independent reference."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tvmpack import provenance
from tvmpack.builder import Progress, build_job
from tvmpack.bundle import MANIFEST, Bundle
from tvmpack.errors import (
    ArgumentError,
    BundleError,
    InputError,
    NoRunnerError,
    ToolchainError,
    TvmpackError,
)
from tvmpack.job import EntrySpec, Job
from tvmpack.loader.opencl import OpenclLibrary
from tvmpack.loader.samples import Arrays
from tvmpack.loader.signatures import TensorInfo
from tvmpack.runners import open_library
from tvmpack.runners.launch import emulator_for
from tvmpack.toolchain.host import missing_features
from tvmpack.triple import Triple
from tvmpack.verify.accuracy import Accuracy
from tvmpack.verify.difference import TOLERANCES, relative_error, rms_error
from tvmpack.verify.estimate import Estimate
from tvmpack.verify.exact import accuracy_of
from tvmpack.verify.precision import Rounding, rounding_of
from tvmpack.verify.references import run_reference, run_with_noise, takes_noise
from tvmpack.verify.trials import Trial, run_trials, smallest_trials

UNSUITABLE_INPUTS = "Made-up inputs do not suit this entry: give some with --inputs."
_NOISE = "under noise"


@dataclass(frozen=True)
class Comparison:
    target: str
    entry: str
    output: str
    inputs: dict[str, list[int]]
    reference: str
    error: float | None  # None where shapes, infinities or NaN differ
    tolerance: float
    passed: bool


@dataclass(frozen=True)
class NotChecked:
    target: str
    entry: str | None  # None for the whole target
    reason: str


@dataclass(frozen=True)
class WrongRule:
    """An entry differs from its reference when this rule alone is offloaded."""

    target: str
    entry: str
    rule: str
    nodes: list[str]
    where: str


@dataclass(frozen=True)
class Runner:
    runner: list[str]
    emulated: bool


@dataclass(frozen=True)
class Verdict:
    comparisons: list[Comparison] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    wrong_rules: list[WrongRule] = field(default_factory=list)
    # By target: how it was run, or why it could not be.
    runners: dict[str, Runner] = field(default_factory=dict)
    devices: dict[str, str] = field(default_factory=dict)  # of the OpenCL targets that ran here
    out_of_date: dict[str, list[str]] = field(default_factory=dict)  # what has changed since
    errors: dict[str, TvmpackError] = field(default_factory=dict)
    accuracy: list[Accuracy] = field(default_factory=list)
    original: Path | None = None  # a model to measure that against

    @property
    def differs(self) -> bool:
        return not all(comparison.passed for comparison in self.comparisons)

    def failures(self, named: bool) -> list[TvmpackError]:
        """Having no means to run a target is no error, unless it was named or nothing else ran."""
        strict = named or not self.comparisons
        return [e for e in self.errors.values() if strict or not isinstance(e, NoRunnerError)]

    def require_original_measured(self) -> None:
        measured = {found.reference for found in self.accuracy}
        if self.original and self.comparisons and self.original.name not in measured:
            remedy = "It must have an entry's input names, and as many outputs."
            raise InputError(f"{self.original} is the original of no entry", remedy=remedy)


def verify_all(
    jobs: Sequence[Job],
    given: Arrays | None,
    progress: Progress,
    runner: Sequence[str] = (),
    original: Path | None = None,
) -> Verdict:
    """Check each bundle that can be run from here, on the given inputs or on made-up ones."""
    verdict = Verdict(original=original)
    for job in jobs:
        report = partial(progress, job.target_name)
        try:
            make_runnable(job, runner, report)
            report("comparing with the reference")
            _verify_job(job, given, verdict, runner)
            _find_wrong_rules(job, given, verdict, runner, report)
            note_if_stale(job, verdict)
        except (BundleError, ToolchainError) as error:
            verdict.not_checked.append(NotChecked(job.target_name, None, error.message))
            verdict.errors[job.target_name] = error
    return verdict


def make_runnable(job: Job, runner: Sequence[str], report: Callable[[str], None]) -> None:
    """Build the bundle if it is missing. Raises `NoRunnerError` if it cannot be run from here."""
    has_runner = bool(runner or job.toolchain.runner)
    if not has_runner:
        emulator_for(job.target.triple)  # to build nothing that cannot be run
    if not (job.out / MANIFEST).exists():
        build_job(job, report)
    if not has_runner:
        _require_cpu(Bundle.open(job.out))


def note_if_stale(job: Job, verdict: Verdict) -> None:
    """Its results may match all the same, where no input reached what has changed."""
    if changed := list(provenance.changes(job, Bundle.open(job.out).manifest)):
        verdict.out_of_date[job.target_name] = changed


def _require_cpu(bundle: Bundle) -> None:
    host = Triple.host()
    if bundle.triple.architecture != host.architecture:
        return
    gaps = [missing_features(features) or [] for features in bundle.cpu_features]
    if nearest := min(gaps, key=len, default=[]):
        remedy = "Verify on a machine that has them, or give --runner a command that reaches one."
        raise NoRunnerError(f"this machine's CPU lacks {', '.join(nearest)}", remedy=remedy)


def _verify_job(job: Job, given: Arrays | None, verdict: Verdict, runner: Sequence[str]) -> None:
    unfit = []
    with open_library(job.out, None, runner, job) as library:
        verdict.runners[job.target_name] = Runner(list(library.runner), bool(library.emulator))
        if isinstance(library, OpenclLibrary):
            verdict.devices[job.target_name] = library.device_name
        for spec in job.entries:
            if spec.name not in library.signatures:
                message = f'{job.out} has no entry "{spec.name}"'
                raise BundleError(message, remedy='The recipe has changed: run "tvmpack build".')
            try:
                trials = list(run_trials(library, spec.name, given))
            except ArgumentError as error:
                if given is None:
                    error.remedy = UNSUITABLE_INPUTS
                    raise
                unfit.append(NotChecked(job.target_name, spec.name, error.message))
            else:
                infos = library.signatures[spec.name].outputs
                found = list(compare(job, spec, infos, trials, verdict))
                # In small calls often no rounding is in doubt, and the usual limit then holds.
                if given is None and any(c.passed and _NOISE in c.reference for c in found):
                    small = list(smallest_trials(library, spec.name, trials))
                    found += compare(job, spec, infos, small) if small else []
                verdict.comparisons.extend(found)
    note_unfit(job, unfit, verdict)


def note_unfit(job: Job, unfit: Sequence[NotChecked], verdict: Verdict) -> None:
    """For the entries that the given inputs do not fit."""
    if len(unfit) == len(job.entries):
        detail = "\n".join(entry.reason for entry in unfit)
        raise InputError("the given inputs fit no entry", detail=detail)
    verdict.not_checked.extend(unfit)


def _find_wrong_rules(
    job: Job,
    given: Arrays | None,
    verdict: Verdict,
    runner: Sequence[str],
    report: Callable[[str], None],
) -> None:
    """Build each entry that differs again: once with no rule, and once with each rule alone."""
    failed = {c.entry for c in verdict.comparisons if c.target == job.target_name and not c.passed}
    if not failed or not job.offloads:
        return
    places = {label: where for offload in job.offloads for label, where in offload.places.items()}
    trials: list[tuple[EntrySpec, WrongRule]] = []
    for spec in (spec for spec in job.entries if spec.name in failed):
        placement = Bundle.open(job.out).manifest["entries"][spec.name].get("placement")
        nodes: dict[str, list[str]] = {}
        for item in placement["placed"] if placement else []:
            nodes.setdefault(item["rule"], []).extend(item["nodes"])
        for rule in ["", *nodes] if nodes else []:
            name = f"{spec.name}_trial{len(trials)}"
            suspect = WrongRule(
                job.target_name, spec.name, rule, nodes.get(rule, []), places.get(rule, "")
            )
            trials.append((replace(spec, name=name, only_rule=rule), suspect))
    if not trials:
        return
    report("trying each rule alone")
    outcome = Verdict()
    with tempfile.TemporaryDirectory(prefix="tvmpack-") as folder:
        trial = replace(
            job,
            entries=tuple(spec for spec, _ in trials),
            offloads=tuple(replace(offload, optional=True) for offload in job.offloads),
            files=replace(job.files, graphs=tuple((s.name, f"{s.name}.json") for s, _ in trials)),
            out=Path(folder, "bundle"),
        )
        build_job(trial, lambda step: None)
        _verify_job(trial, given, outcome, runner)
    differing = {comparison.entry for comparison in outcome.comparisons if not comparison.passed}
    suspects = [suspect for spec, suspect in trials if spec.name in differing]
    wrong_anyway = {suspect.entry for suspect in suspects if not suspect.rule}
    verdict.wrong_rules.extend(s for s in suspects if s.entry not in wrong_anyway)


def compare(
    job: Job,
    spec: EntrySpec,
    infos: Sequence[TensorInfo],
    trials: Sequence[Trial],
    verdict: Verdict | None = None,
) -> Iterator[Comparison]:
    """What low precision costs in these trials is added to `verdict`."""
    trials, reference, expected = _expected(spec, trials)
    if verdict:
        found = accuracy_of(job, spec, infos, trials, reference, expected, verdict.original)
        verdict.accuracy.extend(found)
    rounding = rounding_of(job, spec.name)
    return _judge(job.target_name, spec, infos, rounding, trials, reference, expected)


def passes(spec: EntrySpec, infos: Sequence[TensorInfo], rounding: Rounding, trial: Trial) -> bool:
    """Whether `verify` would accept that one call."""
    return all(c.passed for c in _judge("", spec, infos, rounding, *_expected(spec, [trial])))


def _judge(
    target: str,
    spec: EntrySpec,
    infos: Sequence[TensorInfo],
    rounding: Rounding,
    trials: Sequence[Trial],
    reference: str,
    expected: Sequence[Sequence[Any]],
) -> Iterator[Comparison]:
    measurable = rounding.is_measured and takes_noise(spec)
    allowed = [rounding.limit(info.dtype, measurable) for info in infos]
    rows = [
        list(_plainly(target, spec.name, infos, allowed, trial, reference, theirs))
        for trial, theirs in zip(trials, expected, strict=True)
    ]
    doubtful = [i for i, row in enumerate(rows) if any(c.error and not c.passed for c in row)]
    noisy = run_with_noise(spec, [trials[i] for i in doubtful], measurable) if doubtful else None
    for i, others in zip(doubtful, noisy or (), strict=False):
        outputs = zip(rows[i], trials[i].outputs, expected[i], *others, strict=True)
        rows[i] = [_within_spread(c, ours, wanted, rest) for c, ours, wanted, *rest in outputs]
    return (comparison for row in rows for comparison in row)


def _expected(
    spec: EntrySpec, trials: Sequence[Trial]
) -> tuple[Sequence[Trial], str, Sequence[Sequence[Any]]]:
    """The trials that the reference accepts, its name, and its outputs."""
    if len(plain := [trial for trial in trials if not trial.is_daring]) < len(trials):
        with suppress(TvmpackError):
            return trials, *run_reference(spec, trials)
    try:
        return plain, *run_reference(spec, plain)
    except TvmpackError as error:
        stale = 'If the source has changed since the bundle was built, run "tvmpack build".'
        error.remedy = f"{stale}\n{error.remedy}".strip()
        raise


def _plainly(
    target: str,
    entry: str,
    infos: Sequence[TensorInfo],
    allowed: Sequence[float],
    trial: Trial,
    reference: str,
    theirs: Sequence[Any],
) -> Iterator[Comparison]:
    shapes = {name: list(array.shape) for name, array in trial.inputs.items()}
    for position, (info, ours) in enumerate(zip(infos, trial.outputs, strict=True)):
        # The source of a stale bundle may have gained or lost outputs.
        wanted = theirs[position] if len(infos) == len(theirs) else None
        limit = TOLERANCES.get(info.dtype, 0)
        if isinstance(wanted, Estimate):
            limit, wanted = wanted.tolerance, wanted.nearest(ours)
        limit = max(limit, allowed[position])
        distance = math.inf if wanted is None else relative_error(ours, wanted)
        shown = distance if math.isfinite(distance) else None
        yield Comparison(
            target, entry, info.name, shapes, reference, shown, limit, distance <= limit
        )


def _within_spread(
    plain: Comparison, ours: NDArray[Any], wanted: NDArray[Any], noisy: Sequence[NDArray[Any]]
) -> Comparison:
    """Judge an output that roundings move by how far the reference itself moves under noise."""
    from tvmpack.verify.onnx_quantised import spread

    if plain.passed or plain.error is None:
        return plain
    allowed, name = spread(wanted, noisy), f"{plain.reference} {_NOISE}"
    limit, rms_limit = (max(plain.tolerance, each) for each in (allowed.largest, allowed.rms))
    if plain.error <= limit and (rms := rms_error(ours, wanted)) > rms_limit:
        return replace(plain, reference=f"{name}, by RMS", error=rms, tolerance=rms_limit)
    return replace(plain, reference=name, tolerance=limit, passed=plain.error <= limit)
