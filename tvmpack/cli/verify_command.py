"""The command that compares bundles with a reference. It imports late, so that --help is quick."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from tvmpack.cli import output
from tvmpack.cli.options import (
    Debug,
    Inputs,
    Json,
    Junit,
    Only,
    OpenclDevice,
    Out,
    Recipe,
    Runner,
    Set,
    runner_words,
)
from tvmpack.errors import InputError, NoRunnerError, TvmpackError

if TYPE_CHECKING:
    from tvmpack.job import Job
    from tvmpack.layers.check import LayerVerdict, Report, Settings
    from tvmpack.verify.entries import Comparison, Verdict


def verify(
    recipe: Recipe,
    only: Only = None,
    out: Out = None,
    overrides: Set = None,
    inputs: Inputs = None,
    layers: Annotated[
        bool, Option("--layers", help="Compare every layer, and name the first wrong one.")
    ] = False,
    against: Annotated[
        str | None, Option("--against", metavar="TARGET", help="--layers, with that as reference.")
    ] = None,
    recording: Annotated[
        Path | None, Option("--recording", help='--layers, for a file from "run --record".')
    ] = None,
    save: Annotated[
        Path | None,
        Option("--save", metavar="DIR", help="--layers, keeping the tensors and the wrong layer."),
    ] = None,
    original: Annotated[
        Path | None,
        Option("--original", metavar="MODEL", help="Measure accuracy against this ONNX model."),
    ] = None,
    runner: Runner = None,
    opencl_device: OpenclDevice = None,
    junit_file: Junit = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Compare each bundle with an independent reference. Missing bundles are built first."""
    from tvmpack.cli import layer_report, precision_report
    from tvmpack.layers.check import Settings
    from tvmpack.loader import samples
    from tvmpack.recipe import load_jobs
    from tvmpack.verify import junit
    from tvmpack.verify.entries import verify_all

    load = partial(load_jobs, recipe, out=out, settings=overrides or ())
    with junit.reporting_errors(junit_file, "verify"):
        prefix = runner_words(runner)
        given = None if inputs is None else samples.read_arrays(inputs)
        if original and against:
            raise InputError("--original and --against each name a reference: give one of them")
        verdict: Verdict
        reports: list[Report] = []
        if layers := layers or any(x is not None for x in (against, recording, save)):
            settings = Settings(recipe, given, prefix, save=save, original=original)
            verdict = found = _verify_layers(settings, load, only or [], against, recording)
            reports = found.reports
        else:
            jobs = load(only or ())
            with output.progress() as report:
                verdict = verify_all(jobs, given, report, prefix, original)
        if original and verdict.comparisons:
            _require_measured(verdict, original)
    differs = not all(comparison.passed for comparison in verdict.comparisons)
    differs |= any(run.first_wrong for run in reports)
    errors = _errors(verdict, named=bool(only))
    if junit_file:
        cases = [*junit.verdict_cases(verdict, errors), *layer_report.cases(reports)]
        junit.write(junit_file, "verify", cases)
    if as_json:
        result: dict[str, Any] = {
            "passed": not (differs or errors),
            "comparisons": list(map(asdict, verdict.comparisons)),
            "accuracy": list(map(asdict, verdict.accuracy)),
            "not_checked": list(map(asdict, verdict.not_checked)),
            "out_of_date": verdict.out_of_date,
            "wrong_rules": list(map(asdict, verdict.wrong_rules)),
            "targets": {name: asdict(how) for name, how in verdict.runners.items()},
            **(layer_report.to_json(reports) if layers else {}),
        }
        output.print_json(
            result | ({"error": errors[0].to_json()} if errors and not differs else {})
        )
    elif verdict.comparisons:
        _print_comparisons(verdict.comparisons)
        if verdict.accuracy:
            precision_report.print_accuracy(verdict.accuracy, given is not None)
    layer_report.print_reports(reports, tables=not as_json)
    for name, how in verdict.runners.items():
        if how.runner:
            output.note(f"{name}: ran through {shlex.join(how.runner)}")
    for name, device in verdict.devices.items():
        output.note(f"{name}: ran on {device}")
    for name, changed in verdict.out_of_date.items():
        since = f"Changed since it was built: {', '.join(changed)}."
        output.note(f'warning: the bundle of {name} is out of date. {since} Run "tvmpack build".')
    for item in verdict.not_checked:
        output.note(f"{item.target}: not checked: {item.reason}")
    for error in errors:
        output.print_error(error)
    for wrong in verdict.wrong_rules:
        nodes = ", ".join(wrong.nodes[:8] + ["..."] * (len(wrong.nodes) > 8))
        problem = f"the call of {wrong.rule} is wrong in {wrong.entry}, where it computes {nodes}"
        output.note(f"{wrong.target}: {problem}\n  {wrong.where}")
    if differs:
        hint = "" if layers else " --layers finds the first wrong layer."
        remedy = f'If a source changed, run "tvmpack build".{hint}'
        output.note(f"A bundle differs from its reference. {remedy}")
        raise typer.Exit(1)
    if errors:
        raise typer.Exit(errors[0].exit_code)


def _verify_layers(
    settings: Settings,
    load: Callable[[Sequence[str]], list[Job]],
    only: list[str],
    against: str | None,
    file: Path | None,
) -> LayerVerdict:
    from tvmpack.layers.check import check_all
    from tvmpack.layers.recording import read_recording

    recording = None if file is None else read_recording(file)
    if recording and settings.given is not None:
        raise InputError("a recording has its own inputs, so --recording cannot go with --inputs")
    if recording and len(only) > 1:
        raise InputError("a recording is of one target, but --only names several")
    jobs = load(only or ([recording.target] if recording else []))
    other = None if against is None else load([against])[0]
    # A recording may be compared with the same bundle's run on this machine.
    if not (jobs := [job for job in jobs if recording or job.target_name != against]):
        remedy = "Name the target to check with --only, and another with --against."
        raise InputError(f'there is no target to compare with "{against}"', remedy=remedy)
    with output.progress() as report:
        return check_all(jobs, replace(settings, against=other, recording=recording), report)


def _require_measured(verdict: Verdict, original: Path) -> None:
    if not any(found.reference == original.name for found in verdict.accuracy):
        remedy = "It must have an entry's input names, and as many outputs."
        raise InputError(f"{original} is the original of no entry", remedy=remedy)


def _errors(verdict: Verdict, named: bool) -> list[TvmpackError]:
    """Having no means to run a target is no error, unless it was named or nothing else ran."""
    strict = named or not verdict.comparisons
    return [e for e in verdict.errors.values() if strict or not isinstance(e, NoRunnerError)]


def _print_comparisons(comparisons: list[Comparison]) -> None:
    rows = [
        (
            c.target,
            c.entry,
            c.output,
            output.shapes_text(c.inputs),
            "differs" if c.error is None else f"{c.error:.1e}",
            c.reference,
            "ok" if c.passed else f"FAILED (limit {c.tolerance:g})",
        )
        for c in comparisons
    ]
    headings = ["target", "entry", "output", "inputs", ">error", "reference", "result"]
    output.print_table(headings, rows)
