"""Budgets' checks, as `bench` and `inspect` print them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvmpack.cli import output

if TYPE_CHECKING:
    from tvmpack.bench.budgets import Check
    from tvmpack.bench.timing import Measurement
    from tvmpack.verify.junit import Case

_LABELS = {
    "median_ms": "latency",
    "library_bytes": "library",
    "params_bytes": "params",
    "arena_bytes": "arena",
    "device_bytes": "size on the device",
}


def print_checks(checks: Sequence[Check]) -> None:
    rows = [
        (
            check.entry or "",
            _LABELS[check.figure],
            *(_amount(check, amount) for amount in (check.baseline, check.value, check.limit)),
            _change(check),
            "ok" if check.passed else "FAILED",
        )
        for check in checks
    ]
    if rows:
        print()
        headings = ["entry", "budget", ">baseline", ">now", ">limit", ">change", "result"]
        output.print_table(headings, rows)


def note_failures(checks: Sequence[Check]) -> None:
    for check in checks:
        if not check.passed:
            output.note(f"over budget: {_sentence(check)}")


def _sentence(check: Check) -> str:
    if check.value is None:
        return f"{check.entry} is in the baseline, but not in the bundle"
    subject = f"the {_LABELS[check.figure]}" + f" of {check.entry}" * bool(check.entry)
    value, limit = _amount(check, check.value), _amount(check, check.limit)
    if value == limit and not check.passed:
        value, limit = f"{check.value:.10g}", f"{check.limit:.10g}"
    change = _change(check) and f" ({_change(check)})"
    return f"{subject} is {value}{change}, {'within' if check.passed else 'over'} {limit}"


def junit_cases(target: str, checks: Sequence[Check], results: Sequence[Measurement]) -> list[Case]:
    from tvmpack.verify.junit import Case

    cases = [Case(target, f"{r.entry}: runs", "passed", f"{r.median_ms:.3f} ms") for r in results]
    for check in checks:
        name = f"{check.entry or 'bundle'}: {_LABELS[check.figure]}"
        cases.append(Case(target, name, "passed" if check.passed else "failure", _sentence(check)))
    return cases


def _amount(check: Check, amount: float | None) -> str:
    if amount is None:
        return ""
    return f"{amount:.3f} ms" if check.figure.endswith("_ms") else output.size_text(int(amount))


def _change(check: Check) -> str:
    if check.value is None or not check.baseline:
        return ""
    return f"{check.value / check.baseline - 1:+.1%}"
