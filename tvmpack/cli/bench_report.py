"""What `bench` found, for a person, as JSON and as tests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tvmpack.cli import budget_report, output
from tvmpack.errors import first_few

if TYPE_CHECKING:
    from tvmpack.bench.against import Agreement, Outcome, Race
    from tvmpack.bench.limits import Limits
    from tvmpack.bench.session import Findings
    from tvmpack.bench.timing import KernelTime, Measurement
    from tvmpack.verify.junit import Case


def print_findings(findings: Findings, as_json: bool) -> None:
    if as_json:
        output.print_json(_to_json(findings))
    else:
        _print_results(findings.results, findings.emulator)
        if findings.raced:
            _print_races(findings.raced)
        budget_report.print_checks(findings.checks)
    for name in findings.uncovered:
        output.note(f"{name} is not in the baseline, so it was not compared")
    if findings.raced:
        _note_races(findings.raced)
    budget_report.note_failures(findings.checks)


def junit_cases(findings: Findings) -> list[Case]:
    cases = budget_report.junit_cases(findings.target, findings.checks, findings.results)
    return cases + (_race_cases(findings.target, findings.raced) if findings.raced else [])


def _to_json(findings: Findings) -> dict[str, Any]:
    result: dict[str, Any] = {"entries": list(map(asdict, findings.results))}
    if findings.checks:
        result |= {"passed": findings.passed, "budgets": list(map(asdict, findings.checks))}
    if findings.raced:
        raced = asdict(findings.raced)
        result |= {"passed": findings.passed, "peers": raced["races"], "not_run": raced["not_run"]}
    return result


def _print_results(results: Sequence[Measurement], emulator: str | None) -> None:
    rows = [
        (
            r.entry,
            output.shapes_text(r.inputs),
            r.threads,
            *(f"{ms:.3f}" for ms in (r.median_ms, r.min_ms, r.p90_ms)),
            *map(output.size_text, (r.params_bytes, r.arena_bytes)),
        )
        for r in results
    ]
    unit = "ms (emulated)" if emulator else "ms"
    headings = [
        "entry",
        "inputs",
        ">threads",
        *(f">{figure} {unit}" for figure in ("median", "min", "p90")),
        ">params",
        ">arena",
    ]
    output.print_table(headings, rows)
    for result in results:
        if result.kernels:
            print()
            _print_profile(result, result.kernels, unit)
    if emulator:
        output.note(f"These times are under {emulator}; the real machine's will differ.")


def _print_profile(result: Measurement, kernels: Sequence[KernelTime], unit: str) -> None:
    total = sum(kernel.total_ms for kernel in kernels) or 1
    headings = [f"kernel of {result.entry}", ">calls", f">{unit}", ">share"]
    headings += [">Gop/s", ">GB/s", ">of limit", "limit"] if result.limits else []
    rows = [
        (
            k.kernel,
            k.calls,
            f"{k.total_ms:.3f}",
            f"{k.total_ms / total:.1%}",
            *(_rates(k) if result.limits else ()),
            first_few(k.nodes, 3),
        )
        for k in kernels
    ]
    output.print_table([*headings, "nodes"], rows)
    if result.limits:
        print(_limits_text(result.limits))


def _rates(kernel: KernelTime) -> list[str]:
    if kernel.operations is None or kernel.bytes is None:
        return [""] * 4
    rates = [f"{count / kernel.total_ms / 1e6:.1f}" for count in (kernel.operations, kernel.bytes)]
    return [*rates, f"{kernel.share_of_limit:.0%}", str(kernel.bound)]


def _limits_text(limits: Limits) -> str:
    # Types that merely run at float32's rate are not worth their room.
    by_rate = {rate: name for name, rate in reversed(limits.operations_per_second.items())}
    parts = [f"{rate / 1e9:.0f} Gop/s in {name}" for rate, name in sorted(by_rate.items())]
    ends = min(limits.bytes_per_second), max(limits.bytes_per_second)
    for rate, size in {limits.bandwidth(size): size for size in ends}.items():
        parts.append(f"{rate / 1e9:.0f} GB/s over {output.size_text(size)}")
    return f"Measured limits: {', '.join(parts)}."


def _print_races(outcome: Outcome) -> None:
    rows = [
        (
            r.entry,
            f"{r.peer} {r.version}",
            r.precision,
            f"{r.median_ms:.3f}",
            f"{r.tvmpack_ms:.3f}",
            f"{r.speed:.2f}×",
            _difference_text(r.agreement.difference),
            _result_text(r.agreement),
        )
        for r in outcome.races
    ]
    print()
    times = [">its ms", ">our ms", ">our speed"]
    output.print_table(["entry", "peer", "precision", *times, ">difference", "result"], rows)


def _note_races(outcome: Outcome) -> None:
    for missing in outcome.not_run:
        where = f" on {missing.entry}" if missing.entry else ""
        output.note(f"{missing.peer} was not run{where}: {missing.reason}")
    for race in outcome.races:
        if not race.agreement.agrees:
            output.note(f'{_sentence(race)} If the model is the bundle\'s, run "tvmpack verify".')
        elif not race.agreement.is_near:
            output.note(f"{_sentence(race)} The peer rounds otherwise, or its sums saturate.")


def _race_cases(target: str, outcome: Outcome) -> list[Case]:
    from tvmpack.verify.junit import Case

    cases = [
        Case(
            target,
            f"{r.entry}: agrees with {r.peer}",
            "passed" if r.agreement.agrees else "failure",
            _sentence(r),
        )
        for r in outcome.races
    ]
    return cases + [
        Case(target, f"{n.entry or 'bundle'}: agrees with {n.peer}", "skipped", n.reason)
        for n in outcome.not_run
    ]


def _sentence(race: Race) -> str:
    found = race.agreement
    difference = f"differ by {_difference_text(found.difference)}"
    limit = {
        None: f"where {found.tolerance:g} is allowed",
        True: "and our result passes verify's check",
        False: "and our result fails verify's check",
    }[found.verified]
    return f"{race.entry} and {race.peer} {difference}, {limit}."


def _result_text(found: Agreement) -> str:
    return "DIFFERS" if not found.agrees else "agrees" if found.is_near else "verified"


def _difference_text(difference: float | None) -> str:
    return "shape or NaN" if difference is None else f"{difference:.0e}"
