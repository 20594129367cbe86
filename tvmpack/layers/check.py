"""`verify --layers`: record each entry's runs, and judge their layers and their outputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tvmpack.arrays import converted
from tvmpack.builder import Progress, build_job
from tvmpack.bundle import MANIFEST, Bundle
from tvmpack.dtypes import is_float
from tvmpack.errors import ArgumentError, BundleError, InputError, ToolchainError, suggest
from tvmpack.job import EntrySpec, Job, PythonSource, TorchSource
from tvmpack.layers import against, replay, save
from tvmpack.layers.judge import Finding, judge
from tvmpack.layers.limits import Limits
from tvmpack.layers.parts import Array
from tvmpack.layers.record import Record, read_record
from tvmpack.layers.recording import Recording, record_run
from tvmpack.layers.replay import Expected, Run
from tvmpack.loader import samples
from tvmpack.loader.library import Library
from tvmpack.loader.samples import Arrays
from tvmpack.loader.signatures import TensorInfo
from tvmpack.runners import open_library
from tvmpack.verify import entries as verify
from tvmpack.verify.difference import TOLERANCES, relative_error
from tvmpack.verify.entries import Comparison, NotChecked, Runner, Verdict
from tvmpack.verify.estimate import HALF_LIMITS
from tvmpack.verify.trials import SIZES, Trial, run_trials


@dataclass(frozen=True)
class Settings:
    recipe: Path
    given: Arrays | None = None
    runner: Sequence[str] = ()
    against: Job | None = None
    recording: Recording | None = None
    save: Path | None = None
    original: Path | None = None


@dataclass
class Report:
    """One run of one entry."""

    target: str
    entry: str
    inputs: dict[str, list[int]]
    reference: str
    layers: list[Finding]
    other_kernels: list[str]  # those that lead to none of the layers
    outputs_passed: bool
    stopped: str | None  # why the run did not end
    saved: Path | None = None
    reproducer: Path | None = None

    @property
    def first_wrong(self) -> Finding | None:
        return next((layer for layer in self.layers if layer.result == "wrong"), None)


@dataclass(frozen=True)
class LayerVerdict(Verdict):
    reports: list[Report] = field(default_factory=list)

    @property
    def differs(self) -> bool:
        return super().differs or any(report.first_wrong for report in self.reports)


def most_telling(reports: Sequence[Report]) -> Report:
    """Among one entry's: the first that went wrong, or else the largest."""
    wrong = [report for report in reports if report.first_wrong]
    failed = [report for report in reports if report.stopped or not report.outputs_passed]
    largest = max(reports, key=lambda report: sum(map(math.prod, report.inputs.values())))
    return [*wrong, *failed, largest][0]


def check_all(jobs: Sequence[Job], settings: Settings, progress: Progress) -> LayerVerdict:
    verdict = LayerVerdict(original=settings.original)
    with ExitStack() as stack:
        other = None
        if job := settings.against:
            runner = settings.runner if settings.recording else ()
            verify.make_runnable(job, runner, partial(progress, job.target_name))
            other = stack.enter_context(open_library(job.out, None, runner, job))
        for job in jobs:
            try:
                _Target(job, settings, other, verdict, progress).check()
            except (BundleError, ToolchainError) as error:
                verdict.not_checked.append(NotChecked(job.target_name, None, error.message))
                verdict.errors[job.target_name] = error
    return verdict


