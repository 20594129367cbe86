"""What `verify` found, for a person, as JSON and as tests."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tvmpack.cli import layer_report, output, precision_report
from tvmpack.errors import TvmpackError
from tvmpack.layers.check import LayerVerdict
from tvmpack.verify import junit
from tvmpack.verify.entries import Comparison, Verdict


def print_verdict(
    verdict: Verdict, errors: Sequence[TvmpackError], as_json: bool, is_given: bool
) -> None:
    """`is_given` says whether the inputs were the user's."""
    if as_json:
        output.print_json(_to_json(verdict, errors))
    elif verdict.comparisons:
        _print_comparisons(verdict.comparisons)
        if verdict.accuracy:
            precision_report.print_accuracy(verdict.accuracy, is_given)
    if isinstance(verdict, LayerVerdict):
        layer_report.print_reports(verdict.reports, tables=not as_json)
    _print_notes(verdict, errors)


def junit_cases(verdict: Verdict, errors: Sequence[TvmpackError]) -> list[junit.Case]:
    reports = verdict.reports if isinstance(verdict, LayerVerdict) else []
    return [*junit.verdict_cases(verdict, errors), *layer_report.cases(reports)]


def _to_json(verdict: Verdict, errors: Sequence[TvmpackError]) -> dict[str, Any]:
    return {
        "passed": not (verdict.differs or errors),
        "comparisons": list(map(asdict, verdict.comparisons)),
        "accuracy": list(map(asdict, verdict.accuracy)),
        "not_checked": list(map(asdict, verdict.not_checked)),
        "out_of_date": verdict.out_of_date,
        "wrong_rules": list(map(asdict, verdict.wrong_rules)),
        "targets": {name: asdict(how) for name, how in verdict.runners.items()},
        **(layer_report.to_json(verdict.reports) if isinstance(verdict, LayerVerdict) else {}),
        **({"error": errors[0].to_json()} if errors and not verdict.differs else {}),
    }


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


def _print_notes(verdict: Verdict, errors: Sequence[TvmpackError]) -> None:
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
    if verdict.differs:
        hint = "" if isinstance(verdict, LayerVerdict) else " --layers finds the first wrong layer."
        remedy = f'If a source changed, run "tvmpack build".{hint}'
        output.note(f"A bundle differs from its reference. {remedy}")
