"""The command that compares bundles with a reference. It imports late, so that --help is quick."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from tvmpack.cli import output
from tvmpack.cli.options import Debug, Inputs, Json, Only, Out, Recipe
from tvmpack.errors import BundleError

if TYPE_CHECKING:
    from tvmpack.verify import Comparison


def verify(
    recipe: Recipe,
    only: Only = None,
    out: Out = None,
    inputs: Inputs = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Compare each bundle with an independent reference. Missing bundles are built first."""
    from tvmpack import samples
    from tvmpack.recipe import load_jobs
    from tvmpack.verify import verify_all

    given = None if inputs is None else samples.read_arrays(inputs)
    jobs = load_jobs(recipe, only or (), out)
    with output.progress() as report:
        verdict = verify_all(jobs, given, report)
    differs = not all(comparison.passed for comparison in verdict.comparisons)
    foreign = [item.target for item in verdict.not_checked if item.entry is None]
    error = None
    if foreign and (only or not verdict.comparisons) and not differs:
        remedy = "Verify on a machine that can, or choose another target."
        error = BundleError(f"this machine cannot run {', '.join(foreign)}", remedy=remedy)
    if as_json:
        problem = {"error": error.to_json()} if error else {}
        output.print_json({"passed": not (differs or error), **asdict(verdict), **problem})
    elif verdict.comparisons:
        _print_comparisons(verdict.comparisons)
    for item in verdict.not_checked:
        output.note(f"{item.target}: not checked: {item.reason}")
    if differs:
        output.note(
            'A bundle differs from its reference. If a source changed, run "tvmpack build".'
        )
        raise typer.Exit(1)
    if error:
        output.print_error(error)
        raise typer.Exit(error.exit_code)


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