class _Target:
    def __init__(
        self,
        job: Job,
        settings: Settings,
        other: Library | None,
        verdict: LayerVerdict,
        progress: Progress,
    ) -> None:
        self._job, self._settings, self._other, self._verdict = job, settings, other, verdict
        self._step = partial(progress, job.target_name)

    def check(self) -> None:
        job, recording, first = self._job, self._settings.recording, len(self._verdict.reports)
        if recording:
            self._check_recording(recording)
        else:
            self._check_runs()
        verify.note_if_stale(job, self._verdict)
        reports = self._verdict.reports[first:]
        if not any(report.first_wrong for report in reports):
            for report in (report for report in reports if report.stopped):
                message = f'the run of "{report.entry}" for "{job.target_name}" did not end'
                raise BundleError(message, detail=str(report.stopped))

    def _check_recording(self, recording: Recording) -> None:
        job, specs = self._job, {spec.name: spec for spec in self._job.entries}
        if recording.entry not in specs:
            message = f'the recording is of "{recording.entry}", which is no entry of the recipe'
            raise InputError(message, remedy=suggest(recording.entry, specs, "entries"))
        if not (job.out / MANIFEST).exists():
            build_job(job, self._step)
        bundle = Bundle.open(job.out)
        record, run = read_record(bundle, recording.entry), recording.run
        described = bundle.manifest["entries"][recording.entry]
        if run.layers and run.build != record.build:
            raise InputError(
                f"the recording was made with another build than {bundle.path}",
                remedy="Record it again with this bundle, or name the bundle's folder with --out.",
            )
        fits = [array.dtype.name for array in recording.inputs] == [
            tensor["dtype"] for tensor in described["inputs"]
        ]
        fits &= bool(run.error) or len(run.outputs) == len(described["outputs"])
        if not fits or not set(run.layers) <= set(range(len(record.layers))):
            message = f'the recording lacks tensors of "{recording.entry}", or has others'
            raise InputError(message, remedy="Copy or record it again.")
        self._check_entry(bundle, specs[recording.entry], [(recording, False)])

    def _check_runs(self) -> None:
        job, runner, unfit = self._job, self._settings.runner, []
        verify.make_runnable(job, runner, self._step)
        for spec in job.entries:
            read_record(Bundle.open(job.out), spec.name)
        with open_library(job.out, None, runner, job) as library:
            how = Runner(list(library.runner), bool(library.emulator))
            self._verdict.runners[job.target_name] = how
            for spec in job.entries:
                self._step(f"recording {spec.name}")
                try:
                    runs = list(self._recorded(library, spec.name))
                except ArgumentError as error:
                    if self._settings.given is None:
                        error.remedy = verify.UNSUITABLE_INPUTS
                        raise
                    unfit.append(NotChecked(job.target_name, spec.name, error.message))
                else:
                    self._check_entry(library.bundle, spec, runs)
        verify.note_unfit(job, unfit, self._verdict)

    def _recorded(self, library: Library, entry: str) -> Iterator[tuple[Recording, bool]]:
        """Each run, and whether the model may not be meant for its inputs."""
        if (given := self._settings.given) is not None:
            names = [info.name for info in library.signatures[entry].inputs]
            yield record_run(library, entry, {n: given[n] for n in names if n in given}), False
            return
        try:
            trials = [(trial.inputs, trial.is_daring) for trial in run_trials(library, entry, None)]
        except ArgumentError:
            # A wrong layer may be what gave a later one a bad index.
            sizes = samples.dimension_values(library, entry, SIZES[1])
            trials = [(samples.made_up_inputs(library, entry, sizes), False)]
        yield from ((record_run(library, entry, inputs), daring) for inputs, daring in trials)

    def _check_entry(
        self, bundle: Bundle, spec: EntrySpec, recordings: Sequence[tuple[Recording, bool]]
    ) -> None:
        self._step(f"comparing the layers of {spec.name}")
        record, described = read_record(bundle, spec.name), bundle.manifest["entries"][spec.name]
        names = [tensor["name"] for tensor in described["inputs"]]
        runs = [_in_model_types(record, recording) for recording, _ in recordings]
        trials = [
            Trial(dict(zip(names, each.inputs, strict=True)), each.run.outputs, is_daring)
            for each, is_daring in recordings
        ]
        infos = [TensorInfo(t["name"], t["dtype"], ()) for t in described["outputs"]]
        ended = [trial for trial in trials if trial.outputs]
        limits = Limits(spec.name, record, self._job, self._settings.against)
        if self._other:
            found = [against.expected_by(self._other, spec.name, record, run) for run in runs]
            expected = [layers for layers, _ in found]
            comparisons = [
                comparison
                for trial, (_, theirs) in zip(trials, found, strict=True)
                for comparison in self._against_outputs(spec, record, limits, infos, trial, theirs)
            ]
        else:
            expected = replay.expected(spec, record, runs, limits.measured)
            verdict = self._verdict
            comparisons = (
                list(verify.compare(self._job, spec, infos, ended, verdict)) if ended else []
            )
        self._verdict.comparisons.extend(comparisons)

        covered = {call for layer in record.layers for call in layer.calls}
        others = [name for call, name in enumerate(described["calls"]) if call not in covered]
        reports = []
        for (recording, _), trial, run, each in zip(
            recordings, trials, runs, expected, strict=True
        ):
            shapes = {name: list(array.shape) for name, array in trial.inputs.items()}
            reports.append(
                Report(
                    target=self._job.target_name,
                    entry=spec.name,
                    inputs=shapes,
                    reference=self._reference(spec),
                    layers=judge(record, described, run, each, limits.of_layer),
                    other_kernels=others,
                    outputs_passed=all(c.passed for c in comparisons if c.inputs == shapes),
                    stopped=recording.run.error or None,
                )
            )
        self._verdict.reports.extend(reports)
        if self._settings.save:
            chosen = reports.index(report := most_telling(reports))
            self._save(report, spec, record, recordings[chosen][0], runs[chosen], expected[chosen])

    def _reference(self, spec: EntrySpec) -> str:
        if self._settings.against:
            return f'the target "{self._settings.against.target_name}"'
        if isinstance(spec.source, TorchSource):
            return "ONNX Runtime, on PyTorch's translation"
        return "TVM, unscheduled" if isinstance(spec.source, PythonSource) else "ONNX Runtime"

    def _against_outputs(
        self,
        spec: EntrySpec,
        record: Record,
        limits: Limits,
        infos: Sequence[TensorInfo],
        trial: Trial,
        theirs: Sequence[Array],
    ) -> Iterator[Comparison]:
        shapes = {name: list(array.shape) for name, array in trial.inputs.items()}
        types = [each.dtype for each in record.layers] + [
            a.dtype.name for a in trial.inputs.values()
        ]
        loosest = [most for half, (_, most) in HALF_LIMITS.items() if half in types]
        for info, ours, wanted in zip(infos, trial.outputs, theirs, strict=False):
            # Each may be that far from the truth.
            each = max(TOLERANCES.get(info.dtype, 0), limits.of_output(info.dtype))
            limit = max([2 * each, *loosest]) * is_float(info.dtype)
            error = relative_error(ours, wanted)
            where = (self._job.target_name, spec.name, info.name, shapes, self._reference(spec))
            yield Comparison(*where, error if math.isfinite(error) else None, limit, error <= limit)

    def _save(
        self,
        report: Report,
        spec: EntrySpec,
        record: Record,
        recording: Recording,
        run: Run,
        expected: dict[int, Expected],
    ) -> None:
        assert self._settings.save
        job, recipe = self._job, self._settings.recipe
        folder = report.saved = self._settings.save / job.target_name / spec.name
        try:
            save.save_tensors(folder, record, recording, run, expected)
            if wrong := report.first_wrong:
                self._step(f"saving the wrong layer of {spec.name}")
                parts = (recipe, job, spec, record, run, expected, wrong)
                report.reproducer = save.save_wrong_layer(folder, *parts)
        except OSError as error:
            remedy = "Check the folder's permissions and free space, or choose another."
            raise InputError(
                f"cannot write into {folder}: {error.strerror}", remedy=remedy
            ) from None


def _in_model_types(record: Record, recording: Recording) -> Run:
    layers = recording.run.layers.items()
    return Run(recording.inputs, {i: converted(a, record.layers[i].dtype) for i, a in layers})
