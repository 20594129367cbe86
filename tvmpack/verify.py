"""Compare a bundle's results with an independent reference."""

from __future__ import annotations

import math
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack import samples, worker
from tvmpack.builder import Progress, build_job
from tvmpack.bundle import MANIFEST, Bundle
from tvmpack.dtypes import is_float
from tvmpack.errors import (
    ArgumentError,
    BundleError,
    InputError,
    NoRunnerError,
    ToolchainError,
    TvmpackError,
)
from tvmpack.estimate import Estimate
from tvmpack.job import EntrySpec, Job, PythonSource
from tvmpack.loader import Library, TensorInfo
from tvmpack.runners import open_library
from tvmpack.runners.launch import emulator_for
from tvmpack.samples import Arrays
from tvmpack.toolchain.host import missing_features
from tvmpack.triple import Triple

# Relative to the reference's largest magnitude. Other types must match exactly.
TOLERANCES = {"float32": 1e-4, "float64": 1e-10}
# Open dimensions are tried near each of these.
SIZES = (1, 7, 37)
# For a model that refuses all of the above.
LARGER_SIZES = (64, 128, 224, 256)

Results = Sequence[NDArray[Any]]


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
    errors: dict[str, TvmpackError] = field(default_factory=dict)


def verify_all(
    jobs: Sequence[Job], given: Arrays | None, progress: Progress, runner: Sequence[str] = ()
) -> Verdict:
    """Check each bundle that can be run from here, on the given inputs or on made-up ones."""
    verdict = Verdict()
    for job in jobs:
        report = partial(progress, job.target_name)
        has_runner = bool(runner or job.toolchain.runner)
        try:
            if not has_runner:
                emulator_for(job.target.triple)  # to build nothing that cannot be run
            if not (job.out / MANIFEST).exists():
                build_job(job, report)
            if not has_runner:
                _require_cpu(Bundle.open(job.out))
            report("comparing with the reference")
            _verify_job(job, given, verdict, runner)
            _find_wrong_rules(job, given, verdict, runner, report)
        except (BundleError, ToolchainError) as error:
            verdict.not_checked.append(NotChecked(job.target_name, None, error.message))
            verdict.errors[job.target_name] = error
    return verdict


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
        for spec in job.entries:
            if spec.name not in library.signatures:
                message = f'{job.out} has no entry "{spec.name}"'
                raise BundleError(message, remedy='The recipe has changed: run "tvmpack build".')
            try:
                cases = list(_cases(library, spec.name, given))
            except ArgumentError as error:
                if given is None:
                    error.remedy = "Made-up inputs do not suit this entry: give some with --inputs."
                    raise
                unfit.append(NotChecked(job.target_name, spec.name, error.message))
            else:
                infos = library.signatures[spec.name].outputs
                verdict.comparisons.extend(_compare(job.target_name, spec, infos, cases))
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


def _compare(
    target: str,
    spec: EntrySpec,
    infos: Sequence[TensorInfo],
    cases: Sequence[tuple[Arrays, Results]],
) -> Iterator[Comparison]:
    try:
        reference, expected = _reference(spec, cases)
    except TvmpackError as error:
        stale = 'If the source has changed since the bundle was built, run "tvmpack build".'
        error.remedy = f"{stale}\n{error.remedy}".strip()
        raise
    for (inputs, ours), theirs in zip(cases, expected, strict=True):
        shapes = {name: list(array.shape) for name, array in inputs.items()}
        for position, info in enumerate(infos):
            # The source of a stale bundle may have gained or lost outputs.
            same_count = len(ours) == len(theirs)
            wanted = theirs[position] if same_count else None
            limit = TOLERANCES.get(info.dtype, 0)
            if isinstance(wanted, Estimate):
                limit, wanted = wanted.tolerance, wanted.nearest(ours[position])
            distance = math.inf if wanted is None else relative_error(ours[position], wanted)
            shown = distance if math.isfinite(distance) else None
            yield Comparison(
                target, spec.name, info.name, shapes, reference, shown, limit, distance <= limit
            )


