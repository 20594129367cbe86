"""The command that compares bundles with a reference. It imports late, so that --help is quick."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
from tvmpack.errors import InputError

if TYPE_CHECKING:
    from tvmpack.job import Job
    from tvmpack.layers.check import LayerVerdict, Settings
    from tvmpack.verify.entries import Verdict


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
    from tvmpack.cli import verify_report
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
        if layers or any(x is not None for x in (against, recording, save)):
            settings = Settings(recipe, given, prefix, save=save, original=original)
            verdict = _verify_layers(settings, load, only or [], against, recording)
        else:
            jobs = load(only or ())
            with output.progress() as report:
                verdict = verify_all(jobs, given, report, prefix, original)
        verdict.require_original_measured()
    errors = verdict.failures(named=bool(only))
    if junit_file:
        junit.write(junit_file, "verify", verify_report.junit_cases(verdict, errors))
    verify_report.print_verdict(verdict, errors, as_json, is_given=given is not None)
    if verdict.differs:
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