def relative_error(actual: NDArray[Any], wanted: NDArray[Any]) -> float:
    if actual.shape != wanted.shape or actual.dtype != wanted.dtype:
        return math.inf
    if np.array_equal(actual, wanted):
        return 0.0
    finite = np.isfinite(wanted)
    if not np.array_equal(np.isfinite(actual), finite):
        return math.inf
    ours, theirs = actual[finite].astype("float64"), wanted[finite].astype("float64")
    difference, scale = np.abs(ours - theirs).max(initial=0), np.abs(theirs).max(initial=0)
    if difference == 0:
        return 0.0 if is_float(wanted.dtype.name) else math.inf
    return float(difference / scale) if scale else math.inf


def _cases(library: Library, entry: str, given: Arrays | None) -> Iterator[tuple[Arrays, Results]]:
    def run(inputs: Arrays) -> tuple[Arrays, Results]:
        result = library[entry](inputs)
        return inputs, result if isinstance(result, tuple) else [result]

    if given is not None:
        names = [info.name for info in library.signatures[entry].inputs]
        if missing := [name for name in names if name not in given]:
            raise ArgumentError(f'{entry}: the file has no array "{missing[0]}"')
        yield run({name: given[name] for name in names})
        return
    tried: list[dict[str, int]] = []
    refusals: list[ArgumentError] = []
    for wanted in (*SIZES, *LARGER_SIZES):
        sizes = samples.dimension_values(library, entry, wanted, spread=wanted in SIZES[1:])
        if sizes in tried or (wanted in LARGER_SIZES and len(tried) > len(refusals)):
            continue
        tried.append(sizes)
        try:
            yield run(samples.made_up_inputs(library, entry, sizes))
        except ArgumentError as error:
            refusals.append(error)
        else:
            fitting = sizes
    if len(refusals) == len(tried):
        raise refusals[-1]
    if wider := _with_wider_integers(library, entry, fitting):
        with suppress(ArgumentError):
            yield run(wider)


def _with_wider_integers(library: Library, entry: str, sizes: dict[str, int]) -> Arrays | None:
    """For an offloaded entry, since many a wrong call is right on 0 and 1.

    Not where they may be indices, which a vendor's function need not check.
    """
    described = library.bundle.manifest["entries"][entry]
    is_offloaded = (described.get("placement") or {}).get("placed")
    if not is_offloaded or any(re.search("gather|scatter", call) for call in described["calls"]):
        return None
    inputs, random = samples.made_up_inputs(library, entry, sizes), np.random.default_rng(0)
    wider = {
        name: np.asarray(random.integers(2, 10, array.shape), array.dtype)
        for name, array in inputs.items()
        if array.dtype.kind in "iu" and "mask" not in name.lower()
    }
    return {**inputs, **wider} if wider else None


def _reference(
    spec: EntrySpec, cases: Sequence[tuple[Arrays, Results]]
) -> tuple[str, Sequence[Results | Sequence[Estimate]]]:
    if isinstance(spec.source, PythonSource):
        plain = [(list(inputs.values()), outputs) for inputs, outputs in cases]
        return "TVM, unscheduled", worker.call("run_unoptimised", spec, plain)
    from tvmpack import onnx_file, onnx_halves

    where, feeds = spec.places.get("source", ""), [inputs for inputs, _ in cases]
    path = onnx_file.locate(spec.source, where)
    if onnx_halves.halves_in(onnx_file.read(path, where, weights=False)):
        return onnx_halves.estimates(onnx_file.read(path, where), feeds, partial(_run_onnx, spec))
    return _run_onnx(spec, path, feeds)


def _run_onnx(spec: EntrySpec, model: Any, feeds: Sequence[Any]) -> tuple[str, list[Results]]:
    """`model` is a path or a `ModelProto`."""
    import onnxruntime

    from tvmpack import onnx_file

    where, on_disk = spec.places.get("source", ""), isinstance(model, Path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        source = model if on_disk else model.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        return "ONNX Runtime", [session.run(None, inputs) for inputs in feeds]
    except Exception as error:  # its exceptions share no other base
        refusal = str(error).strip()[:500]
    from onnx.reference import ReferenceEvaluator

    model = onnx_file.read(model, where) if on_disk else model
    try:
        evaluator = ReferenceEvaluator(model)
        runs = [evaluator.run(None, inputs) for inputs in feeds]
    except Exception:
        message = f'no reference can run the model of "{spec.name}"'
        raise InputError(message, where=where, detail=f"ONNX Runtime says: {refusal}") from None
    return "ONNX's reference", [[np.asarray(array) for array in run] for run in runs]
